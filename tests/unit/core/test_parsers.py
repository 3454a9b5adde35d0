"""Seeded property tests of each parser written here."""

import random
import string

import pytest
from machines import CPU

from cpudoctor.core.machine import cpulist
from cpudoctor.core.machine.linux import parse_cpuinfo
from cpudoctor.core.variables import record
from cpudoctor.core.variables import table as variables
from cpudoctor.probes.memory import parse_swaps

JUNK = ["", " ", "\n", "\0", ",", "-", ":", "=", "%", "0", "1", "-1", "99", "9" * 30, "9" * 5000]
JUNK += ["max", "kB", "K", "x", "nan", "\u0663", "\u00b2", "..", "/", "processor", " - ", "\\040"]


def junk(rng):
    return "".join(rng.choices(JUNK, k=rng.randrange(6)))


@pytest.fixture
def rng():
    return random.Random(2)


def test_cpu_lists_and_masks_round_trip(rng):
    for _ in range(300):
        cpus = frozenset(rng.sample(range(300), rng.randrange(120)))
        assert cpulist.parse_list(cpulist.format_list(cpus)) == cpus
        mask = f"{sum(1 << cpu for cpu in cpus):080x}"
        assert cpulist.parse_mask(",".join(mask[n : n + 8] for n in range(0, 80, 8))) == cpus


@pytest.mark.parametrize("text", ["3-1", "0-99999999999", "1-", "a", "-1", "1 2", "\u0663"])
def test_bad_cpu_lists_are_refused(text):
    with pytest.raises(ValueError):
        cpulist.parse_list(text)


def test_cpuinfo_round_trips(rng):
    for _ in range(100):
        blocks = {
            cpu: {
                key: "".join(rng.choices("ab :@1", k=9)).strip() for key in ("flags", "model name")
            }
            for cpu in rng.sample(range(999), rng.randrange(5))
        }
        gap = rng.choice(["\t", "   ", ""])
        text = "\n".join(
            f"processor{gap}: {cpu}\n" + "".join(f"{k}{gap}: {v}\n" for k, v in block.items())
            for cpu, block in blocks.items()
        )
        assert parse_cpuinfo(text) == blocks


def test_swaps_round_trip(rng):
    for _ in range(100):
        rows = [
            (f"/swap{n} (deleted)", rng.randrange(10**9), rng.randrange(10**6)) for n in range(3)
        ]
        text = "header\n" + "\n".join(f"{name}\tfile {a}\t{b} -2" for name, a, b in rows)
        assert [(s.name, s.size >> 10, s.used >> 10) for s in parse_swaps(text)] == rows


def test_the_record_round_trips(rng):
    for _ in range(300):
        values = {
            f"V{n}": "".join(rng.choices(["%", "2C", "25", ",", "=", " "], k=5)) for n in range(3)
        }
        assert record.decode(record.encode(values)) == values
        assert record.users_own({**values, variables.RECORD: record.encode(values)}, "linux") == {}


def test_a_repaired_value_is_always_accepted(rng):
    repairs = 0
    for name, row in variables.VARIABLES.items():
        for _ in range(40):
            word = rng.choice(["true", "Avx2", "0", "4", "64M", "PASSIVE", junk(rng)])
            value = rng.choice(["{}", "'{}'", "{}\r", " {}"]).format(word)
            repaired = variables.repaired(name, value)
            assert repaired is None or row.accepts(repaired)
            repairs += repaired is not None
    assert repairs > 100


def test_counts_are_positive_or_none(rng):
    numbers = set()
    for _ in range(2000):
        value = "".join(rng.choices(string.digits + " ,+-x\r", k=rng.randrange(5)))
        for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
            numbers.add(variables.read_count(name, value))
    assert None in numbers and min(numbers - {None}) == 1


FILES = [
    *(
        f"proc/{name}"
        for name in ("cpuinfo", "meminfo", "swaps", "stat", "mounts", "pressure/memory")
    ),
    *(
        f"proc/self/{name}"
        for name in ("cgroup", "mountinfo", "status", "limits", "environ", "cpuset")
    ),
    *(f"sys/fs/cgroup/{name}" for name in ("cpu.max", "cpu.stat", "cpuset.cpus", "pids.max")),
    *(f"sys/fs/cgroup/memory.{name}" for name in ("max", "current", "stat", "events")),
    *(f"{CPU}/cpu0/{name}" for name in ("topology/thread_siblings_list", "cpu_capacity")),
    *(f"{CPU}/cpu0/cpufreq/{name}_max_freq" for name in ("scaling", "cpuinfo")),
    *(f"{CPU}/cpu0/cache/index0/{name}" for name in ("level", "size", "shared_cpu_map")),
    f"{CPU}/online",
    "proc/sys/vm/swappiness",
    "sys/devices/system/node/node0/cpulist",
]


def test_no_file_content_crashes_a_probe_or_spoils_the_report(machine, rng, cli, write):
    for _ in range(80):
        desktop = machine(cores=2)
        for name in rng.sample(FILES, 8):
            path = desktop.root / name
            text = path.read_text() if path.exists() else ""
            cut = rng.randrange(len(text) + 1)
            desktop.file(name, rng.choice([junk(rng), text[:cut] + junk(rng) + text[cut:]]))
        result = desktop.check()
        assert cli("check", "--json", "--from", write("r.json", result.out)).out == result.out
