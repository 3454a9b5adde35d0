"""OpenVINO. It keeps 8-bit weights as they are, and widens them as it multiplies."""

from __future__ import annotations

import ctypes
import functools
import sys
from collections import deque
from typing import Any, Sequence

import torch

from ....core.failures import reraise_foreign
from ....core.plan.inference import BF16, FLOAT32, INT8
from . import convolutions, onnx_model
from .base import Engine, Keep, Runner, Variant
from .graph import Graph
from .lowering.program import HALVES, TYPES, Node, Program, type_name
from .onnx_model import with_bias
from .runner import Compute, as_bytes, require_shapes, runner
from .weights import Weights

_TYPES = {"float32": "f32", "float16": "f16", "bfloat16": "bf16", "bool": "boolean", "uint8": "u8"}
_TYPES.update({f"int{bits}": f"i{bits}" for bits in (8, 16, 32, 64)})
_WITH_BF16 = "activations in bf16"
_REPORTER = "openvino_telemetry"


class OpenVino(Engine):
    # Without the second, TBB binds to glibc's malloc, and aborts beside a preloaded allocator.
    switches = ("OPENVINO_TELEMETRY_OPTOUT", "TBB_ENABLE_SANITIZERS")
    quantizes_convolutions = True

    def load(self) -> Any:
        if self.name in sys.modules:
            return super().load()
        # Up to 2025.2 the reporter ignores its variable. Without it, OpenVINO takes a stub.
        modules: dict[str, Any] = sys.modules
        reporter, modules[_REPORTER] = modules.get(_REPORTER), None
        try:
            return super().load()
        finally:
            if reporter:
                modules[_REPORTER] = reporter
            else:
                modules.pop(_REPORTER, None)

    def variants(self, precisions: Sequence[str], graph: Graph) -> list[Variant]:
        both = [Variant(self.name, INT8, _WITH_BF16)] * (BF16 in precisions)
        every = [*both, *(Variant(self.name, precision) for precision in (INT8, BF16, FLOAT32))]
        return [variant for variant in every if variant.precision in precisions]

    def prepare(self, graph: Graph, variant: Variant, keep: Keep) -> Runner:
        run = runner(graph, functools.partial(self._compile, graph, variant, keep))
        has_fixed_scales = variant.precision == INT8 and convolutions.positions(graph)
        return convolutions.for_like_inputs(graph, run) if has_fixed_scales else run

    def _compile(
        self, graph: Graph, variant: Variant, keep: Keep, stage: Program, fixed: dict[str, Any]
    ) -> Compute:
        ov = self.load()
        types = {name: getattr(ov.Type, theirs) for name, theirs in _TYPES.items()}

        def wrapped(tensor: torch.Tensor, dtype: str) -> Any:
            return ov.Tensor(as_bytes(tensor), ov.Shape(list(tensor.shape)), types[dtype])

        core, weights = _core(ov), _Weights(graph, variant, keep, self.levels)
        weights.tensors.update(fixed)
        model = core.read_model(onnx_model.serialized(stage, weights, as_inputs=True))
        for parameter in model.get_parameters():
            tensor = weights.tensors.get(parameter.get_friendly_name())
            if tensor is not None:
                constant = ov.op.Constant(
                    wrapped(tensor, type_name(tensor.dtype)), shared_memory=True
                )
                for reader in parameter.output(0).get_target_inputs():
                    if type_name(tensor.dtype) in HALVES and _widens_a_layer(reader.get_node()):
                        # Unmarked, it would be widened in one copy and then packed in another.
                        reader.get_node().get_rt_info()["decompression_0"] = ""
                parameter.output(0).replace(constant.output(0))
                model.remove_parameter(parameter)
        if graph.half and variant.precision == FLOAT32:
            _keep_weights_narrow(ov, model)
        model.validate_nodes_and_infer_types()
        settings = {
            # Unless told, it takes bf16 where it can, quantizes activations and pins its threads.
            "INFERENCE_PRECISION_HINT": "bf16" if _is_half(variant) else "f32",
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": 32 * (variant.precision == INT8),
            "ENABLE_CPU_PINNING": False,
            "ENABLE_HYPER_THREADING": True,
            "INFERENCE_NUM_THREADS": graph.threads,
            "NUM_STREAMS": 1,
        }
        if stage.extends_a_cache:
            # Each token has new shapes, and 5,000 kernels for past ones would cut up the heap.
            settings["CPU_RUNTIME_CACHE_CAPACITY"] = 32
        compiled = core.compile_model(model, "CPU", settings)
        return _Stage(compiled, stage, wrapped, weights.tensors)


class _Stage:
    """A compiled stage. Each thread that calls it at the same time has a request of its own."""

    def __init__(self, compiled: Any, stage: Program, wrapped: Any, held: Any) -> None:
        self._compiled, self._stage, self._wrapped = compiled, stage, wrapped
        # OpenVINO reads the weights where they are.
        self._held = held
        shapes = [output.get_partial_shape() for output in compiled.outputs]
        self._static = [tuple(shape.to_shape()) if shape.is_static else None for shape in shapes]
        self._has_one_thread = compiled.get_property("INFERENCE_NUM_THREADS") == 1
        self._idle: deque[Any] = deque()
        self._failure = ""

    def __call__(self, inputs: list[Any], outputs: list[Any]) -> None:
        stage, wrapped = self._stage, self._wrapped
        # After a failure, its operators keep the shapes of the call that failed.
        if self._failure:
            raise RuntimeError(self._failure)
        # It would write a constant output past the end of a smaller tensor.
        require_shapes(self._static, outputs)
        try:
            request = self._idle.pop()
        except IndexError:
            request = self._compiled.create_infer_request()
        for index, (port, tensor) in enumerate(zip(stage.inputs, inputs)):
            request.set_input_tensor(index, wrapped(tensor, port.dtype))
        bound = [wrapped(tensor, port.dtype) for port, tensor in zip(stage.outputs, outputs)]
        for index, tensor in enumerate(bound):
            request.set_output_tensor(index, tensor)
        try:
            self._infer(request)
        except RuntimeError as error:
            reraise_foreign(error)
            self._failure = str(error)
            raise
        # It shrinks an output without a word, and leaves the rest of the memory as it was.
        require_shapes([tensor.data.shape for tensor in bound], outputs)
        self._idle.append(request)

    def _infer(self, request: Any) -> None:
        if not self._has_one_thread:
            request.infer(share_outputs=True)
            return
        # On one thread, `infer` swallows an error and returns with its outputs unwritten. The next
        # call of any model then runs the failed request again, even if that has been freed.
        try:
            request.start_async()
        finally:
            request.wait()


@functools.lru_cache(maxsize=None)
def _core(ov: Any) -> Any:
    """OpenVINO's one Core, which is never freed. Its plugin gives the thread a signal stack and
    unmaps that when it goes, after which the next signal would crash the program."""
    core = ov.Core()
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(core))
    return core


def _keep_weights_narrow(ov: Any, model: Any) -> None:
    """OpenVINO widens half-precision weights as it multiplies only in what it takes for a language
    model: one with attention and a state. So the model gets both, over a single number."""
    info = ov.op.util.VariableInfo()
    info.data_shape, info.data_type = ov.PartialShape([1, 1, 1]), ov.Type.f32
    info.variable_id = "unused"
    variable, ops = ov.op.util.Variable(info), ov.opset13
    state = ops.read_value(ops.constant([[[0]]], ov.Type.f32), variable)
    model.add_sinks([ops.assign(ops.scaled_dot_product_attention(state, state, state), variable)])
    model.add_variables([variable])


def _widens_a_layer(node: Any) -> bool:
    readers = {port.get_node().get_type_name() for port in node.output(0).get_target_inputs()}
    return node.get_type_name() == "Convert" and readers <= {"MatMul", "Transpose"}


def _is_half(variant: Variant) -> bool:
    return variant.precision == BF16 or variant.recipe == _WITH_BF16


class _Weights(Weights):
    def __init__(self, graph: Graph, variant: Variant, keep: Keep, levels: int) -> None:
        super().__init__(graph, variant)
        self._keep, self._levels = keep, levels
        self._kernels = convolutions.weight_names(graph) if variant.precision == INT8 else {}

    def spelt_out(self, node: Node) -> list[Node]:
        at = self._kernels.get(node.inputs[1], -1) if node.op == "Conv" else -1
        layer = (self.graph.layers or {}).get(at)
        if not (layer and layer.means) or at in self.variant.spared:
            return super().spelt_out(node)
        return convolutions.in_8_bits(self, node, at, self._levels)

    def linear(self, node: Node) -> list[Node]:
        """Writes an int8 layer in the pattern that OpenVINO takes for a layer with compressed
        weights."""
        (source, name), transposed = node.inputs[:2], node.attributes["transposed"]
        weight, in_8_bits = self.of(node)
        nodes: list[Node] = []

        def step(op: str, *inputs: str, **attributes: Any) -> str:
            nodes.append(Node(op, list(inputs), [f"{node.outputs[0]}.{len(nodes)}"], attributes))
            return nodes[-1].outputs[0]

        def make() -> tuple[Any, Any]:
            values, scales = self.quantized(node)
            return self.unsigned(values[:, 0]), scales

        widen = functools.partial(step, "Cast", to=TYPES["float32"])
        if in_8_bits:
            names = [f"{name}.{part}{transposed}" for part in ("int8", "scales")]
            self.tensors.update(zip(names, self._keep(f"uint8 {transposed}", weight, make)))
            self.tensors["zero"] = torch.full((1, 1), 128, dtype=torch.uint8)
            name = step("Mul", step("Sub", widen(names[0]), widen("zero")), names[1])
        elif type_name(weight.dtype) == "bfloat16" and _is_half(self.variant):
            # After a cast to float32, it would keep the weights in both types.
            name = name if transposed else step("Transpose", name, perm=[1, 0])
            product = step("MatMul", step("Cast", source, to=TYPES["bfloat16"]), name)
            return [*nodes, *with_bias(Node("Cast", [product], [], widen.keywords), node)]
        elif type_name(weight.dtype) in HALVES:
            name = widen(name)
        name = name if transposed and not in_8_bits else step("Transpose", name, perm=[1, 0])
        return [*nodes, *with_bias(Node("MatMul", [source, name], [], {}), node)]
