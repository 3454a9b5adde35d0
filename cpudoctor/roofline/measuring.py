"""Measures ceilings, and shows how far that has got."""

import contextlib
from collections.abc import Iterator

from cpudoctor import console
from cpudoctor.core.machine.host import Host
from cpudoctor.probes.collect import survey
from cpudoctor.probes.torch import find_python
from cpudoctor.roofline.ceilings import Bench

_STAGES = {
    "import": "importing torch",
    "peak": "measuring peak FLOP/s",
    "bandwidth": "measuring memory bandwidth",
}


@contextlib.contextmanager
def bench(python: str | None, most_threads: int | None = None) -> Iterator[Bench]:
    host, executable, unsaid = Host(), find_python(python), dict(_STAGES)
    with console.progress() as update:

        def on_stage(stage: str) -> None:
            if stage in unsaid:
                update(unsaid.pop(stage))

        yield Bench(survey(host), host.environ, executable, on_stage, console.note, most_threads)
