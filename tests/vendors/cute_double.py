"""Doubles of the CuTe DSL's numbers, as torch tensors, and of the Triton kernel that lists a mask's blocks."""

import functools
from types import SimpleNamespace

import torch
import torch.nn.functional as F

from unattn.dispatch.masks.visibility import Visibility

_TYPES = {
    "Boolean": torch.bool, "Uint8": torch.uint8, "Int8": torch.int8, "Int16": torch.int16, "Int32": torch.int32,
    "Int64": torch.int64,
}  # fmt: skip


def cutlass_module():
    def convert(dtype, number):
        return torch.as_tensor(number).to(dtype)

    cute = SimpleNamespace(make_tensor=lambda pointer, _: [pointer], make_layout=lambda size: size)
    numbers = {name: functools.partial(convert, dtype) for name, dtype in _TYPES.items()}
    return numbers | {"cute": cute, "select_": torch.where}


class Pointer:
    """Adding offsets gives the elements there."""

    def __init__(self, tensor):
        size = tensor.untyped_storage().nbytes() // tensor.itemsize - tensor.storage_offset()
        self.iterator, self._elements = self, tensor.as_strided((size,), (1,))

    def __add__(self, offsets):
        return self._elements[offsets]


def visible_pairs(call, sequence, backward):
    """[heads, queries, keys], as FlashAttention-4 reads its lists and its `mask_mod`."""
    (_, queries, heads, _), keys, lists = call.q.shape, call.k.shape[1], call.block_sparse_tensors
    h, q, kv = torch.arange(heads)[:, None, None], torch.arange(queries)[:, None], torch.arange(keys)
    pointers = call.aux_tensors and list(map(Pointer, call.aux_tensors))
    (by_function,) = call.mask_mod([sequence], [h], [q], [kv], None, pointers, call.aux_scalars)
    partial, full = (listed_blocks(*pair).expand(len(call.q), heads, -1, -1)[sequence] for pair in lists.pairs)
    blocks = (h, q // lists.block_size[0], kv // lists.block_size[1])
    partial, full = ((x.mT if backward else x)[blocks] for x in (partial, full))
    return full | (partial & by_function)


def block_sparse_tensors(*lists, block_size):
    return SimpleNamespace(pairs=(lists[:2], lists[2:]), block_size=block_size)


def listed_blocks(counts, indices):
    assert counts.dtype == indices.dtype == torch.int32 and indices.stride(-1) == 1
    is_used = torch.arange(indices.shape[3], device=counts.device) < counts[..., None]
    assert ((indices.diff() > 0) | ~is_used[..., 1:]).all(), "only the last is tested against the keys' end"
    return (F.one_hot(indices.long(), indices.shape[3]).bool() & is_used[..., None]).any(3)


def list_blocks(problem, inputs, device, block_size, holds_keys):
    """From every pair."""
    b, h = torch.cartesian_prod(*(torch.arange(n, device=problem.device) for n in (problem.sequences, problem.heads))).T
    q, kv = (torch.arange(side.tokens, device=problem.device).expand(len(b), -1) for side in (problem.q, problem.kv))
    visible = Visibility(problem, inputs).of_pairs(b, h, q, kv).unflatten(0, (problem.sequences, -1)).float()
    some, not_all = (F.max_pool2d(x, block_size, ceil_mode=True) > 0 for x in (visible, 1 - visible))
    kinds = [x.mT if holds_keys else x for x in (some & not_all, ~not_all)]
    return [each.int().contiguous() for x in kinds for each in (x.sum(3), (~x).int().argsort(stable=True))]
