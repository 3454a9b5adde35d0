"""Our back end for Dynamo: lowers a graph, and gives it an autotuner with the variants to try."""

from __future__ import annotations

import functools
from operator import attrgetter
from typing import Any

import torch

from ....core.cache import digest
from ....core.plan.inference import BF16, FLOAT32, INT8, Inference
from .. import outcomes as why
from ..context import Context
from . import convolutions, installed, live, purity, verdicts
from .autotune import GraphTuner
from .background import BackgroundCompiler
from .base import Engine, Variant, make_engine
from .graph import Graph, TracedGraph, Tracked
from .lowering.program import LINEAR, Unsupported
from .lowering.tracer import Tracer
from .report import ModelReport
from .weights import MIN_WEIGHT

# A checksum of this much at each call costs about as much as Dynamo's guards.
_MAX_UNWATCHED_BYTES = 1 << 20
_LOST_IN_FORK = "the process was forked after {} had started, which only onnxruntime survives"


class UnsupportedInParts(Unsupported):
    """The parts of the module would fare no better."""


class _Owner:
    """The store keeps copies of weights while this lasts."""

    def __init__(self) -> None:
        self.addresses: set[int] = set()


class Backend:
    def __init__(
        self,
        context: Context,
        background: BackgroundCompiler,
        choice: Inference,
        report: ModelReport,
        part: str,
    ) -> None:
        self._context, self._background, self._choice = context, background, choice
        self.report, self.part, self._owner = report, part, _Owner()
        self._latest: Variant | None = None

    def forget_weights(self) -> None:
        self._owner = _Owner()

    def engines(self, module: Any) -> dict[str, Engine]:
        """The engines to try. It is asked before a capture, which would be in vain without an
        engine or without the memory."""
        name = self._choice.engine or ""
        kinds = installed.installed(name)
        if not kinds:
            missing = f"no engine is installed: {installed.install_command(name)}"
            raise UnsupportedInParts(installed.outdated(name) or missing)
        kinds = [kind for kind in kinds if kind.name not in self._background.lost_in_fork]
        if not kinds:
            raise UnsupportedInParts(_LOST_IN_FORK.format(name))
        try:
            self._background.require_room(4 * sum(weight.numel() for weight in module.parameters()))
        except why.Declined:
            raise UnsupportedInParts(why.NO_MEMORY.text) from None
        return {kind.name: make_engine(kind.name, self._context.machine.isa) for kind in kinds}

    def takes_programs(self) -> bool:
        """Whether a stored graph is of any use. Inductor needs Dynamo's own."""
        return all(kind.packages for kind in installed.installed(self._choice.engine or ""))

    def seconds_to_pay(self, key: str) -> float | None:
        return verdicts.seconds_to_pay(key, self._choice)

    def lowered(
        self, engines: dict[str, Engine], model: torch.nn.Module, module: Any, examples: Any
    ) -> tuple[TracedGraph, str]:
        """Called within Dynamo, with its GraphModule and that one's inputs. Gives the graph, and
        the key of its verdicts."""
        own = {id(tensor) for tensor in (*model.parameters(), *model.buffers())}
        weights = {at for at, example in enumerate(examples) if id(example) in own}
        if any(id(attribute) in own for attribute in _attributes(module)):
            raise Unsupported("Dynamo has frozen its weights into the graph")
        graph = TracedGraph(module, examples, weights)
        purity.require_known_calls(graph)
        graph.require_finite_weights()
        key, first = _key(graph), next(iter(engines.values()))
        first.require_suitable(graph)
        if first.needs_program:
            graph.program = Tracer().lower(
                module, graph.fake_inputs, weights, graph.layout.computed
            )
        else:
            purity.require_pure(graph)
        return graph, key

    def tuner(
        self, engines: dict[str, Engine], graph: Graph, key: str, at_once: bool
    ) -> GraphTuner:
        addresses = {weight.data_ptr() for weight in graph.weights.values()}
        graph.shares_weights = 2 * len(addresses & self._owner.addresses) > len(addresses)
        is_unwatched = graph.tracked.unwatched_bytes > _MAX_UNWATCHED_BYTES
        if live.positions(graph) and (is_unwatched or not graph.program):
            graph.tracked_if_live = Tracked(graph, set(graph.weights) - live.positions(graph))
        verdict = verdicts.Verdict(key, self._choice, self._circumstances(graph, engines))
        tuner = GraphTuner(
            self._context,
            self._background,
            graph,
            engines,
            self._choice.tolerance,
            self._owner,
            functools.partial(self._changed, verdict),
        )
        variants = [
            Variant(name, FLOAT32, live.RECIPE) for name in engines if graph.tracked_if_live
        ]
        variants += [
            variant
            for engine in engines.values()
            for variant in engine.variants(self._precisions(graph, engine), graph)
            if variant not in variants
        ]
        # The lowest precision first, since it is the likeliest winner.
        variants.sort(key=lambda variant: (INT8, BF16, FLOAT32).index(variant.precision))
        if not verdict.recall(tuner, variants, only_exact=at_once):
            tuner.waiting = self._likely(graph, engines, variants)
        tuner.reserve = [variant for variant in variants if variant not in tuner.waiting]
        self._owner.addresses |= addresses
        return tuner

    def _likely(
        self, graph: Graph, engines: dict[str, Engine], variants: list[Variant]
    ) -> list[Variant]:
        """The variants for a further graph: the earlier one's winner, and those that need no copy
        in float32."""
        if not (graph.shares_weights and self._latest in variants):
            return variants
        return [
            variant
            for variant in variants
            if variant == self._latest
            or (
                engines[variant.engine].shares_weights
                and not (graph.half and variant.precision == FLOAT32)
            )
        ]

    def _precisions(self, graph: Graph, engine: Engine) -> list[str]:
        asked = self._choice.precision
        # For a checkpoint in bfloat16, that is no lower precision.
        halves = asked in (BF16, INT8) or (asked is None and graph.half == "bfloat16")
        return [
            FLOAT32,
            *[BF16] * (halves and self._context.has_bf16),
            *[INT8] * (asked == INT8 and _suits_int8(graph, engine)),
        ]

    def _circumstances(self, graph: Graph, engines: dict[str, Engine]) -> list[Any]:
        versions = [installed.versions(engine.entry) for engine in engines.values()]
        cpu = [self._context.platform, graph.threads, bool(graph.tracked_if_live)]
        # A sample will do: no weight is stored, and the winner's results go on being checked.
        return [graph.samples(), list(engines), versions, cpu]

    def _changed(self, verdict: verdicts.Verdict, tuner: GraphTuner) -> None:
        self.report.note(self.part, tuner)
        best = tuner.best
        self._latest = best.variant._replace(spared=()) if best else self._latest
        if verdict.update(tuner):
            self._background.drop_other_copies(tuner.graph, self._owner)


def _attributes(module: Any) -> list[Any]:
    names = (node.target for node in module.graph.nodes if node.op == "get_attr")
    return [attrgetter(name)(module) for name in names]


def _key(graph: TracedGraph) -> str:
    inputs = [
        [str(part) for part in (fake.dtype, fake.shape, fake.stride(), fake.storage_offset())]
        if isinstance(fake, torch.Tensor)
        else str(fake)
        for fake in graph.fake_inputs
    ]
    default = str(torch.get_default_dtype())
    return digest([graph.code, inputs, list(graph.weights), default, str(torch.__version__)])


def _suits_int8(graph: Graph, engine: Engine) -> bool:
    """Whether the engine would quantize most of the work. Anything less would be all error."""
    if convolutions.positions(graph):
        return engine.quantizes_convolutions
    program = graph.program
    sizes = (
        {port.name: graph.weights[port.position].numel() for port in program.weights}
        if program
        else {}
    )

    def total(op: str) -> int:
        used = [
            sizes.get(node.inputs[1], 0)
            for node in (program.nodes if program else ())
            if node.op == op
        ]
        return sum(size for size in used if size >= MIN_WEIGHT)

    return total(LINEAR) > total("Conv")
