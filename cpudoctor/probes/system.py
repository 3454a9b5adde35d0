"""The surroundings: kernel, container, power and the hypervisor's share."""

import platform
import re

from cpudoctor.core.machine.detect import read_libc
from cpudoctor.core.machine.host import Host
from cpudoctor.core.machine.linux import CPU
from cpudoctor.core.machine.topology import Machine
from cpudoctor.model.snapshot import System

_CONTROL_KEY = r"HKEY_LOCAL_MACHINE\SYSTEM\CurrentControlSet\Control"
_SUPPLIES = "/sys/class/power_supply"
# A minute of work, in the hundredths of a second that /proc/stat counts.
_ENOUGH_TICKS = 6000


def read_system(host: Host, machine: Machine) -> System:
    if host.win32:
        engine = "kubernetes" if "KUBERNETES_SERVICE_HOST" in host.environ else "docker"
        return System(
            release=platform.version(),
            container=engine if host.win32.registry(_CONTROL_KEY, "ContainerType") else None,
            on_battery=host.win32.on_battery(),
        )
    if host.system == "macos":
        power = host.run("/usr/bin/pmset", "-g", "batt")
        return System(
            release=(host.run("/usr/bin/sw_vers", "-productVersion") or "").strip() or None,
            on_battery="'Battery Power'" in power if power else None,
        )
    release = host.read("/proc/sys/kernel/osrelease")
    if release is None and (
        match := re.match(r"Linux version (\S+)", host.read("/proc/version") or "")
    ):
        release = match[1]
    cpu = min(machine.allowed_cpus or (0,))
    policy = f"{CPU}/cpu{cpu}/cpufreq"
    allowed, highest = (host.number(f"{policy}/{n}_max_freq") for n in ("scaling", "cpuinfo"))
    no_turbo, boost = host.read(f"{CPU}/intel_pstate/no_turbo"), host.read(f"{CPU}/cpufreq/boost")
    pages = re.search(r"\[(\w+)\]", host.read("/sys/kernel/mm/transparent_hugepage/enabled") or "")
    return System(
        release=release,
        libc=read_libc(host),
        container=_container(host),
        # WSL 1 says "Microsoft", and has no memory of its own.
        wsl2="microsoft" in (release or "") or "WSL2" in (release or ""),
        governor=host.read(f"{policy}/scaling_governor"),
        frequency_driver=host.read(f"{policy}/scaling_driver"),
        frequency_cap=allowed / highest if allowed and highest and 0 < allowed <= highest else None,
        energy_preference=host.read(f"{policy}/energy_performance_preference"),
        turbo=no_turbo == "0" if no_turbo else boost == "1" if boost else None,
        on_battery=_on_battery(host),
        steal_fraction=host.parse("/proc/stat", _steal_fraction),
        huge_pages=pages[1] if pages else None,
    )


def _container(host: Host) -> str | None:
    groups = host.read("/proc/self/cgroup") or ""
    if "KUBERNETES_SERVICE_HOST" in host.environ or "kubepods" in groups:
        return "kubernetes"
    if host.exists("/run/.containerenv") or "libpod" in groups:
        return "podman"
    return "docker" if host.exists("/.dockerenv") or "/docker" in groups else None


def _on_battery(host: Host) -> bool | None:
    states = [
        host.read(f"{_SUPPLIES}/{name}/status")
        for name in host.listdir(_SUPPLIES)
        # A mouse's battery has the scope Device.
        if host.read(f"{_SUPPLIES}/{name}/type") == "Battery"
        and host.read(f"{_SUPPLIES}/{name}/scope") != "Device"
    ]
    return "Discharging" in states if states else None


def _steal_fraction(stat: str) -> float | None:
    ticks = [abs(int(word)) for word in stat.partition("\n")[0].split()[1:9]]
    if len(ticks) < 8:
        return None
    user, nice, system, _, _, irq, softirq, steal = ticks
    wanted = user + nice + system + irq + softirq + steal
    return steal / wanted if wanted >= _ENOUGH_TICKS else None
