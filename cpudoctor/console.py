"""Results go to standard output; progress, notes and errors to standard error."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TextIO

from cpudoctor.errors import BadInput


def show(text: str) -> None:
    """Whatever the console's encoding lacks is escaped."""
    encoding = sys.stdout.encoding or "ascii"
    sys.stdout.write(text.encode(encoding, "backslashreplace").decode(encoding))
    sys.stdout.flush()


def aside(text: str) -> None:
    with contextlib.suppress(OSError, AttributeError):  # standard error may be closed
        sys.stderr.write(text)
        sys.stderr.flush()


def note(text: str) -> None:
    from cpudoctor.render.summary import printable

    aside("cpudoctor: " + printable(text).replace("\n", " ") + "\n")


def require_writable(path: Path | None) -> None:
    """Found out now, and not after an hour of work."""
    if path and (path.is_dir() or not os.access(path.parent, os.W_OK)):
        raise BadInput(f"cannot write {path}")


def wants_colour(stream: TextIO | None) -> bool:
    if (
        os.environ.get("NO_COLOR")
        or os.environ.get("TERM") == "dumb"
        or not (stream and stream.isatty())
    ):
        return False
    # The classic Windows console prints escape codes as they are.
    return sys.platform != "win32" or "WT_SESSION" in os.environ


@contextlib.contextmanager
def progress() -> Iterator[Callable[[str], None]]:
    """A spinner on a terminal, and a line for each step elsewhere."""
    if sys.stderr is None or not sys.stderr.isatty():
        yield note
        return
    from rich.console import Console

    with Console(stderr=True).status("", spinner="line") as status:
        yield status.update
