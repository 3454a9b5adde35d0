import json

import pytest
from machines import GIB

from cpudoctor.core.machine.detect import Ram
from cpudoctor.core.plan import allocator
from cpudoctor.core.plan.apply import ask_for_huge_pages

MALLOC = ("MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_", "MALLOC_TOP_PAD_")
TCMALLOC = "/usr/lib/x86_64-linux-gnu/libtcmalloc_minimal.so.4"


def applied(plan):
    return {name: value for name, value in plan["env"].items() if value is not None}


def test_the_default_plan(machine):
    env = machine().plan()["env"]
    assert env.pop("CPUDOCTOR_SET").startswith("OMP_NUM_THREADS=6,")
    assert env == {
        "OMP_NUM_THREADS": "6",
        "MKL_NUM_THREADS": None,
        "OMP_DYNAMIC": "FALSE",
        **dict(zip(MALLOC, map(str, (32 << 20, 2 * GIB, 64 << 20)), strict=True)),
    }


def test_mkl_may_keep_its_own_ways_unless_it_would_lower_the_count(machine):
    plans = (machine().plan("--threads", count)["env"] for count in ("6", "7"))
    assert [env.get("MKL_DYNAMIC") for env in plans] == [None, "FALSE"]


@pytest.mark.parametrize(
    ("smt", "quota", "options", "threads"),
    [
        (2, "max", "--workload lm", 8),
        (2, "max", "--workload vision", 12),
        (1, "max", "--workload lm", 6),
        (2, "700000", "--workload vision", 7),
        (2, "450000", "--workload general", 4),
        (2, "max", "--processes 4", 1),
        (2, "max", "--processes 100", 1),
        (2, "max", "--workload vision --processes 2", 6),
        (2, "100000", "--threads 5", 5),
    ],
)
def test_thread_rules(machine, smt, quota, options, threads):
    plan = machine(smt=smt).cgroup("cpu.max", f"{quota} 100000").plan(*options.split())
    assert (plan["threads"], plan["env"]["OMP_NUM_THREADS"]) == (threads, str(threads))


@pytest.mark.parametrize(
    ("env", "options", "threads"),
    [
        ({"OMP_NUM_THREADS": "2"}, "", 2),
        ({"MKL_NUM_THREADS": "3"}, "", 3),
        ({"OMP_NUM_THREADS": "2", "MKL_NUM_THREADS": "x"}, "", 2),
        ({"OMP_NUM_THREADS": "2", "MKL_NUM_THREADS": "3"}, "", 6),
        ({"OMP_NUM_THREADS": "13"}, "", 6),
        ({"OMP_NUM_THREADS": "2"}, "--workload lm", 8),
        ({"OMP_NUM_THREADS": "2"}, "--threads 4", 4),
        ({"OMP_NUM_THREADS": "2", "CPUDOCTOR_SET": "OMP_NUM_THREADS=2"}, "", 6),
        ({"OMP_NUM_THREADS": "2", "CPUDOCTOR_SET": "OMP_NUM_THREADS=6"}, "", 2),
    ],
)
def test_the_users_count_is_kept_unless_wrong_or_overruled(machine, env, options, threads):
    assert machine().env(**env).plan(*options.split())["threads"] == threads


def test_a_kept_count_is_not_recorded_as_ours(machine):
    assert "OMP_NUM" not in machine().env(OMP_NUM_THREADS=2).plan()["env"]["CPUDOCTOR_SET"]


def test_a_later_command_works_everything_out_afresh(machine):
    first = applied(machine().plan("--wait-policy", "active"))
    assert first["OMP_WAIT_POLICY"] == "ACTIVE"
    env = machine().memory(available=GIB).env(**first, LOCAL_WORLD_SIZE=3).plan()["env"]
    assert env["OMP_NUM_THREADS"] == "2"
    assert [env[name] for name in ("OMP_WAIT_POLICY", *MALLOC)] == [None] * 4


def test_a_thread_limit_does_not_undercut_the_plan(machine):
    assert (
        machine().env(OMP_THREAD_LIMIT=6).plan("--workload", "vision")["env"]["OMP_THREAD_LIMIT"]
        is None
    )


@pytest.mark.parametrize(("limit", "trim"), [(8 * GIB, GIB), (3 * GIB, GIB // 4), (GIB, None)])
def test_allocator_settings_scale_with_the_headroom(machine, limit, trim):
    env = machine().cgroup("memory.max", limit).plan()["env"]
    assert env.get("MALLOC_TRIM_THRESHOLD_") == (trim and str(trim))


def test_allocator_settings_are_left_out_where_they_do_not_belong(machine):
    for desktop in (
        machine().file("lib/ld-musl-x86_64.so.1", ""),
        machine().env(LD_PRELOAD=TCMALLOC),
        machine().env(MALLOC_TRIM_THRESHOLD_=65536),
        machine().remove("proc/meminfo"),
    ):
        assert not desktop.plan()["env"].keys() & set(MALLOC)


def test_ranks_with_their_own_masks_still_share_the_memory(machine):
    rank = machine(sockets=2).file("proc/self/status", "Cpus_allowed_list: 0-11")
    env = rank.cgroup("memory.max", 8 * GIB).env(LOCAL_WORLD_SIZE=2).plan()["env"]
    assert (env["OMP_NUM_THREADS"], env["MALLOC_TRIM_THRESHOLD_"]) == ("6", str(GIB // 2))


@pytest.mark.parametrize(
    ("mode", "env", "options", "value"),
    [
        ("always [madvise] never", {}, "", "glibc.malloc.hugetlb=1"),
        ("[always] madvise never", {}, "", None),
        ("always madvise [never]", {}, "", None),
        ("always [madvise] never", {"THP_MEM_ALLOC_ENABLE": "0"}, "", None),
        ("always [madvise] never", {"GLIBC_TUNABLES": "glibc.rtld.nns=8"}, "", None),
        ("always [madvise] never", {}, "--allocator system", None),
    ],
)
def test_huge_pages_are_asked_for_where_that_is_needed(machine, mode, env, options, value):
    desktop = machine().file("sys/kernel/mm/transparent_hugepage/enabled", mode).env(**env)
    assert desktop.plan(*options.split())["env"].get("GLIBC_TUNABLES") == value


def test_only_boosts_turn_off_the_threads_cache():
    ram = Ram(64 * GIB, 60 * GIB, huge_pages_on_request=True)
    plain, boosted = (allocator.settings(ram, "glibc 2.36", 1, flag) for flag in (False, True))
    assert plain["GLIBC_TUNABLES"][0] == "glibc.malloc.hugetlb=1"
    assert boosted["GLIBC_TUNABLES"][0] == "glibc.malloc.hugetlb=1:glibc.malloc.tcache_count=0"


def test_old_glibc_gets_only_what_it_accepts():
    ram = Ram(64 * GIB, 60 * GIB, huge_pages_on_request=True)
    found = allocator.settings(ram, "glibc 2.31", 1)
    assert set(found) == set(MALLOC) and found[MALLOC[0]][0] == str(32 << 20)


@pytest.mark.parametrize(("torch", "asked"), [("2.5.1", False), ("", False), ("2.13.0+cpu", True)])
def test_only_a_torch_that_packs_small_tensors_is_asked_for_huge_pages(monkeypatch, torch, asked):
    written = {}
    monkeypatch.setattr("os.putenv", written.__setitem__)
    ask_for_huge_pages({"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}, torch)
    assert ("THP_MEM_ALLOC_ENABLE" in written) == asked


def test_a_library_is_preloaded_only_on_request_and_taken_out_again(machine):
    desktop = machine().file(TCMALLOC[1:], "").env(LD_PRELOAD="/mine.so")
    assert "LD_PRELOAD" not in desktop.plan()["env"]
    first = applied(desktop.plan("--allocator", "tcmalloc"))
    assert first["LD_PRELOAD"] == f"{TCMALLOC}:/mine.so"
    assert applied(desktop.env(**first).plan("--allocator", "tcmalloc")) == first
    assert desktop.plan()["env"]["LD_PRELOAD"] == "/mine.so"


def test_an_allocator_that_is_absent_names_its_package(machine, cli):
    result = cli("check", "--sysroot", machine().root, "--allocator", "jemalloc")
    assert result.refused("apt-get install libjemalloc2", status=1)


def test_a_plan_file_overrides_the_defaults_and_options_override_it(machine, write):
    saved = {"format": 1, "threads": 3, "env": {"OMP_NUM_THREADS": "3", "A": "b"}, "boosts": ["x"]}
    path = write("plan.json", json.dumps(saved))
    plan = machine().plan("--plan", path)
    assert (plan["threads"], plan["env"]["A"], plan["boosts"]) == (3, "b", ["x"])
    assert MALLOC[0] not in plan["env"]
    assert machine().plan("--plan", path, "--threads", "2")["env"]["OMP_NUM_THREADS"] == "2"
