"""Describes tensors to the copy engine, copying those that it cannot address."""

import functools
import math

import torch
from torch import Tensor

from unattn.kernels.cuda.driver import MAP_ADDRESS, map_layout
from unattn.kernels.hopper.params import MAP_STEPS
from unattn.rounding import round_up

_PANEL_BYTES = 128
ALIGNMENT = 16
_CLIPPED_AXIS = 2**30
_WRAPPING_STRIDE = 2**64 // _CLIPPED_AXIS


class TokenMaps:
    """Makes the maps of [batch, tokens, heads, dim] tensors of one shape, as `clipped_corner` in csrc/ reads them."""

    def __init__(
        self, device: int, shape: tuple[int, int, int, int], itemsize: int, box_tokens: int, box_heads: int = 1
    ) -> None:
        self._fixed = device, shape, itemsize, (_PANEL_BYTES // itemsize, box_heads, box_tokens, 1, 1)
        self._last: tuple[tuple[int, ...], bytes] = (), b""

    def layout_for(self, strides: tuple[int, ...]) -> bytes:
        last_strides, layout = self._last
        if strides != last_strides:
            self._last = _, layout = strides, _token_layout(*self._fixed, strides)
        return layout

    def __call__(self, tensor: Tensor) -> tuple[bytes, Tensor]:
        """Also returns the tensor that the map describes, which must outlive the launch."""
        layout, address = self.layout_for(tensor.stride()), tensor.data_ptr()
        if not layout or address % ALIGNMENT:
            return self(tensor.clone(memory_format=torch.contiguous_format))
        return MAP_ADDRESS.pack(address) + layout, tensor


@functools.lru_cache(maxsize=1024)
def _token_layout(
    device: int, shape: tuple[int, ...], itemsize: int, box: tuple[int, ...], strides: tuple[int, ...]
) -> bytes:
    """All of a TokenMap after its address; or nothing if the tensor must be copied."""
    batch, tokens, heads, dim = shape
    row_stride, token_stride, head_stride = steps = _byte_strides((batch, tokens, heads), strides, itemsize)
    if strides[3] != 1 or not _is_addressable(0, steps):
        return b""
    row_stride = row_stride if batch > 1 else 0
    if tokens == 1:
        token_stride = row_stride or ALIGNMENT
    slide = math.gcd(row_stride, token_stride)
    row_step, token_step = row_stride // slide, token_stride // slide
    farthest = (batch - 1) * row_step + tokens * token_step
    if farthest >= 2**31 or token_stride >= _WRAPPING_STRIDE:
        return b""
    sizes = (dim, heads, _CLIPPED_AXIS, farthest + 1, _CLIPPED_AXIS + 1)
    axis_strides = (head_stride, token_stride, slide, _WRAPPING_STRIDE - token_stride)
    return map_layout(device, itemsize, sizes, axis_strides, box) + MAP_STEPS.pack(row_step, token_step)


def mask_map(mask: Tensor, block_q: int) -> tuple[bytes, Tensor]:
    """For a mask with both a query and a key axis. Also returns the tensor that the map describes."""
    mask = mask[tuple(slice(1 if stride == 0 else None) for stride in mask.stride()[:2])]
    sequences, heads, queries, keys = mask.shape
    steps = _byte_strides(mask.shape[:3], mask.stride(), mask.itemsize)
    if mask.stride(3) != 1 or not _is_addressable(mask.data_ptr(), steps):
        padded = mask.new_empty((sequences, heads, queries, round_up(keys, ALIGNMENT)))
        return mask_map(padded[..., :keys].copy_(mask), block_q)
    sizes, box = (keys, queries, heads, sequences, 1), (_PANEL_BYTES // mask.itemsize, block_q, 1, 1, 1)
    strides = (*reversed(steps), ALIGNMENT)
    return MAP_ADDRESS.pack(mask.data_ptr()) + map_layout(mask.device.index, mask.itemsize, sizes, strides, box), mask


def _byte_strides(sizes: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> list[int]:
    """The stride of an axis of size 1 can be anything, so it is replaced."""
    return [ALIGNMENT if size == 1 else stride * itemsize for size, stride in zip(sizes, strides, strict=False)]


def _is_addressable(address: int, steps: list[int]) -> bool:
    return address % ALIGNMENT == 0 and all(step > 0 and step % ALIGNMENT == 0 for step in steps)
