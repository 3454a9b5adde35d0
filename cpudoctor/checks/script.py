"""The order of a script's imports and settings."""

from collections.abc import Iterator

from cpudoctor.checks.base import Case, Kind, check, lines
from cpudoctor.core.variables.spelling import meant
from cpudoctor.core.variables.table import DEADLINES, OPERATION, TORCH, VARIABLES
from cpudoctor.core.words import count
from cpudoctor.model.report import Finding
from cpudoctor.model.snapshot import Assignment

ORDER = Kind(
    "script.order",
    "Whether `check --script` could analyse the whole script and the local modules that it "
    "imports.",
    "A module that does not parse, or a name computed at run time, can hide an environment "
    "variable that is set too late.",
    "Fix the file that the finding names, or run cpudoctor on a Python new enough for the "
    "script's syntax.",
)
LATE = Kind(
    "script.late-variable",
    "The script sets an environment variable after the library that reads it has loaded.",
    "Each library reads its variables only once, so the assignment has no effect in this process. "
    "Child processes started afterwards do see it.",
    "Move the line above the import, or set the variable in the shell. LD_PRELOAD and the "
    "allocator's variables work only from the shell.",
)
MISSPELT = Kind(
    "script.misspelt-variable",
    "The script sets an environment variable whose name looks like a misspelling of a known one.",
    "No library reads the misspelt name, so the setting has no effect.",
    "Correct the name.",
)


@check(ORDER)
def order(case: Case) -> Iterator[Finding]:
    script = case.snapshot.script
    if script is None:
        return
    findings = []
    for assignment in script.assignments:
        name, at = assignment.name, assignment.place.at
        if target := meant(name):
            summary = f"{at} sets {name}, which looks like a misspelling of {target}"
            findings.append(MISSPELT("warn", summary, fix=f"at {at}, write {target}"))
        elif assignment.missed:
            findings.append(_late(assignment))
    yield from findings
    if script.unread:
        yield ORDER(
            "unknown", f"part of {script.path} could not be followed", lines(*script.unread)
        )
    elif not findings:
        where = f" in {count(script.files, 'file')}" if script.files else ""
        yield ORDER("ok", f"no variable is set too late{where}")


def _late(assignment: Assignment) -> Finding:
    name, place, first = assignment.name, assignment.place, assignment.missed[0]
    last = assignment.missed[-1]
    if first.place is None or last.place is None:
        when = f"it is read when {DEADLINES[first.deadline]}"
        evidence = [f"{VARIABLES[name].reader} has read it before the script's first line runs"]
        fix = f"set {name} in the shell that starts Python"
    else:
        when = f"after {DEADLINES[last.deadline]} at {last.place.at}"
        evidence = [
            f"{missed.place.at} "
            + ("runs an operation" if missed.deadline == OPERATION else "imports ")
            + (f"{missed.by}, which imports " if missed.by else "")
            + ("" if missed.deadline == OPERATION else missed.deadline)
            + (f" (reached from {missed.place.through})" if missed.place.through else "")
            for missed in {m.place: m for m in assignment.missed}.values()
            if missed.place
        ]
        if TORCH in VARIABLES[name].deadlines and last.deadline != TORCH:
            evidence.append("that is too late for numpy's BLAS, though still in time for torch")
        fix = f"move the assignment at {place.at} above {first.place.through or first.place.at}"
    return LATE(
        "info" if assignment.inherited else "warn",
        f"{name} is set too late at {place.at}: {when}",
        lines(
            *evidence,
            place.through and f"the assignment is reached from {place.through}",
            assignment.inherited and "only the processes that the script starts later see it",
        ),
        fix,
    )
