"""A short job: whisper-tiny writes 24 tokens for 30 seconds of noise."""

import json
import time

import torch
from transformers import WhisperForConditionalGeneration

torch.manual_seed(0)
model = WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny").eval()
features = torch.randn(1, 80, 3000)
began = time.perf_counter()
tokens = model.generate(features, language="en", min_new_tokens=24, max_new_tokens=24)
print(json.dumps({"first": time.perf_counter() - began, "result": tokens[0].tolist()}))
