"""What `tune` found, as text and as the plan's JSON."""

import statistics
from dataclasses import asdict
from typing import Any

from tabulate import tabulate

from cpudoctor.catalog.boosts import BOOSTS
from cpudoctor.core.machine.cpulist import format_list
from cpudoctor.core.plan.allocator import PRELOADED
from cpudoctor.core.plan.planner import Plan
from cpudoctor.core.words import count, duration, size
from cpudoctor.model.documents import plan_document
from cpudoctor.render.summary import printable
from cpudoctor.tune.history import Comparison, History
from cpudoctor.tune.trial import BASELINE, Setup

_MEASURES = {"steps": "time per step", "whole": "total run time", "metric": "the metric"}
# Saved plans hold the labels, so they are spelt out only when printed.
_DESCRIPTIONS = {
    "the plan": "the starting plan",
    "the plan with its boosts": "the starting plan with boosts",
    "the stock allocator": "default malloc settings",
    "huge pages": "huge pages for tensors",
    "passive waiting": "OMP_WAIT_POLICY=PASSIVE",
    "active waiting": "OMP_WAIT_POLICY=ACTIVE",
    "libiomp5": "Intel OpenMP (libiomp5)",
    "libomp": "LLVM OpenMP (libomp)",
    **{name: f"{name} allocator" for name in PRELOADED},
    **{name: f"{name} boost on" for name in BOOSTS},
    **{f"no {name}": f"{name} boost off" for name in BOOSTS},
}


def describe(label: str) -> str:
    return _DESCRIPTIONS.get(label, label)


def document(
    history: History, plan: Plan, measures: str | None, interrupted: bool
) -> dict[str, Any]:
    deviation, freedom = history.noise
    result = {
        **asdict(history.result),
        "measured": measures,
        # The stored name of a round.
        "unit": "turn" if history.replays else "run",
        "pairs": len(history.pairs),
        "noise": deviation if freedom else None,
        "control": history.control,
        "peak_memory": _peak(history, BASELINE if history.winner.is_baseline else history.best),
        "stock_peak_memory": _peak(history, BASELINE),
        "results_compared": history.compared_results,
        "interrupted": interrupted,
        "changes": [asdict(row) for row in history.comparisons.values()],
    }
    return {**plan_document(plan), "result": result}


def _peak(history: History, setup: Setup) -> int | None:
    # Before the confirmation, a setup may reuse memory that another has left in its worker.
    runs = [run for pair in history.pairs for run in pair if run.setup == setup]
    return max((run.peak_memory or 0 for run in runs or history.samples(setup)), default=0) or None


def render(history: History, plan: Plan, measures: str | None) -> str:
    blocks = [_table(history), _conditions(history), _verdict(history, measures), _settings(plan)]
    return printable("\n\n".join(filter(None, blocks))) + "\n"


def _table(history: History) -> str:
    tried = [row for row in history.comparisons.values() if row.outcome != "untried"]
    headers = ("change", "outcome", "speed vs the best so far", "error", "memory", "set-up")
    table = tabulate([_cells(row, tried) for row in tried], headers, disable_numparse=True)
    reasons = [f"{describe(row.label)}: {row.reason}" for row in tried if row.reason]
    untried = ", ".join(describe(r.label) for r in history.comparisons.values() if r not in tried)
    skipped = untried and f"Not tried, for lack of time: {untried}."
    return "\n".join(filter(None, [table if tried else "", *reasons, skipped]))


def _cells(row: Comparison, rows: list[Comparison]) -> tuple[str, ...]:
    is_news = row is next(other for other in rows if other.engines == row.engines)
    speed = f"{row.speedup:.2f}x" if row.speedup else ""
    return (
        describe(row.label) + (f": {', '.join(row.engines)}" if row.engines and is_news else ""),
        row.outcome,
        speed + (" ({:.2f} to {:.2f})".format(*row.interval) if row.interval else ""),
        "" if row.error is None else f"{row.error:.1e}" if row.error else "0",
        size(row.memory) if row.memory else "",
        "" if row.setup_seconds is None else f"{row.setup_seconds:.1f} s",
    )


def _unit(history: History) -> str:
    return "round" if history.replays else "run"


def _conditions(history: History) -> str:
    baseline, trials = history.samples(BASELINE), history.trials
    (deviation, freedom), unit = history.noise, _unit(history)
    parts = [f"Timed {count(len(trials), unit)}"]
    if ratio := history.control:
        parts.append(f"the ratio between two identical baseline {unit}s was {ratio:.2f}x")
    if freedom:
        parts.append(f"{unit}-to-{unit} noise is {deviation:.1%}")
    if history.repeated:
        parts.append(f"repeated {count(history.repeated, 'run')} that other load disturbed")
    lines = ["; ".join(parts) + "."]
    best = history.samples(history.best) or baseline
    waited = statistics.median(run.waited for run in best)
    stolen = statistics.median(run.stolen for run in trials)
    if max(waited, stolen) > 0.1:
        lines.append(
            f"The machine was busy: threads waited for a CPU {waited:.0%} of the time, "
            f"and the hypervisor took {stolen:.0%} (steal time)."
        )
    if not history.compared_results:
        lines.append(
            "Model outputs were not checked for changes: that needs two baseline runs with the "
            "same losses or outputs. Set a random seed if your script has none."
        )
    return "\n".join(lines)


def _verdict(history: History, measures: str | None) -> str:
    result, line = history.result, history.result.verdict + ":"
    if result.speedup is None:
        return f"{line} the best settings could not be confirmed on new runs"
    line += f" {result.speedup:.2f}x the speed of the untuned baseline"
    if result.interval:
        line += f" (95% confidence interval {result.interval[0]:.2f} to {result.interval[1]:.2f})"
    line += f", from {count(len(history.pairs), 'pair')} of {_unit(history)}s"
    before, after = (
        statistics.median(run.cost for run in runs) for runs in zip(*history.pairs, strict=True)
    )
    facts = []
    if measures != "metric":
        facts.append(f"{_MEASURES[measures or 'whole']} {duration(before)} -> {duration(after)}")
    if (old := _peak(history, BASELINE)) and (new := _peak(history, history.best)):
        facts.append(f"peak memory {'about ' * history.replays}{size(old)} -> {size(new)}")
    if result.verdict == "inconclusive":
        facts.append("a larger --budget would give a more precise result")
    return "\n".join(filter(None, [line, "; ".join(facts)]))


def _settings(plan: Plan) -> str:
    lines = [f"{name}={value}" for name, value in plan.env.items() if value is not None]
    lines += [f"CPU affinity: {format_list(plan.cpus)}"] * bool(plan.cpus)
    lines += [f"boosts: {', '.join(plan.boosts)}"] * bool(plan.boosts)
    lines += [f"{name}: {value}" for name, value in plan.inference._asdict().items() if value]
    empty = "No setting was measurably faster than the baseline, so there is no plan to use."
    return "\n  ".join(["Settings in the plan:", *lines]) if lines else empty
