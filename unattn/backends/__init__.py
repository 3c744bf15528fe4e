"""One file for each backend. To add one, write its file and put it in BUILT_IN."""

from unattn.backends.base import Backend
from unattn.backends.cudnn import Cudnn
from unattn.backends.hopper import Hopper, HopperFp8, HopperFp8Cache, HopperWide
from unattn.backends.math import Math
from unattn.backends.sdpa import CpuFlash, Efficient, Flash, RocmEfficient, RocmFlash
from unattn.backends.triton import Triton
from unattn.backends.vendors.aiter import Aiter, AiterPaged
from unattn.backends.vendors.cudnn_graph import CudnnGraph
from unattn.backends.vendors.flash2 import Flash2, Flash2Cache, Flash2Rocm
from unattn.backends.vendors.flash3 import Flash3, Flash3Fp8
from unattn.backends.vendors.flash4 import Flash4, Flash4Blackwell, Flash4Fp8, Flash4Masks, Flash4Pages, Flash4Rtx
from unattn.backends.vendors.natten import NattenBlackwell, NattenCutlass, NattenFp8, NattenHopper

# A line for each name, with its best kernel first. dispatch/order.py ranks the names.
BUILT_IN: list[Backend] = [
    *(Hopper(), HopperFp8(), HopperFp8Cache(), HopperWide()),
    Triton(),
    *(Flash4(), Flash4Blackwell(), Flash4Rtx(), Flash4Fp8(), Flash4Pages(), Flash4Masks()),
    *(Flash3(), Flash3Fp8()),
    *(Flash2Cache(), Flash2(), Flash2Rocm()),
    *(NattenBlackwell(), NattenFp8(), NattenHopper(), NattenCutlass()),
    *(Cudnn(), CudnnGraph()),
    *(Aiter(), AiterPaged()),
    *(Flash(), Efficient(), RocmFlash(), RocmEfficient(), CpuFlash()),
    Math(),
]
