"""Users' files: read within a size limit, written atomically."""

import contextlib
import json
import os
import stat
import tempfile
from pathlib import Path
from typing import NoReturn

from cpudoctor.core.words import size
from cpudoctor.errors import BadInput, Failure


def read_bytes(path: Path, limit: int) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise BadInput(f"{path}: {error.strerror}") from error
    if len(data) > limit:
        raise BadInput(f"{path}: larger than the limit of {size(limit)}")
    return data


def read_json(path: Path, limit: int) -> object:
    def refuse(constant: str) -> NoReturn:
        raise ValueError(f"{constant} is not a number")

    def number(literal: str) -> float:
        """Some tools rewrite 4 as 4.0."""
        return int(literal[:-2]) if literal.endswith(".0") else float(literal)

    data = read_bytes(path, limit)
    if not data.strip():
        raise BadInput(f"{path}: the file is empty")
    try:
        # It tells UTF-8, UTF-16 and UTF-32 apart, with or without a byte order mark.
        return json.loads(data, parse_constant=refuse, parse_float=number)
    except UnicodeError as error:
        raise BadInput(f"{path}: cut short, or not a text file in UTF-8 or UTF-16") from error
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{path}: not JSON, or cut short ({error})") from error


def write_atomically(path: Path, data: bytes) -> None:
    """Replaces the file's content in one step, keeping its permissions and any link to it."""
    try:
        if path.exists() and not path.is_file():
            path.write_bytes(data)  # a device or a pipe must not be replaced
            return
        target = Path(os.path.realpath(path))
        umask = os.umask(0)
        os.umask(umask)
        mode = stat.S_IMODE(target.stat().st_mode) if target.exists() else 0o666 & ~umask
        # No leading dot: Wine and Samba mark such a file hidden, and Python skips a hidden .pth.
        fd, temporary = tempfile.mkstemp(dir=target.parent, prefix="cpudoctor-", suffix=".tmp")
        try:
            with os.fdopen(fd, "wb") as file:
                file.write(data)
                file.flush()
                os.fsync(fd)
            os.chmod(temporary, mode)
            os.replace(temporary, target)
        except BaseException:
            with contextlib.suppress(OSError):
                os.unlink(temporary)
            raise
    except OSError as error:
        wrong_path = isinstance(error, FileNotFoundError | IsADirectoryError | NotADirectoryError)
        kind = BadInput if wrong_path else Failure
        raise kind(f"cannot write {path}: {error.strerror}") from error
