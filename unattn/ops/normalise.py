"""A validated call -> the Problem and Inputs that backends see. A traced call does this inside the op, at run time."""

import ast
import math
import warnings
from typing import Any

import torch
from torch import Tensor

from unattn import _torch
from unattn.arguments.table import Options
from unattn.device import is_capturing
from unattn.ops.lengths import Sequences, place_side, read_side, to_device
from unattn.ops.mods import describe_mods, fit_blocks
from unattn.ops.pages import check_pages
from unattn.problem import UNBOUNDED, Axis, Inputs, KeyIndices, Mask, Problem, Side

# The fields that Problem has gained since the first release. Each is copied from the option of its name, if any.
_LATER_FIELDS = Problem._fields[Problem._fields.index("plain_float8") + 1 :]
_LARGEST_INDEX = 2**31 - 1


def normalise(inputs: Inputs, options: Options) -> tuple[Problem, Inputs]:
    """In `inputs`, all but query, key and value are as the caller gave them; the result is as Inputs describes."""
    problem = describe(inputs, options)
    return problem, place(inputs, problem)


def describe(inputs: Inputs, options: Options) -> Problem:
    query, key, value, mask, sinks, alibi, q_offsets, q_lens, kv_offsets, kv_lens = inputs[:10]
    batch, q_tokens, heads, dim = query.shape
    kv_batch, kv_tokens, heads_kv, dim_v = value.shape
    left, right, alignment = options.left, options.right, options.alignment
    alignment_matters = left != UNBOUNDED or right != UNBOUNDED or alibi is not None
    if q_offsets is None and q_lens is None and kv_offsets is None and kv_lens is None:
        sequences, may_sync, equal_lengths = batch, True, q_tokens == kv_tokens
        q, kv = Side("dense", batch, q_tokens, q_tokens), Side("dense", kv_batch, kv_tokens, kv_tokens)
    else:
        sequences, q, kv, may_sync = _read_sequences(inputs, options, alignment_matters)
        equal_lengths = alignment == "equal"

    neighborhood: tuple[Axis, ...] = ()
    if options.neighborhood:
        _check_grid(options.neighborhood, q, kv)
        neighborhood, left, right = read_neighborhood(options.neighborhood)
    bottom_right = equal_lengths or (alignment_matters and alignment != "top_left")
    mods = None
    if options.tape:
        can_take_band = equal_lengths or not bottom_right
        mods, (left, right) = describe_mods(inputs, options, (sequences, heads), q, kv, can_take_band)
    farthest_left, farthest_right = (kv.longest, q.longest) if bottom_right else (q.longest, kv.longest)
    # With dropout, a checkpointed call must get the same kernel whether or not gradients are enabled.
    backward = options.backward or (options.dropout_p > 0 and kv.form != "paged" and key.itemsize > 1)
    dtype = query.dtype
    return Problem(
        device=query.device,
        dtype=dtype,
        key_dtype=key.dtype,
        value_dtype=value.dtype,
        sequences=sequences,
        q=q,
        kv=kv,
        heads=heads,
        heads_kv=heads_kv,
        dim=dim,
        dim_v=dim_v,
        scale=dim**-0.5 if options.scale is None else options.scale,
        left=left if left < farthest_left - 1 else UNBOUNDED,
        right=right if right < farthest_right - 1 else UNBOUNDED,
        bottom_right=bottom_right,
        equal_lengths=equal_lengths,
        softcap=options.softcap,
        dropout_p=options.dropout_p,
        mask=None if mask is None else Mask(mask.dtype, tuple(view_mask(mask, options.mask_grad).shape)),
        alibi=alibi is not None,
        sinks=sinks is not None,
        max_logit=options.return_max_logit,
        needs_lse=backward or options.return_lse,
        backward=backward,
        lse_grad=backward and options.return_lse,
        mask_grad=options.mask_grad,
        deterministic=options.deterministic,
        may_sync=may_sync,
        kwargs=ast.literal_eval(options.backend_kwargs) if options.backend_kwargs else (),
        neighborhood=neighborhood,
        plain_float8=dtype.itemsize == 1 and inputs.q_descale is inputs.k_descale is inputs.v_descale is None,
        mods=mods,
        key_indices=None if inputs.key_indices is None else KeyIndices(*inputs.key_indices.shape[2:]),
        **{name: getattr(options, name) for name in _LATER_FIELDS if name in Options._fields},
    )


def place(inputs: Inputs, problem: Problem) -> Inputs:
    """Converts what is not yet as Inputs describes. Checks nothing, and reads nothing from a GPU."""
    tensors: list[Any] = [_in_memory(x) if isinstance(x, Tensor) else x for x in inputs]
    query, key, value, mask, sinks, alibi, q_offsets, q_lens, kv_offsets, kv_lens, table = tensors[:11]
    *descales, seed, indices, captures = tensors[11:]
    if captures and any([_is_lazy(x) for x in captures]):
        captures = tuple(map(_in_memory, captures))
    device, sequences = problem.device, problem.sequences
    if mask is not None:
        mask = view_mask(mask, problem.mask_grad)
    if sinks is not None:
        sinks = sinks.to(problem.lse_dtype)
    if alibi is not None:
        alibi = alibi.to(problem.lse_dtype).expand(sequences, problem.heads)
    q = place_side(problem.q, q_offsets, q_lens, device)
    is_shared = q_offsets is kv_offsets and q_lens is kv_lens and problem.q.form == problem.kv.form
    kv = q if is_shared else place_side(problem.kv, kv_offsets, kv_lens, device)
    if problem.key_dtype.itemsize == 1:
        descales = [x if x is None else as_descale(x, device).expand(sequences, problem.heads_kv) for x in descales]
    if indices is not None:
        indices = _place_key_indices(indices, problem.batch_invariant)
    return Inputs._make(
        (query, key, value, mask, sinks, alibi, *q, *kv, to_device(table, device), *descales, seed, indices, captures)
    )


def _place_key_indices(indices: Tensor, is_invariant: bool) -> Tensor:
    if indices.dtype == torch.int64:  # a cast alone could wrap an unused entry into the sequence
        indices = indices.clamp(-1, _LARGEST_INDEX)
    if indices.dtype != torch.int32:
        indices = indices.to(torch.int32, memory_format=torch.contiguous_format)
    if is_invariant:  # so that neither a list's order nor its unused entries decide the order of a sum
        indices = indices.masked_fill(indices < 0, _LARGEST_INDEX).sort().values
    return indices.contiguous()


def as_descale(descale: Tensor | float, device: torch.device) -> Tensor:
    if isinstance(descale, Tensor):
        return descale.float()
    return torch.full((), descale, dtype=torch.float32, device=device)


def view_mask(mask: Tensor, needs_gradient: bool) -> Tensor:
    """With four axes, and without the `expand` of a key mask, which a kernel would otherwise copy out in full."""
    mask = mask[(None,) * (4 - mask.ndim)] if mask.ndim < 4 else mask
    return mask[:, :, :1] if mask.stride(2) == 0 and mask.shape[2] > 1 and not needs_gradient else mask


def _in_memory(tensor: Tensor) -> Tensor:
    """Kernels read memory, which for torch's lazy negations and zeros does not hold the values."""
    return tensor.clone() if _is_lazy(tensor) else tensor


def _is_lazy(tensor: Tensor) -> bool:
    return tensor.is_neg() or _torch.is_zero_tensor(tensor)


def _check_grid(fields: tuple[int, ...], q: Side, kv: Side) -> None:
    grid = fields[:: len(Axis._fields)]
    if not math.prod(grid) == q.tokens == kv.tokens:
        raise ValueError(
            f"this program was recorded for a grid of {tuple(grid)}, got {q.tokens} and {kv.tokens} tokens"
        )


def read_neighborhood(fields: tuple[int, ...]) -> tuple[tuple[Axis, ...], int, int]:
    """The axes and the band. One that a band can express gets no axes, so that every kernel may take it."""
    axes = []
    for first in range(0, len(fields), len(Axis._fields)):
        length, window, stride, dilation, causal = fields[first : first + len(Axis._fields)]
        if length > 1:
            axes.append(Axis(length, window, 1 if window == length else stride, dilation, bool(causal)))
    if all(axis.window == axis.length and not axis.causal for axis in axes):
        return (), UNBOUNDED, UNBOUNDED
    if len(axes) == 1 and axes[0].causal and axes[0].stride == axes[0].dilation == 1:
        return (), axes[0].window - 1, 0
    return tuple(axes), UNBOUNDED, UNBOUNDED


def bounds_of(options: Options) -> tuple[int | None, int | None]:
    """Each side's max_seqlen. Sides that share their lengths share a bound."""
    q, kv = options.max_seqlen_q, options.max_seqlen_kv
    return (kv if q is None else q, q if kv is None else kv) if options.alignment == "equal" else (q, kv)


def _read_sequences(inputs: Inputs, options: Options, alignment_matters: bool) -> tuple[int, Side, Side, bool]:
    query, key, _, mask, _, _, q_offsets, q_lens, kv_offsets, kv_lens, page_table = inputs[:11]
    (q_bound, kv_bound), compiled = bounds_of(options), options.compiled
    if q_offsets is kv_offsets and q_lens is kv_lens and page_table is None and query.shape[:2] == key.shape[:2]:
        q_bound = kv_bound = kv_bound if q_bound is None else q_bound if kv_bound is None else min(q_bound, kv_bound)
        q = kv = read_side("Q", query, q_offsets, q_lens, q_bound, compiled)
    else:
        q = read_side("Q", query, q_offsets, q_lens, q_bound, compiled)
        kv = read_side("KV", key, kv_offsets, kv_lens, kv_bound, compiled, page_table)
    if page_table is not None:
        check_pages(q, kv, options)
    if alignment_matters and options.alignment == "dont_care":
        _check_equal_lengths(q, kv)

    q_side, kv_side = q.side, kv.side
    if mask is not None:
        rows, columns = view_mask(mask, options.mask_grad).shape[2:]
        q_side, kv_side = _fit_mask(q, rows, "query"), _fit_mask(kv, columns, "key")
    if options.block_shape:
        q_side, kv_side = fit_blocks(inputs, options.block_shape, q._replace(side=q_side), kv._replace(side=kv_side))
    promised = (q_bound is not None and q_side.form != "dense") or (kv_bound is not None and kv_side.form != "dense")
    may_sync = query.is_cpu or not (promised or compiled or is_capturing(query.device))
    return q.number, q_side, kv_side, may_sync


def _check_equal_lengths(q: Sequences, kv: Sequences) -> None:
    q_lens, kv_lens = q.known_lens, kv.known_lens
    if q_lens is None or kv_lens is None:
        return
    for index, (q_len, kv_len) in enumerate(zip(q_lens, kv_lens, strict=True)):
        if q_len != kv_len:
            raise ValueError(
                f"causal_type DontCare promises equal lengths, but sequence {index} has {q_len} queries and "
                f"{kv_len} keys; choose CausalType.TopLeft or CausalType.BottomRight"
            )


def _fit_mask(sequences: Sequences, size: int, axis: str) -> Side:
    side = sequences.side
    is_longer_than_any = size > side.longest or sequences.host_lens is None
    if side.is_packed and sequences.number > 1 and 1 < size == side.tokens and is_longer_than_any:
        warnings.warn(
            f"attn_mask's {axis} axis is as long as the whole packed row, but it counts positions within a sequence, "
            "so every sequence gets the mask's top-left corner. For a mask over the whole row, leave out the lengths.",
            stacklevel=2,
        )
    if size == 1 or size >= side.longest:
        return side
    if sequences.host_lens is not None or side.form == "dense":
        raise ValueError(
            f"attn_mask's {axis} axis must be 1 or at least the longest length, {side.longest}, got {size}"
        )
    return side._replace(longest=size)  # a tighter bound on lengths that cannot be read
