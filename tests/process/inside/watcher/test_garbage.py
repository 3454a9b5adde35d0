"""`habit.gc`, which also shows a live finding's way from the program to a saved report."""

import sys

import pytest

pytestmark = pytest.mark.usefixtures("fake_torch")


def test_a_collection_in_each_step_is_named_by_its_line(doctor, write):
    script = write(
        "a.py", "import torch\nfrom gc import collect\nfor step in range(60):\n    collect()"
    )
    result = doctor("run", "--report", "r.json", "--", sys.executable, script)
    assert f"WARN  habit.gc  {script}:4 calls gc.collect() 60 times" in result.err
    assert (
        "a.py:4, remove" in doctor("check", "--json", "--from", "r.json").finding("habit.gc")["fix"]
    )


@pytest.mark.parametrize(
    "code",
    ["gc.collect(); gc.collect()", "gc.set_threshold(9, 1, 1); kept = [[] for _ in range(10**6)]"],
)
def test_a_few_collections_and_pythons_own_draw_nothing(doctor, code):
    result = doctor(
        "run", "--report", "r.json", "--", sys.executable, "-c", f"import gc, torch; {code}"
    )
    assert result.status == 0 and "habit.gc" not in result.err
    assert (
        doctor("check", "--json", "--from", "r.json").finding("run.watched")["summary"]
        == "torch was watched"
    )
