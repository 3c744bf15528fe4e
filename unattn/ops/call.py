"""A checked call -> the Problem and Inputs that backends see. A traced call does this inside the op, at run time."""

import ast
from typing import NamedTuple

from unattn.device import is_capturing
from unattn.ops.lengths import Sequences, read_side, to_device
from unattn.problem import UNBOUNDED, Axis, Inputs, Mask, Problem, Side


class Options(NamedTuple):
    """A call's arguments other than tensors, in types that an op's schema can carry."""

    scale: float | None
    left: int
    right: int
    alignment: str  # "top_left", "bottom_right", "dont_care", or "equal" where the lengths are known to be
    softcap: float
    dropout_p: float
    max_seqlen_q: int | None
    max_seqlen_kv: int | None
    return_lse: bool
    return_max_logit: bool
    backward: bool
    mask_grad: bool
    deterministic: bool
    compiled: bool
    backend: str
    backend_kwargs: str  # the repr of a tuple of pairs, or empty
    switched_off: str  # as in Request
    neighborhood: tuple[int, ...] = ()  # the fields of each Axis, end to end


def normalise(inputs: Inputs, options: Options) -> tuple[Problem, Inputs]:
    """`inputs` still has the lengths as the caller gave them; the result has them as Inputs describes."""
    query, key, value, mask, sinks, alibi, q_offsets, q_lens, kv_offsets, kv_lens = inputs[:10]
    batch, q_tokens, heads, dim = query.shape
    kv_batch, kv_tokens, heads_kv, dim_v = value.shape
    if q_offsets is None and q_lens is None and kv_offsets is None and kv_lens is None:
        sequences, may_sync = batch, True
        q, kv = Side("dense", batch, q_tokens, q_tokens), Side("dense", kv_batch, kv_tokens, kv_tokens)
    else:
        sequences, q, kv, may_sync, inputs = _read_sequences(inputs, options)

    left, right, alignment = options.left, options.right, options.alignment
    neighborhood: tuple[Axis, ...] = ()
    if options.neighborhood:
        neighborhood, left, right = _read_neighborhood(options.neighborhood)
    bottom_right = alignment != "top_left"
    farthest_left, farthest_right = (kv.longest, q.longest) if bottom_right else (q.longest, kv.longest)
    # With dropout, a checkpointed call must get the same kernel whether or not gradients are enabled.
    backward = options.backward or (options.dropout_p > 0 and kv.form != "paged" and key.itemsize > 1)
    problem = Problem(
        query.device,
        query.dtype,
        key.dtype,
        value.dtype,
        sequences,
        q,
        kv,
        heads,
        heads_kv,
        dim,
        dim_v,
        dim**-0.5 if options.scale is None else options.scale,
        left if left < farthest_left - 1 else UNBOUNDED,
        right if right < farthest_right - 1 else UNBOUNDED,
        bottom_right,
        alignment == "equal",
        options.softcap,
        options.dropout_p,
        None if mask is None else Mask(mask.dtype, tuple(mask.shape)),
        alibi is not None,
        sinks is not None,
        options.return_max_logit,
        backward or options.return_lse,
        backward,
        backward and options.return_lse,
        options.mask_grad,
        options.deterministic,
        may_sync,
        ast.literal_eval(options.backend_kwargs) if options.backend_kwargs else (),
        neighborhood,
        query.itemsize == 1 and inputs.q_descale is inputs.k_descale is inputs.v_descale is None,
    )
    return problem, inputs


def _read_neighborhood(fields: tuple[int, ...]) -> tuple[tuple[Axis, ...], int, int]:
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


def _read_sequences(inputs: Inputs, options: Options) -> tuple[int, Side, Side, bool, Inputs]:
    query, key, page_table = inputs.query, inputs.key, inputs.page_table
    q_bound, kv_bound, compiled = options.max_seqlen_q, options.max_seqlen_kv, options.compiled
    shared = inputs.q_offsets is inputs.kv_offsets and inputs.q_lens is inputs.kv_lens
    if shared and page_table is None and query.shape[:2] == key.shape[:2]:
        q_bound = kv_bound = min((bound for bound in (q_bound, kv_bound) if bound is not None), default=None)
        q = kv = read_side("Q", query, inputs.q_offsets, inputs.q_lens, q_bound, compiled)
    else:
        q = read_side("Q", query, inputs.q_offsets, inputs.q_lens, q_bound, compiled)
        kv = read_side("KV", key, inputs.kv_offsets, inputs.kv_lens, kv_bound, compiled, page_table)
    if options.alignment == "dont_care":
        _check_equal_lengths(q, kv)

    q_side, kv_side = q.side, kv.side
    if inputs.mask is not None:
        q_side, kv_side = _fit_mask(q, inputs.mask.shape[2], "query"), _fit_mask(kv, inputs.mask.shape[3], "key")
    device = query.device
    promised = (q_bound is not None and q_side.form != "dense") or (kv_bound is not None and kv_side.form != "dense")
    may_sync = query.is_cpu or not (promised or compiled or is_capturing(device))
    on_device = (q.offsets, q.lens, kv.offsets, kv.lens, to_device(page_table, device))
    return q.number, q_side, kv_side, may_sync, Inputs(*inputs[:6], *on_device, *inputs[11:])


def _check_equal_lengths(q: Sequences, kv: Sequences) -> None:
    q_lens, kv_lens = ([s.side.tokens] * s.number if s.side.form == "dense" else s.host_lens for s in (q, kv))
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
    if size == 1 or size >= side.longest:
        return side
    if sequences.host_lens is not None or side.form == "dense":
        raise ValueError(
            f"attn_mask's {axis} axis must be 1 or at least the longest length, {side.longest}, got {size}"
        )
    return side._replace(longest=size)  # a tighter bound on lengths that cannot be read
