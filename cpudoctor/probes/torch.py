"""Asks the examined Python about its torch, and turns the answers into facts."""

import importlib.util
import os
import re
import shutil
import sys
from dataclasses import replace
from itertools import pairwise
from typing import Any

from cpudoctor.core.machine import isa
from cpudoctor.core.machine.host import Host
from cpudoctor.errors import BadInput
from cpudoctor.model.decode import decode
from cpudoctor.model.snapshot import Python, Torch
from cpudoctor.probes.child import Outcome, run_inside

_NOISE_LINES = 6
_EMULATED_SLOWDOWN = 10
_STACK_DUMP = re.compile(r"^(Fatal Python error|Timeout \()", re.MULTILINE)


def find_python(named: str | None) -> str:
    """Links are kept, since a venv's Python is one. A venv's folder names its Python."""
    if named is None:
        return sys.executable
    inside = [os.path.join(named, *tail) for tail in (("bin", "python"), ("Scripts", "python.exe"))]
    for candidate in (named, *inside, os.path.join(named, "python.exe")):
        if found := shutil.which(candidate):
            return os.path.abspath(found)
    raise BadInput(f"--python {named}: no such program")


def ask(host: Host, python: str, folder: str | None, timeout: float, packages: bool) -> Outcome:
    spec = importlib.util.find_spec("threadpoolctl")
    request: dict[str, object] = {"folder": folder, "packages": packages}
    request["threadpoolctl"] = spec and spec.origin
    if python == sys.executable and (emulator := _own_emulator(host)):
        request["emulator"], timeout = emulator, timeout * _EMULATED_SLOWDOWN
    outcome = run_inside(python, "torch_probe", request, host.environ, timeout)
    outcome.facts["timeout"] = timeout
    return outcome


def _own_emulator(host: Host) -> list[str] | None:
    """The qemu-user command around this process. What its guest starts would run natively."""
    if host.system != "linux":
        return None
    # qemu hides itself from /proc/self/cmdline, but not from the thread's copy.
    first, *words = (host.read(f"/proc/self/task/{os.getpid()}/cmdline") or "").split("\0")
    if not re.fullmatch(r"qemu-x86_64(-static)?", os.path.basename(first)):
        return None
    named = (model for flag, model in pairwise(words) if flag in ("-cpu", "--cpu"))
    program, model = shutil.which(first), next(named, host.environ.get("QEMU_CPU"))
    return [program, "-cpu", model] if program and model else None


def read_python(host: Host, executable: str, outcome: Outcome) -> Python:
    typed = shutil.which("python", path=host.environ.get("PATH", "")) or ""
    facts = outcome.facts.get("python", {})
    prefix, installer = facts.get("prefix"), "pip"
    if facts.get("has_pip") is False:
        made_by_uv = re.search(r"^uv =", host.read(f"{prefix}/pyvenv.cfg") or "", re.MULTILINE)
        installer = "uv" if made_by_uv else "ensurepip"
    return Python(
        executable=executable,
        on_path=os.path.dirname(typed) == os.path.dirname(executable)
        and os.path.realpath(typed) == os.path.realpath(executable),
        version=facts.get("version"),
        arch=isa.normal_arch(facts.get("arch")),
        prefix=prefix,
        installer=installer,
        torch_from_conda=any(
            re.match(r"pytorch-\d", n) for n in host.listdir(f"{prefix}/conda-meta")
        ),
    )


def read_torch(outcome: Outcome, arch: str | None, folder: str | None) -> Torch:
    facts = outcome.facts
    if facts.get("threads", 1) < 1:  # a count that overflowed
        facts["threads"] = None
    printed = "".join(outcome.output.get(stage, "") for stage in ("start", "import", outcome.stage))
    torch = replace(
        decode(Torch, facts),
        isa=isa.from_flags(arch, facts["flags"]) if facts.get("flags") else {},
        shadows=_shadows(facts, folder),
        stage=None,
    )
    if facts.get("worked"):
        loaded = facts.get("libraries")
        return replace(
            torch,
            state="ok",
            output=_excerpt(outcome.output.get("import", "")),
            mkl_rt=None if loaded is None else any("mkl_rt" in path for path in loaded),
        )
    if facts.get("missing"):
        return replace(torch, state="missing")
    if facts.get("impostor"):
        return replace(torch, state="failed", errors=(f"{torch.path} is not PyTorch",))
    # The probe reports an exception and then finishes, so its last stage is not the failing one.
    stage = "operate" if "capability" in facts else "import" if "path" in facts else "start"
    if torch.errors:
        return replace(torch, state="failed", stage=stage, output=_excerpt(printed))
    hung = outcome.status is None
    before, *dump = _STACK_DUMP.split(printed, maxsplit=1)
    return replace(
        torch,
        state="hung" if hung else "crashed",
        stage=stage,
        errors=(f"did not finish in {facts['timeout']:g} s" if hung else outcome.ending,),
        place=_innermost_frame("".join(dump)),
        output=_excerpt(before),
    )


def _shadows(facts: dict[str, Any], folder: str | None) -> tuple[str, ...]:
    """A local torch.py counts even where no real torch could be loaded."""
    found = list(facts.get("shadows", ()))
    if facts.get("impostor"):
        found.append(facts["path"])
    for name in ("torch.py", os.path.join("torch", "__init__.py")) if folder else ():
        path = os.path.join(folder or "", name)
        if os.path.isfile(path) and os.path.realpath(path) != os.path.realpath(
            facts.get("path", "")
        ):
            found.append(path)
    return tuple(dict.fromkeys(found))


def _innermost_frame(dump: str) -> str | None:
    """In faulthandler's dump the main thread comes last, with its newest frame first."""
    main_thread = dump.rpartition("(most recent call first)")[2]
    frames = re.findall(r'File "([^<"][^"]*)", line (\d+)', main_thread)
    theirs = [f"{file}:{line}" for file, line in frames if not file.endswith("torch_probe.py")]
    return theirs[0] if theirs and "start.py" not in theirs[0] else None


def _excerpt(output: str) -> str | None:
    lines = [line[:300] for line in dict.fromkeys(output.splitlines())]
    return "\n".join(lines[-_NOISE_LINES:]) or None
