"""Synthetic Linux machines: stand-ins for hardware and limits that the test machine lacks."""

from cpudoctor.core.machine.cpulist import format_list

GIB = 1 << 30
SSE = "fpu lm sse sse2 sse4_2"
AVX2 = SSE + " avx avx2 fma"
AVX512 = AVX2 + " avx512f avx512bw avx512dq avx512vl"
AMX = AVX512 + " avx512_vnni avx512_bf16 amx_tile amx_bf16"
CPU = "sys/devices/system/cpu"


class Sysroot:
    def __init__(
        self, root, cli, cores=6, smt=2, sockets=1, little=0, flags=AVX2, model="Test CPU"
    ):
        """`cores` and `little` count for each socket; little cores have no SMT."""
        self.root, self._cli = root, cli
        cpu, blocks = 0, []
        for socket in range(sockets):
            first = cpu
            for core, width in enumerate([smt] * cores + [1] * little):
                siblings = range(cpu, cpu + width)
                for cpu in siblings:
                    folder = f"{CPU}/cpu{cpu}/topology"
                    self.file(f"{folder}/thread_siblings_list", format_list(siblings))
                    self.file(f"{folder}/physical_package_id", socket)
                    self.file(f"{folder}/core_id", core)
                    blocks.append(
                        f"processor\t: {cpu}\nmodel name\t: {model}\ncpu MHz\t: 3000.0\n"
                        f"physical id\t: {socket}\ncore id\t: {core}\nflags\t: {flags}\n"
                    )
                cpu += 1
            self.file(f"sys/devices/system/node/node{socket}/cpulist", f"{first}-{cpu - 1}")
        self.file(f"{CPU}/online", f"0-{cpu - 1}")
        self.file("proc/cpuinfo", "\n".join(blocks))
        self.file("proc/self/cgroup", "0::/")
        self.mounts("/ /sys/fs/cgroup rw - cgroup2 cgroup2 rw")
        self.memory()

    def file(self, name, content):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{content}\n")
        return self

    def remove(self, pattern):
        for path in self.root.glob(pattern):
            path.unlink()
        return self

    def mounts(self, *lines):
        return self.file("proc/self/mountinfo", "\n".join(f"1 0 0:1 {line}" for line in lines))

    def cgroup(self, name, content):
        return self.file(f"sys/fs/cgroup/{name}", content)

    def memory(self, total=64 * GIB, available=60 * GIB, **more):
        fields = {"MemTotal": total, "MemAvailable": available, "SwapTotal": 0, **more}
        return self.file(
            "proc/meminfo", "\n".join(f"{k}: {int(v) >> 10} kB" for k, v in fields.items())
        )

    def env(self, **variables):
        text = "".join(f"{name}={value}\0" for name, value in variables.items())
        (self.root / "proc/self/environ").write_bytes(text.encode())
        return self

    def check(self, *arguments):
        result = self._cli("check", "--json", "--sysroot", self.root, *arguments)
        assert "crashed" not in result.out and " probe" not in str(result.json["unreadable"])
        return result

    def facts(self):
        return self.check().json["machine"]

    def plan(self, *arguments):
        return self.check(*arguments).json["plan"]
