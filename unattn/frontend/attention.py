"""`attention` and `explain`."""

import functools
import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from unattn.dispatch.explanation import Explanation, explain_problem
from unattn.dispatch.selection import Request
from unattn.frontend import scores, shortcut
from unattn.frontend.choice import read_backend, read_backend_kwargs, read_torch_switches
from unattn.frontend.computed import check_fp8, explain_fp8, quantise_output, run_in_fp8
from unattn.frontend.fp8 import Fp8
from unattn.frontend.scores import CausalType, read_factor, read_flag, read_number
from unattn.frontend.sequences import read_bound, read_split
from unattn.frontend.tensors import from_bshd, read_qkv, view_qkv
from unattn.ops.call import Options, normalise
from unattn.ops.eager import run_plan
from unattn.ops.lengths import Lengths
from unattn.ops.library import is_watched, run_call
from unattn.problem import FLOAT8, UNBOUNDED, Inputs


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    is_causal: bool = False,
    causal_type: CausalType | str | None = None,
    seqlens_Q: Lengths | None = None,
    seqlens_KV: Lengths | None = None,
    return_lse: bool = False,
    backend: str | None = "auto",
    *,
    scale: float | None = None,
    layout: str = "bshd",
    cumulative_seqlen_Q: Lengths | None = None,
    cumulative_seqlen_KV: Lengths | None = None,
    max_seqlen_Q: int | None = None,
    max_seqlen_KV: int | None = None,
    page_table: Tensor | None = None,
    window_size: Sequence[int | None] | None = None,
    attn_mask: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    dropout_p: float = 0.0,
    descale: Sequence[Tensor | float | None] | None = None,
    fp8: Fp8 | None = None,
    return_max_logit: bool = False,
    deterministic: bool | None = None,
    backend_kwargs: dict[str, Any] | None = None,
) -> Any:
    """Compute softmax(scale * query key') value with the fastest kernel that is right for the call.

    Args:
        query: `[B, Sq, H, D]` in the default layout.
        key: `[B, Skv, Hkv, D]`, where `Hkv` divides `H`.
        value: `[B, Skv, Hkv, Dv]`.
        is_causal: hide the keys after the diagonal.
        causal_type: where the diagonal lies; needed with `is_causal`, a window or ALiBi unless lengths are equal.
        seqlens_Q, seqlens_KV: each sequence's length, for padded, packed (batch 1) or paged input.
        return_lse: also return the differentiable log-sum-exp, with the axes of `out` and a last one of size 1.
        backend: a name from `supported_backends()`, or "auto".
        scale: multiplies the dot products; `D ** -0.5` by default.
        layout: "bshd", "bhsd", "sbhd", or the 3-D "thd".
        cumulative_seqlen_Q, cumulative_seqlen_KV: where each packed sequence starts, then where the last ends.
        max_seqlen_Q, max_seqlen_KV: any upper bound on the lengths. With it, lengths on a GPU are not read back.
        page_table: `[n, max_pages]`, when key and value are `[pages, page_size, Hkv, D]`.
        window_size: `(left, right)`, how many keys are visible on each side of the diagonal; None or -1 is all.
        attn_mask: broadcasts to `[B, H, Sq, Skv]`; a bool hides where False, and a float is added.
        alibi_slopes: `[H]` or `[B, H]`; slope times distance from the diagonal is subtracted from each score.
        softcap: turns each score `s` into `softcap * tanh(s / softcap)`.
        sinks: `[H]`; `exp(sinks)` is added to the softmax's denominator.
        dropout_p: the chance that a probability is dropped.
        descale: `(q, k, v)` factors for float8 input, each None, a number, or broadcasting to `[n, Hkv]`.
        fp8: quantise 16-bit inputs to float8 within the call, as this `Fp8` says.
        return_max_logit: also return each head's largest visible score, `[H]`.
        deterministic: admit only kernels whose gradients repeat bit for bit; torch's global flag by default.
        backend_kwargs: keywords for a named backend.

    Returns:
        `out`, in the query's layout; or a tuple of `out`, then `lse` and `max_logit` as requested, then the
        descale of `out` under `Fp8(output=True)`.
    """
    extras: tuple[Any, ...] = ()
    signature = known = out_descale = None
    is_eager = not is_watched()
    if is_eager and alibi_slopes is None and descale is None and fp8 is None and backend_kwargs is None:
        kv_is_dense = seqlens_KV is None and cumulative_seqlen_KV is None and page_table is None
        if not (kv_is_dense and seqlens_Q is cumulative_seqlen_Q is attn_mask is sinks is None):
            q_lengths = (cumulative_seqlen_Q, seqlens_Q)
            kv_lengths = q_lengths if kv_is_dense else (cumulative_seqlen_KV, seqlens_KV)
            extras = (attn_mask, sinks, None, *q_lengths, *kv_lengths, page_table)
        scalars = (
            is_causal, causal_type, return_lse, backend, scale, layout, max_seqlen_Q, max_seqlen_KV, window_size,
            softcap, dropout_p, return_max_logit, deterministic, kv_is_dense,
        )  # fmt: skip
        try:
            signature = shortcut.signature(query, key, value, extras, scalars)
            known = shortcut.plans.get(signature)
        except (AttributeError, RuntimeError, TypeError):  # lists, or bad input: the full checks deal with both
            signature = None

    if known:
        plan, options, bare = known
        if bare and forward_ad._current_level < 0 and (out := bare(query, key, value)) is not None:
            return out
        views = view_qkv(query, key, value, layout, page_table is not None)
        out, lse, max_logit, _ = run_plan(plan, Inputs(*views, *extras), options.backward)
    else:
        inputs, options = read_call(
            query, key, value, is_causal, causal_type, seqlens_Q, seqlens_KV, return_lse, backend, scale, layout,
            cumulative_seqlen_Q, cumulative_seqlen_KV, max_seqlen_Q, max_seqlen_KV, page_table, window_size, attn_mask,
            alibi_slopes, softcap, sinks, dropout_p, descale, fp8, return_max_logit, deterministic, backend_kwargs,
        )  # fmt: skip
        if options.dropout_p:
            # Drawn outside the op, so that compilation keeps two calls apart and checkpointing replays the draw.
            inputs = inputs._replace(seed=torch.randint(2**62, (1,), dtype=torch.int64, device=query.device))
        if fp8 is not None:
            out, lse, max_logit, _ = run_in_fp8(fp8, inputs, options, is_eager)
            if fp8._rounds_output:
                out, out_descale = quantise_output(out)
        else:
            given = (query, key, value, *extras)
            remember = functools.partial(shortcut.remember, signature, given, options, layout) if signature else None
            out, lse, max_logit, _ = run_call(inputs, options, is_eager, remember)

    out = from_bshd(out, layout)
    if not (return_lse or return_max_logit) and out_descale is None:
        return out
    results: tuple[Tensor, ...] = (out, from_bshd(lse.transpose(1, 2).unsqueeze(3), layout)) if return_lse else (out,)
    if return_max_logit:
        results += (max_logit,)
    return results if out_descale is None else (*results, out_descale)


def explain(*args: Any, **kwargs: Any) -> Explanation:
    """Say which backends `attention` would use for these arguments, and why not the others. Does not run it."""
    call = inspect.signature(attention).bind(*args, **kwargs)
    call.apply_defaults()
    inputs, options = read_call(**call.arguments)
    problem, _ = normalise(inputs, options)
    fp8, request = call.arguments["fp8"], Request(options.backend, options.switched_off)
    return explain_problem(problem, request) if fp8 is None else explain_fp8(fp8, problem, request)


def read_call(
    query: Any, key: Any, value: Any, is_causal: Any, causal_type: Any, seqlens_Q: Any, seqlens_KV: Any,
    return_lse: Any, backend: Any, scale: Any, layout: Any, cumulative_seqlen_Q: Any, cumulative_seqlen_KV: Any,
    max_seqlen_Q: Any, max_seqlen_KV: Any, page_table: Any, window_size: Any, attn_mask: Any, alibi_slopes: Any,
    softcap: Any, sinks: Any, dropout_p: Any, descale: Any, fp8: Any, return_max_logit: Any, deterministic: Any,
    backend_kwargs: Any,
) -> tuple[Inputs, Options]:  # fmt: skip
    query, key, value = read_qkv(query, key, value, layout, page_table is not None)
    split = read_split(query, key, cumulative_seqlen_Q, seqlens_Q, cumulative_seqlen_KV, seqlens_KV, page_table)
    inputs = Inputs(
        query,
        key,
        value,
        None if attn_mask is None else scores.read_mask(attn_mask, split, query, key),
        None if sinks is None else scores.read_sinks(sinks, query),
        None if alibi_slopes is None else scores.read_slopes(alibi_slopes, split.sequences, query),
        *split.tensors,
        *(() if descale is None else scores.read_descales(descale, split.sequences, key)),
    )

    backward = mask_grad = False
    if torch.is_grad_enabled():
        mask_grad = attn_mask is not None and attn_mask.requires_grad
        sinks_grad = sinks is not None and sinks.requires_grad
        backward = query.requires_grad or key.requires_grad or value.requires_grad or mask_grad or sinks_grad
    if backward and (page_table is not None or key.dtype in FLOAT8):
        raise ValueError(
            f"{'float8 inputs are' if page_table is None else 'page_table is'} for inference, but an input requires "
            "a gradient; call attention under torch.no_grad(), or detach the inputs"
        )
    if fp8 is not None:
        check_fp8(fp8, inputs, backward)

    left, right = scores.read_band(read_flag("is_causal", is_causal), window_size)
    alignment_matters = left != UNBOUNDED or right != UNBOUNDED or alibi_slopes is not None
    q_bound, kv_bound = read_bound("max_seqlen_Q", max_seqlen_Q), read_bound("max_seqlen_KV", max_seqlen_KV)
    if split.equal_lengths:
        q_bound, kv_bound = kv_bound if q_bound is None else q_bound, q_bound if kv_bound is None else kv_bound
    backend = read_backend(backend)
    options = Options(
        None if scale is None else read_factor("scale", scale),
        left,
        right,
        scores.read_alignment(causal_type, alignment_matters, split, query, key),
        0.0 if softcap is None else read_factor("softcap", softcap, 0),
        read_number("dropout_p", dropout_p, 0, 1),
        q_bound,
        kv_bound,
        read_flag("return_lse", return_lse),
        read_flag("return_max_logit", return_max_logit),
        backward,
        mask_grad,
        torch.are_deterministic_algorithms_enabled()
        if deterministic is None
        else read_flag("deterministic", deterministic),
        torch.compiler.is_compiling(),
        backend,
        "" if backend_kwargs is None else read_backend_kwargs(backend_kwargs, backend),
        read_torch_switches(),
    )
    return inputs, options
