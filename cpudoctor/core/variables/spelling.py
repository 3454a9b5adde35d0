"""Tells a misspelt variable from another program's variable with a similar name."""

from __future__ import annotations

from .table import DEAD, NAME, VARIABLES

# Real names that lie close to one in the table, but need no check.
_REAL = {
    "OMP_NUM_TEAMS",
    "OMP_NESTED",
    "GOMP_STACKSIZE",
    "MKL_NUM_STRIPES",
    "MKL_VERBOSE_OUTPUT_FILE",
    "OPENBLAS_VERBOSE",
    "NUMEXPR_MAX_THREADS",
}
_TARGETS = [name for name, row in VARIABLES.items() if row.deadlines]
_ALIASES = {
    "OPENMP_NUM_THREADS": "OMP_NUM_THREADS",
    "OMP_THREADS": "OMP_NUM_THREADS",
    "OMP_NTHREADS": "OMP_NUM_THREADS",
    "MKL_THREADS": "MKL_NUM_THREADS",
    "OPEN_BLAS_NUM_THREADS": "OPENBLAS_NUM_THREADS",
    "VECLIB_NUM_THREADS": "VECLIB_MAXIMUM_THREADS",
    "VECLIB_MAX_THREADS": "VECLIB_MAXIMUM_THREADS",
}


def meant(name: str) -> str | None:
    """The variable that `name` misspells, if it does."""
    if name in VARIABLES or name in DEAD or name in _REAL or not NAME.fullmatch(name):
        return None
    upper = name.upper()
    if upper in _ALIASES:
        return _ALIASES[upper]
    family, _, rest = upper.partition("_")
    close = []
    for target in _TARGETS:
        own_family, _, own_rest = target.partition("_")
        if upper.replace("_", "") == target.replace("_", "") or (
            sorted(upper.split("_")) == sorted(target.split("_"))
        ):
            return target
        if family == own_family:
            slips = _distance(rest, own_rest)
            if slips <= (2 if len(own_rest) > 9 else 1):
                close.append((slips, target))
        # One other letter in a short prefix makes another program's name: APP_, ML_, MPI_.
        elif rest == own_rest and (
            sorted(family) == sorted(own_family)
            or (len(own_family) > 5 and _distance(family, own_family) == 1)
        ):
            close.append((1, target))
    return min(close)[1] if close else None


def _distance(a: str, b: str) -> int:
    """Insertions, deletions, replacements and swaps of neighbours, counted up to 3."""
    if abs(len(a) - len(b)) > 2:
        return 3
    rows = [list(range(len(b) + 1))]
    for i, x in enumerate(a, 1):
        row = [i]
        for j, y in enumerate(b, 1):
            best = min(row[-1] + 1, rows[-1][j] + 1, rows[-1][j - 1] + (x != y))
            if i > 1 and j > 1 and (x, a[i - 2]) == (b[j - 2], y):
                best = min(best, rows[-2][j - 2] + 1)
            row.append(best)
        rows.append(row)
    return min(rows[-1][-1], 3)
