"""A straight-line graph from Dynamo, bound to the weights that the model had then."""

from __future__ import annotations

import builtins
import functools
import math
from types import FunctionType
from typing import Any, Callable, Iterable, NamedTuple, Sequence

import torch

from ..weights.file_pages import while_giving_back
from ..weights.tracker import Tracker
from . import outputs
from .frames import portable
from .frames.portable import NotPortable
from .layout import Layout, Plan, planned
from .lowering.program import HALVES, Program, Unsupported, type_name
from .rounding import rounding_check

_SAMPLES = 16


class Layer(NamedTuple):
    # For each input channel: the input is divided by it, and the weight multiplied.
    smoothing: Any
    # The squared relative error that 8 bits add to its result.
    noise: float
    # How often each weight is used for one sample. 0 stands for an input of the graph.
    uses: int = 1
    # For a convolution: its smoothed input's lowest and highest value, and each channel's mean.
    span: Sequence[float] = ()
    means: Sequence[float] = ()


class Tracked:
    """Some of a graph's weights, as they were when this was made."""

    def __init__(self, graph: Graph, positions: Iterable[int]) -> None:
        self._positions = list(positions)
        self._tracker = Tracker(map(graph.weights.__getitem__, self._positions))
        self.unwatched_bytes = self._tracker.unwatched_bytes
        self.has_files = self._tracker.has_files

    def are_in(self, inputs: Sequence[Any] | dict[int, Any]) -> bool:
        return self._tracker.is_unchanged(map(inputs.__getitem__, self._positions))


class Outline(NamedTuple):
    """What is known of a graph without its weights, as JSON can hold it."""

    # Positions among the inputs: of the weights, and of those that are parameters.
    weights: list[int]
    parameters: list[int]
    layout: Any
    # Places among the outputs: see outputs.py.
    results: list[int]
    features: list[int]
    output_types: list[str]
    half: str | None


class Graph:
    def __init__(
        self, outline: Outline, inputs: Sequence[Any], forward: Callable[..., Any]
    ) -> None:
        """`forward` computes it in torch."""
        self.outline, self.forward, self.half = outline, forward, outline.half
        self.layout = Layout(Plan(*outline.layout))
        # Aliases: they keep the memory that an engine reads, and the program's tensors stay free.
        self.weights = {at: inputs[at].detach() for at in outline.weights}
        if not all(w.is_cpu and w.layout is torch.strided for w in self.weights.values()):
            raise Unsupported("its weights are not dense tensors on the CPU")
        self.tracked = Tracked(self, self.weights)
        # Those that the variant which reads torch's own memory copies all the same.
        self.tracked_if_live: Tracked | None = None
        self.program: Program | None = None
        self.layers: dict[int, Layer] | None = None
        self.check_rounding: Callable[[Sequence[Any]], None] | None = None
        # Whether an earlier graph of the model has mostly the same weights.
        self.shares_weights = False
        self.threads = torch.get_num_threads()

    @classmethod
    def from_json(cls, stored: dict[str, Any], inputs: Sequence[Any]) -> Graph:
        code, references = stored["code"], stored["globals"]

        # Not before it is needed, since a name may import the compiler.
        @functools.lru_cache(maxsize=None)
        def function() -> Any:
            scope = {name: portable.resolve(found) for name, found in references.items()}
            scope["__builtins__"] = builtins  # native code imports through it
            return FunctionType(portable.unpacked(code), scope)

        graph = cls(Outline(*stored["outline"]), inputs, lambda *given: function()(None, *given))
        graph.program = Program.from_json(stored["program"])
        return graph

    @property
    def size(self) -> int:
        """The bytes of the weights, in float32."""
        return 4 * sum(weight.numel() for weight in self.weights.values())

    def without_file_pages(self, work: Callable[[], Any]) -> Any:
        """Does work that reads the weights, after which an engine's copy of them will do."""
        return while_giving_back(self.weights.values(), work) if self.tracked.has_files else work()

    def require_finite_weights(self) -> None:
        """A buffer may be a mask, with minus infinity."""
        for at, weight in self.weights.items():
            if weight.is_floating_point() and weight.numel():
                low, high = map(float, weight.aminmax())
                if not high < math.inf or (low == -math.inf and at in self.outline.parameters):
                    raise Unsupported("its weights hold NaN or infinity")

    def samples(self) -> list[Any]:
        flat = (weight.flatten() for weight in self.weights.values())
        return [values[:: values.numel() // _SAMPLES | 1].tolist() for values in flat]


class TracedGraph(Graph):
    """One that this process has traced."""

    def __init__(
        self, module: torch.fx.GraphModule, examples: list[Any], weights: set[int]
    ) -> None:
        """`module` is Dynamo's GraphModule, and `weights` are positions among its inputs."""
        self.module, self.code, self.examples = module, module.code, examples
        nodes = list(module.graph.nodes)
        given, returned = [node for node in nodes if node.op == "placeholder"], nodes[-1].args[0]
        fakes = self.fake_inputs = list(map(_example, given))
        results = list(map(_example, returned))
        types = set(map(_type, fakes))
        outline = Outline(
            sorted(weights),
            [at for at in weights if isinstance(fakes[at], torch.nn.Parameter)],
            planned(fakes, results),
            outputs.results(returned, {given[at] for at in weights if examples[at].dim() > 1}),
            outputs.features(returned),
            list(map(_type, results)),
            next((name for name in HALVES if name in types), None),
        )
        super().__init__(outline, examples, module.forward)
        self.computed = [results[at] for at in self.layout.computed]
        self.check_rounding = rounding_check(module, self.layout)

    def to_json(self) -> dict[str, Any]:
        if not self.program:
            raise NotPortable("Inductor needs a new trace each time")
        if self.check_rounding:
            raise NotPortable("it rounds a size that varies")
        if any(node.op == "get_attr" for node in self.module.graph.nodes):
            raise NotPortable("it holds a constant tensor")
        function = type(self.module).forward
        return {
            "outline": self.outline,
            "program": self.program,
            "code": portable.packed(function.__code__),
            "globals": portable.references(function.__code__, function.__globals__),
        }


def _type(fake: Any) -> str:
    return type_name(getattr(fake, "dtype", ""))


def _example(node: Any) -> Any:
    if "example_value" not in getattr(node, "meta", ()):
        raise Unsupported("its graph has an input or an output that is no tensor or size")
    return node.meta["example_value"]
