"""What earlier processes have left of a model: its graphs, and its time in torch.

The keys are known before any tracing. They only find a graph: its guards say whether it holds.
"""

from __future__ import annotations

import atexit
import functools
import hashlib
import os
import sys
from importlib.util import MAGIC_NUMBER
from pathlib import Path
from typing import Any, Dict

import torch

from ....core.cache import Cache, digest
from .. import definitions
from .frames.frame import is_outdated
from .kinds import Kind

# The keys `frame` and `graph`, and `key` for its verdicts.
Record = Dict[str, Any]
_GRAPHS = Cache("graphs", version=1, holds_code=True)
_MAX_GRAPHS = 4
_TIMES, _TIMES_LAST = Cache("model-times", version=1), 30 * 24 * 3600
# A run with less time in the model would not even gain from a stored graph.
_WARM_START_SECONDS = 2.0
# In place of the time, from a capture until a later run has loaded its graph and its verdict. If
# that never happens, the time of further runs must not lead to further captures.
_SPENT = "spent"


class Stored:
    def __init__(self, module: torch.nn.Module, part: str) -> None:
        kind = type(module)
        weights = [(name, *w.shape, str(w.dtype)) for name, w in module.named_parameters()]
        self._model = digest([kind.__module__, kind.__qualname__, part, weights])

    def look_up(self, kind: Kind) -> list[Record]:
        if kind.stored is None:
            key = self._command_key(kind)
            earlier = _TIMES.load(key, _TIMES_LAST) or 0
            if earlier != _SPENT:
                kind.earlier, _unspent()[key] = earlier, kind
            kind.stored = self._load(kind)
            kind.usual, _measured()[key] = _TIMES.load([key, "last run"], _TIMES_LAST), kind
        return kind.stored

    def add(self, kind: Kind, record: Record) -> str:
        """Gives the reason if it could not be stored."""
        others = [other for other in self._load(kind) if not is_outdated(other["frame"])]
        records = [{**record, "release": _release()}, *others]
        if _GRAPHS.store(self._key(kind), records[:_MAX_GRAPHS]):
            return ""
        folder = _GRAPHS.open_folder()
        return f"other users could write to {folder}" if folder else "the cache cannot be written"

    def has_parts(self) -> bool:
        """Whether the model could not be captured whole, so that its parts may have graphs."""
        return bool(_TIMES.load([self._model, "in parts"]))

    def note_parts(self) -> None:
        _TIMES.store([self._model, "in parts"], True)

    def spend_time(self, kind: Kind) -> None:
        kind.earlier, key = 0, self._command_key(kind)
        _unspent().pop(key, None)
        _TIMES.store(key, _SPENT)

    def count_time_anew(self, kind: Kind) -> None:
        kind.earlier, key = 0, self._command_key(kind)
        if _TIMES.load(key):
            _TIMES.store(key, 0)

    def _load(self, kind: Kind) -> list[Record]:
        records = _GRAPHS.load(self._key(kind)) or ()
        return [record for record in records if record["release"] == _release()]

    def _key(self, kind: Kind) -> str:
        return digest([self._model, str(kind.key), MAGIC_NUMBER.hex(), str(torch.__version__)])

    def _command_key(self, kind: Kind) -> str:
        script = next(iter(getattr(sys, "argv", ())), "")
        return digest([self._key(kind), os.path.abspath(script)])


@functools.lru_cache(maxsize=None)
def _unspent() -> dict[str, Kind]:
    """The kinds of call whose time is added to the command's at exit."""
    kinds: dict[str, Kind] = {}

    def store() -> None:
        for key, kind in list(kinds.items()):
            if kind.seconds > _WARM_START_SECONDS:
                _TIMES.store(key, kind.earlier + kind.seconds - _WARM_START_SECONDS)

    atexit.register(store)
    return kinds


@functools.lru_cache(maxsize=None)
def _measured() -> dict[str, Kind]:
    """The kinds of call whose time is stored at exit, as what to expect of the next run."""
    kinds: dict[str, Kind] = {}

    def store() -> None:
        for key, kind in list(kinds.items()):
            _TIMES.store([key, "last run"], kind.total)

    atexit.register(store)
    return kinds


@functools.lru_cache(maxsize=None)
def _release() -> str:
    """A digest of the code that captures and lowers."""
    whole = hashlib.sha256()
    for path in [*sorted(Path(__file__).parent.rglob("*.py")), Path(definitions.__file__)]:
        whole.update(path.read_bytes())
    return whole.hexdigest()
