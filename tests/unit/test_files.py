"""Reports, plans and scripts as users hand them to us."""

import copy
import json
import random

import pytest
from rigs import SAMPLES

from cpudoctor.model.upgrade import RENAMED_IDS

SCRIPT = "import os, torch  # caf\u00e9\nos.environ['OMP_NUM_THREADS'] = '1'\n"
ENCODINGS = ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("encoding", ENCODINGS)
def test_every_encoding_reads_as_the_clean_file_does(cli, tmp_path, encoding, newline):
    texts = {n: (SAMPLES / n).read_text() for n in ("report-1.json", "plan-1.json")}
    # Python itself reads a script in no other of these.
    (tmp_path / "a.py").write_text(SCRIPT, encoding="utf-8")
    texts.update({"a.py": SCRIPT} if encoding == "utf-8-sig" else {})
    outputs = []
    for options in ({"encoding": "utf-8"}, {"encoding": encoding, "newline": newline}):
        for name, text in texts.items():
            (tmp_path / name).write_text(text, **options)
        result = cli(
            "check",
            "--json",
            "--from",
            "report-1.json",
            "--plan",
            "plan-1.json",
            "--script",
            "a.py",
        )
        outputs.append(result.json)
    assert outputs[0] == outputs[1] and "script.late-variable" in result.alarms


@pytest.mark.parametrize("encoding", ["utf-16", "utf-32", "cp1252"])
def test_a_script_that_python_cannot_read_is_refused_for_its_encoding(cli, tmp_path, encoding):
    (tmp_path / "a.py").write_text(SCRIPT, encoding=encoding)
    assert cli("check", "--sysroot", ".", "--script", "a.py").refused("save it as UTF-8")


def test_a_script_that_names_its_encoding(cli, tmp_path):
    # In Shift JIS, the second byte of this character is a backslash.
    source = "# coding: shift_jis\nx = '\u8868'\n" + SCRIPT.replace("\u00e9", "e")
    (tmp_path / "a.py").write_text(source, encoding="shift_jis")
    assert (
        "script.late-variable"
        in cli("check", "--json", "--sysroot", ".", "--script", "a.py").alarms
    )


def test_a_plan_with_4_point_0_and_a_value_that_will_be_misread(cli, write):
    plan = write("p.json", '{"format": 1.0, "threads": 4.0, "env": {"OMP_WAIT_POLICY": "idle"}}')
    result = cli("emit-env", "--shell", "sh", "--plan", plan)
    assert "OMP_NUM_THREADS=4\n" in result.out and "expects one of active, passive" in result.err


def contains(new, old):
    if isinstance(old, dict):
        return isinstance(new, dict) and all(
            k in new and contains(new[k], v) for k, v in old.items()
        )
    if isinstance(old, list):
        return len(new) == len(old) and all(map(contains, new, old))
    return new == old


@pytest.mark.parametrize("name", sorted(path.name for path in SAMPLES.glob("report-1*.json")))
def test_a_format_1_report_opens_whole(cli, name):
    saved = json.loads((SAMPLES / name).read_text())
    replayed = cli("check", "--json", "--from", SAMPLES / name).json
    for key in saved.keys() - {"cpudoctor", "findings", "plan"}:
        assert contains(replayed[key], saved[key]), key
    ids = {finding["id"] for finding in replayed["findings"]}
    verdicts = {(finding["id"], finding["status"]) for finding in replayed["findings"]}
    assert not ids & set(RENAMED_IDS)
    for finding in saved["findings"]:
        id = RENAMED_IDS.get(finding["id"], finding["id"])
        # An id that has merged has another threshold, which may turn `ok` into `info`.
        has_merged = id != finding["id"] and finding["status"] == "ok"
        assert (id, finding["status"]) in verdicts or (has_merged and (id, "info") in verdicts)
    # The plan is worked out afresh, by today's rules.
    # The plan is made anew for the saved machine, and today's sets this only where it is needed.
    assert {*replayed["plan"]["env"], "MKL_DYNAMIC"} == saved["plan"]["env"].keys()
    assert replayed["plan"]["threads"] == saved["plan"]["threads"]


def test_crowds_from_before_the_ids_merged_keep_their_lines_and_can_be_saved_again(cli, write):
    replayed = cli("check", "--json", "--from", SAMPLES / "report-1-crowds.json")
    assert "job.py:12 starts them" in replayed.finding("threads.over-shared")["evidence"]
    assert "job.py:16," in replayed.finding("threads.two-pools")["summary"]
    assert (
        "job.py:19, call torch.set_num_threads(1)" in replayed.finding("threads.over-cpus")["fix"]
    )
    assert cli("check", "--json", "--from", write("r.json", replayed.out)).json == replayed.json


def test_a_damaged_figure_of_an_old_observation_is_refused(cli, write):
    run = {"observations": [{"kind": "narrowed", "figures": {"threads": "2"}}]}
    report = write("r.json", json.dumps({"format": 1, "machine": {}, "run": run}))
    assert cli("check", "--from", report).refused("figures.cpus should be a whole number")


def test_a_format_1_plan_opens_whole(cli):
    script = cli("emit-env", "--shell", "sh", "--plan", SAMPLES / "plan-1.json").out
    assert "export OMP_NUM_THREADS=3\n" in script and "export OMP_WAIT_POLICY=PASSIVE\n" in script
    assert "unset OMP_PLACES\n" in script


def test_a_format_1_plan_keeps_its_engine_precision_and_tolerance(cli):
    plan = cli("check", "--json", "--sysroot", ".", "--plan", SAMPLES / "plan-1-engine.json").json
    saved = json.loads((SAMPLES / "plan-1-engine.json").read_text())
    for key in ("engine", "precision", "tolerance", "boosts"):
        assert plan["plan"][key] == saved[key], key


def test_a_format_1_report_keeps_the_line_for_its_model(cli):
    path = SAMPLES / "report-1-engine.json"
    saved = [f for f in json.loads(path.read_text())["findings"] if f["id"] == "run.engine"]
    assert [cli("check", "--json", "--from", path).finding("run.engine")] == saved


def test_later_keys_are_passed_over_and_later_findings_kept(cli, write):
    finding = {
        "id": "new.thing",
        "status": "fail",
        "summary": "\x1b[2Jbad",
        "evidence": "",
        "fix": "",
    }
    report = {
        "format": 1,
        "machine": {"logical_cpus": 4, "new": 1},
        "findings": [finding],
        "new": 1,
    }
    result = cli("check", "--from", write("r.json", json.dumps(report)))
    assert result.status == 1 and "FAIL  new.thing  \\x1b[2Jbad" in result.out


@pytest.mark.parametrize(
    ("flag", "content", "words"),
    [
        ("--from", b'{"format": 1, "machine": {', "cut short"),
        ("--from", b"", "empty"),
        ("--from", b"[1]", "not a cpudoctor report"),
        ("--from", b'{"name": "package.json"}', "not a cpudoctor report"),
        ("--from", b'{"format": 1, "env": {}}', "not a cpudoctor report"),
        ("--from", b'{"format": 2}', "upgrade cpudoctor"),
        ("--from", b'{"format": 1, "machine": {"sockets": "2"}}', "machine.sockets should be"),
        ("--from", b'{"format": 1, "machine": {"cpu_quota": NaN}}', "not a number"),
        ("--from", b"[" * 100_000, "not JSON"),
        ("--from", b"\x89PNG\r\n\x1a\n\0\0", "not a text file"),
        ("--from", "{}".encode("utf-16")[:-1], "cut short"),
        ("--from", b" " * (5 << 20), "limit of 4 MiB"),
        ("--plan", b'{"format": 1, "env": {"A; rm": "1"}}', "a variable's name"),
        ("--plan", b'{"format": 1, "env": {"A": 1}}', "env.A should be text"),
        ("--plan", b'{"format": 1, "env": {"A": "\\u0000"}}', "env.A should be"),
        ("--plan", b'{"format": 1, "env": {}, "threads": 0}', "threads should be"),
        ("--plan", b'{"format": 1, "env": {}, "engine": "tvm"}', "engine must be one of auto, "),
        ("--plan", b'{"format": 1, "env": {}, "engine": ["auto"]}', "engine should be text"),
        ("--plan", b'{"format": 1, "env": {}, "precision": "int4"}', "precision must be one of"),
        ("--plan", b'{"format": 1, "env": {}, "precision": "int8"}', "int8 needs an engine"),
        ("--plan", b'{"format": 1, "env": {}, "tolerance": 0.1}', "tolerance needs an engine"),
        ("--plan", b'{"format": 1, "env": {}, "tolerance": 5}', "above 0 and at most 1"),
        ("--plan", b'{"format": 1, "env": {}, "tolerance": "5%"}', "tolerance should be a number"),
        ("--script", b"x = 1\ndef (", "file:2: does not parse"),
        ("--script", b"x = " + b"-" * 100_000 + b"1", "does not parse"),
        ("--script", b"#" * (2 << 20), "limit of 1 MiB"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_file_gets_one_clear_line(cli, tmp_path, flag, content, words):
    (tmp_path / "file").write_bytes(content)
    assert cli("check", flag, "file").refused(words)


@pytest.mark.parametrize("flag", ["--from", "--plan", "--script"])
@pytest.mark.parametrize("path", ["absent", ".", "/dev/zero"])
def test_what_is_no_file(cli, flag, path):
    assert cli("check", flag, path).refused(f"{path}: ")


@pytest.mark.parametrize(
    "content", ["{}", '{"cells": [1]}', '{"cells": [{"cell_type": "code", "source": 1}]}']
)
def test_a_foreign_notebook(cli, write, content):
    assert cli("check", "--script", write("a.ipynb", content)).refused("a.ipynb: ")


@pytest.mark.parametrize("name", ["report-1.json", "report-1-run.json", "report-1-crowds.json"])
def test_a_damaged_report_is_replayed_or_refused_and_never_crashes(cli, write, name):
    rng, saved = random.Random(5), json.loads((SAMPLES / name).read_text())
    damage, replayed = [None, 0, -1, 2**64, 0.5, "", "x", [], [0], {}, True], 0
    for _ in range(200):
        report = copy.deepcopy(saved)
        for _ in range(2):
            parent = report
            key = rng.choice(list(parent))
            while isinstance(parent[key], dict) and parent[key] and rng.random() < 0.9:
                parent, key = parent[key], rng.choice(list(parent[key]))
            # Mostly of the right type, or nearly every report is refused before any check sees it.
            fitting = [value for value in damage if type(value) is type(parent[key])]
            parent[key] = copy.deepcopy(rng.choice(damage + fitting * 20))
        result = cli("check", "--from", write("r.json", json.dumps(report)))
        assert result.out or result.refused("r.json"), report
        assert "crashed" not in result.out, result.out
        replayed += bool(result.out)
    assert replayed > 50
