"""Faults planted for real, and found by probing the real torch."""

import importlib.util
import os
import re
import sys
from pathlib import Path

import pytest
import rigs
import shells
from results import AMBIENT
from shells import DOCTOR

pytestmark = pytest.mark.usefixtures("torch")


def test_a_clean_machine_draws_no_warning_and_replays(doctor, cli, write):
    result = doctor("check", "--json", env={"MY_TOKEN": "hunter2"})
    report = result.json
    assert (result.status, result.alarms - AMBIENT, result.err) == (0, set(), "")
    assert report["torch"]["state"] == "ok" and report["torch"]["threads"] >= 1
    assert report["machine"]["allowed_cpus"] == sorted(os.sched_getaffinity(0))
    assert (
        report["libraries"]["onednn"]["state"]
        == report["libraries"]["openblas"]["state"]
        == "loaded"
    )
    assert report["libraries"]["zentorch"]["state"] == "absent"
    assert report["env"] == {} and "hunter2" not in result.out
    assert cli("check", "--json", "--from", write("r.json", result.out)).json == report


def test_sick_variables_are_found_and_emit_env_cures_them_all(doctor, two_cpus):
    sick = {
        "OMP_NUM_THREADS": "8",
        "MKL_DYNAMIC": "FALSE",
        "OMP_PROC_BIND": "true",
        "KMP_AFFINITY": "compact",
        "KMP_DUPLICATE_LIB_OK": "TRUE",
        "MKL_DEBUG_CPU_TYPE": "5",
        "OMP_WAIT_POLCY": "passive",
        "ATEN_CPU_CAPABILITY": "default",
        "LD_PRELOAD": "/nowhere/libtcmalloc.so",
    }
    result = doctor("check", "--json", env=sick, under=two_cpus)
    assert result.alarms - AMBIENT == {
        *("threads.over-cpus", "threads.binding", "env.hides-fault", "env.misspelt"),
        *("cpu.isa-capped", "libs.preload-failed"),
    }
    torch = result.json["torch"]
    assert (torch["threads"], torch["cpus_after_import"], torch["capability"]) == (8, 1, "DEFAULT")
    inert = [f["summary"] for f in result.json["findings"] if f["id"] == "env.inert"]
    assert [summary.split("=")[0] for summary in inert] == ["MKL_DEBUG_CPU_TYPE", "KMP_AFFINITY"]

    cure = ["bash", "-c", f'eval "$({DOCTOR} emit-env)"; exec "$@"', "bash"]
    after = doctor("check", "--json", env=sick, under=[*two_cpus, *cure])
    assert after.alarms - AMBIENT == set() and "env.inert" not in after.having("info")
    assert after.json["torch"]["threads"] == 2


def test_a_mask(doctor, two_cpus):
    cpu = two_cpus[-1].split(",")[0]
    result = doctor("check", "--json", env={"OMP_NUM_THREADS": "2"}, under=["taskset", "-c", cpu])
    assert result.json["machine"]["allowed_cpus"] == [int(cpu)]
    assert result.finding("threads.over-cpus")["fix"] == "export OMP_NUM_THREADS=1"
    fix = result.finding("cores.restricted")["fix"]
    done = shells.run("bash", fix, "nproc", under=["taskset", "-c", cpu])
    assert int(done.stdout.split()[-1]) > 1


def test_a_quota(doctor, two_cpus, one_cpu_quota):
    result = doctor("check", "--json", "--strict", under=[*one_cpu_quota, *two_cpus])
    assert (result.status, result.json["machine"]["cpu_quota"]) == (1, 1)
    assert result.finding("threads.over-quota")["fix"] == "export OMP_NUM_THREADS=1"


def test_low_limits_and_their_fixes(doctor):
    limits = [rigs.program("prlimit"), "--nofile=200:", f"--as={3 << 30}:"]
    result = doctor("check", "--json", under=limits)
    fixes = [result.finding(id)["fix"] for id in ("limits.open-files", "limits.address-space")]
    words = shells.run("bash", *fixes, "ulimit -n", "ulimit -v", under=limits).stdout.split()
    assert int(words[0]) >= 1024 and words[1] == b"unlimited"


def test_the_real_npu_adapter_breaks_the_import_and_the_fix_mends_it(doctor):
    env = {"PYTHONPATH": str(rigs.path("npu"))}
    result = doctor("check", "--json", env=env)
    found = result.finding("torch.import-failed")
    assert result.status == 1 and "libhccl.so" in found["summary"]
    assert result.json["libraries"]["torch_npu"]["state"] == "broken"
    shells.run(
        "bash",
        "set -e",
        found["fix"],
        f"{sys.executable} -c 'import torch'",
        env={**os.environ, **env},
    )


def test_optional_packages_are_installed_loaded_or_broken(doctor, write, tmp_path):
    write("site/bitsandbytes.py", "import ctypes; ctypes.CDLL('libcudart.so.99')")
    write("site/zentorch.py", "")
    write("site/torch_musa.py", "def load(): pass")
    write("site/torch_musa-1.0.dist-info/METADATA", "Name: torch-musa\nVersion: 1.0")
    write("site/torch_musa-1.0.dist-info/entry_points.txt", "[torch.backends]\nm = torch_musa:load")
    write("site/torch_gcu.py", "import os; print('no driver', flush=True); os._exit(127)")
    write("site/intel_extension_for_pytorch.py", "")
    write("site/intel_extension_for_pytorch-2.8.0.dist-info/METADATA", "Name: x\nVersion: 2.8.0")
    env = {"PYTHONPATH": str(tmp_path / "site"), "PLATFORM_ENV": "cambricon_mlu"}
    result = doctor("check", "--json", env=env)
    libraries = result.json["libraries"]
    names = ("bitsandbytes", "zentorch", "torch_musa", "torch_gcu", "torch_mlu")
    states = ["broken", "installed", "loaded", "broken", "absent"]
    assert [libraries[name]["state"] for name in names] == states
    assert libraries["torch_gcu"]["error"].endswith("no driver")
    assert result.alarms - AMBIENT == {"libs.broken", "libs.mismatch", "libs.adapter"}
    assert "uninstall" in result.finding("libs.mismatch")["fix"]


def test_a_second_openmp_runtime_beside_a_preloaded_allocator(doctor):
    preload = f"libjemalloc.so.2:{rigs.path('torch20/lib/libomp.so')}"
    result = doctor("check", "--json", env={"LD_PRELOAD": preload})
    assert result.finding("libs.two-openmp")["fix"] == "export LD_PRELOAD=libjemalloc.so.2"
    assert result.json["libraries"]["jemalloc"]["state"] == "loaded"
    assert result.json["libraries"]["mimalloc"]["state"] == "installed"


def test_a_package_that_brings_its_own_runtime_and_prints(doctor, write, tmp_path):
    folder = tmp_path / "site-packages"
    write(
        "site-packages/rival.py",
        f"import ctypes\nctypes.CDLL('{folder}/rival.libs/libiomp5.so')\nprint('hello')\nload = int",
    )
    write("site-packages/rival-1.dist-info/entry_points.txt", "[torch.backends]\nr = rival:load")
    write("site-packages/rival-1.dist-info/METADATA", "Name: rival\nVersion: 1")
    write("site-packages/rival.libs/libiomp5.so", "").write_bytes(
        rigs.path("torch20/lib/libomp.so").read_bytes()
    )
    result = doctor("check", "--json", env={"PYTHONPATH": str(folder)})
    evidence = result.finding("libs.two-openmp")["evidence"]
    assert re.findall(r"(\w+) brought", evidence) == ["torch", "rival"]
    assert result.finding("torch.noise")["evidence"] == "hello"


def test_local_files_that_hide_modules_are_found_without_being_run(doctor, write, tmp_path):
    for name in ("torch.py", "random.py", "train.py"):
        write(f"job/{name}", "open('ran', 'w')")
    result = doctor("check", "--json", "--script", "job/train.py")
    shadows = [f for f in result.json["findings"] if f["id"] == "torch.shadowed"]
    assert [f["status"] for f in shadows] == ["fail", "warn"]
    assert result.json["torch"]["state"] == "ok" and not (tmp_path / "ran").exists()
    shells.run("bash", *(f["fix"] for f in shadows))
    assert sorted(os.listdir("job")) == ["my_random.py", "my_torch.py", "train.py"]


def test_a_preloaded_libgomp_pins_even_the_doctor(doctor, two_cpus):
    libgomp = next(Path(importlib.util.find_spec("torch").origin).parent.rglob("libgomp*"), None)
    env = {"LD_PRELOAD": str(libgomp or "libgomp.so.1"), "OMP_PROC_BIND": "true"}
    found = doctor("check", "--json", env=env, under=two_cpus).finding("cores.restricted")
    assert (found["status"], found["fix"]) == ("warn", "unset OMP_PROC_BIND")
