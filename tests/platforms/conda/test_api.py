"""The Python API on the oldest torch."""

import pythons
import rigs


def test_init_never_aborts_torch_2_0(two_cpus):
    code = "import cpudoctor\ncpudoctor.init()\ncpudoctor.init(interop_threads=3)\nimport torch\nprint(torch.get_num_interop_threads())"
    python, env = rigs.path("torch20/bin/python"), {"PYTHONPATH": str(rigs.REPO)}
    assert pythons.run(python, code, env=env, under=two_cpus).stdout == "1\n"
