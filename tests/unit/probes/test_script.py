"""`check --script`. A line that must be reported ends in `# late`."""

import ast
import json
import random
import re

import pytest
from machines import AMX

from cpudoctor.probes.script import read_script

SET = 'os.environ["MKL_NUM_THREADS"] = "1"'
SCRIPTS = {
    "subscript": f"import os, torch\n{SET}  # late",
    "in time": f"import os\n{SET}\nimport torch",
    "after numpy is in time for torch": f"import os, numpy\n{SET}\nimport torch",
    "numpy's own": "import os, pandas\nos.environ['OPENBLAS_NUM_THREADS'] = '1'  # late",
    "setdefault": "import os, torch\nos.environ.setdefault('OMP_NUM_THREADS', '1')  # late",
    "update": "import os, torch\nos.environ.update({'OMP_PLACES': 'cores'})  # late",
    "keywords": "import os, torch\nos.environ.update(OMP_PLACES='cores')  # late",
    "pairs": "import os, torch\nos.environ.update([('OMP_PLACES', 'cores')])  # late",
    "union": "import os, torch\nos.environ |= dict(OMP_PLACES='cores')  # late",
    "putenv": "from os import putenv as p\nimport torch.nn as nn\np('OMP_PLACES', 'cores')  # late",
    "bytes": "import os, torch\nos.environb[b'OMP_PLACES'] = b'cores'  # late",
    "aliases": "import os as o\nfrom torch import nn\ne = o.environ\nK = 'OMP_PLACES'\ne[K] = 'x'  # late",
    "star": "from os import *\nimport torch\nenviron['OMP_PLACES'] = 'x'  # late",
    "loop": "import os, torch\nfor p in ('A', 'MKL'):\n    os.environ[f'{p}_NUM_THREADS'] = '1'  # late",
    "items": "import os, torch\nD = {'OMP_PLACES': 'x'}\nfor k, v in D.items():\n    os.environ[k] = v  # late",
    "comprehension": "import os, torch\nos.environ.update({k: '1' for k in 'A OMP_PLACES'.split()})  # late",
    "library": f"import os\nfrom transformers import AutoModel\n{SET}  # late",
    "importlib": f"import os, importlib\nimportlib.import_module('torch')\n{SET}  # late",
    "try": f"import os\ntry:\n    import torch\nexcept ImportError:\n    {SET}\n{SET}  # late",
    "called early": f"import os\ndef f():\n    {SET}\nf()\nimport torch",
    "called late": f"import os\ndef f():\n    {SET}  # late\nimport torch\nif __name__ == '__main__':\n    f()",
    "argument": "import os, torch\ndef f(k):\n    os.environ[k] = '1'  # late\nf('A')\nf('OMP_PLACES')",
    "import in a function": f"import os\ndef f():\n    import torch\n{SET}\nf()",
    "callback": f"import os, torch\ndef worker():\n    {SET}  # late\nrun(worker)",
    "method": f"import os\nclass A:\n  def __init__(s):\n    s.f()\n  def f(s):\n    {SET}  # late\nimport torch\nA()",
    "type checking": f"import os, typing\nif typing.TYPE_CHECKING:\n    import torch\n{SET}",
    "other branch": f"import os\nif x:\n    import torch\nelse:\n    {SET}",
    "branch that exits": f"import os, sys\nif x:\n    import torch\n    sys.exit()\n{SET}",
    "set again": f"import os\n{SET}\nimport torch\n{SET}",
    "other dict": "import torch\nenviron = {}\nenviron['OMP_NUM_THREADS'] = '1'",
    "a copy": "import os, torch\nenv = os.environ.copy()\nenv['OMP_NUM_THREADS'] = '1'",
    "text": f"import os, torch\n# {SET}\n'''{SET}'''\nos.environ['HF_HOME'] = 'x'",
    "before the first operation": "import os, torch\nos.environ['ATEN_CPU_CAPABILITY'] = 'avx2'",
    "after it": "import os, torch\ntorch.randn(9)\nos.environ['ATEN_CPU_CAPABILITY'] = 'avx2'  # late",
    "allocator": "import os\nos.environ['MALLOC_ARENA_MAX'] = '1'  # late",
    "restart": "import os\nif x:\n    os.environ['LD_PRELOAD'] = 'a'\n    os.execv('python', [])",
    "recursion": f"import os\ndef f():\n    f()\nf()\nimport torch\n{SET}  # late",
}


@pytest.fixture
def check(machine):
    return lambda path, **shape: machine(cores=1, **shape).check("--script", path)


def late(result):
    return [f for f in result.json["findings"] if f["id"] == "script.late-variable"]


def notebook(*cells):
    entries = [{"cell_type": "code", "source": cell.splitlines(keepends=True)} for cell in cells]
    return json.dumps(
        {"nbformat": 4, "cells": [{"cell_type": "markdown", "source": SET}, *entries]}
    )


@pytest.mark.parametrize("source", SCRIPTS.values(), ids=list(SCRIPTS))
def test_exactly_the_late_lines_are_reported(source, check, write):
    write("train.py", source)
    expected = [str(n) for n, line in enumerate(source.split("\n"), 1) if line.endswith("# late")]
    found = [re.search(r"at train.py:(\d+)", f["summary"])[1] for f in late(check("train.py"))]
    assert found == expected


def test_both_lines_across_local_modules_and_nothing_is_run(check, write, tmp_path):
    write("job/train.py", "import pkg.model\nfrom pkg import setup\nopen('ran', 'w')\nsetup.go()")
    write("job/pkg/__init__.py", "")
    write("job/pkg/model.py", "from . import layers\nif __name__ == '__main__':\n    import broken")
    write("job/pkg/layers.py", "import pkg.model\nimport timm")
    write("job/pkg/setup.py", f"import os\ndef go():\n    {SET}")
    (found,) = late(check("job/train.py"))
    assert found["status"] == "warn"
    assert "at job/pkg/setup.py:3: after import torch at job/pkg/layers.py:2" in found["summary"]
    assert "imports timm, which imports torch (reached from job/train.py:1)" in found["evidence"]
    assert found["fix"] == "move the assignment at job/pkg/setup.py:3 above job/train.py:1"
    assert not (tmp_path / "ran").exists()


def test_late_for_numpy_only_and_for_children_only(check, write):
    (found,) = late(check(write("a.py", "import os, numpy\nos.environ['OMP_NUM_THREADS'] = '1'")))
    assert "still in time for torch" in found["evidence"]
    (found,) = late(check(write("b.py", f"import os, subprocess, torch\n{SET}\nsubprocess.run(x)")))
    assert found["status"] == "info"


def test_dotenv_and_misspellings(check, write):
    write(".env", "export OMP_NUM_THREADS=2\nTOKEN=secret")
    source = "import os, torch, dotenv\ndotenv.load_dotenv()\nos.environ['MKL_NUM_THREAD'] = '1'"
    result = check(write("a.py", source))
    assert result.alarms == {"script.late-variable", "script.misspelt-variable"}
    assert "TOKEN" not in result.out


def test_a_notebook(check, write):
    write("model.py", "import torch")
    cells = (
        "!pip install \\\n  x\n%env MKL_DYNAMIC=FALSE\nfiles = !ls\nlen?",
        "%%bash\nimport torch",
        "%env OMP_PLACES cores",
        "%%time\n%run model.py",
        "x = (7\n  %3)\nawait y",
        "if x:\n    %set_env OMP_NUM_THREADS=1",
        "def (",
    )
    write("n.ipynb", notebook(*cells))
    result = check("n.ipynb")
    (found,) = late(result)
    assert found["fix"] == "move the assignment at n.ipynb:2 (cell 7) above n.ipynb:2 (cell 5)"
    assert result.finding("script.order")["evidence"].endswith("(cell 8)")


def test_a_module_that_does_not_parse_is_unknown(check, write):
    write("helper.py", "def (")
    result = check(write("a.py", f"import os, helper, torch\n{SET}"))
    assert len(late(result)) == 1 and result.finding("script.order")["status"] == "unknown"


@pytest.mark.parametrize(
    ("line", "warned"),
    [
        ("with torch.autocast('cpu', dtype=torch.bfloat16): pass", True),
        ("with torch.autocast(device_type='cpu'): pass", True),
        ("model = model.to(torch.bfloat16)", True),
        ("m = Auto.from_pretrained('x', torch_dtype=torch.bfloat16)", True),
        ("with torch.autocast('cuda', dtype=torch.bfloat16): pass", False),
        ("with torch.autocast('cpu', enabled=args.amp): pass", False),
        ("if gpu: model.half()", False),
        ("model.half().cuda()", False),
        ("features.half().numpy()", False),
    ],
)
def test_half_precision_without_hardware(check, write, line, warned):
    path = write("a.py", f"import torch\n{line}")
    assert ("cpu.half-precision" in check(path).alarms) == warned
    assert not check(path, flags=AMX).alarms


def test_calls_that_multiply_end_in_an_answer(check, write):
    functions = "".join(f"def f{n}(a):\n    f{n + 1}([a]); f{n + 1}([a])\n" for n in range(40))
    result = check(write("a.py", f"import os, torch\n{SET}\n{functions}f0(1)"))
    assert len(late(result)) == 1 and "steps" in result.finding("script.order")["evidence"]


def test_any_mix_of_statements_is_followed_to_the_end(write):
    rng, seen = random.Random(4), 0
    statements = [ast.unparse(node) for text in SCRIPTS.values() for node in ast.parse(text).body]
    for _ in range(200):
        lines = rng.choices(statements, k=12)
        script = read_script(write("a.py", "\n".join(lines)))
        assert script.unread == ()
        assert all(a.name.split("_")[-1] in "".join(lines) for a in script.assignments)
        seen += len(script.assignments)
    assert seen > 100
