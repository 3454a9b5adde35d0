"""The real programs that tests drive. A missing one skips the test, and in CI fails it."""

import importlib.util
import os
import shutil
from pathlib import Path

import pytest

REPO = Path(__file__).parents[2]
SAMPLES = REPO / "tests" / "samples"
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
FOLDER = Path(os.environ.get("CPUDOCTOR_RIGS") or CACHE / "cpudoctor-rigs")
# With tests/ on the path, tests/torch is a namespace package of that name, which has no origin.
HAVE_TORCH = getattr(importlib.util.find_spec("torch"), "origin", None) is not None
SLOW = (
    "pwsh",
    "zsh",
    "fish",
    "tcsh",
    "chromium",
    "docker-compose",
    "kubernetes-validate",
    "buildah",
)


def missing(what):
    # CI's first run comes before the rigs are installed. Its second takes what that one skipped.
    is_due = os.environ.get("CI") and not os.environ.get("CPUDOCTOR_TEST_WITHOUT_RIGS")
    (pytest.fail if is_due else pytest.skip)(f"{what} is missing; see .ci/rigs")


def once():
    """Guards a slow test of another program, which the doctor's Python makes no difference to."""
    if os.environ.get("CPUDOCTOR_TEST_WITHOUT_TORCH"):
        pytest.skip("the environment with torch runs this")


def program(name):
    if name in SLOW:
        once()
    folders = [
        os.environ["PATH"],
        *(f"{FOLDER}/{rig}/bin" for rig in ("pwsh", "validators", "k8s")),
    ]
    return shutil.which(name, path=os.pathsep.join(folders)) or missing(name)


def path(relative):
    once()
    return FOLDER / relative if (FOLDER / relative).exists() else missing(relative)


def tcmalloc():
    if not any(Path("/usr/lib").glob("*/libtcmalloc*")):
        missing("tcmalloc")


def require_library(name):
    if not importlib.util.find_spec(name):
        missing(name)


def library(name):
    require_library(name)
    return importlib.import_module(name)


def torch():
    """Also guards the slow rigs, which one run of the suite is enough for."""
    if os.environ.get("CPUDOCTOR_TEST_WITHOUT_TORCH"):
        pytest.skip("this environment has no torch on purpose")
    if not HAVE_TORCH:
        missing("torch")


def recorded_machines():
    folder = REPO.parent / "shared" / "machines"
    return folder if folder.is_dir() else None
