"""What `FlopCounterMode` counts for the ops. As for torch's kernels, a mask or a band takes nothing off."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from unattn import _torch
from unattn.ops.schema import from_arguments
from unattn.problem import Axis

# For each op, its matrix products over the query's head dim, and over the value's.
_PRODUCTS = {
    **dict.fromkeys(("attention", "attention_fp8"), (1, 1)),
    **{f"attention{fp8}_backward{twin}": (3, 2) for fp8 in ("", "_fp8") for twin in ("", "_with_captures")},
    "attention_tangent": (4, 3),
    "attention_second_order": (11, 6),
}


def tell_flop_counters() -> None:
    """Gives the formulas to the counters that are running. Registering them at import would import Triton."""
    for formulas in _torch.running_flop_formulas():
        for op, formula in _formulas().items():
            formulas.setdefault(op, formula)


@functools.cache
def _formulas() -> dict[Any, Callable[..., int]]:
    ops = {getattr(torch.ops.unattn, name): products for name, products in _PRODUCTS.items()}
    return {op: functools.partial(_count, list(_torch.op_defaults(op)).index("query"), *x) for op, x in ops.items()}


def _count(first: int, by_dim: int, by_dim_v: int, *arguments: Any, out_val: Any = None) -> int:
    inputs, options = from_arguments(arguments[first:])
    (batch, queries, heads, dim), (kv_batch, keys, _, dim_v) = inputs.query.shape, inputs.value.shape
    if inputs.key_indices is not None:
        q_lens = _lengths(inputs.q_offsets, inputs.q_lens, batch, queries, options.max_seqlen_q)
        pairs = sum(q_lens) * inputs.key_indices.shape[3]
    elif options.neighborhood:
        pairs = batch * queries * math.prod(options.neighborhood[Axis._fields.index("window") :: len(Axis._fields)])
    elif all(x is None for x in inputs[6:10]):
        pairs = batch * queries * keys
    else:
        keys *= 1 if inputs.page_table is None else inputs.page_table.shape[1]
        q_lens = _lengths(inputs.q_offsets, inputs.q_lens, batch, queries, options.max_seqlen_q)
        kv_lens = _lengths(inputs.kv_offsets, inputs.kv_lens, kv_batch, keys, options.max_seqlen_kv)
        pairs = sum(x * y for x, y in zip(q_lens, kv_lens, strict=True))
    return 2 * heads * pairs * (by_dim * dim + by_dim_v * dim_v)


def _lengths(offsets: Tensor | None, lens: Tensor | None, batch: int, room: int, bound: int | None) -> Sequence[int]:
    """Upper bounds, where the tensors have no values."""
    if lens is None and offsets is not None:
        lens = offsets.diff()
    if lens is None:
        return [room] * batch
    if lens.is_meta or _torch.is_fake(lens):
        return [room if bound is None else min(room, bound)] * lens.shape[0]
    return lens.tolist()
