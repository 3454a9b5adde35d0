"""What boosts cost a job that ends after one call of a library. Usage: first_calls.py [ROUNDS]"""

import statistics
import sys
from functools import partial
from pathlib import Path

import jobs
from jobs import DOCTOR
from tabulate import tabulate
from timing import interleave, interval, ratios

ROUNDS = int(sys.argv[1]) if sys.argv[1:] else 5
SCRIPTS = {"MiniLM, encode": "encode_once.py", "whisper-tiny, generate": "transcribe_once.py"}


def trial(command: list[str]) -> float:
    return jobs.finish(jobs.start(command))["first"]


rows = []
for label, name in SCRIPTS.items():
    stock = [sys.executable, str(Path(__file__).parent / "workloads" / name)]
    commands = {"stock": stock, "boosted": [DOCTOR, "run", "--boost", "--", *stock]}
    seconds = interleave({key: partial(trial, words) for key, words in commands.items()}, ROUNDS, 0)
    medians = (f"{statistics.median(seconds[key]):.2f} s" for key in commands)
    rows.append((label, *medians, interval(ratios(seconds["boosted"], seconds["stock"]))))
print(tabulate(rows, ("first call", "stock", "run --boost", "time against stock"), "github"))
