"""`attention`."""

import inspect
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal, overload

from torch import Tensor

from unattn import _torch
from unattn.arguments.scalars import CausalType
from unattn.frontend.call import read_call, result_dtype, run_call
from unattn.frontend.call_cache import run_eagerly
from unattn.frontend.fp8 import Fp8
from unattn.frontend.functions import read_functions
from unattn.frontend.options import read_settings
from unattn.frontend.out import check_out, fill_out
from unattn.frontend.tensors import split_descale
from unattn.mods.trace import trace
from unattn.ops.lengths import Lengths

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from unattn.frontend.keywords import Keywords

_NO_FUNCTIONS: tuple[Any, tuple[int, ...], Any] = ("", (), None)


# fmt: off
@overload
def attention(
    query: Tensor, key: Tensor, value: Tensor, is_causal: bool = ..., causal_type: CausalType | str | None = ...,
    seqlens_Q: Lengths | None = ..., seqlens_KV: Lengths | None = ...,
    return_lse: Literal[False] = ..., backend: str | None = ..., *, return_max_logit: Literal[False] = ...,
    fp8: None = ..., **keywords: "Unpack[Keywords]",
) -> Tensor: ...
@overload
def attention(
    query: Tensor, key: Tensor, value: Tensor, is_causal: bool = ..., causal_type: CausalType | str | None = ...,
    seqlens_Q: Lengths | None = ..., seqlens_KV: Lengths | None = ...,
    *, return_lse: Literal[True], backend: str | None = ..., return_max_logit: Literal[False] = ...,
    fp8: None = ..., **keywords: "Unpack[Keywords]",
) -> tuple[Tensor, Tensor]: ...
@overload
def attention(
    query: Tensor, key: Tensor, value: Tensor, is_causal: bool = ..., causal_type: CausalType | str | None = ...,
    seqlens_Q: Lengths | None = ..., seqlens_KV: Lengths | None = ...,
    return_lse: Literal[False] = ..., backend: str | None = ..., *, return_max_logit: Literal[True],
    fp8: None = ..., **keywords: "Unpack[Keywords]",
) -> tuple[Tensor, Tensor]: ...
@overload
def attention(
    query: Tensor, key: Tensor, value: Tensor, is_causal: bool = ..., causal_type: CausalType | str | None = ...,
    seqlens_Q: Lengths | None = ..., seqlens_KV: Lengths | None = ...,
    *, return_lse: Literal[True], backend: str | None = ..., return_max_logit: Literal[True],
    fp8: None = ..., **keywords: "Unpack[Keywords]",
) -> tuple[Tensor, Tensor, Tensor]: ...
@overload
def attention(
    query: Tensor, key: Tensor, value: Tensor, is_causal: bool = ..., causal_type: CausalType | str | None = ...,
    seqlens_Q: Lengths | None = ..., seqlens_KV: Lengths | None = ...,
    return_lse: bool = ..., backend: str | None = ..., *, return_max_logit: bool = ...,
    fp8: Fp8 | None = ..., **keywords: "Unpack[Keywords]",
) -> Tensor | tuple[Tensor, ...]: ...
# fmt: on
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
    score_mod: Callable[..., Any] | None = None,
    mask_mod: Callable[..., Any] | None = None,
    block_mask: Any = None,
    block_size: int | Sequence[int] | None = None,
    out: Tensor | None = None,
    shared_prefix: int | None = None,
    batch_invariant: bool | None = None,
    key_indices: Tensor | None = None,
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
        score_mod: `(score, b, h, q, kv)` -> the new score, as for FlexAttention. It may index captured tensors.
        mask_mod: `(b, h, q, kv)` -> whether the key is visible. Positions count from 0 within each sequence.
        block_mask: torch's `BlockMask`, or a bool tensor with an entry for each block; False hides the block.
        block_size: `(rows, columns)` or one int, for a `block_mask` tensor.
        out: a tensor to fill and return, in a call that needs no gradient.
        shared_prefix: promises that so many first keys of every sequence are in the same pages. It changes only speed.
        batch_invariant: give each query the same bits however tokens are batched, paged or cut into calls. By
            default, whether `UNATTN_BATCH_INVARIANT` is 1.
        key_indices: integers with the query's axes, but `Hkv` or 1 heads and a last axis of any size. They list the
            keys that each query may see, as distinct positions within its sequence. An entry outside it is unused.

    Returns:
        `out`, in the query's layout; or a tuple of `out`, then `lse` and `max_logit` as requested, then the
        descale of `out` under `Fp8(output=True)`.
    """
    q_descale, k_descale, v_descale = (None, None, None) if descale is None else split_descale(descale)
    window_size = tuple(window_size) if type(window_size) is list else window_size
    is_eager, (tape, block_shape, captures) = not _torch.is_traced(), _NO_FUNCTIONS
    if not (score_mod is None and mask_mod is None and block_mask is None and block_size is None):
        tape, block_shape = read_functions(query, score_mod, mask_mod, block_mask, block_size)
        if is_eager:  # otherwise that waits until the op is called
            tape, captures = trace(query, tape)
    tensors = (  # in the order of Inputs
        query, key, value, attn_mask, sinks, alibi_slopes, cumulative_seqlen_Q, seqlens_Q, cumulative_seqlen_KV,
        seqlens_KV, page_table, q_descale, k_descale, v_descale, None, key_indices, captures,
    )  # fmt: skip
    scalars = (  # in the order of the signature
        is_causal, causal_type, return_lse, backend, scale, layout, max_seqlen_Q, max_seqlen_KV, window_size, softcap,
        dropout_p, return_max_logit, deterministic, backend_kwargs, tape, block_shape, shared_prefix, batch_invariant,
    )  # fmt: skip
    if is_eager and fp8 is None:
        return run_eagerly(tensors, scalars, window_size, out)
    call = read_call(tensors, scalars, read_settings(), fp8)
    if out is None:
        return run_call(call, is_eager, fp8)
    check_out(out, tensors, result_dtype(call, fp8), call.options.backward)
    return fill_out(out, run_call(call, is_eager, fp8))


DEFAULTS = {name: each.default for name, each in inspect.signature(attention).parameters.items()}
