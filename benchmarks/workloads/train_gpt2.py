"""An ordinary training script: distilgpt2 with AdamW, on batches of 2x64 tokens."""

import json
import statistics
import sys
import time

import torch
from transformers import AutoModelForCausalLM

WARM_UP = 2

torch.manual_seed(0)
model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused="--fused" in sys.argv or None)
seconds, losses = [], []
for _ in range(WARM_UP + int(sys.argv[1])):
    tokens = torch.randint(model.config.vocab_size, (2, 64))
    began = time.perf_counter()
    loss = model(tokens, labels=tokens).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    seconds.append(time.perf_counter() - began)
    losses.append(loss.item())
step = statistics.median(seconds[WARM_UP:])
print(json.dumps({"first": seconds[0], "step": step, "result": losses}))
