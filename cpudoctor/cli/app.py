"""The commands' arguments. Each imports its work when it runs, which keeps --help quick."""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer
from typer import Argument, Option

from cpudoctor import __version__, console
from cpudoctor.cli.options import (
    AsJson,
    AsMarkdown,
    Boost,
    Command,
    DryRun,
    Fresh,
    Frozen,
    Only,
    PlanFile,
    PythonExe,
    ShellName,
    Skip,
    Strict,
    with_plan_options,
)
from cpudoctor.errors import Failure

if TYPE_CHECKING:
    from cpudoctor.core.plan.planner import Options

app = typer.Typer(
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
_PASSING_ON = {"allow_interspersed_args": False}


@app.callback(invoke_without_command=True)
def _root(
    context: typer.Context,
    version: Annotated[bool, Option("--version", help="Print the version.")] = False,
) -> None:
    """Finds out why PyTorch is slow on a CPU, and writes the fix. Start with: cpudoctor check"""
    if version or context.invoked_subcommand is None:
        console.show((f"cpudoctor {__version__}" if version else context.get_help()) + "\n")
        raise typer.Exit(0 if version else 2)


@app.command()
@with_plan_options
def check(
    options: "Options",
    as_json: AsJson = False,
    markdown: AsMarkdown = False,
    strict: Strict = False,
    only: Only = None,
    skip: Skip = None,
    python: PythonExe = None,
    timeout: Annotated[
        float, Option(metavar="SECONDS", help="How long torch, or a late rank, may take.")
    ] = 30,
    all_ranks: Annotated[
        bool, Option("--all-ranks", help="Under torchrun, srun or mpirun: report on every rank.")
    ] = False,
    sysroot: Annotated[
        Path | None, Option(metavar="DIR", help="Read a recorded /proc and /sys.")
    ] = None,
    saved: Annotated[
        Path | None, Option("--from", metavar="REPORT.json", help="Replay a saved report.")
    ] = None,
    script: Annotated[
        Path | None, Option(metavar="FILE", help="Look for late settings in a .py or .ipynb.")
    ] = None,
    shell: ShellName = None,
    plan: PlanFile = None,
) -> None:
    """Diagnose this machine and Python environment."""
    from cpudoctor.cli import check as command
    from cpudoctor.cli.explain import view

    source = command.Source(python, timeout, sysroot, saved, script, all_ranks)
    raise typer.Exit(
        command.run(source, view(as_json, markdown, only, skip, shell), options, plan, strict)
    )


@app.command()
def compare(
    reports: Annotated[
        list[str], Argument(metavar="REPORT.json...", help="Files, folders or wildcards.")
    ],
    as_json: AsJson = False,
    markdown: AsMarkdown = False,
    strict: Strict = False,
    only: Only = None,
    skip: Skip = None,
) -> None:
    """Say what differs between saved reports, the odd ones first."""
    from cpudoctor.cli.explain import view
    from cpudoctor.compare import command

    raise typer.Exit(command.run(reports, view(as_json, markdown, only, skip), strict))


@app.command()
def explain(
    finding: Annotated[str | None, Argument(metavar="[ID]", help="A finding or a topic.")] = None,
    markdown: Annotated[bool, Option("--markdown", help="Print Markdown.")] = False,
) -> None:
    """Say what a finding means and how to fix it; without ID, list them all."""
    from cpudoctor.cli import explain as command

    command.run(finding, markdown)


@app.command("emit-env")
@with_plan_options
def emit_env(
    options: "Options",
    shell: ShellName = None,
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="FILE", help="Write the script here.")
    ] = None,
    python: PythonExe = None,
    plan: PlanFile = None,
) -> None:
    """Print the plan as a script for your shell."""
    from cpudoctor.emit import command

    command.run(shell, output, python, options, plan)


@app.command("emit-hook")
@with_plan_options
def emit_hook(
    options: "Options",
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="FILE", help="Add the hook to this file.")
    ] = None,
    plan: PlanFile = None,
) -> None:
    """Print a stand-alone usercustomize.py that applies the plan."""
    from cpudoctor.hook import command

    command.emit(output, options, plan)


hook = typer.Typer(help="Apply the plan in every start of a Python.", rich_markup_mode=None)
app.add_typer(hook, name="hook")


@hook.command()
@with_plan_options
def install(
    options: "Options",
    python: PythonExe = None,
    dry_run: DryRun = False,
    plan: PlanFile = None,
) -> None:
    """Put the hook where this Python loads it, and prove that it does."""
    from cpudoctor.hook import command

    raise typer.Exit(command.install(python, dry_run, options, plan))


@hook.command()
def status(python: PythonExe = None) -> None:
    """Say whether the hook is active and, if not, why."""
    from cpudoctor.hook import command

    command.status(python)


@hook.command()
def uninstall(python: PythonExe = None, dry_run: DryRun = False) -> None:
    """Remove the hook, and restore what was there."""
    from cpudoctor.hook import command

    command.uninstall(python, dry_run)


@app.command(context_settings=_PASSING_ON)
@with_plan_options
def run(
    options: "Options",
    words: Command = None,
    boost: Boost = False,
    frozen: Frozen = False,
    as_is: Annotated[bool, Option("--as-is", help="Only watch; apply no plan.")] = False,
    report: Annotated[Path | None, Option(metavar="FILE", help="Save the report as JSON.")] = None,
    plan: PlanFile = None,
) -> None:
    """Run a command under the plan, and report what went wrong inside it."""
    from cpudoctor.run import command

    command.run(words or [], options, plan, _boosts(boost, frozen), as_is, report)


@app.command(context_settings=_PASSING_ON)
@with_plan_options
def profile(
    options: "Options",
    words: Command = None,
    steps: Annotated[
        int | None, Option(min=1, max=10**9, metavar="N", help="End the program after N steps.")
    ] = None,
    report: Annotated[
        list[Path] | None, Option(metavar="FILE.json|FILE.html", help="Save the whole profile.")
    ] = None,
    as_json: AsJson = False,
    fresh: Fresh = False,
    boost: Boost = False,
    frozen: Frozen = False,
    plan: PlanFile = None,
) -> None:
    """Draw the roofline of your own program.

    It runs as it is, unless you give --boost, --plan or one of the plan's options.
    """
    from cpudoctor.profiling import command

    boosts, output = _boosts(boost, frozen), command.Output(report or [], as_json)
    raise typer.Exit(command.run(words or [], options, plan, boosts, steps, fresh, output))


@app.command(context_settings=_PASSING_ON)
@with_plan_options
def tune(
    options: "Options",
    words: Command = None,
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="PLAN.json", help="Write the plan here.")
    ] = None,
    budget: Annotated[float, Option(metavar="SECONDS", help="How long it may take.")] = 180,
    metric: Annotated[
        str | None, Option(metavar="REGEX", help="Read the command's own figure from its output.")
    ] = None,
    higher: Annotated[bool, Option("--higher-is-better", help="The metric is a speed.")] = False,
    bf16: Annotated[bool, Option("--allow-bf16", help="Also try this lower precision.")] = False,
    frozen: Frozen = False,
    as_json: AsJson = False,
    plan: PlanFile = None,
) -> None:
    """Find the fastest plan for a command by running it many times.

    Without a command, it tunes a built-in workload. The plan options that you give stay fixed.
    """
    from cpudoctor.tune import command

    request = command.Request(budget, metric, higher, bf16, output, as_json)
    raise typer.Exit(command.run(words or [], options, plan, _boosts(True, frozen), request))


@app.command()
def roofline(
    peak_tflops: Annotated[float | None, Option(metavar="X", help="Peak in TFLOP/s.")] = None,
    bandwidth_tbps: Annotated[float | None, Option(metavar="X", help="Bandwidth in TB/s.")] = None,
    bandwidth_gbps: Annotated[float | None, Option(metavar="X", help="Bandwidth in GB/s.")] = None,
    m: Annotated[int, Option("--m", min=1, max=10**9, metavar="M", help="Rows.")] = 4096,
    n: Annotated[int, Option("--n", min=1, max=10**9, metavar="N", help="Columns.")] = 4096,
    k: Annotated[int, Option("--k", min=1, max=10**9, metavar="K", help="Inner size.")] = 4096,
    dtype: Annotated[
        str, Option(metavar="float64|float32|float16|bfloat16", help="The element type.")
    ] = "float32",
    fresh: Fresh = False,
    plot: Annotated[Path | None, Option(metavar="FILE.svg|FILE.png", help="Draw it.")] = None,
    python: PythonExe = None,
    as_json: AsJson = False,
) -> None:
    """Say whether common operators are memory-bound or compute-bound.

    A ceiling that is not given is measured on this machine.
    """
    from cpudoctor.roofline import command

    given = command.given_ceilings(peak_tflops, bandwidth_tbps, bandwidth_gbps)
    command.run(given, (m, n, k), dtype, fresh, python, as_json, plot)


def _boosts(boost: bool, frozen: bool) -> tuple[str, ...]:
    if not (boost or frozen):
        return ()  # without loading them, on the way to every launch
    from cpudoctor.inside.boosts.table import chosen

    return chosen(boost, frozen)


def main() -> NoReturn:
    try:
        status = app(prog_name="cpudoctor", standalone_mode=False) or 0
    except Failure as error:
        console.note(f"error: {error}")
        status = error.exit_code
    except (KeyboardInterrupt, typer.Abort):
        status = 130
    except OSError as error:
        # Such as a full disk behind standard output, which must not fail again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        console.note(f"error: {error}")
        status = 1
    except Exception as error:
        # typer's usage errors: their class is click's or its own, depending on the release.
        if not hasattr(error, "format_message"):
            raise
        console.note(f"error: {error.format_message()}")
        status = 2
    sys.exit(status)
