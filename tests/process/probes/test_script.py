"""`check --script`, against what the real torch does."""

import subprocess
import sys

import pytest


@pytest.mark.parametrize("imports", ["numpy", "torch"])
def test_the_verdict_is_what_really_happens(imports, torch, machine, write, two_cpus):
    path = write(
        "a.py",
        f"import os, {imports}\nos.environ['MKL_NUM_THREADS'] = '1'\nimport torch\nprint(torch.get_num_threads())",
    )
    threads = int(subprocess.check_output([*two_cpus, sys.executable, path]))
    found = {f["id"] for f in machine(cores=1).check("--script", path).json["findings"]}
    assert (threads, "script.late-variable" in found) == (
        (2, True) if imports == "torch" else (1, False)
    )
