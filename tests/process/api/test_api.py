"""The Python API, where it changes the process or starts another."""

import sys

import pytest
import pythons

import cpudoctor
from cpudoctor.api import base


@pytest.fixture
def script(two_cpus):
    def run(code, *flags, **env):
        return pythons.run(
            sys.executable, f"import cpudoctor\n{code}", *flags, env=env, under=two_cpus
        )

    return run


def test_every_public_name_loads_without_torch_or_typer_and_is_documented(script):
    code = "print(all(getattr(cpudoctor, n).__doc__ for n in cpudoctor.__all__)); cpudoctor.report()\nimport sys; print({'torch', 'numpy', 'typer'} & set(sys.modules))"
    assert script(code).stdout == "True\nset()\n"


@pytest.mark.parametrize(
    ("arguments", "env", "expected"),
    [
        ("", {}, "2 None None"),
        ("", {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}, "1 1 None"),
        ("1, 'Passive'", {"OMP_NUM_THREADS": "2", "MKL_NUM_THREADS": "2"}, "1 None PASSIVE"),
    ],
)
def test_apply_env(script, arguments, env, expected):
    code = f"v = cpudoctor.apply_env({arguments})\nassert v == cpudoctor.apply_env()\nprint(*map(v.get, ('OMP_NUM_THREADS', 'MKL_NUM_THREADS', 'OMP_WAIT_POLICY')))"
    assert script(code, "-W", "error", **env).stdout == expected + "\n"


def test_apply_env_names_the_line_that_is_too_late(script, fake_torch):
    assert (
        "apply_env() at <string>:3 is too late for torch"
        in script("import torch\ncpudoctor.apply_env()").stderr
    )
    assert script("cpudoctor.apply_env()\nimport torch\ncpudoctor.apply_env()").stderr == ""


def test_a_count_from_apply_env_holds_under_run(doctor, fake_torch, two_cpus):
    code = f"import cpudoctor; cpudoctor.apply_env(1); {pythons.THREADS}"
    result = doctor("run", "--", sys.executable, "-c", code, under=two_cpus)
    assert result.out == "1\n" and "WARN" not in result.err


INIT_TWICE = """
import torch
text = cpudoctor.init(1)
assert text == cpudoctor.report() and "oneDNN:           on" in text
first = torch.get_num_threads(), torch.get_num_interop_threads()
cpudoctor.init(model_kind="IMG", interop_threads=7)
print(*first, torch.get_num_threads(), torch.get_float32_matmul_precision())
"""


def test_init_twice(script, torch):
    relaxed = base.this_machine().isa["amx_fp16"]
    assert script(INIT_TWICE, "-W", "error").stdout == f"1 1 2 {'high' if relaxed else 'highest'}\n"


def test_a_monitor_speaks_without_logging_and_lets_python_exit(script):
    done = script("cpudoctor.start_mem_monitor(1000).stop(); cpudoctor.start_mem_monitor(1000)")
    assert done.stdout == "" and done.stderr.startswith("cpudoctor: RSS ")


def test_check_returns_data_that_displays_as_text(monkeypatch, fake_torch):
    monkeypatch.setenv("OMP_WAIT_POLICY", "<script>")
    findings = cpudoctor.check()
    (found,) = [finding for finding in findings if finding.id == "env.malformed"]
    assert isinstance(found, cpudoctor.Finding) and found.status == "warn"
    assert "&lt;script&gt;" in findings._repr_html_() and "<script>" not in findings._repr_html_()
    assert "WARN  env.malformed" in repr(findings)
