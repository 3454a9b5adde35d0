"""The marked block within a user's file. It works on bytes, so that all else stays as it is.

The first line notes what adding the block changed beside it, for its removal to undo.
"""

import re
import warnings
from dataclasses import dataclass
from pathlib import Path

from cpudoctor.errors import BadInput
from cpudoctor.files import read_bytes
from cpudoctor.inside.probes.hook_probe import BEGIN

MAX_FILE_BYTES = 4 << 20
FORMAT = 1
_END = "# <<< cpudoctor hook"
_NEWLINE = rb"\r\n|\n|\r"


@dataclass(frozen=True)
class Layout:
    before: bytes = b""
    after: bytes = b""
    has_block: bool = False
    # The file did not exist, nor did this many folders above it.
    created: bool = False
    folders: int = 0
    # The user's last line had no line end.
    added_newline: bool = False

    def with_block(self, source: str) -> bytes:
        found = re.search(_NEWLINE, self.before + self.after)
        newline = found[0] if found else b"\n"
        lacks_newline = self.before[-1:] not in (b"", b"\n", b"\r")
        notes = f"format={FORMAT} created={self.created:d} folders={self.folders}"
        notes += f" newline={self.added_newline or lacks_newline:d}"
        block = f"{BEGIN} ({notes})\n{source}{_END}\n".encode("ascii").replace(b"\n", newline)
        return self.before + newline * lacks_newline + block + self.after

    def without_block(self) -> bytes:
        if self.added_newline and not self.after:
            return re.sub(rb"(\r\n|\n|\r)\Z", b"", self.before, count=1)
        return self.before + self.after


def read_layout(path: Path, must_parse: bool = True) -> Layout:
    if not path.exists():
        missing = sum(not folder.exists() for folder in path.absolute().parents)
        return Layout(created=True, folders=missing)
    lines = read_bytes(path, MAX_FILE_BYTES).splitlines(keepends=True)
    begins, ends = (
        [n for n, line in enumerate(lines) if line.startswith(m.encode())] for m in (BEGIN, _END)
    )
    if not begins and not ends:
        layout = Layout(before=b"".join(lines))
    elif len(begins) == len(ends) == 1 and begins < ends:
        notes = {k: int(v) for k, v in re.findall(rb"(\w+)=(\d{1,4})", lines[begins[0]])}
        if notes.get(b"format", FORMAT) > FORMAT:
            raise BadInput(f"{path}: its hook is newer than this cpudoctor; upgrade cpudoctor")
        layout = Layout(
            b"".join(lines[: begins[0]]),
            b"".join(lines[ends[0] + 1 :]),
            has_block=True,
            created=bool(notes.get(b"created")),
            folders=notes.get(b"folders", 0),
            added_newline=bool(notes.get(b"newline")),
        )
    else:
        raise BadInput(f"{path}: the lines `{BEGIN}` and `{_END}` do not pair up; left as it is")
    if must_parse:
        ensure_parses(layout.without_block(), path)
    return layout


def ensure_parses(source: bytes, path: Path) -> None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            compile(source, str(path), "exec", dont_inherit=True)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        wide = source.startswith((b"\xff\xfe", b"\xfe\xff"))
        reason = "Python cannot read UTF-16" if wide else error
        raise BadInput(f"{path}: does not parse ({reason}); left as it is") from error
