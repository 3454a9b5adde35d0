"""A captured call as data, and that data bound to a model.

A graph runs through this in the process that has traced it, as it does in later ones. So a stored
graph has the very guards of a fresh one. Binding also compares all that Dynamo takes on trust: the
sources, and the functions and classes as they are at this moment.
"""

from __future__ import annotations

import builtins
import copy
import json
import sys
import types
from typing import Any, Callable, Dict, Iterable

import torch

from .....core.cache import digest
from .....core.failures import reraise_foreign, suppress_ours
from ....stack import is_ours
from ....tap.torch_compat import private
from ...definitions import Definitions, kept
from . import guards, portable
from .portable import NotPortable, fingerprint

# No graph suits the call, and nothing has been run.
MISSED = object()
NEEDS = (
    *("build_guards", "add_guard", "guards_by_id", "concrete_size", "folded_functions"),
    *("tensor_guards", "tensor_keys", "global_state_guard", "function_mode_count"),
)
Frame = Dict[str, Any]
_GRAPH = "__compiled_fn"


def own_globals() -> dict[str, Any]:
    """Those of the function that Dynamo is given."""
    return {
        "__name__": __name__,
        "__builtins__": vars(builtins),
        "call": private.call_impl,
        "compiling": private.is_dynamo_compiling,
        "MISSED": MISSED,
    }


class Recorder:
    """Hears of what Dynamo looks at and guards in one trace."""

    def __init__(self, call: Iterable[Any], globals_: dict[str, Any]) -> None:
        self._globals, self._state = globals_, _state()
        self.guards = guards.Guards(guards.scope(call, globals_))
        # Each function, class and module, with a source that leads to it.
        self.seen: dict[int, Any] = {}
        self._sources: dict[int, Any] = {}

    def look(self, source: Any, value: Any) -> None:
        one = kept(value)
        if type(one) is types.ModuleType:
            # Its guards read the first module that Dynamo has known by that name.
            one = self._globals.get(getattr(source, "global_name", ""), one)
        self.seen[id(one)] = one
        self._sources.setdefault(id(one), source)
        self.guards.look(source, value)

    def frame(self, output: Any, bytecode: types.CodeType, traced: list[Any]) -> Frame:
        seen, scope = self.seen, self._globals
        if private.function_mode_count():
            raise NotPortable("a torch function mode is active")
        if any(map(private.is_marked_constant, seen.values())):
            raise NotPortable("it calls a function that is marked as having a constant result")
        folded = [self._sources[at] for at, one in seen.items() if _is_setting(one)]
        written = self.guards.written(output, folded)
        names = {*written.pop("globals"), *bytecode.co_names}.intersection(scope)
        graphs = [name for name in names if name.startswith(_GRAPH)]
        if len(graphs) != 1:
            raise NotPortable("it has no operator")
        files = {code.co_filename for code in traced if not is_ours(code.co_filename)}
        loaded = ((name, m) for name, m in list(sys.modules.items()) if type(m) is types.ModuleType)
        counts_threads = any("get_num_threads" in code.co_names for code in traced)
        return {
            **written,
            "code": portable.packed([written["code"], portable.without_objects(bytecode), traced]),
            "graph": graphs[0],
            "globals": {
                name: portable.reference(scope[name])
                for name in names.difference(graphs, own_globals())
            },
            "state": {**self._state, **({} if counts_threads else {"num_threads": None})},
            "seen": [source.name for source in self._sources.values()],
            "definitions": _digest(Definitions(seen.values(), traced)),
            "sources": portable.source_digests(
                name for name, module in loaded if vars(module).get("__file__") in files
            ),
        }


def is_outdated(frame: Frame) -> bool:
    return bool(portable.source_digests(frame["sources"]) != frame["sources"])


def bind(
    frame: Frame, call: tuple[Any, Any, Any], graph: Callable[..., Any]
) -> tuple[Callable[..., Any], Definitions] | None:
    """A function that makes such calls through `graph`, or gives MISSED; and the definitions to
    watch. None if the frame is not for this call."""
    try:
        return _bind(frame, call, graph)
    except Exception as error:  # a source that leads nowhere in this call, or through its code
        reraise_foreign(error)
        return None


def _bind(
    frame: Frame, call: tuple[Any, Any, Any], graph: Callable[..., Any]
) -> tuple[Callable[..., Any], Definitions] | None:
    state = _state()
    if any(known not in (None, state[name]) for name, known in frame["state"].items()):
        return None
    scope = {name: portable.resolve(found) for name, found in frame["globals"].items()}
    scope.update(own_globals(), **{frame["graph"]: graph})
    names = guards.scope(call, scope)
    identities = []
    for name, source, known, by_identity in frame["constants"]:
        value = eval(source, names)
        if fingerprint(value) != known:
            return None
        names[name] = value if by_identity else copy.deepcopy(value)
        identities += [id(value)] * by_identity
    tensors = eval(f"[{', '.join(source for source, _ in frame['tensors'])}]", names)
    facts = [known for _, known in frame["tensors"]]
    if [guards.tensor_facts(one, *known[:2]) for one, known in zip(tensors, facts)] != facts:
        return None
    sizes, strides = ([known[part] for known in facts] for part in (0, 1))
    checker = private.tensor_guards(
        *tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides
    )
    names["tensors"] = checker.check
    source, bytecode, traced = portable.unpacked(frame["code"])
    exec(source, names)
    guard = names.pop("guard")
    if len(set(identities)) < len(identities) or not guard(names["L"]) or is_outdated(frame):
        return None
    definitions = Definitions(map(kept, eval(f"[{', '.join(frame['seen'])}]", names)), traced)
    del names["L"]  # it holds the model
    if _digest(definitions) != frame["definitions"]:
        return None
    function = types.FunctionType(portable.with_objects(*bytecode), scope)
    is_same, modes = private.global_state_guard().check, private.function_mode_count

    def enter(model: Any, arguments: Any, keywords: Any) -> Any:
        try:
            given = {"model": model, "arguments": arguments, "keywords": keywords}
            suits = is_same() and not modes() and guard(given)
        except Exception as error:
            reraise_foreign(error)
            return MISSED
        return function(model, arguments, keywords) if suits else MISSED

    return enter, definitions


def _state() -> dict[str, Any]:
    settings = json.loads(private.global_state_guard().__getstate__())
    return {**settings, "inference_mode": torch.is_inference_mode_enabled()}


def _digest(definitions: Definitions) -> str:
    rows = {fingerprint(row, is_strict=False) for row in definitions.rows()}
    return digest(sorted(rows))


def _is_setting(function: Any) -> bool:
    """Whether it is a function such as `get_rank`, whose result is not the same in each process."""
    if any(function is one for one in private.folded_functions):
        with suppress_ours(Exception):
            function()
            return True
    return False
