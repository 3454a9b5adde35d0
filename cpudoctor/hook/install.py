"""The steps that install or remove a hook. After any one of them, Python starts as it should."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from cpudoctor.core.plan.planner import Options, Plan
from cpudoctor.errors import Failure
from cpudoctor.files import write_atomically
from cpudoctor.hook.block import ensure_parses, read_layout
from cpudoctor.hook.bundle import hook_source, planner_source
from cpudoctor.inside.probes.hook_probe import MODULE

# In a module of its own, so that a start without torch does not even read it.
_PLANNER = MODULE + "_planner"
# Python 3.15 reads the .start file and then passes over the .pth file's import.
_STARTERS = {".pth": f"import {MODULE}\n", ".start": f"{MODULE}:_cpudoctor\n"}


@dataclass(frozen=True)
class Step:
    path: Path
    # None removes the file, and then this many folders above it if they are empty.
    content: bytes | None
    folders: int = 0

    def __str__(self) -> str:
        return f"{'remove' if self.content is None else 'write'} {self.path}"

    def take(self) -> None:
        try:
            if self.content is None:
                self.path.unlink(missing_ok=True)
            else:
                self.path.parent.mkdir(parents=True, exist_ok=True)
                write_atomically(self.path, self.content)
        except OSError as error:
            raise Failure(f"cannot {self}: {error.strerror}") from error
        # Python would take old bytecode for a file of the same size and second.
        cache = self.path.parent / "__pycache__"
        for stale in cache.glob(f"{self.path.stem}.*.pyc"):
            with contextlib.suppress(OSError):
                stale.unlink()
        with contextlib.suppress(OSError):
            cache.rmdir()
        with contextlib.suppress(OSError):
            for folder in list(self.path.parents)[: self.folders]:
                folder.rmdir()


def patch(path: Path, source: str) -> Step:
    content = read_layout(path).with_block(source)
    ensure_parses(content, path)
    return Step(path, content)


def installation(home: Path, options: Options, saved: Plan | None) -> Iterator[Step]:
    if home.stem != MODULE:
        yield patch(home, hook_source(options, saved))
        return
    yield Step(home.with_stem(_PLANNER), planner_source(saved).encode())
    yield patch(home, hook_source(options, saved, _PLANNER))
    yield from (Step(home.with_suffix(end), line.encode()) for end, line in _STARTERS.items())


def removal(home: Path) -> Iterator[Step]:
    if home.stem == MODULE:
        ours = (*(home.with_suffix(end) for end in reversed(_STARTERS)), home.with_stem(_PLANNER))
        yield from (Step(file, None) for file in ours if file.exists())
    # The user's own code may be broken by now, and that is no reason to keep the hook.
    layout = read_layout(home, must_parse=False)
    if layout.has_block:
        rest = layout.without_block()
        yield Step(home, None, layout.folders) if layout.created and not rest else Step(home, rest)
