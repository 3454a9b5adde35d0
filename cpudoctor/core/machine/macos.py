"""The macOS back end, from sysctl. macOS has no affinity masks, quotas or NUMA nodes."""

from __future__ import annotations

from . import isa
from .host import Host
from .topology import Machine

_FLAGS = {
    "hw.optional.avx1_0": "avx",
    "hw.optional.avx2_0": "avx2",
    "hw.optional.avx512f": "avx512f",
    "hw.optional.avx512bw": "avx512bw",
    "hw.optional.avx512dq": "avx512dq",
    "hw.optional.avx512vl": "avx512vl",
    "hw.optional.sse2": "sse2",
    "hw.optional.neon": "neon",
    "hw.optional.AdvSIMD": "neon",
    "hw.optional.arm.FEAT_BF16": "bf16",
    "hw.optional.arm.FEAT_I8MM": "i8mm",
    "hw.optional.arm.FEAT_FP16": "asimdhp",
}


def sysctl(host: Host, *names: str) -> dict[str, str]:
    lines = (host.run("/usr/sbin/sysctl", *names) or "").splitlines()
    return {key: value.strip() for key, _, value in (line.partition(":") for line in lines)}


def read_machine(host: Host) -> Machine:
    facts = sysctl(host, "hw", "machdep.cpu", "sysctl.proc_translated", "kern.hv_vmm_present")

    def number(key: str) -> int | None:
        return int(facts[key]) or None if facts.get(key, "").isdecimal() else None

    translated = bool(number("sysctl.proc_translated"))
    arch = None
    if number("hw.optional.arm64") and not translated:
        arch = "aarch64"
    elif translated or number("hw.optional.x86_64"):
        arch = "x86_64"
    flags = [flag for key, flag in _FLAGS.items() if number(key)]
    flags += facts.get("machdep.cpu.leaf7_features", "").split()
    logical, cores, hertz = map(number, ("hw.logicalcpu", "hw.physicalcpu", "hw.cpufrequency_max"))
    hybrid = (number("hw.nperflevels") or 1) > 1
    # The plain keys describe the slowest kind of core.
    sizes = {
        level: number(f"hw.perflevel0.{level}cachesize") or number(f"hw.{level}cachesize")
        for level in ("l1d", "l2", "l3")
    }
    return Machine(
        system="macos",
        arch=arch,
        model=facts.get("machdep.cpu.brand_string") or None,
        mhz=hertz / 1e6 if hertz else None,
        isa=isa.from_flags(arch, flags),
        hypervisor=bool(number("kern.hv_vmm_present")) if "kern.hv_vmm_present" in facts else None,
        translated=translated if arch else None,
        logical_cpus=logical,
        physical_cores=cores,
        sockets=number("hw.packages"),
        numa_nodes=1 if logical else None,
        performance_cores=number("hw.perflevel0.physicalcpu") if hybrid else None,
        caches={level: size for level, size in sizes.items() if size},
        allowed_cpus=tuple(range(logical)) if logical else None,
        allowed_cores=cores,
    )
