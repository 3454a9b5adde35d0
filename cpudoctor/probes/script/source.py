"""Scripts and notebooks as syntax trees whose line numbers are the user's own."""

import ast
import re
import shlex
import warnings
from dataclasses import dataclass
from importlib.util import decode_source
from pathlib import Path

from cpudoctor.errors import BadInput
from cpudoctor.files import read_bytes, read_json

MAX_SCRIPT_BYTES = 1 << 20
# Mostly pictures, which are not parsed.
MAX_NOTEBOOK_BYTES = 32 << 20
# What `%run` becomes.
RUN = "__cpudoctor_run__"
_PYTHON_CELLS = ("time", "timeit", "capture", "prun", "memit")


@dataclass(frozen=True)
class Unit:
    """A file, or one cell of a notebook."""

    path: Path
    tree: ast.Module
    cell: int | None = None

    def at(self, line: int) -> str:
        return f"{self.path}:{line}" + (f" (cell {self.cell})" if self.cell else "")


def load(path: Path) -> tuple[list[Unit], list[str]]:
    """The units in order, and a note for each cell that does not parse."""
    if path.suffix.lower() != ".ipynb":
        return [load_module(path)], []
    units, unread = [], []
    for number, text in _code_cells(path):
        try:
            units.append(Unit(path, _parse_cell(text, path), number))
        except BadInput as error:
            unread.append(f"{error} (cell {number})")
    return units, unread


def load_module(path: Path) -> Unit:
    try:
        text = decode_source(read_bytes(path, MAX_SCRIPT_BYTES))
    except (SyntaxError, UnicodeError, LookupError) as error:
        raise BadInput(f"{path}: Python cannot read its encoding; save it as UTF-8") from error
    return Unit(path, _parse(text, path))


def _parse(text: str, path: Path) -> ast.Module:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse(text)
    except SyntaxError as error:
        raise BadInput(f"{path}:{error.lineno or 1}: does not parse: {error.msg}") from error
    except (ValueError, RecursionError, MemoryError) as error:
        raise BadInput(f"{path}: does not parse: nested too deeply, or not text") from error


def _code_cells(path: Path) -> list[tuple[int, str]]:
    """Cells are numbered as they stand in the notebook, text cells included."""
    notebook = read_json(path, MAX_NOTEBOOK_BYTES)
    cells = notebook.get("cells") if isinstance(notebook, dict) else None
    if not isinstance(cells, list) or not all(isinstance(cell, dict) for cell in cells):
        raise BadInput(f"{path}: not a Jupyter notebook of format 4")
    found = []
    for number, cell in enumerate(cells, 1):
        if cell.get("cell_type") == "code":
            source = cell.get("source", "")
            lines = source if isinstance(source, list) else [source]
            if not all(isinstance(line, str) for line in lines):
                raise BadInput(f"{path}: cell {number} is damaged")
            found.append((number, "".join(lines).replace("\r\n", "\n")))
    if sum(len(text) for _, text in found) > MAX_SCRIPT_BYTES:
        raise BadInput(f"{path}: holds more code than the limit of 1 MiB")
    return found


def _parse_cell(text: str, path: Path) -> ast.Module:
    if magic := re.match(r"\s*%%(\w+).*", text):
        if magic[1] not in _PYTHON_CELLS:
            return ast.Module([], [])
        text = "\n" * magic[0].count("\n") + text[magic.end() :]
    try:
        return _parse(text, path)
    except BadInput:
        pass
    lines, continued = [], False
    for line in text.split("\n"):
        python = "" if continued else _as_python(line)
        continued = python != line and line.endswith("\\")
        lines.append(python)
    # IPython takes the first line's indent off the whole cell.
    indent = next((len(line) - len(line.lstrip(" ")) for line in lines if line.strip()), 0)
    return _parse("\n".join(line.removeprefix(" " * indent) for line in lines), path)


def _as_python(line: str) -> str:
    body = line.lstrip()
    indent = line[: len(line) - len(body)]
    if match := re.fullmatch(r"%(?:set_)?env\s+(\w+)\s*[= ]\s*(.*)", body):
        return f"{indent}__import__('os').putenv({match[1]!r}, {match[2]!r})"
    if match := re.fullmatch(r"%time\s+(.+)", body):
        return indent + match[1]
    if match := re.fullmatch(r"%run\s+(.+)", body):
        try:
            files = [word for word in shlex.split(match[1]) if word.endswith(".py")]
        except ValueError:
            files = []
        return f"{indent}{RUN}({files[0]!r})" if files else f"{indent}pass"
    if re.match(r"%(pylab|matplotlib)\b", body):
        return f"{indent}__import__('matplotlib')"
    if re.match(r"![^=]*\b(python[\d.]*|torchrun|accelerate)\s", body):
        return f"{indent}__import__('os').system('')"
    if re.match(r"([\w, ]+=\s*)?(%[A-Za-z]|![^=])|\?|[\w.]+\?+$|(pip|conda|cd|ls) [\w./~-]", body):
        return f"{indent}pass"
    return line
