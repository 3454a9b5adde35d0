"""An ordinary embedding script: MiniLM on batches of 16x96 tokens."""

import json
import statistics
import sys
import time

import torch
from transformers import AutoModel

WARM_UP = 2

torch.manual_seed(0)
model = AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2").eval()
seconds = []
for _ in range(WARM_UP + int(sys.argv[1])):
    tokens = torch.randint(1000, model.config.vocab_size, (16, 96))
    began = time.perf_counter()
    with torch.inference_mode():
        vectors = model(tokens, torch.ones_like(tokens)).last_hidden_state.mean(1)
    seconds.append(time.perf_counter() - began)
result = vectors[0, :16].tolist()
step = statistics.median(seconds[WARM_UP:])
print(json.dumps({"first": seconds[0], "step": step, "result": result}))
