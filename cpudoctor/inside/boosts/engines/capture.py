"""Has Dynamo capture a module's whole call as one guarded graph, when asked and at no other time.

The bytecode that Dynamo writes calls the graph first and makes the call's side effects afterwards.
So an exception from the graph leaves no trace, and the call can be made again in plain torch.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import random
import re
import sys
import threading
import types
import warnings
import weakref
from typing import Any, Callable, Iterator, Sequence

import torch

from ....core.failures import reraise_foreign, swallow
from ...stack import is_users_file
from ...tap.calls import is_stock_call, tap
from ...tap.torch_compat import private
from ..definitions import Definitions, Unguarded, require_uncached
from ..interrupts import interrupts
from ..tracing import patched, sparing_other_threads
from .frames.frame import MISSED, NEEDS, Frame, Recorder, bind, own_globals
from .frames.portable import NotPortable
from .lowering.program import Unsupported

_LOGGERS = (
    "torch._dynamo",
    "torch._inductor",
    "torch._subclasses",
    "torch.fx",
    "torch.utils._sympy",
)
# While Dynamo holds the GIL, another thread waits this long for it after each operator.
_SWITCH_SECONDS = 1e-4
_TORCHS_WARNINGS = ("ignore", None, Warning, re.compile(r"torch\b"), 0)
_METHODS = (types.MethodType, types.BuiltinMethodType)
_DRAWS = "it draws random numbers"


class Fallback(Exception):
    """The graph leaves this call to plain torch."""


class Changed(Fallback):
    """The model's weights or code are no longer those of the graph."""


class _WouldDraw(BaseException):
    """Stops a capture that would draw a random number. It is no Exception, which Dynamo would
    catch."""


class MustWait(Exception):
    """The graph can be captured only while its call waits."""


class _Traced(BaseException):
    """Stops Dynamo before it makes the call, which the program has made itself by now."""


class Entry:
    """The way into one graph. `enter` makes a call, or gives MISSED."""

    def __init__(self) -> None:
        self.enter: Callable[..., Any] = lambda *_: MISSED
        # Runs the graph. Until it is set, a call only shows the graph's inputs.
        self.tuner: Any = None
        self.definitions: Definitions | None = None
        # Or why it cannot be stored.
        self.frame: Frame | str = "this torch cannot store graphs"
        # Weakly, since Dynamo keeps this function for good.
        this = weakref.ref(self)

        def graph(*inputs: Any) -> Any:
            entry = this()
            if not (entry and entry.tuner and entry.definitions):
                raise Fallback(inputs)
            if not entry.definitions.are_unchanged():
                raise Changed
            return entry.tuner(inputs)

        self.graph = graph

    def bind(self, frame: Frame, call: tuple[Any, Any, Any]) -> bool:
        bound = bind(frame, call, self.graph)
        if bound:
            self.enter, self.definitions = bound
        return bool(bound)

    def inputs(self, call: tuple[Any, Any, Any]) -> Sequence[Any]:
        try:
            self.enter(*call)
        except Fallback as fallback:
            return list(fallback.args[0])
        raise Fallback  # another thread has changed the model

    def require_frame(self) -> Frame:
        frame, self.frame = self.frame, {}
        if isinstance(frame, str):
            raise NotPortable(frame)
        return frame


def _run(model: Any, arguments: Any, keywords: Any) -> Any:
    """It gets globals of its own, which have these names."""
    return call(model, *arguments, **keywords) if compiling() else MISSED  # type: ignore[name-defined] # noqa: F821


def trace(
    name: str,
    accept: Callable[[Any, list[Any]], None],
    dynamic: bool,
    call: tuple[Any, Any, Any],
    is_awaited: bool,
) -> tuple[Entry, Sequence[Any]]:
    """Captures the call without making it. Gives its entry, and its inputs if it `is_awaited`.

    `accept` is given Dynamo's graph and its inputs, and may raise Unsupported. Unless `dynamic`,
    only a size that differs from an earlier graph's of the same `name` is dynamic. With a dynamic
    height and width, a model that cuts images into windows takes minutes to trace.
    """
    if not is_stock_call(torch.nn.Module.__call__):
        raise Unsupported("nn.Module.__call__ has been patched")
    can_store = all(map(private.get, NEEDS))
    if not (can_store or is_awaited):
        raise MustWait
    function = types.FunctionType(_run.__code__.replace(co_name=name), own_globals())
    tracer = _Tracer(accept, Recorder(call, function.__globals__), is_awaited)
    entry, inputs = tracer.entry, None
    try:
        with _quietly(), contextlib.ExitStack() as stack:
            hooks: list[Any] = [(private.variable_builder_call, tracer.look)]
            if can_store:
                hooks += [(private.add_guard, tracer.add), (private.build_guards, tracer.build)]
            for place, hook in hooks:
                stack.callback(tap().intercept(**place, around=hook))
            # Weakly, since Dynamo keeps its back end for good.
            weak: Any = weakref.ref(tracer)
            result = torch.compile(
                function,
                backend=lambda *given: weak().backend(*given),
                fullgraph=True,
                dynamic=dynamic or None,
            )(*call)
    except Fallback as fallback:
        inputs = fallback.args[0]
    except _Traced:
        inputs = ()
    except _WouldDraw:
        tracer.failures.append(Unsupported(_DRAWS))
    except Exception as error:
        reraise_foreign(error)
        tracer.failures = tracer.failures or [Unsupported(_why(error))]
    if tracer.failures and inputs is None:
        raise tracer.failures.pop()
    if inputs is None:
        raise Unsupported("torch.compile is switched off") if result is MISSED else Finished(result)
    if isinstance(entry.frame, dict) and not entry.bind(entry.frame, call):
        entry.frame = "its guards do not hold outside Dynamo"
    if isinstance(entry.frame, str):
        if not is_awaited:
            raise MustWait
        try:
            entry.definitions = Definitions(tracer.recorder.seen.values(), tracer.traced)
        except Unguarded as error:
            raise Unsupported(str(error)) from None
        entry.enter = functools.partial(interrupts().call, private.dynamo_run(function))
    return entry, inputs


class _Tracer:
    """Its methods stand around Dynamo's, in which another thread may be compiling too."""

    def __init__(
        self, accept: Callable[[Any, list[Any]], None], recorder: Recorder, is_awaited: bool
    ) -> None:
        self._accept, self.recorder, self._is_awaited = accept, recorder, is_awaited
        self._thread, self.entry = threading.get_ident(), Entry()
        self.failures: list[Exception] = []
        self.traced: list[types.CodeType] = []

    def look(self, look_at: Any, builder: Any, value: Any) -> Any:
        if threading.get_ident() == self._thread:
            # Dynamo would draw a number for an example, from the program's generator.
            if type(value) in _METHODS and isinstance(value.__self__, random.Random):
                raise _WouldDraw
            try:
                require_uncached(value)
            except Unguarded as error:
                self.failures.append(Unsupported(str(error)))
                raise
            self.recorder.look(builder.source, value)
        return look_at(builder, value)

    def add(self, add: Any, guards: Any, guard: Any, /, **keywords: Any) -> Any:
        if threading.get_ident() == self._thread and guard not in guards.inner:
            self.recorder.guards.add(guard)
        return add(guards, guard, **keywords)

    def backend(self, module: Any, examples: list[Any]) -> Any:
        self.traced += private.traced_code()
        try:
            _require_no_python_randomness(module)
            with private.unset_fake_temporarily():
                self._accept(module, list(examples))
        except Unsupported as error:
            self.failures.append(error)
            raise
        except Exception as error:
            swallow(error)
            raise
        return self.entry.graph

    def build(self, build: Any, output: Any, /, *arguments: Any, **keywords: Any) -> Any:
        built = build(output, *arguments, **keywords)
        if threading.get_ident() != self._thread:
            return built
        try:
            traced = list(dict.fromkeys(self.traced))
            graph = output.tracer_output.output_graph
            self.entry.frame = self.recorder.frame(graph, output.bytecode, traced)
        except Exception as error:
            reraise_foreign(error)
            is_known = isinstance(error, (NotPortable, Unguarded))
            self.entry.frame = str(error) if is_known else f"of {error!r:.120}"
        if not self._is_awaited:
            raise _Traced
        return built


class Finished(Exception):
    """The call had no operator to capture, so tracing has made it. Its result is `args[0]`."""


def _require_no_python_randomness(module: Any) -> None:
    """Dynamo draws those numbers before it calls the graph, so a fallback would draw twice."""
    if any(node.op == "placeholder" and "random_value" in node.name for node in module.graph.nodes):
        raise Unsupported(_DRAWS)


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Runs Dynamo with our settings, and with as little as possible to notice for the program's
    threads."""
    wanted = {
        "skip_nnmodule_hook_guards": False,
        "skip_tensor_guards_with_matching_dict_tags": False,
        "specialize_float": True,
        "suppress_errors": False,
        # The weights must be inputs of the graph, whatever the program has set for its own use.
        "prepare_freezing": False,
        "install_free_tensors": False,
        "automatic_dynamic_local_pgo": False,
        # Or a stored graph would have to import the compiler.
        "record_runtime_overhead": False,
        # A weak reference to a weight would break `swap_tensors`.
        "invalidate_compile_context_weakrefs": True,
    }
    with sparing_other_threads(), contextlib.ExitStack() as stack:
        stack.enter_context(patched(private.dynamo_config, **wanted))
        stack.enter_context(private.inductor_config.patch(freezing=False))
        # Or two sizes that are equal by chance would have to stay equal.
        stack.enter_context(private.fx_config.patch(use_duck_shape=False))
        # Not catch_warnings, which would undo the filters that other threads add.
        filters: Any = warnings.filters
        filters.insert(0, _TORCHS_WARNINGS)
        stack.callback(lambda: _TORCHS_WARNINGS in filters and filters.remove(_TORCHS_WARNINGS))
        for logger in map(logging.getLogger, _LOGGERS):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL)
        stack.callback(sys.setswitchinterval, sys.getswitchinterval())
        sys.setswitchinterval(_SWITCH_SECONDS)
        yield


def _why(error: Exception) -> str:
    """Why the capture failed, with the innermost line that is not torch's own, and the user's own
    where there is one."""
    cause = getattr(error, "inner_exception", None) or error
    text = (str(getattr(cause, "msg", cause)).strip() or repr(cause)).splitlines()[0][:160]
    ours = _why.__code__.co_filename
    frames = [f for f in getattr(error, "real_stack", None) or () if f.filename != ours]
    frames = [frame for frame in frames if is_users_file(frame.filename)] or frames
    place = f" at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""
    return f"Dynamo cannot capture it whole{place} ({text})"
