"""An ordinary serving script: greedy decoding with distilgpt2, 24 tokens after a short prompt."""

import json
import statistics
import sys
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

WARM_UP, TOKENS = 1, 24

tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()
prompt = tokenizer("The processor was slow because", return_tensors="pt")
seconds = []
for _ in range(WARM_UP + int(sys.argv[1])):
    began = time.perf_counter()
    with torch.no_grad():
        tokens = model.generate(
            **prompt, max_new_tokens=TOKENS, do_sample=False, eos_token_id=None, pad_token_id=0
        )
    seconds.append((time.perf_counter() - began) / TOKENS)
step = statistics.median(seconds[WARM_UP:])
print(json.dumps({"first": seconds[0], "step": step, "result": tokens[0].tolist()}))
