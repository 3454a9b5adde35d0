"""The review of variables, and that its fixes end the complaints."""

import random
import shlex

import pytest
from machines import AMX, AVX2, AVX512

from cpudoctor.core.variables.spelling import meant
from cpudoctor.core.variables.table import DEAD, VARIABLES

FAULTS = [
    ({"MKL_NUM_THREADS": "1", "OMP_NUM_THREADS": "2"}, "env.conflict"),
    ({"MKL_DOMAIN_NUM_THREADS": "MKL_DOMAIN_BLAS=1"}, "env.conflict"),
    ({"OMP_THREAD_LIMIT": "1"}, "env.conflict"),
    ({"KMP_LIBRARY": "serial"}, "env.conflict"),
    *(({"MKL_NUM_THREADS": v}, "env.malformed") for v in ("abc", "4,2", " 2", "2 ", "2\r", "-1")),
    *(
        ({"OMP_NUM_THREADS": v}, "env.malformed")
        for v in ("", "0", '"4"', "4.0", "9" * 11, "\u0664")
    ),
    ({"MKL_DYNAMIC": "False"}, "env.malformed"),
    ({"OMP_DYNAMIC": "0"}, "env.malformed"),
    ({"OMP_PROC_BIND": "1"}, "env.malformed"),
    ({"OMP_WAIT_POLICY": "busy"}, "env.malformed"),
    ({"ATEN_CPU_CAPABILITY": "AVX2"}, "env.malformed"),
    ({"ONEDNN_MAX_CPU_ISA": "AVX2\r"}, "env.malformed"),
    ({"THP_MEM_ALLOC_ENABLE": "true"}, "env.malformed"),
    ({"MALLOC_TRIM_THRESHOLD_": "64M"}, "env.malformed"),
    ({"OMP_NUM_THREAD": "4"}, "env.misspelt"),
    ({"OMP_PROC_BND": "true"}, "env.misspelt"),
    ({"MALLOC_TRIM_THRESHOLD": "1000000"}, "env.misspelt"),
    ({"KMP_DUPLICATE_LIB_OK": "True"}, "env.hides-fault"),
    ({"OMP_PROC_BIND": "true"}, "threads.binding"),
    ({"OMP_PLACES": "cores"}, "threads.binding"),
    ({"GOMP_CPU_AFFINITY": "0-5"}, "threads.binding"),
    ({"KMP_AFFINITY": "granularity=fine,compact,1,0"}, "threads.binding"),
    ({"OMP_NUM_THREADS": "64"}, "threads.over-cpus"),
    ({"MKL_NUM_THREADS": "64", "MKL_DYNAMIC": "FALSE"}, "threads.over-cpus"),
    ({"OPENBLAS_NUM_THREADS": "64"}, "threads.other-pool"),
    ({"MKL_THREADING_LAYER": "SEQUENTIAL"}, "libs.threading-layer"),
    ({"ATEN_CPU_CAPABILITY": "default"}, "cpu.isa-capped"),
    ({"DNNL_MAX_CPU_ISA": "sse41"}, "cpu.isa-capped"),
    ({"MKL_ENABLE_INSTRUCTIONS": "SSE4_2"}, "cpu.isa-capped"),
    ({"MKL_CBWR": "COMPATIBLE"}, "cpu.isa-capped"),
    ({"ATEN_CPU_CAPABILITY": "avx512"}, "cpu.isa-overstated"),
    ({"ACCELERATE_MIXED_PRECISION": "bf16"}, "cpu.half-precision"),
    ({"PLATFORM_ENV": "ASCEND-NPU"}, "env.misspelt"),
]


def after_plan(env, plan):
    return {name: value for name, value in {**env, **plan["env"]}.items() if value is not None}


def after_fix(env, fix):
    env = dict(env)
    for verb, word in map(shlex.split, fix.split("; ")):
        name, _, value = word.partition("=")
        env.update({name: value}) if verb == "export" else env.pop(name)
    return env


@pytest.mark.parametrize(("env", "id"), FAULTS, ids=str)
def test_each_fault_is_found_and_both_cures_work(machine, env, id):
    desktop = machine()
    result = desktop.env(**env).check()
    assert result.alarms == {id}
    assert desktop.env(**after_fix(env, result.finding(id)["fix"])).check().alarms == set()
    assert desktop.env(**after_plan(env, result.json["plan"])).check().alarms == set()


@pytest.mark.parametrize(
    "env",
    [
        *({"OMP_NUM_THREADS": value} for value in ("6", "6,2", " 6 ", "6\r")),
        {"OMP_NUM_THREADS": "6", "MKL_NUM_THREADS": "6", "OPENBLAS_NUM_THREADS": "1"},
        {"OMP_NUM_THREADS": "12", "MKL_DYNAMIC": "FALSE"},
        {"MKL_NUM_THREADS": ""},
        {"OMP_PROC_BIND": "false", "OMP_PLACES": "cores"},
        {"OMP_PROC_BIND": "close", "OMP_PLACES": "sockets"},
        {"KMP_AFFINITY": "disabled", "KMP_DUPLICATE_LIB_OK": "FALSE"},
        {"ATEN_CPU_CAPABILITY": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2", "MKL_CBWR": "AUTO"},
        {"OMP_WAIT_POLICY": "Passive", "OMP_THREAD_LIMIT": "64", "MALLOC_ARENA_MAX": "2"},
    ],
    ids=str,
)
def test_sound_settings_draw_nothing(machine, env):
    assert machine().env(**env).check().having("fail", "warn", "info") == set()


@pytest.mark.parametrize(
    ("env", "id"),
    [
        ({"MKL_DEBUG_CPU_TYPE": "5"}, "env.inert"),
        ({"TORCH_NUM_THREADS": "4"}, "env.inert"),
        ({"ONEDNN_DEFAULT_FPMATH_MODE": "BF16"}, "env.inert"),
        ({"ONEDNN_VERBOSE": "1"}, "env.debugging"),
    ],
)
def test_what_costs_nothing_or_may_be_meant_is_information(machine, env, id):
    result = machine().env(**env).check()
    assert (result.having("info"), result.alarms) == ({id}, set())
    assert result.json["plan"]["env"].items() >= dict.fromkeys(env).items()


@pytest.mark.parametrize(
    ("flags", "cap", "lost"),
    [(AVX512, "AVX2", "AVX-512"), (AMX, "AVX512_CORE_BF16", "AMX"), (AVX512, "AVX512_CORE", None)],
)
def test_a_cap_is_judged_against_the_cpu(machine, flags, cap, lost):
    findings = machine(flags=flags).env(ONEDNN_MAX_CPU_ISA=cap).check().json["findings"]
    named = [f["summary"].split()[-1] for f in findings if f["id"] == "cpu.isa-capped"]
    assert named == ([lost] if lost else [])


@pytest.mark.parametrize(
    ("name", "target"),
    [
        *(
            (n, "OMP_NUM_THREADS")
            for n in ("omp_num_threads", "OPM_NUM_THREADS", "OMP_THREADS_NUM")
        ),
        *(
            (n, "OMP_NUM_THREADS")
            for n in ("OMP_NUMTHREADS", "OMP_NUM_THRAEDS", "OPENMP_NUM_THREADS")
        ),
        ("OPENBLASS_NUM_THREADS", "OPENBLAS_NUM_THREADS"),
        *((n, None) for n in ("APP_NUM_THREADS", "ML_NUM_THREADS", "NUM_THREADS", "OMP_NUM_TEAMS")),
        *((n, None) for n in ("RAYON_NUM_THREADS", "MKLROOT", "LD_LIBRARY_PATH", "OMP_CACHE_DIR")),
    ],
)
def test_misspellings_and_other_programs_names(name, target):
    assert meant(name) == target


def test_after_the_plan_no_warning_remains_and_planning_again_changes_nothing(machine):
    rng = random.Random(1)
    sick = [pair for env, _ in FAULTS for pair in env.items()]
    values = [value for _, value in sick] + ["1", "3", "FALSE", "active", "\n", "a b"]
    names = sorted({*(name for name, row in VARIABLES.items() if row.deadlines), *DEAD})
    machines = [
        machine(),
        machine(flags=AMX).cgroup("cpu.max", "250000 100000"),
        machine(flags=AVX2, cores=1),
    ]
    for _ in range(120):
        env = dict(rng.sample(sick, 3))
        env.update({name: rng.choice(values) for name in rng.sample(names, 3)})
        target = rng.choice(machines)
        cured = after_plan(env, target.env(**env).plan())
        again = target.env(**cured).check()
        assert again.alarms == set(), env
        assert after_plan(cured, again.json["plan"]) == cured, env
