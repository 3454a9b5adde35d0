"""What a rule about variables looks at, and what it answers."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Mapping

from ..machine.topology import Machine
from ..words import shown


@dataclass(frozen=True)
class Runtime:
    """What a process holds once it has imported torch. The defaults mean "not probed"."""

    # Names from vendors.NATIVE; None if torch did not load.
    loaded: frozenset[str] | None = None
    # libmkl_rt, the only form of MKL that chooses its threading layer at run time.
    mkl_rt: bool | None = None
    gpu: bool | None = None
    # An OpenMP runtime that ended the process before torch had loaded.
    aborted_by: str | None = None
    failed_preloads: tuple[str, ...] = ()


@dataclass(frozen=True)
class Setting:
    machine: Machine
    env: Mapping[str, str]
    runtime: Runtime = Runtime()
    processes: int = 1
    # The file of each allocator that is installed.
    allocators: Mapping[str, str] = field(default_factory=dict)

    def show(self, name: str) -> str:
        return f"{name}={shown(self.env[name])}"

    def word(self, name: str) -> str:
        return self.env.get(name, "").strip().lower()

    def lacks(self, *libraries: str) -> bool:
        """Known to have none of these loaded."""
        return self.runtime.loaded is not None and self.runtime.loaded.isdisjoint(libraries)


@dataclass(frozen=True)
class Complaint:
    id: str
    status: str
    summary: str
    evidence: str
    # What ends the complaint: a new value, or None to unset.
    changes: Mapping[str, str | None]
    # For the comment in a script; it holds none of the user's text.
    reason: str
