"""The allocator's part of the plan."""

from __future__ import annotations

import re

from ..machine.detect import Ram
from ..machine.host import Host
from ..variables.vendors import native_library

PRELOADED = ("tcmalloc", "jemalloc", "mimalloc")
CHOICES = ("auto", "system", "glibc", *PRELOADED)
GLIBC_VARIABLES = ("MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_", "MALLOC_TOP_PAD_")
_MIB, _GIB = 1 << 20, 1 << 30
# The settings raise peak memory by about an eighth, so they need room.
_LEAST_HEADROOM = 2 * _GIB
_LEAST_FREE_FRACTION = 0.1


def glibc_settings(ram: Ram, libc: str | None, processes: int) -> dict[str, str]:
    """Keeps freed tensors in the heap, to spare the page faults of mapping them again.

    Empty where memory is tight or unknown.
    """
    headroom = ram.headroom
    capacity = min(filter(None, (ram.total, ram.limit)), default=0)
    if headroom is None or headroom < max(
        _LEAST_HEADROOM * processes, _LEAST_FREE_FRACTION * capacity
    ):
        return {}
    # A power of two, so that the plan does not change with every page that comes and goes.
    trim = min(16 * _GIB, 1 << (headroom // processes // 2).bit_length() - 1)
    mmap = trim // 4
    version = re.fullmatch(r"glibc 2\.([0-9]{1,3}).*", libc or "")
    if version and int(version[1]) < 35:
        # Older releases refuse a higher threshold, and would then stay at 128 KiB.
        mmap = 32 * _MIB
    return dict(zip(GLIBC_VARIABLES, map(str, (mmap, trim, min(64 * _MIB, trim // 64)))))


def find_libraries(host: Host, arch: str | None, prefix: str | None = None) -> dict[str, str]:
    """The file of each known native library in the usual folders, the first one found."""
    if host.system == "windows":
        return {}
    triplet = {"ppc64le": "powerpc64le"}.get(arch or "", arch)
    folders = [
        *(f"{top}/lib" for top in (prefix, host.environ.get("CONDA_PREFIX")) if top),
        *host.environ.get("LD_LIBRARY_PATH", "").split(":"),
        "/usr/local/lib",
        "/opt/homebrew/lib",
        f"/usr/lib/{triplet}-linux-gnu",
        "/usr/lib64",
        "/usr/lib",
    ]
    found: dict[str, str] = {}
    for folder in folders:
        # A preload list cannot hold a relative path safely, nor a space or a colon at all.
        if not re.fullmatch(r"/[^ :]*", folder):
            continue
        names = [n for n in host.listdir(folder) if _CANDIDATE.search(n)]
        # The shortest name outlives upgrades; the minimal tcmalloc has no profiler to set up.
        for name in sorted(names, key=lambda name: ("minimal" not in name, len(name))):
            native = native_library(name)
            if native and native.name not in found and host.exists(f"{folder}/{name}"):
                found[native.name] = f"{folder}/{name}"
    return found


_CANDIDATE = re.compile(r"(malloc|omp|mkl|dnnl|blas|arm_compute).*\.(so|dylib)")
