"""What the engines did with each model in a run."""

from collections.abc import Iterator
from typing import Any

from cpudoctor.checks.base import Case, Kind, check
from cpudoctor.core.words import count, duration, size
from cpudoctor.model.report import Finding

ENGINE = Kind(
    "run.engine",
    "A model ran in an inference engine, or stayed in torch for the reason given.",
    "The speed-up was measured on the program's own calls, against torch with the other boosts. "
    "The error is the relative L2 distance from torch's float32 result, on a sample of the calls. "
    "For a lower precision it leaves out the offset that a row's scores share.",
    "Nothing is wrong. A model is captured whole if its `forward` neither prints nor branches on "
    "the values in a tensor.",
)
NET = Kind(
    "run.engine-net",
    "What the engines gained or lost over the whole run, set-up included.",
    "The time in torch is worked out from the speed-up that was measured, and is that with the "
    "other boosts. The rise of the peak includes what the program itself took after the set-up.",
    "After a loss, store the graphs with `cpudoctor tune --engine auto`, or use `--boost` alone.",
)
# A smaller loss is within the noise of a run.
_LOSS_SHARE, _LOSS_SECONDS = 0.05, 0.5
_NAMED_PARTS = 3
Row = dict[str, Any]


@check(ENGINE)
def engines(case: Case) -> Iterator[Finding]:
    for seen in case.snapshot.run.observations if case.snapshot.run else ():
        if seen.kind == "engine":
            yield _finding(seen.figures)


@check(NET)
def net_effect(case: Case) -> Iterator[Finding]:
    run = case.snapshot.run
    models = [seen for seen in run.observations if seen.kind == "engine"] if run else []
    figures = [seen.figures for seen in models if "gained_seconds" in seen.figures]
    # While the program runs, the set-up may yet pay.
    if not (run and figures) or (run.exit_status is None and not run.signal):
        return
    gained = sum(one["gained_seconds"] for one in figures)
    summary = f"over the whole run, engines {'saved' if gained > 0 else 'cost'} about "
    summary += duration(abs(gained))
    before = min(filter(None, (one["peak_before"] for one in figures)), default=None)
    if before and run.peak_memory and run.accounted_processes == 1:
        summary += f", and the peak memory rose by {size(max(0, run.peak_memory - before))}"
        summary += " from when their set-up began"
    if -gained < max(_LOSS_SECONDS, _LOSS_SHARE * (run.seconds or 0)):
        yield NET("info", summary)
        return
    graphs = [graph for one in figures for graph in one["graphs"]]
    new = [graph for graph in graphs if not (graph["from_store"] or graph["not_stored"])]
    fix = "for a run this short, give --boost in place of --engine"
    if any(graph.get("speedup") and graph["settled"] for graph in new):
        fix = "run it again: its graphs are stored now, and the next start skips that set-up"
    elif not all(graph["settled"] or graph["not_stored"] for graph in graphs):
        options = figures[0].get("options", "--engine auto")
        fix = f"finish the set-up once, with: cpudoctor tune {options} -- COMMAND"
    yield NET("warn", summary, "", fix)


def _finding(figures: Row) -> Finding:
    graphs, model = figures["graphs"], figures["model"]
    running = [graph for graph in graphs if graph.get("engine")]
    set_up = sum(graph["setup_seconds"] for graph in graphs) + figures["wasted_seconds"]
    lines = [
        f"not captured: {_parts(aside['parts'])}, as {aside['reason']}"
        for aside in figures["asides"]
    ]
    lines += dict.fromkeys(note for graph in graphs for note in graph["notes"])
    if spared := max((graph["layers_in_float32"] for graph in running), default=0):
        lines.append(f"{count(spared, 'sensitive layer')} stayed in float32, to keep the tolerance")
    reasons = dict.fromkeys(filter(None, (graph.get("not_stored") for graph in graphs)))
    lines += (f"each start must capture it anew, as {reason}" for reason in reasons)
    if not all(graph["settled"] for graph in graphs):
        lines.append("the program ended before all engines had been tried")
    if not running:
        return ENGINE(
            "info", f"{model} stayed in torch; set-up {duration(set_up)}", "\n".join(lines)
        )
    parts = list(dict.fromkeys(graph["part"] for graph in running))
    if parts != [""]:
        lines.insert(0, f"in the engine: {_parts(parts)}")
    names = dict.fromkeys(f"{graph['engine']} ({graph['precision']})" for graph in running)
    facts = [_speed(running), f"error {max(graph['error'] for graph in running):.2g}"]
    agreements = [graph["agreement"] for graph in running if graph["agreement"] is not None]
    if agreements and any(graph["precision"] != "float32" for graph in running):
        facts.append(f"the same top class or token in {min(agreements):.0%} of rows")
    # Reports from before `run.engine-net` have this instead.
    if memory := [graph["memory"] for graph in running if "memory" in graph]:
        facts.append("memory unknown" if None in memory else f"{size(sum(memory))} more memory")
    stored = "stored " * all(graph.get("from_store") for graph in graphs)
    facts.append(f"set-up {duration(set_up)} for {count(len(graphs), f'{stored}graph')}")
    summary = f"{model} ran in {' and '.join(names)}: {', '.join(facts)}"
    return ENGINE("info", summary, "\n".join(lines))


def _speed(graphs: list[Row]) -> str:
    speedups = sorted(graph["speedup"] for graph in graphs if graph["speedup"])
    ends = dict.fromkeys(f"{end:.1f}" for end in speedups[:1] + speedups[-1:])
    return f"{' to '.join(ends)}x as fast as boosted torch" if ends else "speed not measured"


def _parts(parts: list[str]) -> str:
    names = [part or "the whole model" for part in parts]
    more = f" and {len(names) - _NAMED_PARTS} more" * (len(names) > _NAMED_PARTS)
    return ", ".join(names[:_NAMED_PARTS]) + more
