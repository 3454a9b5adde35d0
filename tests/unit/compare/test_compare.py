"""compare, on the reports of synthetic machines."""

import copy
import json
import random
from pathlib import Path

import pytest
from machines import AMX, GIB
from rigs import SAMPLES


@pytest.fixture
def save(write):
    return lambda name, sysroot: write(name, sysroot.check().out)


@pytest.fixture
def edited(write):
    """The real sample report, with some facts changed: edited("a.json", torch__threads=1)."""

    def edit(name, **changes):
        report = json.loads((SAMPLES / "ranks-1.json").read_text())["reports"][0]
        report.update(env={}, rank=None)
        for path, value in changes.items():
            *parents, key = path.split("__")
            place = report
            for parent in parents:
                place = place[parent]
            place[key] = value
        return write(name, json.dumps(report))

    return edit


@pytest.fixture
def job(machine, save, cli):
    """Compares the ranks of one job. Each is a dict: node, cpus, threads, quota, cgroup, env."""

    def compare(*ranks, size=None, arguments=(), **shape):
        for number, rank in enumerate(ranks):
            env = {"RANK": number, "WORLD_SIZE": size or len(ranks), **rank.get("env", {})}
            root = machine(**{"cores": 8, "smt": 1, **shape})
            root.env(OMP_NUM_THREADS=rank["threads"], **env)
            root.file("proc/sys/kernel/random/boot_id", rank.get("node", "a"))
            root.file("proc/self/cgroup", f"0::/{rank.get('cgroup', 'job')}")
            root.cgroup(f"{rank.get('cgroup', 'job')}/cpu.max", f"{rank.get('quota', 'max')} 1")
            if "cpus" in rank:
                root.file("proc/self/status", f"Cpus_allowed_list:\t{rank['cpus']}")
            save(f"job/{number}.json", root)
        return cli("compare", "--json", "job", *arguments)

    return compare


def groups(result):
    return [group["labels"] for group in result.json["groups"]]


def differences(result):
    return {each["fact"]: each for each in result.json["groups"][0]["differences"]}


def test_alike_nodes_fold_and_the_odd_one_comes_first(machine, save, cli):
    for number in range(1, 12):
        save(f"nodes/n{number}.json", machine().env(OMP_NUM_THREADS=1 if number == 7 else 6))
    result = cli("compare", "--json", "--strict", "nodes")
    assert groups(result) == [["n7.json"], [f"n{n}.json" for n in range(1, 12) if n != 7]]
    assert (result.status, result.alarms) == (1, {"ranks.differ"})
    assert result.finding("ranks.differ")["fix"] == "export OMP_NUM_THREADS=6"
    text = cli("compare", "nodes")
    assert text.status == 0 and "\nn7.json vs n1.json (+9 similar)\n" in text.out
    assert text.out.count("\nSystem ") == 1


def test_what_fluctuates_or_names_a_rank_makes_no_difference(edited, cli):
    edited("a.json", env={"LOCAL_RANK": "0"})
    total = json.loads(Path("a.json").read_text())["memory"]["ram"]["total"]
    edited(
        "b.json",
        env={"LOCAL_RANK": "1"},
        machine__mhz=800.0,
        machine__throttled_fraction=0.9,
        machine__allowed_cpus=[4, 5],
        system__steal_fraction=0.5,
        memory__ram__total=total - (200 << 20),
        memory__ram__available=100 << 20,
        memory__shm_free=GIB,
    )
    result = cli("compare", "--json", "a.json", "b.json")
    assert groups(result) == [["a.json", "b.json"]]
    assert result.finding("memory.headroom")["labels"] == ["b.json"]


def test_findings_that_differ_only_in_their_figures_are_one(edited, cli):
    for number in (1, 2, 3):
        edited(f"{number}.json", memory__ram__available=number * 400 << 20)
    (finding,) = cli("compare", "--json", "[12].json").json["findings"]
    assert finding["labels"] == ["1.json", "2.json"] and "those of 1.json" in finding["evidence"]


@pytest.mark.parametrize("order", [1, -1])
def test_why_it_is_slower_over_there(machine, save, cli, order):
    save("desk.json", machine())
    pod = machine(cores=32, flags=AMX, model="Server CPU").cgroup("cpu.max", "200000 100000")
    save("pod.json", pod.file(".dockerenv", ""))
    result = cli("compare", "--json", *["desk.json", "pod.json"][::order])
    assert groups(result) == [["pod.json"], ["desk.json"]]
    ranked = [(d["fact"], d["favours"], d["fix"]) for d in differences(result).values() if d["why"]]
    assert [(fact, side) for fact, side, _ in ranked] == [
        ("more threads than CPUs", "reference"),
        ("threads", "reference"),
        ("CPU budget", "reference"),
        ("instructions", "group"),
        ("CPU", None),
    ]
    assert ranked[0][2] == "export OMP_NUM_THREADS=2" and "docker run --cpus" in ranked[2][2]


def test_the_fix_removes_the_difference(machine, save, cli):
    save("a.json", machine())
    save("b.json", machine().env(MKL_NUM_THREADS=2))
    fix = differences(cli("compare", "--json", "a.json", "b.json"))["threads"]["fix"]
    assert fix == "unset MKL_NUM_THREADS; export OMP_NUM_THREADS=6"
    save("b.json", machine().env(OMP_NUM_THREADS=6))
    assert list(differences(cli("compare", "--json", "a.json", "b.json"))) == ["OMP_NUM_THREADS"]


@pytest.mark.parametrize(
    ("changes", "fact", "favours", "fix"),
    [
        ({"torch__state": "missing"}, "torch", "reference", "pip install"),
        ({"torch__capability": "DEFAULT"}, "torch's kernels", "reference", "--upgrade torch"),
        ({"torch__capability": None}, "torch's kernels", None, None),
        ({"torch__version": "2.0.1"}, "torch version", None, "torch==2.13.0"),
        ({"env": {"OMP_PROC_BIND": "true"}}, "bound threads", "reference", "unset OMP_PROC_BIND"),
        ({"libraries__tcmalloc__state": "absent"}, None, None, None),
    ],
)
def test_software_differences(edited, cli, changes, fact, favours, fix):
    result = cli("compare", "--json", edited("a.json"), edited("b.json", **changes))
    if fact is None:
        assert len(groups(result)) == 1
        return
    assert groups(result) == [["b.json"], ["a.json"]]
    assert differences(result)[fact]["favours"] == favours
    found = differences(result)[fact]["fix"]
    assert fix in found if fix else not found


def test_a_better_allocator_is_favoured(edited, cli):
    result = cli(
        "compare", "--json", edited("a.json"), edited("b.json", libraries__tcmalloc__state="loaded")
    )
    assert groups(result)[0] == ["a.json"] and "emit-env" in differences(result)["allocator"]["fix"]


ALL = {"env": {"LOCAL_WORLD_SIZE": 2}}


@pytest.mark.parametrize(
    "ranks",
    [
        [{"threads": 4, **ALL}] * 2,
        [{"threads": 8, "node": "a"}, {"threads": 8, "node": "b"}],
        # LOCAL_WORLD_SIZE does not divide a mask that is the rank's own.
        [{"threads": 4, "cpus": "0-3", **ALL}, {"threads": 4, "cpus": "4-7", **ALL}],
        [{"threads": 2, "cpus": "0-3"}] * 2,
        [{"threads": 2, "quota": 2, "cgroup": "x"}, {"threads": 2, "quota": 2, "cgroup": "y"}],
    ],
)
def test_a_healthy_job_draws_no_warning(job, ranks):
    result = job(*ranks)
    assert result.alarms == set() and len(groups(result)) == 1
    assert result.finding("ranks.placement")["status"] == "ok"


@pytest.mark.parametrize(
    ("ranks", "id", "summary", "fix"),
    [
        ([{"threads": 8, **ALL}] * 2, "oversubscribed", "16 threads on a node", "THREADS=4"),
        ([{"threads": 8}] * 2, "oversubscribed", "where they have 8 CPUs", "THREADS=4"),
        ([{"threads": 1}] * 9, "oversubscribed", "9 ranks run 9 threads", "at most 8 ranks"),
        ([{"threads": 4, "quota": 4}] * 3, "oversubscribed", "one quota of 4 CPUs", "THREADS=1"),
        ([{"threads": 1, "cpus": "0"}] * 2, "shared-cores", "the same 1 CPU", "without taskset"),
        (
            [{"threads": 4, "cpus": "0-3"}, {"threads": 4, "cpus": "2-5"}],
            "shared-cores",
            "8 threads on the same 6 CPUs",
            "THREADS=4",
        ),
    ],
)
def test_crowded_ranks(job, ranks, id, summary, fix):
    result = job(*ranks)
    (alarm,) = [f for f in result.json["findings"] if f["status"] == "warn"]
    assert alarm["id"] == f"ranks.{id}" and len(alarm["labels"]) == len(ranks)
    assert summary in alarm["summary"] and fix in alarm["fix"]


@pytest.mark.parametrize(("cores", "alarms"), [(2, {"ranks.shared-cores"}), (1, set())])
def test_smt_siblings_are_one_core(job, cores, alarms):
    ranks = {"threads": 1, "cpus": "0"}, {"threads": 1, "cpus": "1"}
    assert job(*ranks, cores=cores, smt=2).alarms == alarms


def test_only_the_crowded_node_is_named(job):
    ranks = [{"threads": 4, "node": "a"}] * 2 + [{"threads": 4, "node": "b"}] * 3
    assert job(*ranks).finding("ranks.oversubscribed")["labels"] == ["2.json", "3.json", "4.json"]


def test_reports_of_separate_runs_do_not_crowd_each_other(job):
    again = job({"threads": 8}, {"threads": 8, "env": {"RANK": 0}})
    other_job = job({"threads": 8}, {"threads": 8, "env": {"SLURM_JOB_ID": 7}})
    assert again.alarms == other_job.alarms == set()


def test_a_job_with_reports_missing_is_not_called_healthy(job):
    finding = job({"threads": 2}, {"threads": 2}, size=4).finding("ranks.placement")
    assert finding["status"] == "unknown" and "2 of the 4" in finding["summary"]


@pytest.mark.parametrize(
    ("arguments", "status", "alarms"),
    [
        ("", 0, {"ranks.oversubscribed"}),
        ("--strict", 1, {"ranks.oversubscribed"}),
        ("--strict --only threads", 1, {"threads.over-shared"}),
        ("--strict --skip ranks,threads", 0, set()),
    ],
)
def test_filters_and_exit_status(job, arguments, status, alarms):
    result = job(*[{"threads": 8, **ALL}] * 2, arguments=arguments.split())
    assert (result.status, result.alarms) == (status, alarms)


def test_a_format_1_ranks_document_opens_whole(cli, write):
    saved = json.loads((SAMPLES / "ranks-1.json").read_text())
    result = cli("compare", "--json", SAMPLES / "ranks-1.json")
    assert groups(result) == [["ranks-1.json: rank 0", "ranks-1.json: rank 1"]]
    assert result.alarms == {finding["id"] for finding in saved["findings"]}
    for old, new in zip(saved["reports"], result.json["reports"], strict=True):
        assert old["rank"].items() <= new["rank"].items()
        assert old["machine"].items() <= new["machine"].items()
    assert cli("compare", "--json", write("again.json", result.out)).alarms == result.alarms
    assert cli("check", "--from", SAMPLES / "ranks-1.json").refused("`cpudoctor compare` reads it")


def test_two_saved_runs_of_one_job_stay_two_jobs(cli, write):
    for name in ("before.json", "after.json"):
        write(name, (SAMPLES / "ranks-1.json").read_text())
    finding = cli("compare", "--json", ".").finding("ranks.oversubscribed")
    assert finding["summary"].startswith("2 ranks run 4") and len(finding["labels"]) == 4


def test_labels_take_folders_only_where_names_collide(edited, cli):
    for name in ("x/a/out/r.json", "x/b/out/r.json", "x/b/out/s.json"):
        edited(name)
    Path("x/b/out/._s.json").write_bytes(b"\0")
    result = cli("compare", "--json", "x/*/out", "x/b/out/s.json")
    assert groups(result) == [["a/out/r.json", "b/out/r.json", "s.json"]]


def test_file_names_stay_text(edited, cli):
    from markdown_it import MarkdownIt

    files = (
        edited("a.json"),
        edited("<b>*x*|```\x1b[2J\n# h.json", torch__threads=1, env={"A": "1"}),
    )
    text = cli("compare", *files).out
    assert "# h.json" in text and "\x1b" not in text and "\n# h" not in text
    page = MarkdownIt("commonmark").enable("table").render(cli("compare", "--markdown", *files).out)
    assert "<h3>&lt;b&gt;*x*|```" in page and "<th>&lt;b&gt;*x*|```" in page
    assert not any(tag in page for tag in ("<b>", "<em>", "<h1>"))


def test_long_output_is_cut_and_says_so(edited, cli):
    for number in range(30):
        edited(f"{number}.json", system__release=str(number))
    assert "... and 9 more groups; --json lists all." in cli("compare", ".").out
    assert len(groups(cli("compare", "--json", "."))) == 30


@pytest.mark.parametrize(
    ("arguments", "content", "words"),
    [
        ("", "", "REPORT.json"),
        ("a.json", "", "at least two"),
        ("a.json absent.json", "", "absent.json: No such file"),
        ("a.json *.txt", "", "no file matches"),
        ("a.json empty", "", "no .json file"),
        ("a.json b.json --json --markdown", "", "cannot be used together"),
        ("a.json b.json", "", "b.json: the file is empty"),
        ("a.json b.json", '{"format": 1, "env": {}}', "b.json: not a cpudoctor report"),
        ("b.json", '{"format": 1, "reports": []}', "is empty"),
        ("b.json", '{"format": 1, "reports": {}}', "`reports` list"),
        ("b.json", '{"format": 1, "reports": [1]}', "reports[0]: not a cpudoctor report"),
        ("b.json", '{"format": 2, "reports": []}', "upgrade"),
        ("a.json /dev/zero", "", "limit of 128 MiB"),
    ],
)
def test_bad_input_is_one_line(edited, write, cli, arguments, content, words):
    edited("a.json"), write("b.json", content), Path("empty").mkdir()
    assert cli("compare", *arguments.split()).refused(words)


def test_a_damaged_document_is_compared_or_refused_and_never_crashes(cli, write):
    rng, saved = random.Random(5), json.loads((SAMPLES / "ranks-1.json").read_text())
    compared = 0
    for _ in range(100):
        document = copy.deepcopy(saved)
        parent = rng.choice(document["reports"])
        key = rng.choice([*parent, *["machine", "rank", "torch"] * 4])
        while isinstance(parent[key], dict) and parent[key] and rng.random() < 0.9:
            parent, key = parent[key], rng.choice(list(parent[key]))
        parent[key] = rng.choice([None, None, 0, 1, 2**64, 0.5, "", "x", [], [0], {}, True])
        result = cli("compare", write("r.json", json.dumps(document)))
        assert result.out or result.refused("r.json"), document
        compared += bool(result.out)
    assert compared > 20
