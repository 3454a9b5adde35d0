"""The `tune` command: checks the request, runs the search, and saves the plan."""

import contextlib
import itertools
import math
import os
import re
import shutil
import signal
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from cpudoctor import console
from cpudoctor.core.machine.host import Host
from cpudoctor.core.plan import allocator
from cpudoctor.core.plan.inference import BF16, TOLERANCES
from cpudoctor.core.plan.planner import Options, Plan, PlanError, tuned_on
from cpudoctor.core.words import duration
from cpudoctor.errors import BadInput, Failure
from cpudoctor.files import write_atomically
from cpudoctor.launch import plans
from cpudoctor.launch.command import cannot_run
from cpudoctor.launch.engines import require_engine
from cpudoctor.launch.environment import Boosts
from cpudoctor.launch.inbox import open_inbox
from cpudoctor.launch.undo.session import NoUndo, undoing
from cpudoctor.model.documents import dumps
from cpudoctor.probes.collect import survey
from cpudoctor.probes.shell import users_shell
from cpudoctor.tune import text as render
from cpudoctor.tune.candidates import Change, Space
from cpudoctor.tune.history import History
from cpudoctor.tune.runner import Metric, Runner
from cpudoctor.tune.search import BASELINE_LABEL, Search, baseline_failure
from cpudoctor.tune.trial import BASELINE, OUT_OF_TIME, CannotReplay, Trial
from cpudoctor.tune.workers import WorkerPool, can_replay

_MAX_BUDGET, _MAX_COPIES = 86_400, 256
# To load a stored graph, and to compare its results with torch's.
_PROBATION_SECONDS = 15


@dataclass(frozen=True)
class Request:
    budget: float
    metric: str | None
    higher_is_better: bool
    output: Path | None
    json: bool
    undo: bool = True


def run(
    command: list[str],
    options: Options,
    plan: Path | None,
    boosts: Boosts,
    request: Request,
) -> int:
    metric, output = _validate(command, options, request), request.output or _unused_name()
    console.require_writable(output)
    space = _space(options, plan, boosts)
    builtin = Path(__file__).with_name("workloads") / "builtin.py"
    warning, is_users = _warning(command, options, request, metric), bool(command)
    command = command or [sys.executable, str(builtin), options.workload or "general"]
    if space.inference.engine:
        require_engine(space.inference.engine, command)
    console.note(warning)
    interrupted = False
    with contextlib.ExitStack() as stack:
        stack.enter_context(_signals_interrupt())
        undo = stack.enter_context(undoing(request.undo)) if is_users else NoUndo()
        show = stack.enter_context(_progress(request.budget))
        runner = Runner(command, space, metric, request.budget, show, undo)
        histories: list[History] = []
        try:
            _search(runner, space, histories)
        except KeyboardInterrupt:
            interrupted = True
        except OSError as error:
            raise BadInput(cannot_run(command, error)) from error
        except Failure as error:
            if not histories:
                raise
            console.note(f"stopped early: {error}")
    if not histories:
        if interrupted:
            return 130
        raise Failure(
            f"the first trial did not finish within {duration(request.budget)}; "
            "give a larger --budget, or a shorter command"
        )
    history = histories[-1]
    origin = tuned_on(space.snapshot.machine, history.first.torch)
    best = replace(space.plan(history.winner), tuned_on=origin)
    document = dumps(render.document(history, best, runner.measures, interrupted))
    try:
        write_atomically(output, document.encode())
    finally:
        console.show(document if request.json else render.render(history, best, runner.measures))
    use = users_shell(Host())[0].command("cpudoctor", "run", "--plan", str(output))
    advice = f"Use it with: {use} -- COMMAND"
    if history.winner.is_baseline and not space.max_memory:
        advice = "It holds only the measurements: run the command as before"
    console.note(f"wrote {output}. {advice}")
    return 130 if interrupted else 0


def _search(runner: Runner, space: Space, histories: list[History]) -> None:
    """Searches by replays if the command allows them, else by runs. The last of the `histories`
    is the one that counts, whenever this is interrupted."""
    first = runner.measure(BASELINE, BASELINE_LABEL, math.inf)
    if first.failure == OUT_OF_TIME:
        return
    if first.failure:
        raise baseline_failure(first)
    histories.append(History(first, replays=False))
    stepped = runner.measures == "steps"

    def propose(best: Trial) -> list[Change]:
        return space.changes(first, best, stepped)

    choices = space.start, space.boosted(), space.allowed() if first.torch else [], propose
    if stepped and can_replay(first):
        is_lossy = space.inference.engine and space.inference.precision in TOLERANCES
        kept = min(first.seconds + _PROBATION_SECONDS, runner.time_left() / 4) if is_lossy else 0
        try:
            with open_inbox() as shared, contextlib.ExitStack() as stack:
                workers = WorkerPool(runner, space, first, shared.folder)
                stack.callback(workers.keep_only, [])
                histories.append(History(first, replays=True))
                Search(workers, histories[-1], lambda: runner.time_left() - kept).run(*choices)
            if is_lossy and histories[-1].winner.inference.engine:
                runner.end_probation(histories[-1].winner)
            return
        except CannotReplay as reason:
            del histories[1:]
            console.note(f"going on with one process at a time: {reason}")
    Search(runner, histories[-1], runner.time_left).run(*choices)


def _validate(command: list[str], options: Options, request: Request) -> Metric | None:
    if not 1 <= request.budget <= _MAX_BUDGET:
        raise BadInput(f"--budget must be from 1 to {_MAX_BUDGET} seconds")
    if (options.processes or 1) > _MAX_COPIES:
        raise BadInput(f"--processes: tune runs at most {_MAX_COPIES} copies")
    if command and not shutil.which(command[0]):
        raise BadInput(cannot_run(command, OSError(0, "no such program")))
    if request.metric is None:
        if request.higher_is_better:
            raise BadInput("--higher-is-better needs --metric")
        return None
    if not command:
        raise BadInput("--metric needs a command that prints the number to optimize")
    try:
        return Metric(re.compile(request.metric, re.MULTILINE), request.higher_is_better)
    except (re.error, OverflowError, RecursionError) as error:
        raise BadInput(f"--metric: not a regular expression: {error}") from error


def _unused_name() -> Path:
    names = (Path(f"cpudoctor-plan{f'-{n}' * (n > 1)}.json") for n in itertools.count(1))
    return next(name for name in names if not os.path.lexists(name))


def _space(options: Options, plan: Path | None, boosts: Boosts) -> Space:
    host = Host()
    snapshot = plans.with_options(survey(host), options, plans.plan_file(plan))
    libraries = allocator.find_libraries(host, snapshot.machine.arch, sys.prefix)
    compiler = any(map(shutil.which, (os.environ.get("CXX") or "g++", "clang++", "cl")))
    inference = boosts.inference_over(snapshot.plan_file)
    # The boosts are tried with or without --boost.
    names, saved = boosts._replace(boost=True).names, snapshot.plan_file or Plan()
    limit = boosts.max_memory or saved.max_memory
    space = Space(snapshot, libraries, names, inference, compiler, limit)
    try:
        space.plan(space.start)
    except PlanError as error:
        raise Failure(str(error)) from error
    if inference.precision == BF16 and not snapshot.machine.isa.get("bf16"):
        console.note("this CPU has no bfloat16 instructions, so allowing bf16 has no effect")
    return space


def _warning(command: list[str], options: Options, request: Request, metric: Metric | None) -> str:
    copies = f", {options.processes} copies at once" if (options.processes or 1) > 1 else ""
    often = f"will run many times{copies}, for up to {duration(request.budget)} in total"
    if not command:
        return f"the built-in workload {often}"
    ending = "runs to completion" if metric else "is killed once its steps have been timed"
    return f"the command {often}. Each trial {ending}"


@contextlib.contextmanager
def _signals_interrupt() -> Iterator[None]:
    """The first signal is a Ctrl-C. A second must not cut the cleaning up short."""
    names = ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK")
    numbers = [getattr(signal, name) for name in names if hasattr(signal, name)]
    before = {number: signal.getsignal(number) for number in numbers}

    def interrupt(*_: object) -> None:
        for number in numbers:
            signal.signal(number, signal.SIG_IGN)
        raise KeyboardInterrupt

    for number in numbers:
        if before[number] != signal.SIG_IGN or number == signal.SIGINT:
            signal.signal(number, interrupt)
    try:
        yield
    finally:
        for number in numbers:
            if signal.getsignal(number) is interrupt:
                signal.signal(number, before[number])


@contextlib.contextmanager
def _progress(budget: float) -> Iterator[Callable[[str, float], None]]:
    """A bar on a terminal, and a line for each change of trial elsewhere."""
    if sys.stderr is None or not sys.stderr.isatty():
        said = [""]

        def say(label: str, seconds: float) -> None:
            if label != said[0]:
                said[0] = label
                console.note(f"{seconds:3.0f} of {budget:.0f} s: {render.describe(label)}")

        yield say
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

    text = TextColumn(
        "{task.completed:.0f} of {task.total:.0f} s: {task.description}", markup=False
    )
    # It redraws only when told, since a thread of its own would disturb the trials.
    with Progress(
        BarColumn(), text, console=Console(stderr=True), transient=True, auto_refresh=False
    ) as bar:
        task = bar.add_task("", total=budget)
        yield lambda label, seconds: bar.update(
            task, completed=seconds, description=render.describe(label), refresh=True
        )
