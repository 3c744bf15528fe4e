"""The fused kernels behind torch's SDPA, which share the name "sdpa"."""

from unattn.backends.sdpa.cpu import CpuFlash
from unattn.backends.sdpa.efficient import Efficient, RocmEfficient
from unattn.backends.sdpa.flash import Flash, RocmFlash

__all__ = ["CpuFlash", "Efficient", "Flash", "RocmEfficient", "RocmFlash"]
