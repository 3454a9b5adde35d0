"""What every boost is given, and when all of them must step aside."""

from __future__ import annotations

import contextlib
import functools
import sys
from typing import Any, Callable

from ...core.machine.detect import read_ram
from ...core.machine.host import Host

# Makes a call of a module: it is given a function that makes the plain call, and the arguments.
Handler = Callable[[Callable[[], Any], Any, Any, Any], Any]
# A copy must leave this many times its size free.
_ROOM = 2
_RESERVE = 256 << 20


def shared_state() -> dict[str, Any]:
    """One for the process, which may hold several copies of this package."""
    state: dict[str, Any] = vars(sys).setdefault("_cpudoctor_boosts", {})
    state.setdefault("acted", set())
    return state


class Context:
    def __init__(self, torch: Any) -> None:
        self.torch = torch
        self.names: set[str] = set()
        self._state = shared_state()
        newer = hasattr(torch, "get_autocast_dtype")
        on_cpu = functools.partial(torch.is_autocast_enabled, "cpu")
        self._autocast = on_cpu if newer else torch.is_autocast_cpu_enabled

    def acted(self, name: str) -> None:
        if name not in self._state["acted"]:
            self._state["acted"].add(name)
            if "tell" in self._state:
                with contextlib.suppress(OSError):
                    self._state["tell"](name)

    def is_plain(self, tensor: Any) -> bool:
        """A dense float32 tensor on the CPU, and no stand-in or subclass."""
        torch = self.torch
        return bool(
            type(tensor) in (torch.Tensor, torch.nn.Parameter)
            and tensor.dtype is torch.float32
            and tensor.is_cpu
            and tensor.layout is torch.strided
            and not tensor.is_nested
        )

    def is_transforming(self) -> bool:
        """Autocast and vmap, which a model may also enter by itself."""
        return bool(self._autocast() or self.torch._C._are_functorch_transforms_active())

    def may_change_kernels(self) -> bool:
        """Not while a graph is being captured, which would keep our private operators, and not
        where the user has asked for particular kernels, types or reproducible bits."""
        torch, native = self.torch, self.torch._C
        modes = (
            native._get_dispatch_stack_at(n) for n in range(native._len_torch_dispatch_stack())
        )
        return not (
            self.is_transforming()
            or native._get_tracing_state()
            or torch.autograd.forward_ad._current_level >= 0
            or getattr(getattr(torch, "compiler", None), "is_compiling", bool)()
            or any(not hasattr(mode, "only_observes") for mode in modes)
            or not native._get_mkldnn_enabled()
            or torch.are_deterministic_algorithms_enabled()
        )

    def operator(self, space: str, name: str) -> Any:
        """A private operator, or None if this torch lacks it."""
        try:
            return getattr(getattr(self.torch.ops, space), name).default
        except (AttributeError, RuntimeError):
            return None

    def has_room(self, size: int) -> bool:
        """For a second copy of this many bytes."""
        headroom = read_ram(Host()).headroom
        return headroom is not None and headroom > _ROOM * size + _RESERVE

    def function_mode(self, handle: Callable[..., Any]) -> Any:
        """Within it, every call of torch goes to `handle(function, arguments, keywords)`."""
        if not hasattr(self, "_mode"):

            class Mode(self.torch.overrides.TorchFunctionMode):  # type: ignore[misc,name-defined]
                handle: Callable[..., Any]

                def __torch_function__(
                    self, function: Any, types: Any, arguments: Any = (), keywords: Any = None
                ) -> Any:
                    return self.handle(function, arguments, keywords or {})

            self._mode = Mode
        mode = self._mode()
        mode.handle = handle
        return mode
