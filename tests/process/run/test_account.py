"""Where the time and the memory of real programs go, under `run` and under `profile`."""

import json
import os
import re
import subprocess
import sys

import pytest

pytestmark = [
    pytest.mark.usefixtures("torch"),
    pytest.mark.skipif(sys.platform != "linux", reason="needs fork, and limits on memory"),
]
MIB = 1 << 20
HEAD = "import sys, time, torch\nfrom torch import nn\n"


class Watched:
    def __init__(self, source, result, document):
        self.source, self.result, self.document = source.splitlines(), result, document
        self.account, self.text = document.get("run", document), result.out + result.err

    def line(self, mark):
        (number,) = (n for n, text in enumerate(self.source, 1) if text.endswith(f"# {mark}"))
        return f"job.py:{number}"

    def costs(self, mark):
        return next(one for one in self.account["lines"] if one["place"].endswith(self.line(mark)))

    def finding(self, id):
        return next((one for one in self.document["findings"] if one["id"] == id), None)


@pytest.fixture
def watch(doctor, write, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")

    def run(source, *arguments, command="run", before=(), options=()):
        path = write("job.py", HEAD + source)
        words = [command, *options, "--report", "r.json", "--", *before, sys.executable, path]
        words += arguments
        done = subprocess.run(
            [sys.executable, "-m", "cpudoctor", *map(str, words)], capture_output=True, text=True
        )
        assert "cpudoctor/inside" not in done.stderr.partition("Error")[2], done.stderr
        done.out, done.err = done.stdout, done.stderr
        with open("r.json") as file:
            return Watched(path.read_text(), done, json.load(file))

    return run


TRAINING = """
class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.ones(4096, 4096))  # weights

    def forward(self, x):
        time.sleep(0.3)  # sleep
        y = self.table[:1024].sum(0) * x
        kept, _ = [y.exp() for _ in range(12)], time.sleep(0.3)  # activations
        return sum(one.sum() for one in kept)

objects, _ = [bytes([n % 251]) * 1000 for n in range(100_000)], time.sleep(0.4)  # objects
data, _ = torch.ones(32 << 20), time.sleep(0.4)  # data
model = Model()
optimizer = torch.optim.SGD(model.parameters(), 1e-9, momentum=0.9)
for _ in range(5):
    model(torch.zeros(2048, 1)).backward()
    optimizer.step()
"""


@pytest.mark.parametrize("command", ["run", "profile"])
def test_time_and_memory_by_line_and_by_kind(watch, command):
    found = watch(TRAINING, command=command)
    account, sleep = found.account, found.costs("sleep")
    assert sleep["seconds"] == pytest.approx(1.5, rel=0.5) and sleep["callee"] == "time.sleep"
    assert sum(line["seconds"] for line in account["lines"]) <= account["seconds"] * 1.02
    assert account["lines"][0]["seconds"] >= sleep["seconds"] and account["step_seconds"] > 0.15
    assert any(line["callee"] == "import torch" for line in account["lines"])
    for mark, size in (("objects", 100), ("data", 128), ("activations", 384)):
        # A sampled line is also charged for the gaps between its blocks.
        assert 0.6 * size < found.costs(mark)["peak_bytes"] / MIB < 2 * size, mark
    kinds = account["peak_by_kind"]
    assert sum(filter(None, kinds.values())) == account["peak_memory"]
    assert [kinds[name] // MIB for name in ("weights", "gradients", "optimizer")] == [64] * 3
    assert 250 < kinds["activations"] / MIB < 800 and 60 < kinds["other_tensors"] / MIB < 220
    assert found.text.index("where the time went") < found.text.index(found.line("sleep"))
    assert "range(12)" not in json.dumps(found.document)


def test_profile_charges_the_backward_pass_to_the_forward_line(watch):
    source = """
model = nn.Embedding(30_000, 512)
optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))], 0.1)
for _ in range(6):
    rows = [model(torch.tensor([n])) for n in range(4)]  # lookup
    torch.cat(rows).sum().backward()  # backward
    optimizer.step()
"""
    found = watch(source, command="profile")
    slowest = found.document["ops_by_line"][0]
    assert slowest["place"].endswith(found.line("lookup")) and slowest["phase"] == "backward"
    assert found.costs("lookup")["seconds"] > 0.5 * slowest["seconds"]


LOADING = """
torch.save({"weight": torch.zeros(8192, 8192)}, "weights.pt")
is_mapped = sys.argv[1] == "mapped"
with torch.device("meta" if is_mapped else "cpu"):
    model = nn.Linear(8192, 8192, bias=False)  # building
model.load_state_dict(torch.load("weights.pt", mmap=is_mapped), assign=is_mapped)
with torch.no_grad():
    # A sample of the line before must not see these pages come.
    kept = time.sleep(0.5), [model(torch.ones(8, 8192)) for _ in range(20)], torch.ones(16 << 20)  # reading
"""


def test_profile_names_the_line_that_draws_weights_in_vain(watch):
    found = watch(LOADING, "copied", command="profile")
    assert found.line("building") in found.finding("habit.weights-twice")["fix"]


def test_profile_charges_mapped_weights_to_the_line_that_reads_them(watch):
    found = watch(LOADING, "mapped", command="profile")
    assert found.costs("reading")["peak_bytes"] > 200 * MIB


WORKERS = """
import numpy

class Records(torch.utils.data.Dataset):
    def __init__(self):
        self.rows = [bytes([n % 251]) * 1000 for n in range(200_000)]; time.sleep(0.3)  # rows
        if sys.argv[1] == "array":
            self.rows = numpy.frombuffer(b"".join(self.rows), numpy.uint8).reshape(-1, 1000)

    def __len__(self):
        return 400

    def __getitem__(self, index):
        time.sleep(0.005)  # reading
        return float(sum(self.rows[at][0] > 0 for at in range(index * 500, index * 500 + 500)))

if __name__ == "__main__":
    model = nn.Linear(1, 1)
    options = {"num_workers": 2, "multiprocessing_context": sys.argv[2]}
    for batch in torch.utils.data.DataLoader(Records(), 20, **options):
        model(batch.float()[:, None]).sum().backward()
"""


@pytest.mark.parametrize("command", ["run", "profile"])
def test_the_wait_for_workers_goes_to_their_line_and_their_copies_are_named(watch, command):
    found = watch(WORKERS, "list", "fork", command=command)
    assert found.costs("reading")["seconds"] > 0.5
    assert found.account["workers"]["started"] == 2
    copies = found.finding("run.worker-copies")
    assert copies["status"] == "warn" and found.line("rows") in copies["fix"]


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_workers_that_read_an_array_copy_nothing(watch, start):
    found = watch(WORKERS, "array", start)
    assert found.costs("reading")["seconds"] > 0.3 and not found.finding("run.worker-copies")
    assert found.account["accounted_processes"] == 1


BATCH = """
import resource
used = int(open("/proc/self/status").read().partition("VmData:")[2].split()[0]) << 10
resource.setrlimit(resource.RLIMIT_DATA, (used + (900 << 20),) * 2)
blocks = [nn.Sequential(nn.Linear(64, 512), nn.GELU(), nn.Linear(512, 64)) for _ in range(4)]
model = nn.Sequential(nn.Embedding(8000, 64), *blocks, nn.Linear(64, 8000))
optimizer = torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9)
for _ in range(2):
    tokens = torch.randint(8000, (int(sys.argv[1]), 128))
    logits = model(tokens)  # model
    nn.functional.cross_entropy(logits.flatten(0, 1), tokens.flatten()).backward()
    optimizer.step()
    del logits
"""


def fits(tmp_path, rows):
    return not subprocess.run(
        [sys.executable, tmp_path / "job.py", str(rows)], capture_output=True
    ).returncode


def test_a_failed_allocation_is_a_failure_with_a_batch_that_fits(watch, tmp_path):
    found = watch(BATCH, 400)
    failure = found.finding("run.out-of-memory")
    assert failure["status"] == "fail" and found.line("model") in failure["summary"]
    assert "it asked for" in failure["evidence"] and found.result.returncode == 1
    rows = int(re.search(r"use a batch of (\d+)", failure["fix"])[1])
    assert fits(tmp_path, rows) and not fits(tmp_path, int(rows / 0.7) + 1)


def test_a_job_that_ends_well_is_told_which_batch_fits(watch, tmp_path):
    summary = watch(BATCH, 12).finding("run.batch-size")["summary"]
    rows = int(re.search(r"of about (\d+)", summary)[1])
    assert fits(tmp_path, rows) and not fits(tmp_path, int(rows / 0.7) + 1)


# On its clock an engine is fastest, and then packed weights.
LARGE_WEIGHTS = """
import threading
state = next(value for name, value in vars(sys).items() if name.startswith("_cpudoctor_shared"))
seconds = lambda name: 1 if "onnxruntime" in name else 3 if "prepacked" in name else 9
state["tuning_budget"].clock.time = lambda kernel, work: (work(), seconds(kernel or ""))
state["tuning_budget"].covers = lambda seconds: True
model = nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(12))).eval()
with torch.no_grad():
    for _ in range(40):
        model(torch.ones(8, 2048))
        [thread.join() for thread in threading.enumerate() if thread.name == "cpudoctor"]
"""


def test_copies_of_weights_are_not_taken_for_a_batch(watch):
    found = watch(LARGE_WEIGHTS, options=("--boost", "--frozen-weights"))
    kinds = found.account["peak_by_kind"]
    assert kinds["weights"] / MIB > 1.7 * 192 and kinds["activations"] / MIB < 64, found.text


def test_with_an_engine_the_batchs_memory_is_unknown(watch):
    pytest.importorskip("onnxruntime")
    found = watch(LARGE_WEIGHTS, options=("--engine", "onnxruntime"))
    assert " ran in onnxruntime" in found.finding("run.engine")["summary"]
    assert found.account["peak_by_kind"]["activations"] is found.account["batch"] is None


def test_a_job_that_is_killed_has_told_where_it_grew(watch):
    source = """
import os
kept = [(torch.ones(4 << 20), time.sleep(0.01)) for _ in range(40)], time.sleep(0.5)  # filling
os.kill(os.getpid(), 9)
"""
    found = watch(source)
    assert found.account["shortage"]["place"].endswith(found.line("filling"))
    assert found.costs("filling")["peak_bytes"] > 500 * MIB and found.finding("run.killed")


@pytest.mark.parametrize("keeps", [True, False])
def test_growth_from_step_to_step(watch, keeps):
    source = f"""
model, kept = nn.Linear(8, 1024).requires_grad_(False), []
for _ in range(200):
    result = model(torch.ones(256, 8)).repeat(1, 2)  # result
    kept += [result] * {keeps}
    time.sleep(0.004)
"""
    growing = watch(source).finding("run.growing")
    assert bool(growing) == keeps and (
        not keeps or re.search(r"by [123](\.\d)? MiB", growing["summary"])
    )


def test_missing_bytecode_is_named_and_the_fix_writes_it(watch, write, tmp_path, monkeypatch):
    body = "".join(f"def f{n}(x):\n    return [x + {n} for _ in range(3)]\n" for n in range(400))
    for number in range(300):
        write(f"site-packages/large/m{number}.py", body)
    write("site-packages/large/__init__.py", "".join(f"from . import m{n}\n" for n in range(300)))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site-packages"))
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    fix = watch("import large").finding("run.no-bytecode")["fix"]
    subprocess.run(fix, shell=True, check=True, env=os.environ)
    assert not watch("import large").finding("run.no-bytecode")
