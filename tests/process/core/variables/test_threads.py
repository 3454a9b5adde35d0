"""The predicted thread count, against the real runtimes."""

import os
import subprocess
import sys

import pytest

from cpudoctor.core.machine.topology import Machine
from cpudoctor.core.variables import threads

pytestmark = pytest.mark.usefixtures("torch")


ASK_LIBRARY = """
import ctypes, importlib.util, os
lib = os.path.join(os.path.dirname(importlib.util.find_spec("torch").origin), "lib")
print(ctypes.CDLL(lib + "/libtorch_cpu.so")._ZN2at15get_num_threadsEv())
"""


@pytest.mark.parametrize(
    "env",
    [
        *({"OMP_NUM_THREADS": v, "MKL_DYNAMIC": "FALSE"} for v in ("3,2", " 3\r", "+3", "3x", "0")),
        *(
            {"MKL_NUM_THREADS": v, "MKL_DYNAMIC": "FALSE"}
            for v in ("03", "3\r", "3,2", "+3", "0", "")
        ),
        *({"OMP_NUM_THREADS": "5", "MKL_DYNAMIC": v} for v in ("false", "False", "0", "FALSE\r")),
        {"MKL_NUM_THREADS": "1", "OMP_NUM_THREADS": "2"},
        {"MKL_NUM_THREADS": "2", "MKL_DOMAIN_NUM_THREADS": "MKL_DOMAIN_ALL=1"},
        {"OMP_NUM_THREADS": "2", "MKL_DOMAIN_NUM_THREADS": "MKL_DOMAIN_ALL=1"},
    ],
    ids=str,
)
def test_counts_are_read_as_the_real_runtimes_read_them(env, two_cpus):
    if os.uname().machine != "x86_64":
        pytest.skip("only the x86 build has MKL")
    command = [*two_cpus, sys.executable, "-c", ASK_LIBRARY]
    real = subprocess.run(command, env={**os.environ, **env}, capture_output=True, check=True)
    assert int(real.stdout) == threads.predict(env, Machine(arch="x86_64", allowed_cores=2))
