"""An ordinary inference script: ResNet-50 on batches of four 224x224 images."""

import json
import statistics
import sys
import time

import torch
from transformers import AutoModelForImageClassification

WARM_UP = 2

torch.manual_seed(0)
model = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50").eval()
seconds = []
for _ in range(WARM_UP + int(sys.argv[1])):
    images = torch.randn(4, 3, 224, 224)
    began = time.perf_counter()
    with torch.no_grad():
        logits = model(images).logits
    seconds.append(time.perf_counter() - began)
result = logits[0, :16].tolist()
step = statistics.median(seconds[WARM_UP:])
print(json.dumps({"first": seconds[0], "step": step, "result": result}))
