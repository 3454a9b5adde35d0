"""Every private name of torch that cpudoctor uses. Each is looked up once, when first needed.

`private.NAME` gives an entry of the table below, and raises Missing if this torch lacks it.
"""

from __future__ import annotations

import functools
import sys
from operator import attrgetter
from typing import Any, Callable

from ...core.failures import Missing, reraise_foreign
from ..aside import import_aside

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_OWN_TENSORS = ("_parameters", "_buffers")


def _plain(table: Any) -> dict[str, Any]:
    """A scripted module's tables are wrappers, which run torch's code."""
    return table if isinstance(table, dict) else {}


def _fields(example: Any, *names: str) -> Any:
    """Reads these attributes from an object of the example's kind."""
    read = attrgetter(*names)
    read(example)
    return read


def _place(owner: Any, name: str) -> dict[str, Any]:
    """An attribute's owner and name, as the tap's `intercept` takes them."""
    getattr(owner, name)
    return {"owner": owner, "name": name}


def _optional(name: str) -> Callable[[Any], Any]:
    return lambda _: lambda value: getattr(value, name, None)


def _stack(length: Callable[[], int], at: Callable[[int], Any]) -> Callable[[], list[Any]]:
    return lambda: [at(index) for index in range(length())]


def _forward_ad(torch: Any) -> Callable[[], bool]:
    module = torch.autograd.forward_ad
    level = _fields(module, "_current_level")
    return lambda: bool(level(module) >= 0)


def _global_hooks(torch: Any) -> Callable[[], Any]:
    module = torch.nn.modules.module
    read = _fields(module, *("_global" + name for name in _HOOKS))
    return lambda: read(module)


def _is_stock(function: Any) -> bool:
    """Whether a method of Module is torch's own. `functools.wraps` copies all but the globals."""
    return getattr(function, "__globals__", None) is vars(sys.modules["torch.nn.modules.module"])


def _call_targets(torch: Any) -> tuple[Any, Any, Any]:
    """Module's `__call__`, and readers of the two methods that it does no more than choose from."""
    stock, names = torch.nn.Module._wrapped_call_impl, ("_compiled_call_impl", "_call_impl")
    if not _is_stock(stock) or stock.__code__.co_names != names:
        raise AttributeError("Module.__call__ does more than it used to")
    return stock, attrgetter(names[0]), attrgetter(names[1])


def _pop_mode(torch: Any) -> Callable[[], Any]:
    """The function that pops a dispatch mode. It is native, so that no interrupt can come between a
    `finally` and the pop."""
    pop = torch._C._pop_torch_dispatch_stack
    return functools.partial(pop, None) if hasattr(torch._C, "_TorchDispatchModeKey") else pop


def _never_compile(torch: Any) -> Callable[[Any, bool], None]:
    """Does what torch.compiler.disable does, but with no wrapper and without importing the
    compiler."""
    frames = torch._C._dynamo.eval_frame
    if not hasattr(frames, "set_code_exec_strategy"):
        skip_code = frames.skip_code
        return lambda function, nor_its_calls: skip_code(function.__code__)
    strategy, action = frames._FrameExecStrategy, frames._FrameAction
    return lambda function, nor_its_calls: frames.set_code_exec_strategy(
        function.__code__, strategy(action.SKIP, action.SKIP if nor_its_calls else action.DEFAULT)
    )


def _leave_uncompiled(_: Any) -> Callable[[], Any]:
    """Makes the answer with which Dynamo's callback has a frame run as it is, this once."""
    answer = getattr(import_aside("torch._dynamo.types"), "ConvertFrameReturn", None)
    return functools.partial(answer, apply_to_code=False) if answer else type(None)


def _onednn_linear(torch: Any) -> Any:
    if torch.__version__ < (2, 1):
        raise AttributeError("oneDNN's linear layer without an activation")
    return torch.ops.mkldnn._linear_pointwise.default


def _lasting_library(torch: Any, namespace: str) -> Any:
    """Not torch.library's, which is destroyed at exit while a daemon thread may be in a kernel."""
    library = torch._C._dispatch_library("IMPL", namespace, "", __file__, 0)
    ctypes = import_aside("ctypes")
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(library))
    return library


def _add_kernel(torch: Any) -> Callable[[str, Any, Any], None]:
    """Registers an operator's kernel for a dispatch key. The kernel is given the call's keys."""
    if not hasattr(torch.ops.aten.mm.default, "redispatch"):
        raise AttributeError("redispatch")
    library = _lasting_library(torch, "aten")
    return lambda name, key, kernel: library.impl(name, key, kernel, True)


def _spare_key(torch: Any) -> tuple[Any, Any, Any]:
    """A dispatch key that all operators fall through, which is on only within a guard. Gives the
    key, the keys after it, and those of a plain call without gradients."""
    native, keys = torch._C, torch._C.DispatchKey
    key = native._parse_dispatch_key("TESTING_ONLY_GenericMode")
    if key is None or not hasattr(native, "_IncludeDispatchKeyGuard"):
        raise AttributeError("a spare dispatch key")
    # Another copy of this package may have come first.
    if not native._dispatch_has_backend_fallback(key):
        _lasting_library(torch, "_").fallback(key, torch.library.fallthrough_kernel, False)
    plain = native.DispatchKeySet(keys.CPU)
    for name in ("AutogradCPU", "ADInplaceOrView", "BackendSelect"):
        plain = plain.add(getattr(keys, name))
    return key, native._dispatch_keyset_full_after(key), plain


def _composite(torch: Any) -> Callable[[Any], Any]:
    """Gives torch's own kernel of a composite operator, which takes the call's keys first."""
    keys = torch._C.DispatchKey

    def stock(operator: Any, given: Any, /, *arguments: Any, **keywords: Any) -> Any:
        # The compiler has decompositions of its own, in Python.
        if given.has(keys.PythonDispatcher):
            return operator.decompose(*arguments, **keywords)
        return operator._op_dk(keys.CompositeImplicitAutograd, *arguments, **keywords)

    return lambda operator: functools.partial(stock, operator)


def _dispatch_keys(torch: Any) -> tuple[Any, Any]:
    """The keys that a kernel below autograd passes on, and the key of dense CPU tensors."""
    keys = torch._C.DispatchKey
    below = torch._C._dispatch_keyset_full_after(keys.BackendSelect)
    return below | torch._C.DispatchKeySet(keys.PythonDispatcher), keys.CPU


def _alias(torch: Any) -> Callable[[Any], Any]:
    """`detach` for use within a dispatch mode, where it would not share the version counter."""
    guard, key = torch._C._SetExcludeDispatchKeyGuard, torch._C.DispatchKey.ADInplaceOrView

    def alias(tensor: Any) -> Any:
        with guard(key, False):
            return tensor.detach()

    return alias


def _has_tensors(torch: Any) -> Callable[[Any], bool]:
    """Whether any tensor uses a storage."""
    count, alone = torch._C._storage_Use_Count, torch.UntypedStorage(1)
    least = count(alone._cdata)
    return lambda storage: bool(count(storage._cdata) > least)


def _graphs_compiled() -> int:
    counters = getattr(sys.modules.get("torch._dynamo.utils"), "counters", {})
    return int(counters.get("stats", {}).get("unique_graphs", 0))


def _recompilations() -> list[tuple[Any, int, str]]:
    """Each function whose guards have failed, with its graphs and the latest reason."""
    failures = getattr(sys.modules.get("torch._dynamo.utils"), "guard_failures", {})
    frames = sys.modules.get("torch._dynamo.eval_frame")
    graphs = getattr(frames, "_debug_get_cache_entry_list", None)
    return [
        (code, len(graphs(code)) if graphs else len(reasons) + 1, str(reasons[-1]))
        for code, reasons in list(failures.items())
        if reasons
    ]


def _saved_tensors(node: Any) -> list[Any]:
    """What an autograd node holds. Unlike `_saved_*`, this runs no hook of the program's."""
    held = [getattr(node, name) for name in dir(type(node)) if name.startswith("_raw_saved_")]
    every = (one for part in held for one in (part if isinstance(part, tuple) else (part,)))
    return [getattr(saved, "data", None) for saved in every]


def _fake_mode(values: list[Any]) -> Any:
    """The mode of the fake tensors among these values."""
    return next(value.fake_mode for value in values if hasattr(value, "fake_mode"))


def _observing_mode(torch: Any) -> Any:
    members = {
        "supports_higher_order_operators": True,
        # Or torch.compile would fall back to eager.
        "ignore_compile_internals": classmethod(lambda _: True),
        # That wrapper imports the compiler, and is slow.
        "_should_skip_dynamo": classmethod(lambda _: False),
    }
    base = private.dispatch_mode
    return lambda name, **more: type(name, (base,), {**members, **more})()


_NAMES: dict[str, Callable[[Any], Any]] = {
    # Modules.
    "own_weights": lambda torch: _fields(torch.nn.Module(), "_parameters"),
    "own_tensors": lambda _: (
        lambda m: [t for name in _OWN_TENSORS for t in list(_plain(vars(m).get(name)).values())]
    ),
    "children": lambda torch: _fields(torch.nn.Module(), "_modules"),
    "hooks": lambda torch: _fields(torch.nn.Module(), *_HOOKS),
    "global_hooks": _global_hooks,
    "call_impl": lambda torch: torch.nn.Module._call_impl,
    "call_targets": _call_targets,
    "is_stock": lambda _: _is_stock,
    "calls_otherwise": lambda _: lambda m: not _is_stock(getattr(m._call_impl, "__func__", None)),
    "is_compiled": lambda _: (
        lambda m: "_orig_mod" in m._modules or bool(vars(m).get("_compiled_call_impl"))
    ),
    "is_quantized": lambda _: (
        lambda m: "_packed_params" in m._modules or "_packed_params" in vars(m)
    ),
    "assertion": lambda torch: torch._assert,
    # Tensors.
    "version": lambda torch: _fields(torch.Tensor, "_version"),
    "storage_address": lambda torch: _fields(torch.UntypedStorage, "_cdata"),
    "gradient_hooks": lambda torch: _fields(torch.Tensor, "_backward_hooks"),
    "alias": _alias,
    "has_tensors": _has_tensors,
    "is_zero": lambda torch: torch.Tensor._is_zerotensor,
    "lazy_clone": lambda torch: torch._lazy_clone,
    "nested_sizes": lambda torch: torch.Tensor._nested_tensor_size,
    # What the program has switched on.
    "get_tracing_state": lambda torch: torch._C._get_tracing_state,
    "are_functorch_transforms_active": lambda torch: torch._C._are_functorch_transforms_active,
    "in_forward_ad": _forward_ad,
    "saved_tensor_hooks": lambda torch: torch._C._autograd._top_saved_tensors_default_hooks,
    "push_saved_tensor_hooks": lambda torch: torch._C._autograd._push_saved_tensors_default_hooks,
    "pop_saved_tensor_hooks": lambda torch: torch._C._autograd._pop_saved_tensors_default_hooks,
    "saved_tensor_hooks_are_enabled": lambda torch: (
        torch._C._autograd._saved_tensors_hooks_is_enabled
    ),
    "disable_saved_tensor_hooks": lambda torch: _place(
        torch._C._autograd, "_saved_tensors_hooks_disable"
    ),
    "without_autocast": lambda torch: torch._C._DisableAutocast,
    "without_modes": lambda torch: torch._C._DisableTorchDispatch,
    "autocast_enabled": _optional("_enabled"),
    "function_modes": lambda torch: _stack(
        torch._C._len_torch_function_stack, torch._C._get_function_stack_at
    ),
    "push_on_torch_function_stack": lambda torch: torch._C._push_on_torch_function_stack,
    "pop_torch_function_stack": lambda torch: torch._C._pop_torch_function_stack,
    "linear": lambda torch: torch._C._nn.linear,
    "device_mode": lambda _: import_aside("torch.utils._device").DeviceContext,
    # Dispatch modes and operators.
    "dispatch_modes": lambda torch: _stack(
        torch._C._len_torch_dispatch_stack, torch._C._get_dispatch_stack_at
    ),
    "dispatch_mode": lambda _: import_aside("torch.utils._python_dispatch").TorchDispatchMode,
    "observing_mode": _observing_mode,
    "push_on_torch_dispatch_stack": lambda torch: torch._C._push_on_torch_dispatch_stack,
    "pop_torch_dispatch_stack": _pop_mode,
    "add_kernel": _add_kernel,
    "dispatch_key": lambda torch: functools.partial(getattr, torch._C.DispatchKey),
    "spare_key": _spare_key,
    "with_key": lambda torch: torch._C._IncludeDispatchKeyGuard,
    "included_keys": lambda torch: torch._C._dispatch_tls_local_include_set,
    "composite": _composite,
    "dispatch_keys": _dispatch_keys,
    "composite_key": lambda torch: torch._C.DispatchKey.CompositeImplicitAutograd,
    "has_kernel_for_dispatch_key": lambda torch: torch._C._dispatch_has_kernel_for_dispatch_key,
    "schema": _optional("_schema"),
    "bare_operator": _optional("_op"),
    "op_dk": _optional("_op_dk"),
    "attention_kernel": lambda torch: torch._fused_sdp_choice,
    "safe_softmax": lambda torch: torch._safe_softmax,
    "softmax_backward": lambda torch: torch._softmax_backward_data,
    # Autograd.
    "current_graph_task_id": lambda torch: torch._C._current_graph_task_id,
    "will_engine_execute_node": lambda torch: torch._C._will_engine_execute_node,
    "current_autograd_node": lambda torch: torch._C._current_autograd_node,
    "after_backward": lambda torch: torch.autograd.Variable._execution_engine.queue_callback,
    "keeps_graph": lambda torch: torch._C._autograd._get_current_graph_task_keep_graph,
    "is_batched": lambda torch: torch._C._functorch.is_legacy_batchedtensor,
    "get_sequence_nr": lambda torch: torch._C._autograd._get_sequence_nr,
    "sequence_nr": _optional("_sequence_nr"),
    "saved_tensors": lambda _: _saved_tensors,
    "base": lambda torch: _fields(torch.Tensor, "_base"),
    # The compiler.
    "is_compiling": lambda torch: torch._utils.is_compiling,
    "get_eval_frame_callback": lambda torch: torch._C._dynamo.eval_frame.get_eval_frame_callback,
    "never_compile": _never_compile,
    "graphs_compiled": lambda _: _graphs_compiled,
    "recompilations": lambda _: _recompilations,
    "backend_compiler_failed": lambda _: import_aside("torch._dynamo.exc").BackendCompilerFailed,
    "set_eval_frame": lambda torch: torch._C._dynamo.eval_frame.set_eval_frame,
    "optimize_context_init": lambda _: _place(
        import_aside("torch._dynamo.eval_frame").OptimizeContext, "__init__"
    ),
    "callback_from_stance": lambda _: _place(
        import_aside("torch._dynamo.eval_frame"), "_callback_from_stance"
    ),
    "has_compiler": lambda _: lambda: "torch._dynamo.eval_frame" in sys.modules,
    "leave_uncompiled": _leave_uncompiled,
    "global_state_guard": lambda torch: torch._C._dynamo.guards.GlobalStateGuard,
    "is_supported_random": lambda _: _place(
        import_aside("torch._dynamo.variables").UserDefinedObjectVariable, "is_supported_random"
    ),
    "functorch_config": lambda _: import_aside("torch._functorch.config"),
    "is_dynamo_compiling": lambda torch: torch.compiler.is_dynamo_compiling,
    "dynamo_config": lambda _: import_aside("torch._dynamo").config,
    "fx_config": lambda _: import_aside("torch.fx.experimental._config"),
    "inductor_config": lambda _: import_aside("torch._inductor.config"),
    "dynamo_run": lambda _: import_aside("torch._dynamo").run,
    "variable_builder_call": lambda _: _place(
        import_aside("torch._dynamo.variables.builder").VariableBuilder, "__call__"
    ),
    "traced_code": lambda _: import_aside("torch._guards").TracingContext.get_traced_code,
    "compile_session_context": lambda torch: _place(torch.compiler, "_compile_session_context"),
    "compile_fx_inner": lambda _: import_aside("torch._inductor.compile_fx").compile_fx_inner,
    "inductor": lambda _: import_aside("torch._inductor.compile_fx").compile_fx,
    "python_dispatcher": lambda _: import_aside("torch._dispatch.python").enable_python_dispatcher,
    "decompositions": lambda _: import_aside("torch._decomp").decomposition_table,
    "fake_mode": lambda _: _fake_mode,
    "unset_fake_temporarily": lambda _: (
        import_aside("torch._subclasses.fake_tensor").unset_fake_temporarily
    ),
    # Stored graphs.
    "build_guards": lambda _: _place(
        import_aside("torch._dynamo.convert_frame").DynamoOutput, "build_guards"
    ),
    "add_guard": lambda _: _place(import_aside("torch._guards").GuardsSet, "add"),
    "guards_by_id": lambda _: import_aside("torch._dynamo.guards").match_on_id_for_tensor,
    "concrete_size": lambda _: import_aside("torch._dynamo.guards").convert_int_to_concrete_values,
    "folded_functions": lambda _: (
        import_aside("torch._dynamo.variables.torch").constant_fold_functions
    ),
    "is_marked_constant": lambda _: (
        lambda one: "_dynamo_marked_constant" in getattr(one, "__dict__", ())
    ),
    "tensor_guards": lambda torch: torch._C._dynamo.guards.TensorGuards,
    "tensor_keys": lambda torch: torch._C._dispatch_keys,
    "function_mode_count": lambda torch: torch._C._len_torch_function_stack,
    # DataLoader.
    "loader_iterator": lambda torch: torch.utils.data.dataloader._BaseDataLoaderIter,
    "loader_dataset": _optional("_dataset"),
    "loader_workers": _optional("_num_workers"),
    "worker_loop": lambda torch: _place(torch.utils.data._utils.worker, "_worker_loop"),
    # The extension module, through which the loader finds OpenMP and MKL.
    "native_file": lambda torch: torch._C.__file__,
    # Accelerators.
    "autoload": lambda torch: torch._import_device_backends,
    # oneDNN.
    "onednn_linear": _onednn_linear,
    "onednn_convolution": lambda torch: torch.ops.mkldnn._convolution_pointwise.default,
    "onednn_convolution_sum": lambda torch: torch.ops.mkldnn._convolution_pointwise_.binary,
    "pack_linear": lambda torch: torch.ops.mkldnn._reorder_linear_weight,
    "pack_convolution": lambda torch: torch.ops.mkldnn._reorder_convolution_weight,
    "onednn_has_bf16": lambda torch: torch.ops.mkldnn._is_mkldnn_bf16_supported,
}


class _Private:
    def __getattr__(self, name: str) -> Any:
        if name not in _NAMES:
            raise AttributeError(name)
        torch = sys.modules["torch"]
        try:
            found = _NAMES[name](torch)
        except (AttributeError, ImportError, RuntimeError) as error:
            reraise_foreign(error)
            raise Missing(
                f"torch {getattr(torch, '__version__', '')} lacks a part that it needs ({error})"
            ) from None
        setattr(self, name, found)
        return found

    def require(self, *names: str) -> None:
        """Raises Missing now, so that a feature fails while it is set up, and not in the program's
        calls."""
        for name in names:
            getattr(self, name)

    def get(self, name: str, default: Any = None) -> Any:
        """The entry, or the default if this torch lacks it."""
        try:
            return getattr(self, name)
        except Missing:
            return default


private: _Private = _Private()
