"""Whether torch imports and runs, and how it was built."""

import re
from collections.abc import Iterator

from cpudoctor.checks.base import Case, Kind, check, lines
from cpudoctor.core.variables.table import VARIABLES
from cpudoctor.core.variables.vendors import ADAPTERS
from cpudoctor.model.report import Finding

IMPORT = Kind(
    "torch.import",
    "Whether torch imports and runs a few small kernels, tested in a child process.",
    "cpudoctor reads torch's thread count, instruction set and loaded libraries from that "
    "process. If the test cannot run, they are predicted or reported as unknown.",
    "Run `cpudoctor check` on the machine itself, with `--python` for another environment.",
)
MISSING = Kind(
    "torch.missing",
    "torch is not installed in the examined Python.",
    "cpudoctor still checks the machine, but can only predict what torch would do.",
    "Pass the Python that runs your job with `--python`, or install torch's CPU build.",
)
FAILED = Kind(
    "torch.import-failed",
    "`import torch`, or its first operation, raises an exception.",
    "The outer exception often hides the cause, such as an adapter's missing toolkit, an old C++ "
    "runtime or a mix of installations.",
    "Apply the fix in the finding, which is for the root cause.",
)
CRASHED = Kind(
    "torch.crashed",
    "The process crashes while importing torch or running its first kernels.",
    "SIGILL means that the code uses instructions that this CPU lacks. SIGABRT usually comes from "
    "an OpenMP runtime error, and SIGKILL from the memory limit.",
    "Correct the environment variable that the finding names, if any; otherwise reinstall the "
    "official build of torch.",
)
HUNG = Kind(
    "torch.hung",
    "`import torch` did not finish within the time limit.",
    "A slow network disk, a driver that does not answer or an emulator can cause this.",
    "The finding shows where the import is stuck. If it is merely slow, raise `--timeout`.",
)
SHADOWED = Kind(
    "torch.shadowed",
    "A file in the script's folder has the name of torch, or of a module that torch imports.",
    "Python searches the script's folder first, so it imports that file instead of the real "
    "module.",
    "Rename the file.",
)
NOISE = Kind(
    "torch.noise",
    "`import torch` prints a warning or other message.",
    "The message often names a missing or mismatched package. On standard output, it also ends up "
    "in piped output.",
    "Read the message in the finding, and fix what it reports.",
)
BUILD = Kind(
    "torch.build",
    "Whether torch was built with oneDNN, OpenMP and an optimised BLAS, and is 2.0 or later.",
    "Without oneDNN, OpenMP and an optimised BLAS, convolutions and matrix multiplication fall "
    "back to slow, generic code.",
    "Install the official CPU build.",
)
GPU_BUILD = Kind(
    "torch.gpu-build",
    "torch is a CUDA or ROCm build, but finds no GPU.",
    "A GPU build runs on the CPU just as the CPU build does, but takes several GB more disk space.",
    "Install the CPU build, or fix the GPU driver if this machine should have a GPU.",
)

_VC_RUNTIME = "winget install Microsoft.VCRedist.2015+.x64"
_DOING = {"start": "Python", "import": "`import torch`", "operate": "torch's first operation"}


@check(IMPORT)
def imports(case: Case) -> Iterator[Finding]:
    torch, python = case.torch, case.snapshot.python
    for path in torch.shadows:
        file = re.sub(r"[/\\]__init__\.py$", "", path)
        folder, name = re.findall(r"(.*?)([^/\\]*)$", file)[0]
        module = name.removesuffix(".py")
        yield SHADOWED(
            "fail" if module == "torch" else "warn",
            f"{path} is imported in place of {module}",
            "Python searches the script's folder before the installed packages",
            case.shell.command(
                "move" if case.shell.name == "cmd" else "mv", file, f"{folder}my_{name}"
            ),
        )
    if case.snapshot.run:
        return  # the program has shown its own errors
    doing = _DOING.get(torch.stage or "", _DOING["import"])
    evidence = lines(torch.place and f"at {torch.place}", torch.output)
    if torch.state == "not-probed":
        why = (
            "a sysroot is only read" if case.snapshot.source == "sysroot" else "no process started"
        )
        yield IMPORT("unknown", f"torch was not probed: {why}")
    elif torch.state == "ok":
        yield IMPORT("ok", f"{torch.version} imports and runs")
        if torch.output:
            numpy = "No module named 'numpy'" in torch.output
            fix = case.pip("install", "numpy") if numpy else "act on the message above"
            yield NOISE("info", "`import torch` prints a message", torch.output, fix)
    elif torch.state == "missing":
        yield MISSING(
            "warn",
            f"torch is not installed in {python.executable if python else 'this Python'}",
            "if your job runs in another environment, name its Python with --python",
            case.install_torch(),
        )
    elif torch.state == "hung":
        fix = _remedy(case, evidence) or case.doctor("check", "--timeout", "300")
        yield HUNG("fail", f"{doing} {torch.errors[-1]}", evidence, fix)
    elif torch.state == "crashed":
        fix = _remedy(case, lines(*torch.errors, evidence)) or _reinstall(case)
        yield CRASHED("fail", f"{doing} {torch.errors[-1]}", evidence, fix)
    elif torch.path not in torch.shadows:
        *outer, root = torch.errors
        adapter = next((row for row in ADAPTERS if row.module in lines(*torch.errors)), None)
        evidence = lines(
            *(f"reported as {error}" for error in outer),
            evidence,
            adapter and f"{adapter.module} needs {adapter.toolkit}; the fix runs without it",
        )
        fix = _remedy(case, lines(root, evidence)) or _reinstall(case)
        yield FAILED("fail", f"{doing} fails: {root}", evidence, fix)


def _reinstall(case: Case) -> str:
    return case.install_torch("--force-reinstall", same_version=True)


def _remedy(case: Case, symptoms: str) -> str | None:
    """The fix for a known cause."""

    def shows(pattern: str) -> bool:
        return bool(re.search(pattern, symptoms))

    limits = case.snapshot.limits
    if shows(r"backend extension|" + "|".join(row.module for row in ADAPTERS)):
        return case.shell.fix({"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"})
    if shows(r"SIGILL"):
        forced = [name for name in ("ATEN_CPU_CAPABILITY", "OPENBLAS_CORETYPE") if name in case.env]
        return case.shell.fix(dict.fromkeys(forced)) or None
    if shows(r"OMP: Error #15"):
        return "install torch and numpy from one source, all pip or all conda, in a new environment"
    misread = [name for c in case.complaints if c.id == "env.malformed" for name in c.changes]
    if shows(r"OMP: |libgomp: ") and misread:
        return case.shell.fix({name: case.plan.env.get(name) for name in misread})
    if shows(r"pthread_create|Thread creation failed|can't start new thread"):
        return case.shell.fix(case.threads_fix(1))
    if shows(r"MemoryError|failed to map|bad_alloc|Memory allocation") and (
        limits.address_space or limits.data
    ):
        return "raise the limit that limits.address-space names"
    if shows(r"SIGKILL|MemoryError|WinError 1455"):
        return "free some memory, or raise the memory limit or the page file"
    if case.machine.system == "windows" and shows(r"WinError 1(26|27|114)|DLL|access violation"):
        return _VC_RUNTIME
    if shows(r"iJIT_NotifyEvent"):
        return case.shell.command("conda", "install", "mkl<2024.1")
    if shows(r"GLIBCXX_|CXXABI_"):
        return "update libstdc++; in a conda environment: conda install -c conda-forge libstdcxx-ng"
    missing = re.search(r"ModuleNotFoundError: No module named '(?!torch)", symptoms)
    if missing:
        return case.install_torch(same_version=True)
    if case.torch.stage == "start":
        loaders = [
            name for name in case.env if name in VARIABLES and "loader" in VARIABLES[name].reader
        ]
        return case.shell.fix(dict.fromkeys(loaders)) or "repair this Python, or name another"
    return None


@check(BUILD)
def build(case: Case) -> Iterator[Finding]:
    torch, machine = case.torch, case.machine
    if torch.state != "ok":
        return
    # The official builds for macOS and for Windows on Arm have no oneDNN either.
    expected = machine.arch == "x86_64" or (machine.system, machine.arch) == ("linux", "aarch64")
    lacks = {
        "oneDNN": torch.onednn is False and expected and machine.system != "macos",
        "OpenMP": torch.openmp is False and machine.system != "macos",
        "an optimised BLAS": (torch.blas or "").lower() == "eigen",
    }
    if any(lacks.values()):
        missing = " and ".join(name for name, lacking in lacks.items() if lacking)
        summary = f"this torch was built without {missing}"
        yield BUILD("warn", summary, f"it is at {torch.path}", _reinstall(case))
    elif (torch.version or "").startswith(("0.", "1.")):
        summary = f"torch {torch.version} is older than 2.0, the first that cpudoctor knows"
        yield BUILD("info", summary, fix=case.install_torch("--upgrade"))
    yield from _without_accelerate(case)
    if torch.gpu_build and not torch.gpu:
        yield GPU_BUILD(
            "info",
            f"torch is a {torch.gpu_build} build, and finds no GPU",
            "that costs disk space, not speed",
            _reinstall(case),
        )


def _without_accelerate(case: Case) -> Iterator[Finding]:
    """conda's builds link to OpenBLAS, or to a generic BLAS that is OpenBLAS by default."""
    blas, python = case.torch.blas, case.snapshot.python
    openblas = case.snapshot.libraries.get("openblas")
    if (case.machine.system, case.machine.arch) != ("macos", "aarch64"):
        return
    if blas in ("open", "generic") and openblas and openblas.state == "loaded":
        fix = case.pip("install", "--force-reinstall", "--no-deps", "torch")
        if blas == "generic" and python and python.torch_from_conda:
            where = ("-p", python.prefix or "", "-c", "conda-forge")
            fix = case.shell.command("conda", "install", *where, "libblas=*=*accelerate")
        yield BUILD(
            "info",
            "this torch multiplies matrices with OpenBLAS, not with Apple's Accelerate",
            "Accelerate uses the matrix units of Apple's CPUs; PyPI's torch is built on it",
            fix,
        )
