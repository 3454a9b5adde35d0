import sys

import pytest

from cpudoctor.core.machine.host import Host
from cpudoctor.core.plan.planner import Options
from cpudoctor.emit.workers import considered
from cpudoctor.launch import plans
from cpudoctor.probes.collect import survey


@pytest.fixture
def script_for(write, monkeypatch):
    monkeypatch.syspath_prepend(write("site/ray/__init__.py", "").parent.parent)

    def plan(sysroot, **options):
        snapshot = plans.with_options(survey(Host(str(sysroot.root))), Options(**options), None)
        return considered(plans.plan_for(snapshot), snapshot, sys.executable)

    return plan


def test_with_ray_a_count_that_torch_takes_anyway_is_left_out(machine, script_for):
    plan, warning = script_for(machine())
    assert (plan.env["OMP_NUM_THREADS"], plan.env.get("MKL_DYNAMIC"), warning) == (None, None, None)
    assert "OMP_NUM_THREADS" not in plan.env["CPUDOCTOR_SET"]


def test_a_count_that_is_needed_stays_with_a_warning(machine, script_for):
    plan, warning = script_for(machine().cgroup("cpu.max", "400000"))
    assert plan.env["OMP_NUM_THREADS"] == "4" and "cpudoctor run" in warning


def test_the_users_count_stays(machine, script_for):
    for plan, warning in (
        script_for(machine(), threads=6),
        script_for(machine().env(OMP_NUM_THREADS=6)),
    ):
        assert (plan.env["OMP_NUM_THREADS"], warning) == ("6", None)
