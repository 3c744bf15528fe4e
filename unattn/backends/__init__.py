"""One file for each backend. To add one, write its file and put it in BUILT_IN."""

from unattn.backends.base import Backend
from unattn.backends.cudnn import Cudnn
from unattn.backends.hopper import Hopper
from unattn.backends.math import Math
from unattn.backends.sdpa import CpuFlash, Efficient, Flash
from unattn.backends.triton import Triton

# In order of preference.
BUILT_IN: list[Backend] = [
    Hopper(),
    Triton(),
    Cudnn(),
    Flash(),
    Efficient(),
    CpuFlash(),
    Math(),
]
