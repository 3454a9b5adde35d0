"""Installs the CPU build of torch into this Python, without its dependencies.

On Linux, PyPI's torch is a CUDA build of several GB. A wheel folder that pip already knows
(PIP_FIND_LINKS, or find-links in pip.conf) is tried first, and then nothing else is contacted.
Arguments go to pip in place of the release, as in `-r containers/torch.lock`.
"""

import os
import subprocess
import sys

VERSION = os.environ.get("TORCH_VERSION", "2.13.0")
CPU_WHEELS = "https://download.pytorch.org/whl/cpu"

wanted = sys.argv[1:] or [f"torch=={VERSION}"]
pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", *wanted]
if subprocess.run([*pip, "--no-index"], capture_output=True).returncode:
    sys.exit(subprocess.run([*pip, "--index-url", CPU_WHEELS]).returncode)
