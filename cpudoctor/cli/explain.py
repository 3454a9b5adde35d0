import difflib

from cpudoctor import console
from cpudoctor.checks import CATALOGUE
from cpudoctor.errors import BadInput
from cpudoctor.profiling import findings  # noqa: F401 (adds its own to the catalogue)
from cpudoctor.render import explain
from cpudoctor.render.view import View

TOPICS = tuple(dict.fromkeys(id.partition(".")[0] for id in CATALOGUE))


def matching_ids(pattern: str) -> list[str]:
    """The ids that a finding's id or a topic stands for."""
    name = pattern.strip().lower().removesuffix(".*")
    ids = [id for id in CATALOGUE if name in (id, id.partition(".")[0])]
    if not ids:
        close = difflib.get_close_matches(name, [*CATALOGUE, *TOPICS], 1)
        hint = f"did you mean {close[0]}?" if close else "`cpudoctor explain` lists them"
        raise BadInput(f"no finding or topic is called {pattern!r}; {hint}")
    return ids


def view(
    as_json: bool,
    markdown: bool,
    only: list[str] | None,
    skip: list[str] | None,
    shell: str | None = None,
) -> View:
    if as_json and markdown:
        raise BadInput("--json and --markdown cannot be used together")
    wanted, unwanted = (
        frozenset(id for given in names for name in given.split(",") for id in matching_ids(name))
        for names in (only or [], skip or [])
    )
    return View(as_json, markdown, wanted, unwanted, shell)


def run(pattern: str | None, markdown: bool) -> None:
    kinds = [CATALOGUE[id] for id in (matching_ids(pattern) if pattern else CATALOGUE)]
    render = explain.page if markdown else explain.entries if pattern else explain.listing
    console.show(render(kinds))
