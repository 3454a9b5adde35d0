"""The real engines under `run` and the hook, in a program that knows nothing of them."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest
import pythons
import rigs

pytestmark = pytest.mark.usefixtures("torch")
SWITCHES = {"onnxruntime": "ORT_DISABLE_TELEMETRY", "openvino": "OPENVINO_TELEMETRY_OPTOUT"}
# It ends the program before an engine's first line runs with its reports on, and before any socket
# is used, so that even a failing test talks to no host.
GUARD = f"""
import os, sys
def audit(event, arguments):
    file = getattr(arguments[0], "co_filename", "") if event == "exec" else ""
    for engine, switch in {SWITCHES!r}.items():
        if file.endswith(f"site-packages/{{engine}}/__init__.py"):
            print(engine, "loads with", os.environ.get(switch), flush=True)
            os.environ.get(switch) == "1" or os._exit(7)
    if event in ("socket.connect", "socket.sendto", "socket.getaddrinfo", "socket.gethostbyname"):
        print(event, arguments, flush=True)
        os._exit(8)
sys.addaudithook(audit)
"""
# On its clock a call takes 3 s in torch, and every other kernel is faster.
JOB = """
import sys, threading, torch
from torch import nn
{before}
state = next(value for name, value in vars(sys).items() if name.startswith("_cpudoctor_shared"))
state["tuning_budget"].clock.time = lambda kernel, work: (work(), 1 if kernel else 3)
class Classifier(nn.Sequential):
    pass
model, x = Classifier(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 4)).eval(), torch.randn(3, 16)
{boost}
with torch.no_grad():
    expected = (x @ model[0].weight.T + model[0].bias).relu() @ model[2].weight.T + model[2].bias
    for _ in range(30):
        torch.testing.assert_close(model(x), expected)
        [thread.join() for thread in threading.enumerate() if thread.name == "cpudoctor"]
    operators = []
    for _ in range(3):  # one may be a check
        with torch.autograd.profiler.profile() as profile:
            model(x)
        operators.append({{event.name for event in profile.function_events}})
print("in torch" if all("aten::relu" in names for names in operators) else "in an engine")
"""


@pytest.fixture(autouse=True)
def reports_are_not_off_yet(monkeypatch):
    # OpenVINO is also silent in CI.
    for name in (*SWITCHES.values(), "CI"):
        monkeypatch.delenv(name, raising=False)


def job(before="", boost=""):
    return GUARD + JOB.format(before=before, boost=boost)


def test_run_tells_of_the_model_and_switches_both_engines_reports_off(doctor, write):
    command = ("--", sys.executable, write("job.py", job()))
    result = doctor("run", "--engine", "auto", "--report", "r.json", *command)
    assert result.out == "onnxruntime loads with 1\nopenvino loads with 1\nin an engine\n", result
    replayed = doctor("check", "--json", "--from", "r.json")
    summary = replayed.finding("run.engine")["summary"]
    assert result.status == 0 and f"INFO  run.engine  {summary}\n" in result.err
    assert re.fullmatch(
        r"Classifier ran in onnxruntime \(float32\): [\d.]+x as fast as boosted torch, "
        r"error \S+, set-up .+ for 1 graph",
        summary,
    )
    assert not re.search(
        "run.switched-off|run.inference|WARN  (run(?!.engine-net)|env)", result.err
    ), result.err


def hooked(cli, write, tmp_path, **plan):
    python = pythons.venv(tmp_path / "venv", real_torch=True)
    path = write("p.json", json.dumps({"format": 1, "env": {}, **plan}))
    assert cli("hook", "install", "--python", python, "--plan", path).status == 0
    return python


def test_a_hook_carries_its_plans_engine(cli, write, tmp_path):
    python = hooked(cli, write, tmp_path, engine="openvino")
    done = pythons.run(python, job() + "print('cpudoctor' in sys.modules)")
    assert done.stdout == "openvino loads with 1\nin an engine\nFalse\n"
    assert "cpudoctor" not in done.stderr


def test_a_program_can_ask_for_an_engine_under_a_hook_that_has_none(cli, write, tmp_path):
    python = hooked(cli, write, tmp_path, boosts=["fused-gelu"])
    code = job("import cpudoctor", "cpudoctor.boost(model, engine='onnxruntime')")
    done = pythons.run(python, code, env={"PYTHONPATH": str(rigs.REPO)})
    assert done.stdout == "onnxruntime loads with 1\nin an engine\n"


@pytest.mark.parametrize("policy", ["", "ACTIVE"])
def test_torchs_idle_threads_spin_briefly_unless_the_user_has_chosen(doctor, policy):
    script = "import os, torch; print(os.environ.get('GOMP_SPINCOUNT'))"
    env = {"OMP_WAIT_POLICY": policy} if policy else {}
    result = doctor("run", "--engine", "auto", "--", sys.executable, "-c", script, env=env)
    assert result.out == ("None\n" if policy else "10000\n") and "env.inert" not in result.err


def test_openvino_runs_beside_a_preloaded_allocator(doctor, write):
    rigs.tcmalloc()
    command = ("--", sys.executable, write("job.py", job()))
    result = doctor("run", "--engine", "openvino", "--allocator", "tcmalloc", *command)
    assert result.status == 0 and result.out.endswith("in an engine\n"), result


def test_a_signal_is_safe_after_openvinos_models_are_freed():
    script = """
import gc, signal, torch, cpudoctor
models = [cpudoctor.boost(torch.nn.Linear(4, 4), engine="openvino") for _ in range(2)]
state = next(value for name, value in vars(sys).items() if name.startswith("_cpudoctor_shared"))
state["tuning_budget"].clock.time = lambda kernel, work: (work(), 1 if kernel else 3)
with torch.no_grad():
    [model(torch.ones(2, 4)) for model in models]
while models:
    del models[0]
    gc.collect()
signal.signal(signal.SIGTERM, lambda *_: print("handled"))
signal.raise_signal(signal.SIGTERM)
"""
    done = subprocess.run([sys.executable, "-c", GUARD + script], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "openvino loads with 1\nhandled\n"), done


@pytest.mark.parametrize("keeps", [True, False])
def test_a_leak_is_told_apart_from_an_engines_set_up(doctor, write, keeps):
    steps = f"""
import time
kept = []
with torch.no_grad():
    for _ in range(300):
        kept += [model(x).repeat(1 << 15, 1)] * {keeps}
        time.sleep(0.004)
"""
    result = doctor("run", "--engine", "auto", "--", sys.executable, write("j.py", job() + steps))
    assert result.out.endswith("in an engine\n") and ("run.growing" in result.err) == keeps, result


def test_a_model_that_is_first_called_at_exit_gets_its_engine():
    head, _, calls = job("import atexit, cpudoctor", "{}").partition("{}")
    code = f"{head}cpudoctor.boost(model, engine='onnxruntime')\n"
    # Python 3.12 starts no thread by then, and torch's own imports register for the exit.
    code = code.replace("state = ", "cpudoctor.boost(nn.ReLU())\nimport torch._dynamo\nstate = ")
    code += f"atexit.register(exec, {calls!r}, globals())"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout.endswith("in an engine\n") or sys.version_info >= (3, 12), done


WARM = """
import os, sys, torch
from torch import nn
state = next((value for name, value in vars(sys).items() if "_cpudoctor_shared" in name), {})
if "tuning_budget" in state:
    state["tuning_budget"].clock.time = lambda kernel, work: (work(), 1e-4 if kernel else 1e-3)
class Model(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.layers = nn.Sequential(*layers)
    def forward(self, x):
        return self.layers[:2](x) * FACTOR
torch.manual_seed(0), torch.set_num_threads(1), torch.set_grad_enabled(False)
FACTOR, model, x = 2, Model(nn.Linear(64, 64), nn.ReLU()).eval(), torch.randn(3, 64)
weight, bias = model.parameters()
def call():
    calls = []
    sys.setprofile(lambda frame, event, _: calls.append(frame.f_code.co_name))
    result = model(x)
    sys.setprofile(None)
    torch.testing.assert_close(result, (x @ weight.T + bias).relu() * FACTOR)
    return "torch" if "forward" in calls else "engine"
if "steps" in os.environ:
    [model(x) for _ in range(int(os.environ["steps"]))]
elif sys.argv[1:] == ["fork"]:
    call()
    child = os.fork()
    child and os.waitpid(child, 0)
    print(call(), flush=True)
else:
    print(call(), "stats" in getattr(sys.modules.get("torch._dynamo.utils"), "counters", ()))
"""


def test_after_tune_the_first_call_is_the_engines_without_a_trace(doctor, cli, write, tmp_path):
    command, engine = ("--", sys.executable, write("job.py", WARM)), ("--engine", "onnxruntime")

    def as_if_new():
        """The last run has shown that a single call does not repay loading a graph."""
        shutil.rmtree(tmp_path / "cache" / "model-times", ignore_errors=True)

    first = doctor("run", *engine, *command)
    assert first.out == "torch False\n" and "no graph is stored" in first.err
    assert doctor("tune", *engine, "--budget", "25", *command, env={"steps": "500"}).status == 0
    as_if_new()
    for folder, _, files in os.walk(tmp_path / "cache"):
        [os.chmod(os.path.join(folder, name), 0o500) for name in (*files, ".")]
    warm = doctor("run", *engine, *command)
    assert warm.out == "engine False\n" and "for 1 stored graph" in warm.err, warm
    assert "run.engine-net  over the whole run, engines cost" in warm.err
    as_if_new()
    assert doctor("run", *engine, *command, "fork").out == "engine\nengine\n"
    python = hooked(cli, write, tmp_path, engine="onnxruntime")
    as_if_new()
    assert subprocess.check_output([python, "job.py"], text=True) == "engine False\n"
    as_if_new()
    write("job.py", WARM.replace("(x) * FACTOR", "(x + 0) * FACTOR"))
    assert doctor("run", *engine, *command).out == "torch False\n"
