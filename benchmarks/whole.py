"""Four ordinary scripts as whole commands, from Python's start to its exit, with their peaks.

Where the CPU has more than AVX2, all is done again with torch and OpenVINO held to that.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from jobs import AVX2, DOCTOR
from results import ENGINES, Figure, report
from timing import interleave, ratios, spread

from cpudoctor.core.machine.detect import read_machine
from cpudoctor.core.machine.host import Host

SCRIPTS = {
    "embed": "MiniLM, 500 sentences",
    "transcribe": "whisper-tiny, one clip",
    "classify": "ResNet-50, 160 images",
    "chat": "SmolLM2-135M, one answer",
}
ARMS = ("`--boost`", "`--engine auto`, first start", "after `tune`", "int8, after `tune`")
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("scripts", nargs="*", metavar="SCRIPT", help=", ".join(SCRIPTS))
parser.add_argument("--rounds", type=int, default=5)
OPTIONS = parser.parse_args()


def whole(command: list[str], cache: str | None = None) -> tuple[float, int]:
    """Its seconds and its peak in bytes. Without `cache`, it has an empty one."""
    with tempfile.TemporaryDirectory() as empty, tempfile.TemporaryFile("w+") as said:
        env = {**os.environ, "CPUDOCTOR_CACHE_DIR": cache or empty}
        began = time.perf_counter()
        child = subprocess.Popen(command, env=env, cwd=empty, stdout=said, stderr=said)
        _, child.returncode, usage = os.wait4(child.pid, 0)
        seconds = time.perf_counter() - began
        said.seek(0)
        lines = said.readlines()
    assert not child.returncode, "".join(lines)
    sys.stderr.writelines(
        line for line in lines if line.startswith(("engine", "WARN", "INFO  run.en"))
    )
    return seconds, usage.ru_maxrss << 10


def measure(name: str, engine: str, env: dict[str, str], cache: str) -> dict[str, list]:
    script = [sys.executable, str(Path(__file__).absolute().parent / "scripts" / f"{name}.py")]
    # Within the command, since tune's plans would lift a cap that is in their environment.
    script = ["env", *map("=".join, env.items()), *script] if env else script
    flags = ["--engine", engine]
    trials = {
        "plain": partial(whole, script),
        ARMS[0]: partial(whole, [DOCTOR, "run", "--boost", "--", *script]),
        ARMS[1]: partial(whole, [DOCTOR, "run", *flags, "--", *script]),
    }
    precisions = {ARMS[2]: [], **({ARMS[3]: ["--precision", "int8"]} if name == "chat" else {})}
    for arm, more in precisions.items():
        budget = "120" if name in ("chat", "classify") else "50"
        whole([DOCTOR, "tune", *flags, *more, "--budget", budget, "--", *script], cache)
        trials[arm] = partial(whole, [DOCTOR, "run", *flags, *more, "--", *script], cache)
    runs = interleave(trials, OPTIONS.rounds, warm_up=0)
    print(name, runs, file=sys.stderr, flush=True)
    return runs


def table(results: dict[str, dict[str, list]], at: int) -> list[list[object]]:
    rows, medians = [], {arm: [] for arm in ARMS}
    for label, runs in results.items():
        plain = [run[at] for run in runs["plain"]]
        size = Figure(statistics.median(plain) / (1e9 if at else 1), unit=" GB" if at else " s")
        rows.append([label, size._replace(form=".3g")])
        for arm in ARMS:
            own = [run[at] for run in runs.get(arm, ())]
            figure = own and spread(ratios(own, plain) if at else ratios(plain, own))
            medians[arm] += [figure.value] if figure else []
            rows[-1].append(figure or "")
    means = (
        Figure(statistics.geometric_mean(each)) if len(each) > 1 else ""
        for each in medians.values()
    )
    return [*rows, ["**geometric mean**", "", *means]]


# ONNX Runtime cannot be held to AVX2.
settings = {"": ("auto", {})}
if read_machine(Host()).isa.get("avx512"):
    settings[", AVX2"] = "openvino", AVX2
speeds, peaks = [], []
for suffix, (engine, env) in settings.items():
    with tempfile.TemporaryDirectory() as cache:
        names = OPTIONS.scripts or SCRIPTS
        results = {SCRIPTS[name] + suffix: measure(name, engine, env, cache) for name in names}
    speeds, peaks = speeds + table(results, 0), peaks + table(results, 1)
method = f"`benchmarks/whole.py`, {OPTIONS.rounds} rounds"
report("whole-speed", ("speed of the whole command", "plain", *ARMS), speeds, method, ENGINES)
report("whole-memory", ("peak memory", "plain", *ARMS), peaks, method, ENGINES)
