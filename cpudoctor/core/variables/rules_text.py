"""Rules about the spelling of names and values."""

from __future__ import annotations

from typing import Iterator

from .setting import Complaint, Setting
from .spelling import meant
from .table import DEAD, VARIABLES, repaired
from .threads import COUNT_VARIABLES
from .vendors import ADAPTERS, adapter_for

_CONSEQUENCES = {
    "MKL_NUM_THREADS": "it takes any other text for 1, and a torch built with MKL follows it",
    "MKL_DYNAMIC": "it takes any other text for TRUE",
}


def misspelt(setting: Setting) -> Iterator[Complaint]:
    for name, value in setting.env.items():
        target = meant(name)
        if target:
            changes: dict[str, str | None] = {name: None}
            # The planner picks counts itself, and a library is loaded only where it is asked for.
            if target not in (*setting.env, *COUNT_VARIABLES) and "loader" not in (
                VARIABLES[target].reader
            ):
                changes[target] = value
            yield Complaint(
                "env.misspelt",
                "warn",
                f"{name} looks like a misspelling of {target}",
                f"{VARIABLES[target].reader} does not read {setting.show(name)}",
                changes,
                f"{name} is a misspelling of {target}",
            )


def misspelt_platform(setting: Setting) -> Iterator[Complaint]:
    value = setting.env.get("PLATFORM_ENV")
    if value and not adapter_for(value):
        import difflib

        known = [adapter.platform for adapter in ADAPTERS]
        for close in difflib.get_close_matches(value.upper()[:40], known, 1, 0.7):
            yield Complaint(
                "env.misspelt",
                "warn",
                f"{setting.show('PLATFORM_ENV')} looks like a misspelling of {close}",
                "the known platforms are " + ", ".join(known),
                {"PLATFORM_ENV": close},
                "the platform was misspelt",
            )


def dead(setting: Setting) -> Iterator[Complaint]:
    for name in setting.env:
        if name in DEAD:
            summary = f"{setting.show(name)} has no effect on torch"
            yield Complaint("env.inert", "info", summary, DEAD[name], {name: None}, DEAD[name])


def malformed(setting: Setting) -> Iterator[Complaint]:
    for name, value in setting.env.items():
        row = VARIABLES.get(name)
        if row is None:
            continue
        if not row.accepts(value):
            consequence = _CONSEQUENCES.get(name, "the setting does not act as written")
            evidence = f"{row.reader} expects {row.expects}; {consequence}"
        elif name == "OMP_NUM_THREADS" and value.strip(" \t") != value.strip():
            runtime = setting.runtime
            if not {runtime.aborted_by, *(runtime.loaded or ())} & {"libomp", "libiomp5"}:
                continue
            evidence = "libgomp allows a line end there, but LLVM's and Intel's runtimes do not"
        else:
            continue
        if "\r" in value:
            evidence += "\na carriage return comes from a file saved with Windows line ends"
        yield Complaint(
            "env.malformed",
            "warn",
            f"{row.reader} misreads {setting.show(name)}",
            evidence,
            {name: None if name in COUNT_VARIABLES else repaired(name, value)},
            f"{row.reader} misread the old value",
        )
