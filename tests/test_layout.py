"""The direction of imports, and the installed package."""

import ast
import subprocess
import sys

import pytest
import rigs

SOURCE = rigs.REPO / "cpudoctor"
BASICS = {"", "errors", "files", "core"}
MAY_IMPORT = {
    "core": set(),
    "inside": {"core"},
    "roofline": {"core"},
    "emit": BASICS,
    "model": BASICS,
    "probes": BASICS | {"model", "inside"},
    "profiling": {"model", "roofline"},
    "tuning": {"core", "errors", "model"},
    "checks": {"core", "model", "emit", "profiling", "roofline"},
    "fleet": {"core", "model", "checks"},
    "measure": BASICS | {"model", "probes", "roofline", "tuning", "watch"},
    "hook": BASICS | {"inside"},
    "watch": {"core", "errors", "inside", "model", "probes", "checks"},
    "api": BASICS | {"inside", "model", "probes", "checks", "measure", "profiling", "render"},
    "render": BASICS | {"model", "checks", "roofline", "profiling", "tuning"},
}


def imports(layer):
    for path in (SOURCE / layer).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("layer", MAY_IMPORT)
def test_imports_flow_one_way(layer):
    ours = {name.split(".")[1] for name in imports(layer) if name.startswith("cpudoctor.")}
    assert ours - {layer, "__version__"} <= MAY_IMPORT[layer]


@pytest.mark.parametrize("layer", ["core", "inside"])
def test_what_runs_in_another_python_needs_only_the_standard_library(layer):
    assert {name.split(".")[0] for name in imports(layer)} <= {
        *sys.stdlib_module_names,
        "cpudoctor",
    }


def test_checks_cannot_read_the_machine():
    forbidden = ("os.", "sys.", "pathlib.", "subprocess.", "psutil.", "cpudoctor.core.host.")
    assert not [name for name in imports("checks") if f"{name}.".startswith(forbidden)]


def test_the_planner_runs_on_python_3_8():
    code = """
from cpudoctor.core import detect, host, plan, setting
live = host.Host()
facts = setting.Setting(detect.read_machine(live), {"OMP_PROC_BIND": "true", "OMP_NUM_THREADS": "1"})
print(plan.make_plan(facts, detect.read_ram(live), detect.read_libc(live), plan.Options()).threads)
"""
    command = [rigs.path("python38/bin/python"), "-c", code]
    assert subprocess.check_output(command, cwd=rigs.REPO) == b"1\n"


@pytest.mark.parametrize(
    ("module", "heavy"),
    [
        ("cpudoctor", {"torch", "numpy", "typer"}),
        ("cpudoctor.cli.app", {"rich", "psutil", "tabulate"}),
    ],
)
def test_importing_stays_light(module, heavy):
    loaded = subprocess.check_output(
        [sys.executable, "-c", f"import sys, {module}; print(*sys.modules)"]
    )
    assert not heavy & set(loaded.decode().split())
