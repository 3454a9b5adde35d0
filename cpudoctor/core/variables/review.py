"""Reviews the variables. `check` reports the complaints, and the planner acts on them."""

from __future__ import annotations

from dataclasses import replace
from typing import Mapping

from . import rules_isa, rules_runtime, rules_text, rules_threads
from .setting import Complaint, Setting
from .spelling import meant
from .table import DEAD, VARIABLES

# A variable draws one complaint at most: the first in this order.
_RULES = (
    rules_text.misspelt,
    rules_text.misspelt_platform,
    rules_text.dead,
    rules_runtime.hides_fault,
    rules_runtime.preloads,
    rules_runtime.without_reader,
    rules_text.malformed,
    rules_threads.conflicts,
    rules_threads.other_pools,
    rules_threads.binding,
    rules_runtime.threading_layer,
    rules_runtime.debugging,
    rules_isa.overstated,
    rules_isa.capped,
    rules_isa.half_precision,
)


def review(setting: Setting) -> list[Complaint]:
    complaints, seen = [], set()
    for rule in _RULES:
        for complaint in rule(setting):
            subject = next(iter(complaint.changes))
            if subject not in seen:
                seen.add(subject)
                complaints.append(complaint)
    return complaints


def settle(setting: Setting) -> dict[str, tuple[str | None, str]]:
    """The changes after which no complaint remains, each with its reason.

    It takes several rounds, since a corrected name or value can draw a complaint of its own.
    """
    env = dict(setting.env)
    changes: dict[str, tuple[str | None, str]] = {}
    for _ in range(len(_RULES)):
        complaints = review(replace(setting, env=env))
        if not complaints:
            break
        for complaint in complaints:
            for name, value in complaint.changes.items():
                changes[name] = (value, complaint.reason)
                if value is None:
                    env.pop(name, None)
                else:
                    env[name] = value
    return {name: new for name, new in changes.items() if new[0] != setting.env.get(name)}


def relevant(environ: Mapping[str, str]) -> dict[str, str]:
    """The variables that matter. No other is looked at, or written into a report."""
    return {
        name: value
        for name, value in sorted(environ.items())
        if name in VARIABLES or name in DEAD or meant(name)
    }


def depends_on_torch(env: Mapping[str, str]) -> bool:
    """Whether probing torch could change the review. It takes seconds, so planning asks first."""
    for name in env:
        row = VARIABLES.get(meant(name) or name)
        if row and (row.reader in rules_runtime.LIBRARIES or row.name in _NEED_TORCH):
            return True
    # Only some OpenMP runtimes allow a line end after a count.
    return any(end in env.get("OMP_NUM_THREADS", "") for end in "\r\n")


_NEED_TORCH = {
    "LD_PRELOAD",
    "DYLD_INSERT_LIBRARIES",
    "MKL_THREADING_LAYER",
    "ACCELERATE_MIXED_PRECISION",
}
