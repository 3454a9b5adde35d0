"""Native libraries that are loaded on purpose."""

from dataclasses import replace

from cpudoctor.checks import diagnose
from cpudoctor.core.machine.host import Host
from cpudoctor.core.plan.planner import Plan
from cpudoctor.model.snapshot import Library, Torch
from cpudoctor.probes.collect import survey


def test_a_runtime_that_tune_preloaded_draws_no_warning():
    env = {"LD_PRELOAD": "/lib/libiomp5.so"}
    libraries = {
        name: Library("loaded", paths=(f"/lib/{name}.so",)) for name in ("libgomp", "libiomp5")
    }
    snapshot = replace(survey(Host()), env=env, torch=Torch("ok"), libraries=libraries)
    for tuned_on, expected in (({}, True), ({"torch": "2.13.0"}, False)):
        findings = diagnose(replace(snapshot, plan_file=Plan(env=env, tuned_on=tuned_on)))
        assert any(finding.id == "libs.two-openmp" for finding in findings) == expected
