"""Ordinary inference scripts under stock torch, --boost, and each precision of --engine auto.

All arms of a workload stay alive as processes, and take turns at the same round of work. Linux.
"""

import argparse
import json
import math
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from jobs import AVX2, DOCTOR
from results import ENGINES, Figure, markdown, report
from timing import interleave, interval, ratios

from cpudoctor.core.machine.detect import read_machine
from cpudoctor.core.machine.host import Host

FOLDER = Path(__file__).parent / "inference"
WORKLOADS = {
    "classify": "distilbert-sst2, a sentence at a time",
    "embed": "MiniLM, `encode`",
    "rerank": "MiniLM cross-encoder",
    "resnet": "ResNet-50, batch 1",
    "vit": "ViT-base",
    "transcribe": "whisper-tiny",
    "chat": "SmolLM2-135M chat",
    "translate": "flan-t5-small",
    "serve": "FastAPI, 8 clients",
}
ENGINE = [DOCTOR, "run", "--engine", "auto"]
ARMS = {
    "stock": [],
    "boost": [DOCTOR, "run", "--boost", "--"],
    "auto": [*ENGINE, "--"],
    "float32": [*ENGINE, "--precision", "float32", "--"],
    "bf16": [*ENGINE, "--precision", "bf16", "--"],
    "int8": [*ENGINE, "--precision", "int8", "--"],
    "compile": [sys.executable, str(FOLDER / "by_hand.py"), "compile"],
    "onnxruntime": [sys.executable, str(FOLDER / "by_hand.py"), "onnxruntime"],
    "openvino": [sys.executable, str(FOLDER / "by_hand.py"), "openvino"],
    "llama.cpp": [sys.executable, str(FOLDER / "llama_cpp.py")],
}
TITLES = {"stock": "plain torch", "boost": "`--boost`", "auto": "`--engine auto`"}
TITLES.update({name: f"with `--precision {name}`" for name in ("float32", "bf16", "int8")})
TITLES.update({name: f"{name} by hand" for name in ("compile", "onnxruntime", "openvino")})
# An export by hand has no KV cache.
EXPORTS, GENERATING = ("onnxruntime", "openvino"), ("transcribe", "chat", "translate")
LONGEST_WARM_UP = 120

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
parser.add_argument("--arms", nargs="+", choices=ARMS)
parser.add_argument("--rounds", type=int, default=7)
parser.add_argument("--avx2", action="store_true", help="hold torch and OpenVINO to AVX2")
parser.add_argument("--cache", help="keep the engines' cache here; a second run finds it warm")
parser.add_argument("--earlier", metavar="CHECKOUT", help="also run auto from this checkout")
OPTIONS = parser.parse_args()
CACHE = OPTIONS.cache or tempfile.mkdtemp()


class Arm:
    def __init__(self, workload: str, name: str) -> None:
        prefix, script = ARMS.get(name, ARMS["auto"]), str(FOLDER / f"{workload}.py")
        if OPTIONS.avx2:  # ONNX Runtime cannot be held to it
            prefix = [word.replace("auto", "openvino") for word in prefix]
        env = {**os.environ, **(AVX2 if OPTIONS.avx2 else {}), "CPUDOCTOR_CACHE_DIR": CACHE}
        env.update(ORT_DISABLE_TELEMETRY="1", OPENVINO_TELEMETRY_OPTOUT="1")
        if name == "earlier":
            env.update(PYTHONPATH=OPTIONS.earlier, CPUDOCTOR_CACHE_DIR=f"{CACHE}/earlier")
        command = [*prefix, *[sys.executable] * (prefix[:1] != [sys.executable]), script]
        self.has_engine, self.notes = "--engine" in prefix, tempfile.TemporaryFile("w+")  # noqa: SIM115
        self._winners, self._news_at = [], (0.0, 0)
        # A decoder earns its graph long after its encoder.
        self._quiet_seconds = 20 if workload in GENERATING else 5
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self.notes}
        self.process = subprocess.Popen(command, env=env, text=True, **pipes)

    @property
    def program(self) -> psutil.Process:
        root = psutil.Process(self.process.pid)
        # The launcher's other children are idle shells.
        watched = (child for child in root.children() if "CPUDOCTOR_RUN" in child.environ())
        return next(watched) if self.process.args[0] == DOCTOR else root

    def turn(self) -> dict:
        # The last arm's idle threads may still be spinning.
        time.sleep(0.05)
        print(file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())

    def warm_up(self) -> float:
        """The seconds from the first call until five rounds ran within 15% of its final speed."""
        marks, spent = [], 0.0
        while len(marks) < 3 or (spent < LONGEST_WARM_UP and self._prepares(spent, len(marks))):
            seconds = self.turn()["seconds"]
            marks.append((spent, seconds))
            spent += seconds
        final = statistics.median(self.turn()["seconds"] for _ in range(3))
        starts = (marks[first : first + 5] for first in range(len(marks)))
        fast = (five for five in starts if statistics.median(s for _, s in five) < 1.15 * final)
        return next((five[len(five) // 2][0] for five in fast), spent)

    def _prepares(self, spent: float, rounds: int) -> bool:
        """By the events that the program sends to `run`."""
        if not self.has_engine:
            return spent < 4 and self.process.args[0] == DOCTOR
        path = self.program.environ()["CPUDOCTOR_RUN"].partition("|")[0]
        events = map(json.loads, Path(path).read_text().splitlines())
        models = {e["figures"]["subject"]: e["figures"] for e in events if e["kind"] == "engine"}
        graphs = [graph for model in models.values() for graph in model["graphs"]]
        winners = [(g.get("engine"), g["settled"], g["setup_seconds"]) for g in graphs]
        if winners != self._winners or not models:
            self._winners, self._news_at = winners, (spent, rounds)
        # A part that runs once a round, such as an encoder, takes many rounds to earn its graph.
        patience = 1 if all(graph["settled"] for graph in graphs) else 2
        seconds, count = spent - self._news_at[0], rounds - self._news_at[1]
        return seconds < self._quiet_seconds * patience or count < 10 * patience

    def end(self) -> str:
        self.process.communicate()
        with self.notes:
            self.notes.seek(0)
            return self.notes.read()


def distance(workload: str, result: list[float], stock: list[float]) -> float:
    if workload in GENERATING:
        return sum(a != b for a, b in zip(result, stock, strict=True)) / len(stock)
    return math.dist(result, stock) / math.hypot(*stock)


def suits(name: str, workload: str) -> bool:
    if name == "llama.cpp":
        return workload == "chat" and bool(shutil.which("llama-bench"))
    # Its checkpoint alone is in bf16. For the others, auto is float32.
    if name == ("bf16" if workload == "chat" else "float32"):
        return False
    return not (name in EXPORTS and workload in GENERATING)


def measure(workload: str, names: list[str]) -> dict[str, dict]:
    # Loading is not timed, so it overlaps.
    arms = {name: Arm(workload, name) for name in names}
    facts = {name: {"warm": arm.warm_up()} for name, arm in arms.items()}
    rounds = interleave({name: arm.turn for name, arm in arms.items()}, OPTIONS.rounds, 0)
    stock = rounds["stock"][0]["result"]
    for name, arm in arms.items():
        result, seconds = rounds[name][-1]["result"], [turn["seconds"] for turn in rounds[name]]
        error = distance(workload, result, stock) if result else math.nan
        facts[name].update(seconds=seconds, error=error, memory=arm.program.memory_info().rss)
        said = [line for line in arm.end().splitlines() if "run.engine" in line or line[:1] == " "]
        print(json.dumps([workload, name, facts[name], said]), file=sys.stderr, flush=True)
    return facts


def rows(cell, names: list[str]) -> list[list[object]]:
    return [
        [WORKLOADS[w], *(cell(f[name], f["stock"]) if name in f else "" for name in names)]
        for w, f in results.items()
    ]


def table(name: str, title: str, names: list[str], rows: list[list[object]]) -> None:
    headers = [title, *(TITLES.get(arm, arm) for arm in names)]
    method = f"`benchmarks/engines.py{' --avx2' * OPTIONS.avx2}`, {OPTIONS.rounds} rounds"
    report(f"engines-{name}{'-avx2' * OPTIONS.avx2}", headers, rows, method, ENGINES)


def speed(arm: dict, stock: dict) -> Figure:
    return interval(ratios(stock["seconds"], arm["seconds"]))


def mean_speed(name: str, against: str = "stock") -> Figure | str:
    each = [speed(f[name], f[against]).value for f in results.values() if name in f]
    return Figure(statistics.geometric_mean(each)) if each else ""


usual = [name for name in ARMS if name != "bf16" or read_machine(Host()).isa.get("bf16")]
NAMES = [name for name in OPTIONS.arms or usual if name != "stock"]
EVERY = ["stock", *NAMES, *["earlier"] * bool(OPTIONS.earlier)]
results = {
    workload: measure(workload, [name for name in EVERY if suits(name, workload)])
    for workload in OPTIONS.workloads or WORKLOADS
}
means = ["**geometric mean**", *map(mean_speed, NAMES)]
table("speed", "speed against plain torch", NAMES, [*rows(speed, NAMES), means])
memory = rows(lambda arm, stock: Figure(arm["memory"] / stock["memory"]), NAMES)
table("memory", "resident memory against plain torch", NAMES, memory)
warm_up = rows(lambda arm, _: Figure(arm["warm"], unit=" s", form=".0f"), NAMES)
table("warm-up", "from the first call to full speed", NAMES, warm_up)
errors = rows(lambda arm, _: Figure(arm["error"], form=".1g"), NAMES)
print(markdown(["relative error, or share of other tokens", *NAMES], errors))
if OPTIONS.earlier:
    against = [[w, speed(f["auto"], f["earlier"])] for w, f in results.items()]
    print(
        markdown(["auto", "against the earlier"], [*against, ["", mean_speed("auto", "earlier")]])
    )
