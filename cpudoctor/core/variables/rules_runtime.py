"""Rules about variables that load, tune or silence a native library."""

from __future__ import annotations

from typing import Iterator

from .setting import Complaint, Setting
from .table import ONEDNN_PREFIXES, VARIABLES, preload_variable, split_preloads
from .vendors import NATIVE, native_library

# The readers that a process may well not have, and the libraries that count as each.
LIBRARIES = {
    "libgomp": ("libgomp",),
    "libiomp5": ("libiomp5", "libomp"),
    "tcmalloc": ("tcmalloc",),
    "jemalloc": ("jemalloc",),
}
_OPENMP = {native.name for native in NATIVE if native.kind == "openmp"}
_QUIET = ("", "0", "none", "false", "error")


def hides_fault(setting: Setting) -> Iterator[Complaint]:
    name = "KMP_DUPLICATE_LIB_OK"
    if setting.word(name).strip("\"'.") in ("true", "t", "1", "yes", "y", "on"):
        yield Complaint(
            "env.hides-fault",
            "warn",
            f"{setting.show(name)} silences the error about two OpenMP runtimes",
            "two runtimes in one process compete for the cores, and can crash or compute wrongly"
            "\nif the error returns, install torch and numpy from one source: all pip or all conda",
            {name: None},
            "it hid a clash between OpenMP runtimes",
        )


def preloads(setting: Setting) -> Iterator[Complaint]:
    name = preload_variable(setting.machine.system)
    entries = split_preloads(setting.env.get(name, ""), setting.machine.system)
    failed = [entry for entry in entries if entry in setting.runtime.failed_preloads]
    runtimes = sorted(_OPENMP.intersection(setting.runtime.loaded or ()))
    kept, rivals = [], []
    for entry in entries:
        native = native_library(entry)
        if entry in failed:
            installed = setting.allocators.get(native.name) if native else None
            if installed and installed not in entries:
                kept.append(installed)
        elif native and native.kind == "openmp" and len(runtimes) > 1:
            rivals.append(entry)
        else:
            kept.append(entry)
    changes = {name: ":".join(kept) or None}
    if failed:
        yield Complaint(
            "libs.preload-failed",
            "warn",
            f"{name} names a library that does not load",
            "\n".join(f"{entry} is missing, or is no library for this machine" for entry in failed),
            changes,
            "it named a library that does not load",
        )
    elif rivals:
        yield Complaint(
            "libs.two-openmp",
            "warn",
            f"{name} adds a second OpenMP runtime: {' and '.join(runtimes)} are both loaded",
            f"{name} brought {', '.join(rivals)}",
            changes,
            "it added a second OpenMP runtime",
        )


def without_reader(setting: Setting) -> Iterator[Complaint]:
    for name in setting.env:
        reader = VARIABLES[name].reader if name in VARIABLES else ""
        # Turning affinity off is a known workaround, also for a runtime that loads later.
        harmless = name == "KMP_AFFINITY" and setting.word(name) in ("disabled", "none")
        if reader in LIBRARIES and setting.lacks(*LIBRARIES[reader]) and not harmless:
            readers = " or ".join(LIBRARIES[reader])
            yield Complaint(
                "env.inert",
                "info",
                f"{setting.show(name)} has no effect on this torch",
                f"only {readers} reads it, and that is not loaded"
                + ("; OMP_WAIT_POLICY works everywhere" if name in _WAITING else ""),
                {name: None},
                f"only {readers} reads it, and that is not loaded",
            )


_WAITING = ("KMP_BLOCKTIME", "KMP_LIBRARY", "GOMP_SPINCOUNT")


def threading_layer(setting: Setting) -> Iterator[Complaint]:
    name = "MKL_THREADING_LAYER"
    layer = setting.word(name)
    problem = {
        "sequential": "runs MKL's matrix products on one thread",
        "tbb": "gives MKL a second thread pool, which ignores OMP_NUM_THREADS",
    }.get(layer)
    if layer == "intel" and "libgomp" in (setting.runtime.loaded or ()):
        problem = "makes MKL load libiomp5 beside torch's libgomp"
    if problem is None:
        return
    if setting.runtime.mkl_rt is False:
        yield Complaint(
            "env.inert",
            "info",
            f"{setting.show(name)} has no effect on this torch",
            f"only libmkl_rt reads it, and that is not loaded; where it is, this {problem}",
            {name: None},
            "only libmkl_rt reads it, and that is not loaded",
        )
    else:
        yield Complaint(
            "libs.threading-layer",
            "warn",
            f"{setting.show(name)} {problem}",
            "this holds for every package that loads MKL through libmkl_rt, as conda's numpy does",
            {name: "GNU" if "libgomp" in (setting.runtime.loaded or ()) else None},
            "MKL must use the same OpenMP runtime as torch",
        )


def debugging(setting: Setting) -> Iterator[Complaint]:
    costs = {
        **{prefix + "VERBOSE": "logs every oneDNN call" for prefix in ONEDNN_PREFIXES},
        "MKL_VERBOSE": "logs every MKL call",
        "MALLOC_PERTURB_": "overwrites all memory that is allocated or freed",
    }
    for name, cost in costs.items():
        if setting.word(name) not in _QUIET:
            yield Complaint(
                "env.debugging",
                "info",
                f"{setting.show(name)} {cost}",
                "that is meant for debugging, and costs time",
                {name: None},
                f"it {cost}",
            )
