"""What `tune` found, as text and as the plan's JSON."""

import statistics
from dataclasses import asdict
from typing import Any

from tabulate import tabulate

from cpudoctor.core.machine.cpulist import format_list
from cpudoctor.core.plan.planner import Plan
from cpudoctor.core.words import count, duration, size
from cpudoctor.model.documents import plan_document
from cpudoctor.render.summary import printable
from cpudoctor.tune import evidence
from cpudoctor.tune.search import Search
from cpudoctor.tune.trial import STOCK, Setup, can_compare

_MEASURES = {"steps": "a step", "whole": "the whole command", "metric": "the metric"}


def document(search: Search, plan: Plan, measures: str | None, interrupted: bool) -> dict[str, Any]:
    stock = search.runs(STOCK)
    deviation, freedom = evidence.noise(search.trials)
    result = {
        **asdict(search.result),
        "measured": measures,
        "pairs": len(search.pairs),
        "noise": deviation if freedom else None,
        "control": stock[0].cost / stock[1].cost if len(stock) > 1 else None,
        "peak_memory": _peak(search, search.winner),
        "stock_peak_memory": _peak(search, STOCK),
        "results_compared": can_compare(stock),
        "interrupted": interrupted,
        "changes": [asdict(race) for race in search.races.values()],
    }
    return {**plan_document(plan), "result": result}


def _peak(search: Search, setup: Setup) -> int | None:
    return max((run.peak_memory or 0 for run in search.runs(setup)), default=0) or None


def render(search: Search, plan: Plan, measures: str | None) -> str:
    blocks = [_races(search), _conditions(search), _verdict(search, measures), _settings(plan)]
    return printable("\n\n".join(filter(None, blocks))) + "\n"


def _races(search: Search) -> str:
    tried = [race for race in search.races.values() if race.outcome != "untried"]
    rows = [(r.label, r.outcome, r.reason or f"about {r.speedup:.2f}x") for r in tried]
    table = tabulate(rows, ("change", "outcome", "against the best so far"), disable_numparse=True)
    untried = ", ".join(race.label for race in search.races.values() if race not in tried)
    return "\n".join(filter(None, [table if rows else "", untried and f"No time for: {untried}."]))


def _conditions(search: Search) -> str:
    stock, trials = search.runs(STOCK), search.trials
    deviation, freedom = evidence.noise(trials)
    parts = [count(len(trials), "run")]
    if len(stock) > 1:
        parts.append(f"stock against itself (A/A) gave {stock[0].cost / stock[1].cost:.2f}x")
    if freedom:
        parts.append(f"a run varies by {deviation:.1%}")
    if search.repeated:
        parts.append(f"{search.repeated} disturbed and repeated")
    lines = ["; ".join(parts) + "."]
    best = search.runs(search.best) or stock
    waited = statistics.median(run.waited for run in best)
    stolen = statistics.median(run.stolen for run in trials)
    if max(waited, stolen) > 0.1:
        lines.append(f"The machine was busy: {waited:.0%} run-queue time, {stolen:.0%} steal.")
    if not can_compare(stock):
        lines.append("Results were not compared: that needs two stock runs with the same outputs.")
    return "\n".join(lines)


def _verdict(search: Search, measures: str | None) -> str:
    result, line = search.result, search.result.verdict + ":"
    if result.speedup is None:
        return f"{line} the winner could not be measured again"
    bounds = (
        f" (95%: {result.interval[0]:.2f} to {result.interval[1]:.2f})" if result.interval else ""
    )
    line += f" {result.speedup:.2f}x stock{bounds}, from {count(len(search.pairs), 'pair')} of runs"
    before, after = (
        statistics.median(run.cost for run in runs) for runs in zip(*search.pairs, strict=True)
    )
    facts = []
    if measures != "metric":
        facts.append(f"{_MEASURES[measures or 'whole']} {duration(before)} -> {duration(after)}")
    if (old := _peak(search, STOCK)) and (new := _peak(search, search.best)):
        facts.append(f"peak memory {size(old)} -> {size(new)}")
    if result.verdict == "inconclusive":
        facts.append("a larger --budget would narrow it")
    return "\n".join(filter(None, [line, "; ".join(facts)]))


def _settings(plan: Plan) -> str:
    lines = [f"{name}={value}" for name, value in plan.env.items() if value is not None]
    lines += [f"CPUs {format_list(plan.cpus)}"] * bool(plan.cpus)
    lines += [f"boosts: {', '.join(plan.boosts)}"] * bool(plan.boosts)
    return "\n  ".join(["The plan:", *lines]) if lines else "No setting earned a place in the plan."
