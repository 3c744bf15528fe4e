"""Applies the oracle to each sequence of a Call."""

import math

import torch

from tests.harness.call import to_bshd
from tests.harness.functions import LEARNED, MASK_MODS, SCORE_MODS
from tests.harness.oracle import attend


def reference(call, dtype, grad_out=None, grad_lse=None, keeps=None):
    """The results of `call`, computed in `dtype`, by name. Token tensors are bshd, like the gradients given.

    Also returns, for each sequence, which keys each query sees.
    """
    inputs = inputs_of(call, dtype)
    leaves = {name: inputs[name].requires_grad_() for name in call.leaves()}
    out, lse, max_logit, visible = attend_each(call, inputs, keeps)
    results = {"out": out.detach(), "lse": lse.detach(), "max_logit": max_logit}
    results |= {name: torch.zeros_like(leaf) for name, leaf in leaves.items()}
    if out.requires_grad:
        pairs = [(x, grad.to(dtype)) for x, grad in ((out, grad_out), (lse, grad_lse)) if grad is not None]
        outputs, gradients = zip(*pairs, strict=True)
        grads = torch.autograd.grad(outputs, list(leaves.values()), gradients, materialize_grads=True)
        results |= dict(zip(leaves, grads, strict=True))
    return results, visible


def inputs_of(call, dtype):
    """By the names of their gradients."""
    case = call.case
    query = to_bshd(call.query, case.layout).detach().to(dtype)
    key, value = (to_bshd(x, call.kv_layout).detach().to(dtype) for x in (call.key, call.value))
    mask = None if call.mask is None else call.mask.detach()
    if mask is not None and mask.is_floating_point():
        mask = mask.to(dtype)
    sinks = None if call.sinks is None else call.sinks.detach().to(dtype)
    inputs = {"dq": query, "dk": key, "dv": value, "dmask": mask, "dsinks": sinks}
    captures = {name: x.detach() for name, x in call.captures.items()}
    if case.score_mod:
        wide = torch.promote_types(dtype, torch.float32)
        captures |= {name: captures[name].to(wide) for name in LEARNED.get(case.score_mod, ())}
    return inputs | {f"d{name}": x for name, x in captures.items()}


def attend_each(call, inputs, keeps):
    case, (query, key, value, mask, sinks, *_) = call.case, inputs.values()
    captures = {name: inputs[f"d{name}"] for name in call.captures}
    out = query.new_zeros((*query.shape[:3], call.dim_v))
    lse = query.new_full((*query.shape[:3], 1), -math.inf)
    max_logit = query.new_full((case.heads,), -math.inf)
    visible = []
    for index, (q_span, kv_span) in enumerate(zip(call.q.spans, call.kv.spans, strict=True)):
        q, k, v = _descale(call, index, query[q_span], key[kv_span], value[kv_span])
        one = attend(
            q, k, v, scale=case.scale, bottom_right=case.align != "top_left", causal=case.causal, window=case.window,
            softcap=case.softcap, slopes=call.slopes[index] if case.alibi == "bh" else call.slopes,
            mask=None if mask is None else _mask_of(mask, index, len(q), len(k)), sinks=sinks,
            keep=None if keeps is None else keeps[index], dropout_p=case.dropout, **_functions(call, captures, index),
            key_indices=None if call.key_indices is None else to_bshd(call.key_indices, case.layout)[q_span],
        )  # fmt: skip
        out[q_span], lse[q_span] = one.out, one.lse
        max_logit = torch.maximum(max_logit, one.max_logit)
        visible.append(one.visible)
    return out, lse, max_logit, visible


def _functions(call, captures, index):
    case, b = call.case, torch.tensor(index, device=call.device)

    def score_mod(score, h, q, kv):
        return SCORE_MODS[case.score_mod](captures, score, b, h, q, kv)

    def mask_mod(h, q, kv):
        visible = MASK_MODS[case.mask_mod](captures, b, h, q, kv) if case.mask_mod else True
        if case.block_size:
            blocks = call.block_mask.expand(len(call.q_lens), case.heads, -1, -1)
            visible = visible & blocks[index][h, q // case.block_size[0], kv // case.block_size[1]]
        return visible

    return {"score_mod": case.score_mod and score_mod, "mask_mod": mask_mod}


def _descale(call, index, *tensors):
    for tensor, descale in zip(tensors, call.descale or (None,) * 3, strict=True):
        if isinstance(descale, torch.Tensor):
            descale = descale[index].repeat_interleave(tensor.shape[1] // call.heads_kv)[:, None]
        yield tensor if descale is None else (tensor * descale).to(tensor.dtype)


def _mask_of(mask, index, len_q, len_kv):
    mask = mask[(None,) * (4 - mask.ndim)]
    return mask[index if len(mask) > 1 else 0, :, :len_q, :len_kv]
