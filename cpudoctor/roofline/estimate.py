"""Peak FLOP/s from the specification, for where no torch can measure it."""

from cpudoctor.core.machine.topology import Machine
from cpudoctor.core.words import count
from cpudoctor.roofline.table import Ceiling

# float32 FLOP a cycle and core, with two vector units. Some cores have one, or four.
_PER_CYCLE = (("avx512f", 64), ("avx2", 32), ("avx", 16), ("neon", 16))
_WITHOUT_VECTORS = 8
_TYPICAL_MHZ = 2500


def estimate_peak(machine: Machine, cores: int, dtype: str) -> Ceiling:
    """Half precision gets float32's figure: what its special units give varies too much."""
    per_cycle = next((n for name, n in _PER_CYCLE if machine.isa.get(name)), _WITHOUT_VECTORS)
    per_cycle //= 2 if dtype == "float64" else 1
    mhz = machine.mhz or _TYPICAL_MHZ
    share = min(1.0, machine.cpu_quota or 1.0)
    method = (
        f"{count(cores * share, 'core')} x {mhz / 1000:.2f} GHz"
        f"{'' if machine.mhz else ' (assumed)'} x {per_cycle} FLOP a cycle"
    )
    return Ceiling(cores * share * mhz * 1e6 * per_cycle, "estimated", method)
