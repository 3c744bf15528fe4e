"""The two passes that diffusers' ring and Ulysses attention run between their collectives."""

from typing import Any

import torch
from torch import Tensor

from unattn.errors import UnsupportedError
from unattn.frontend.attention import attention
from unattn.frontend.options import read_settings
from unattn.frontend.tensors import read_qkv
from unattn.integrations.diffusers.private import run_in_parallel
from unattn.ops.normalise import Options
from unattn.ops.schema import to_arguments
from unattn.problem import UNBOUNDED, Inputs, lse_dtype


def attend_in_parallel(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    return_lse: bool,
    options: dict[str, Any],
    unparallel: dict[str, Any],
    config: Any,
) -> Any:
    """`options` are keywords of `attention`. Those in `unparallel` are refused unless they are off."""
    query, key, value = read_qkv(query, key, value, "bshd", paged=False)  # casts now, as backward has no autocast
    reasons = [f"it does not take {name}={setting!r}" for name, setting in unparallel.items() if setting]
    if not query.shape[2:] == key.shape[2:] == value.shape[2:]:
        shapes = [tuple(x.shape[2:]) for x in (query, key, value)]
        reasons.append(f"query, key and value must have the same heads and head dim, got {shapes}")
    if mask is not None and config.context_parallel_config.ring_degree > 1:
        reasons.append("its ring would apply one attn_mask to every rank's keys; use ulysses_degree alone")
    if torch.is_grad_enabled():
        if mask is not None and mask.requires_grad:
            reasons.append("it would drop the gradient of attn_mask")
        if return_lse and (query.requires_grad or key.requires_grad or value.requires_grad):
            reasons.append("it would drop the gradient of the LSE; ask for that under torch.no_grad()")
    if reasons:
        raise UnsupportedError(f"diffusers' context parallelism cannot run this call: {'; '.join(reasons)}")
    passes = _Passes(options)
    return run_in_parallel(
        query, key, value, mask, return_lse=return_lse,
        forward_op=passes.forward, backward_op=passes.backward, _parallel_config=config,
    )  # fmt: skip


class _Passes:
    def __init__(self, options: dict[str, Any]) -> None:
        self.options = options
        deterministic, (backend, is_deterministic, switched_off, _) = options["deterministic"], read_settings()
        self.backward_options = Options(
            scale=options["scale"], left=UNBOUNDED, right=UNBOUNDED, alignment="top_left",
            softcap=options["softcap"] or 0.0, dropout_p=0.0, max_seqlen_q=None, max_seqlen_kv=None,
            return_lse=False, return_max_logit=False, backward=True, mask_grad=False,
            deterministic=is_deterministic if deterministic is None else deterministic,
            compiled=False, backend=backend, backend_kwargs="", switched_off=switched_off,
        )  # fmt: skip

    def forward(
        self, ctx: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout_p: float,
        is_causal: bool, scale: float | None, enable_gqa: bool, return_lse: bool, _save_ctx: bool,
        _parallel_config: Any,
    ) -> Any:  # fmt: skip
        out, lse = attention(query, key, value, return_lse=True, attn_mask=mask, **self.options)
        lse = lse.squeeze(3)
        if _save_ctx:
            # A ring keeps the merged results itself.
            is_ring = _parallel_config.context_parallel_config.ring_degree > 1
            ctx.save_for_backward(query, key, value, mask, *((None, None) if is_ring else (out, lse)))
        return (out, lse) if return_lse else out

    def backward(self, ctx: Any, grad_out: Tensor, **step: Tensor) -> tuple[Tensor, ...]:
        """A ring's `step` has one rank's key and value, with the out and lse over all the keys."""
        saved = dict(zip(("query", "key", "value", "mask", "out", "lse"), ctx.saved_tensors, strict=True)) | step
        mask = saved["mask"] if saved["mask"] is None else saved["mask"][(None,) * (4 - saved["mask"].ndim)]
        inputs = Inputs(saved["query"], saved["key"], saved["value"], mask)
        lse = saved["lse"].transpose(1, 2).to(lse_dtype(grad_out.dtype))
        no_rng_state = lse.new_empty(0, dtype=torch.int64)
        return torch.ops.unattn.attention_backward.default(
            grad_out, None, saved["out"], lse, no_rng_state, *to_arguments(inputs, self.backward_options)
        )[:3]
