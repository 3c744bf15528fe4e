"""Copies a mask whose rows TMA cannot address, as those of most lengths are."""

import ctypes
import functools

from torch import Tensor

from unattn import _torch
from unattn.kernels.cuda.compiler import cached_cubin
from unattn.kernels.cuda.driver import ALIGNMENT, Function, Module
from unattn.kernels.cuda.sm90.params import words_of
from unattn.kernels.cuda.source import Source, header_of, struct
from unattn.rounding import ceil_div, round_up

_THREADS = 256
_RowCopy = struct(
    "RowCopy",
    ("const u8*", "from"),
    ("uint4*", "to"),
    *[("u64", name) for name in ("vectors", "row_vectors", "row_bytes", "heads", "rows")],
    ("u64", "strides", 3),  # of `from`, in bytes
)
SOURCE = Source("common/align_rows.cu", "sm_90a", headers=(("generated/row_copy.cuh", header_of(_RowCopy)),))


@functools.cache
def load_row_copy(device: int) -> Function:
    return Function(Module(cached_cubin(SOURCE), device), "unattn_align_rows", _THREADS)


def with_aligned_rows(mask: Tensor) -> Tensor:
    """A copy of a [sequences, heads, queries, keys] mask. torch's copy would move one element at a time."""
    (sequences, heads, queries, keys), size, device = mask.shape, mask.itemsize, mask.device.index
    padded = mask.new_empty((sequences, heads, queries, round_up(keys, ALIGNMENT)))
    *strides, key_stride = mask.stride()
    if key_stride != 1:
        return padded[..., :keys].copy_(mask)
    vectors, row_vectors = padded.nbytes // ALIGNMENT, padded.shape[3] * size // ALIGNMENT
    sizes = vectors, row_vectors, keys * size, heads, queries
    copy = _RowCopy(mask.data_ptr(), padded.data_ptr(), *sizes, tuple(stride * size for stride in strides))
    words = words_of(copy, ctypes.sizeof(copy) + 8)
    load_row_copy(device).launch(ceil_div(vectors, _THREADS), words, _torch.current_stream(device))
    return padded[..., :keys]
