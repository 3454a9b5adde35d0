"""The commands' arguments. Each imports its work when it runs, which keeps --help quick."""

import os
import sys
from pathlib import Path
from typing import Annotated, NoReturn

import typer
from typer import Argument, Option

from cpudoctor import __version__
from cpudoctor.cli import console
from cpudoctor.errors import Failure

app = typer.Typer(
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)


def _one_of(flag: str, words: str, help: str) -> object:
    """A choice that arrives as plain text, in any letter case."""

    def parse(value: str) -> str:
        if value.lower() not in words.split():
            raise typer.BadParameter(f"{value!r} is not one of {', '.join(words.split())}")
        return value.lower()

    return Option(flag, parser=parse, metavar=words.replace(" ", "|"), help=help)


Workload = Annotated[
    str | None, _one_of("--workload", "general lm vision", "The kind of model to plan threads for.")
]
Threads = Annotated[
    int | None, Option(min=1, max=1 << 16, metavar="N", help="Plan this many threads.")
]
Processes = Annotated[
    int | None, Option(min=1, max=1 << 16, metavar="N", help="Divide the CPUs among N processes.")
]
WaitPolicy = Annotated[
    str | None, _one_of("--wait-policy", "active passive", "Whether idle threads spin or sleep.")
]
Allocator = Annotated[
    str | None,
    _one_of(
        "--allocator",
        "auto system glibc tcmalloc jemalloc mimalloc",
        "auto tunes glibc's; system leaves it alone; the last three are preloaded.",
    ),
]
PlanFile = Annotated[
    Path | None, Option("--plan", metavar="PLAN.json", help="Start from a saved plan.")
]
PythonExe = Annotated[
    str | None, Option("--python", metavar="EXE", help="Use this Python, not the doctor's own.")
]
ShellName = Annotated[
    str | None,
    Option("--shell", metavar="sh|fish|csh|powershell|cmd|dotenv", help="Write for this shell."),
]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
DryRun = Annotated[bool, Option("--dry-run", help="Only say what would change.")]
AsMarkdown = Annotated[bool, Option("--markdown", help="Print Markdown for a bug report.")]
Strict = Annotated[bool, Option("--strict", help="Exit with 1 on a warning too.")]
Only = Annotated[list[str] | None, Option(metavar="ID", help="Report only this finding or topic.")]
Skip = Annotated[list[str] | None, Option(metavar="ID", help="Leave out this finding or topic.")]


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
def check(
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
    workload: Workload = None,
    threads: Threads = None,
    processes: Processes = None,
    wait_policy: WaitPolicy = None,
    allocator: Allocator = None,
    plan: PlanFile = None,
) -> None:
    """Diagnose this machine and Python environment."""
    from cpudoctor.cli import check as command
    from cpudoctor.cli.view import View
    from cpudoctor.core.plan import Options

    options = Options(workload, threads, processes, wait_policy, allocator)
    source = command.Source(python, timeout, sysroot, saved, script, all_ranks)
    view = View(as_json, markdown, only or [], skip or [], shell)
    raise typer.Exit(command.run(source, view, options, plan, strict))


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
    from cpudoctor.cli import compare as command
    from cpudoctor.cli.view import View

    raise typer.Exit(command.run(reports, View(as_json, markdown, only or [], skip or []), strict))


@app.command()
def explain(
    finding: Annotated[str | None, Argument(metavar="[ID]", help="A finding or a topic.")] = None,
    markdown: Annotated[bool, Option("--markdown", help="Print Markdown.")] = False,
) -> None:
    """Say what a finding means and how to fix it; without ID, list them all."""
    from cpudoctor.cli import explain as command

    command.run(finding, markdown)


@app.command("emit-env")
def emit_env(
    shell: ShellName = None,
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="FILE", help="Write the script here.")
    ] = None,
    python: PythonExe = None,
    workload: Workload = None,
    threads: Threads = None,
    processes: Processes = None,
    wait_policy: WaitPolicy = None,
    allocator: Allocator = None,
    plan: PlanFile = None,
) -> None:
    """Print the plan as a script for your shell."""
    from cpudoctor.cli import emit_env as command
    from cpudoctor.core.plan import Options

    options = Options(workload, threads, processes, wait_policy, allocator)
    command.run(shell, output, python, options, plan)


@app.command("emit-hook")
def emit_hook(
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="FILE", help="Add the hook to this file.")
    ] = None,
    workload: Workload = None,
    threads: Threads = None,
    processes: Processes = None,
    wait_policy: WaitPolicy = None,
    allocator: Allocator = None,
    plan: PlanFile = None,
) -> None:
    """Print a stand-alone usercustomize.py that applies the plan."""
    from cpudoctor.cli import hook as command
    from cpudoctor.core.plan import Options

    command.emit(output, Options(workload, threads, processes, wait_policy, allocator), plan)


hook = typer.Typer(help="Apply the plan in every start of a Python.", rich_markup_mode=None)
app.add_typer(hook, name="hook")


@hook.command()
def install(
    python: PythonExe = None,
    dry_run: DryRun = False,
    workload: Workload = None,
    threads: Threads = None,
    processes: Processes = None,
    wait_policy: WaitPolicy = None,
    allocator: Allocator = None,
    plan: PlanFile = None,
) -> None:
    """Put the hook where this Python loads it, and prove that it does."""
    from cpudoctor.cli import hook as command
    from cpudoctor.core.plan import Options

    options = Options(workload, threads, processes, wait_policy, allocator)
    raise typer.Exit(command.install(python, dry_run, options, plan))


@hook.command()
def status(python: PythonExe = None) -> None:
    """Say whether the hook is active and, if not, why."""
    from cpudoctor.cli import hook as command

    command.status(python)


@hook.command()
def uninstall(python: PythonExe = None, dry_run: DryRun = False) -> None:
    """Remove the hook, and restore what was there."""
    from cpudoctor.cli import hook as command

    command.uninstall(python, dry_run)


@app.command(context_settings={"allow_interspersed_args": False})
def run(
    words: Annotated[list[str] | None, Argument(metavar="-- COMMAND...")] = None,
    as_is: Annotated[bool, Option("--as-is", help="Only watch; apply no plan.")] = False,
    report: Annotated[Path | None, Option(metavar="FILE", help="Save the report as JSON.")] = None,
    workload: Workload = None,
    threads: Threads = None,
    processes: Processes = None,
    wait_policy: WaitPolicy = None,
    allocator: Allocator = None,
    plan: PlanFile = None,
) -> None:
    """Run a command under the plan, and report what went wrong inside it."""
    from cpudoctor.cli import run as command
    from cpudoctor.core.plan import Options

    options = Options(workload, threads, processes, wait_policy, allocator)
    command.run(words or [], options, plan, as_is, report)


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
    fresh: Annotated[bool, Option("--fresh", help="Measure again.")] = False,
    python: PythonExe = None,
    as_json: AsJson = False,
) -> None:
    """Say whether common operators are memory-bound or compute-bound.

    A ceiling that is not given is measured on this machine.
    """
    from cpudoctor.cli import roofline as command

    given = command.given_ceilings(peak_tflops, bandwidth_tbps, bandwidth_gbps)
    command.run(given, (m, n, k), dtype, fresh, python, as_json)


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
