"""What an engine is."""

from __future__ import annotations

import os
from typing import Any, Callable, Mapping, NamedTuple, Sequence

from ....core.plan.engines import ENGINES
from ....core.plan.inference import FLOAT32
from ...aside import import_aside, import_class
from .graph import Graph, TracedGraph
from .installed import too_old
from .lowering.program import Unsupported

# The watcher does not blame the user for a variable that this module sets.
SETS_VARIABLES = True
# Gives the graph's outputs for its inputs, and changes none of them. Any thread may call it.
Runner = Callable[[Sequence[Any]], Sequence[Any]]
# Gives the stored result of a function that copies a weight: `keep(key, weight, make)`.
Keep = Callable[[str, Any, Callable[[], Any]], Any]


class Variant(NamedTuple):
    """One way to run a graph."""

    engine: str
    precision: str = FLOAT32
    # The engine's own word for how it does that.
    recipe: str = ""
    # The weights that stay in float32, by their positions among the inputs.
    spared: tuple[int, ...] = ()

    @property
    def name(self) -> str:
        return f"{self.engine} {self.precision}"


class Engine:
    """The code of an entry in core/plan/engines.py."""

    # The variables that must be 1 when its packages are imported. Each engine has one that stops it
    # from reporting usage over the network.
    switches: tuple[str, ...] = ()
    # Whether it needs the graph as a `Program`. If not, it is prepared while Dynamo waits.
    needs_program = True
    # Whether a second graph can do without a float32 copy of the weights of its own.
    shares_weights = False
    # Whether int8 covers convolutions too, and not only linear layers.
    quantizes_convolutions = False
    # Whether it can prepare a graph in a child that was forked after it had started.
    survives_fork = False

    def __init__(self, name: str, isa: Mapping[str, bool | None]) -> None:
        self.name, self.entry, self._isa = name, ENGINES[name], isa

    @property
    def levels(self) -> int:
        """The largest int8 weight. Without VNNI, an x86 CPU adds pairs of products in 16 bits,
        which full weights overflow."""
        return 63 if self._isa.get("avx2") and not self._isa.get("vnni") else 127

    def variants(self, precisions: Sequence[str], graph: Graph) -> list[Variant]:
        """The engine's variants among these precisions, the likeliest winner first."""
        return [Variant(self.name)]

    def require_suitable(self, graph: TracedGraph) -> None:
        """Raises Unsupported for a graph whose parts should be tried instead."""

    def prepare(self, graph: Graph, variant: Variant, keep: Keep) -> Runner:
        raise NotImplementedError

    def load(self) -> Any:
        """Imports the engine's own module, which is the first of its packages."""
        os.environ.update(dict.fromkeys(self.switches, "1"))
        name = next(iter(self.entry.packages), None)
        module: Any = name and import_aside(name)
        # A build such as onnxruntime-gpu is installed under another name.
        if name and (why := too_old(self.entry, {name: module.__version__})):
            raise Unsupported(why)
        return module


def make_engine(name: str, isa: Mapping[str, bool | None]) -> Engine:
    engine: Engine = import_class(__name__.rpartition(".")[0], ENGINES[name].code)(name, isa)
    return engine
