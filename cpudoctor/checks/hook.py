"""The import hook."""

from collections.abc import Iterator

from cpudoctor.checks.base import Case, Kind, check
from cpudoctor.model.report import Finding

LOADED = Kind(
    "hook.loaded",
    "Whether cpudoctor's import hook, if installed, really loads in the examined Python.",
    "Python skips `usercustomize.py` in a venv, with `-s` or `-I`, and when PYTHONNOUSERSITE is "
    "set. A hook in that file then silently applies no settings.",
    "Run `cpudoctor hook install` for this Python, or remove the obstacle that `cpudoctor hook "
    "status` reports.",
)


@check(LOADED)
def loaded(case: Case) -> Iterator[Finding]:
    hook = case.snapshot.hook
    if hook and hook.active:
        yield LOADED("ok", "the hook is active")
    elif hook and hook.installed:
        obstacle = hook.obstacle or ""
        switches = [name for name in ("CPUDOCTOR_DISABLE", "PYTHONNOUSERSITE") if name in obstacle]
        fix = case.doctor("hook", "install")
        if "in its place" in obstacle or "fails before" in obstacle:
            fix = "mend or remove the file that is in the way"
        elif switches == ["CPUDOCTOR_DISABLE"] or (switches and hook.home in hook.installed):
            fix = case.shell.fix(dict.fromkeys(switches))
        yield LOADED(
            "info" if "CPUDOCTOR_DISABLE" in switches else "warn",
            f"the hook in {hook.installed[0]} is installed, but not loaded",
            obstacle,
            fix,
        )
