"""`check` on conda-forge's builds of torch."""

import pytest
import rigs
from results import AMBIENT

pytestmark = pytest.mark.usefixtures("torch")


@pytest.mark.parametrize(("rig", "version"), [("torch20", "2.0."), ("torch214", "2.14.")])
def test_conda_forge_builds_on_llvm_openmp(doctor, two_cpus, rig, version):
    env = {"KMP_AFFINITY": "granularity=fine,compact,1,0", "GOMP_SPINCOUNT": "0"}
    result = doctor("check", "--json", "--python", rigs.path(rig), env=env, under=two_cpus)
    torch, libraries = result.json["torch"], result.json["libraries"]
    assert torch["version"].startswith(version) and result.json["python"]["torch_from_conda"]
    assert (torch["threads"], torch["cpus_after_import"]) == (2, 1)
    # The environment has a libiomp5.so too, which is a link to libomp.
    states = [libraries[name]["state"] for name in ("mkl", "onednn", "libomp", "libiomp5")]
    assert states == ["loaded", "loaded", "loaded", "absent"]
    assert result.alarms - AMBIENT == {"threads.binding"}
    assert "GOMP_SPINCOUNT" in result.finding("env.inert")["summary"]
