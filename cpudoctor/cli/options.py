"""The options that several commands share."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option


def _one_of(flag: str, words: str, help: str) -> object:
    """A choice that arrives as plain text, in any letter case."""

    def parse(value: str) -> str:
        if value.lower() not in words.split():
            raise typer.BadParameter(f"{value!r} is not one of {', '.join(words.split())}")
        return value.lower()

    return Option(flag, parser=parse, metavar=words.replace(" ", "|"), help=help)


_PLAN_OPTIONS = {
    "workload": Annotated[
        str | None,
        _one_of("--workload", "general lm vision", "The kind of model to plan threads for."),
    ],
    "threads": Annotated[
        int | None, Option(min=1, max=1 << 16, metavar="N", help="Plan this many threads.")
    ],
    "processes": Annotated[
        int | None,
        Option(min=1, max=1 << 16, metavar="N", help="Divide the CPUs among N processes."),
    ],
    "wait_policy": Annotated[
        str | None,
        _one_of("--wait-policy", "active passive", "Whether idle threads spin or sleep."),
    ],
    "allocator": Annotated[
        str | None,
        _one_of(
            "--allocator",
            "auto system glibc tcmalloc jemalloc mimalloc",
            "auto tunes glibc's; system leaves it alone; the last three are preloaded.",
        ),
    ],
}


def with_plan_options(command: Callable[..., None]) -> Callable[..., None]:
    """Shows typer the planner's options in place of the command's first parameter, `options`."""

    @functools.wraps(command)
    def wrapper(**given: Any) -> None:
        from cpudoctor.core.plan.planner import Options

        command(Options(**{name: given.pop(name) for name in _PLAN_OPTIONS}), **given)

    _, *own = inspect.signature(command).parameters.values()
    shared = [
        inspect.Parameter(name, own[0].kind, default=None, annotation=annotation)
        for name, annotation in _PLAN_OPTIONS.items()
    ]
    wrapper.__signature__ = inspect.Signature([*own, *shared])  # type: ignore[attr-defined]
    wrapper.__annotations__ = {row.name: row.annotation for row in (*own, *shared)}
    return wrapper


Command = Annotated[list[str] | None, Argument(metavar="-- COMMAND...")]
PlanFile = Annotated[
    Path | None, Option("--plan", metavar="PLAN.json", help="Start from a saved plan.")
]
Boost = Annotated[bool, Option("--boost", help="Also make the program itself faster.")]
Frozen = Annotated[
    bool, Option("--frozen-weights", help="Your word that weights stay as loaded: more boosts.")
]
Fresh = Annotated[bool, Option("--fresh", help="Measure the ceilings again.")]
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
