"""A short job: one call of sentence-transformers' `encode`, on 256 sentences of 4 to 60 words."""

import json
import random
import time

from sentence_transformers import SentenceTransformer

WORDS = ("the", "processor", "was", "slow", "because", "its", "threads", "waited", "for", "memory")

draw = random.Random(0)
sentences = [" ".join(draw.choices(WORDS, k=draw.randint(4, 60))) for _ in range(256)]
model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
began = time.perf_counter()
vectors = model.encode(sentences)
print(json.dumps({"first": time.perf_counter() - began, "result": vectors[0, :16].tolist()}))
