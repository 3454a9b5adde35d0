"""ONNX Runtime. It reads float32 weights where torch holds them."""

from __future__ import annotations

import functools
import math
import mmap
import sys
from typing import Any, Sequence

import torch

from ....core.plan.inference import FLOAT32, INT8
from ..weights.file_pages import give_back_file_pages
from . import onnx_model
from .base import Engine, Keep, Runner, Variant
from .graph import Graph
from .lowering.program import HALVES, LINEAR, TYPES, Constant, Node, Program, type_name
from .onnx_model import MICROSOFT, with_bias
from .runner import Compute, address, as_bytes, require_shapes, runner
from .weights import MIN_WEIGHT, Weights

_CHANNELS, _BLOCKS = "a scale for each channel", "a scale for each block"
_PACKED, _FATAL = "a packed copy of the weights", 4
# Its packed copy is not worth saving.
_SMALL_MODEL = 16 << 20


class OnnxRuntime(Engine):
    shares_weights = survives_fork = True
    switches = ("ORT_DISABLE_TELEMETRY",)

    def load(self) -> Any:
        ort = super().load()
        # A build for Windows apps reports through the system, and ignores the variable.
        ort.disable_telemetry_events()
        return ort

    def variants(self, precisions: Sequence[str], graph: Graph) -> list[Variant]:
        lossy = [Variant(self.name, INT8, recipe) for recipe in (_CHANNELS, _BLOCKS)]
        # No other graph could share a packed copy, and a half-precision model has one in float32.
        packed = (
            [] if graph.half or graph.shares_weights else [Variant(self.name, FLOAT32, _PACKED)]
        )
        unpacked = [] if packed and graph.size < _SMALL_MODEL else [Variant(self.name)]
        return [v for v in (*lossy, *unpacked, *packed) if v.precision in precisions]

    def prepare(self, graph: Graph, variant: Variant, keep: Keep) -> Runner:
        return runner(graph, functools.partial(self._compile, graph, variant, keep))

    def _compile(
        self, graph: Graph, variant: Variant, keep: Keep, stage: Program, fixed: dict[str, Any]
    ) -> Compute:
        ort, exact = self.load(), variant.precision == FLOAT32
        weights = _Weights(graph, variant, keep, self.levels)
        weights.tensors.update(fixed)
        model = onnx_model.serialized(_with_exact_sigmoids(stage), weights)
        options = ort.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = graph.threads, _FATAL
        for key, value in {
            # Or its threads would spin against torch's between calls.
            "session.force_spinning_stop": "1",
            # The first session also imposes this on the thread that creates it.
            "session.set_denormal_as_zero": str(int(_flushes_denormals())),
            # Or it would copy each weight before it packs it.
            "session.use_external_initializer_file_buffers_directly": "1",
            "session.disable_prepacking": str(int(exact and variant.recipe != _PACKED)),
        }.items():
            options.add_session_config_entry(key, value)
        arrays = {name: as_bytes(tensor) for name, tensor in weights.tensors.items()}
        # From a file it would copy a weight that is not aligned, as those of a checkpoint may be.
        # One that is lent takes the place of its file, whose zeros are never touched.
        lent = []
        for name in _read_only_by_kernels(stage).intersection(arrays) if exact else ():
            tensor = weights.tensors[name]
            if tensor.dtype is torch.float32 and tensor.data_ptr() % tensor.element_size():
                values = arrays[name].view("float32").reshape(tensor.shape)
                lent.append(ort.OrtValue.ortvalue_from_numpy(values))
                options.add_initializer(name, lent[-1])
                arrays[name] = sys.modules["numpy"].frombuffer(
                    mmap.mmap(-1, tensor.nbytes), "uint8"
                )
        options.add_external_initializers_from_files_in_memory(
            list(arrays), list(arrays.values()), list(map(len, arrays.values()))
        )
        session = ort.InferenceSession(model, options, ["CPUExecutionProvider"])
        ports = [
            [(port.name, TYPES[port.dtype]) for port in side]
            for side in (stage.inputs, stage.outputs)
        ]
        shapes = [output.shape for output in session.get_outputs()]
        static = [tuple(s) if all(isinstance(n, int) for n in s) else None for s in shapes]

        def compute(inputs: list[Any], outputs: list[Any], held: Any = (arrays, lent)) -> None:
            # It checks the shape of each output that it computes, but not of a constant one.
            require_shapes(static, outputs)
            binding = session.io_binding()
            for bind, side, tensors in zip(
                (binding.bind_input, binding.bind_output), ports, (inputs, outputs)
            ):
                for (name, kind), tensor in zip(side, tensors):
                    bind(name, "cpu", 0, kind, tensor.shape, address(tensor))
            session.run_with_iobinding(binding)

        return compute


def _read_only_by_kernels(stage: Program) -> set[str]:
    """Large layers' weights, and embedding tables, that ONNX Runtime cannot fold into constants."""
    varying = {port.name for port in stage.inputs}
    uses: dict[bool, set[str]] = {True: set(), False: set()}
    for node in stage.nodes:
        # A shape may be known even where the values are not.
        varies = node.op != "Shape" and not varying.isdisjoint(node.inputs)
        varying.update(node.outputs if varies else ())
        for at, name in enumerate(node.inputs):
            uses[varies and (node.op, at) in ((LINEAR, 1), ("Gather", 0))].add(name)
    large = {port.name for port in stage.weights if math.prod(port.shape) >= MIN_WEIGHT}
    return (uses[True] - uses[False]) & large


def _flushes_denormals() -> bool:
    """Whether this thread does, as after `torch.set_flush_denormal(True)`."""
    return sys.float_info.min / 2 == 0


def _with_exact_sigmoids(stage: Program) -> Program:
    """ONNX Runtime's Sigmoid is within 1e-7 of the truth, and so gives 0 for a small probability.
    It stays only in SiLU and its like, which it fuses, and where the other factor is small."""
    made = {node.outputs[0]: node for node in stage.nodes}

    def is_silu(node: Node, gate: str) -> bool:
        """x * sigmoid(x), or x * sigmoid(x * factor)."""
        source = made[gate].inputs[0]
        factors = [source]
        if source in made and made[source].op == "Mul" and made[source].inputs[1] in constants:
            factors.append(made[source].inputs[0])
        return node.op == "Mul" and any(name in node.inputs for name in factors)

    constants = {constant.name for constant in stage.constants}
    gates = {name for name, node in made.items() if node.op == "Sigmoid"}
    others = {n for node in stage.nodes for n in node.inputs if n in gates and not is_silu(node, n)}
    others.update(port.name for port in stage.outputs)
    nodes = []
    for node in stage.nodes:
        name = node.outputs[0]
        if node.op != "Sigmoid" or name not in others:
            nodes.append(node)
            continue
        nodes += [
            Node("Neg", node.inputs, [f"{name}.negated"], {}),
            Node("Exp", [f"{name}.negated"], [f"{name}.odds"], {}),
            Node("Add", [f"{name}.odds", "unit"], [f"{name}.sum"], {}),
            Node("Reciprocal", [f"{name}.sum"], [name], {}),
        ]
    unit = Constant("unit", "float32", [], [1.0])
    return stage._replace(nodes=nodes, constants=[*stage.constants, unit])


class _Weights(Weights):
    def __init__(self, graph: Graph, variant: Variant, keep: Keep, levels: int) -> None:
        super().__init__(graph, variant)
        self._keep, self._levels = keep, levels
        self._smoothings: dict[str, Any] = {}

    def linear(self, node: Node) -> list[Node]:
        (source, name), transposed = node.inputs[:2], node.attributes["transposed"]
        weight, in_8_bits = self.of(node)
        rows, columns = weight.shape[:: -1 if transposed else 1]
        block = next((size for size in (64, 32) if not columns % size), None)
        names = [f"{name}.{part}{transposed}" for part in ("int8", "scales")]
        if in_8_bits and self.variant.recipe == _CHANNELS:
            # A weight that is used twice has another smoothing each time.
            return self._by_channel(node, [f"{part}.{source}" for part in names])
        if in_8_bits and block:
            values, scales = self.quantized(node, block)
            self.tensors.update(zip(names, (self.unsigned(values), scales.flatten())))
            # At level 4 the activations are quantized too, block by block.
            settings = {
                "N": rows,
                "K": columns,
                "block_size": block,
                "bits": 8,
                "accuracy_level": 4,
            }
            op = "MatMulNBits"
        else:
            op, settings, names = "FusedMatMul", {"transB": int(not transposed)}, [name]
            if type_name(weight.dtype) in HALVES:
                names = [f"{name}.float32"]
                shared = self.variant.precision == FLOAT32
                self.tensors[names[0]] = (
                    self._keep(FLOAT32, weight, weight.float) if shared else weight.float()
                )
                give_back_file_pages([weight])
        return with_bias(Node(f"{MICROSOFT}.{op}", [source, *names], [], settings), node)

    def _by_channel(self, node: Node, names: list[str]) -> list[Node]:
        """An int8 layer with a scale for each channel. Each row of the input has its own scale too.
        With one scale for all rows, as in ONNX Runtime's dynamic quantization, the error was two to
        five times as large."""
        source, nodes = node.inputs[0], []

        def step(op: str, *inputs: str, **attributes: Any) -> str:
            nodes.append(Node(op, list(inputs), [f"{source}.{op}"], attributes))
            return nodes[-1].outputs[0]

        self.tensors.update(
            last=torch.tensor([-1]),
            tiny=torch.tensor(1e-30, dtype=torch.float32),
            step=torch.tensor(1 / 127, dtype=torch.float32),
            zero=torch.tensor(128, dtype=torch.uint8),
        )
        # Layers with one input, such as the three before attention, share these steps.
        if source not in self._smoothings:
            self._smoothings[source] = self.smoothing(node)
            self.tensors[f"{source}.smoothing"] = 1 / self._smoothings[source]
            smooth = step("Mul", source, f"{source}.smoothing")
            peaks = step("Max", step("ReduceMax", step("Abs", smooth), "last"), "tiny")
            step("QuantizeLinear", step("Div", smooth, peaks), "step", "zero")
        values, scales = self.quantized(node, None, self._levels, self._smoothings[source])
        self.tensors.update(zip(names, (values[:, 0].t().contiguous(), scales.flatten())))
        operands = [f"{source}.QuantizeLinear", names[0], "step", names[1], "zero"]
        product = f"{node.outputs[0]}.scaled"
        nodes.append(Node(f"{MICROSOFT}.MatMulIntegerToFloat", operands, [product], {}))
        return [*nodes, *with_bias(Node("Mul", [product, f"{source}.Max"], [], {}), node)]
