"""Small float64 calls that between them use every differentiable option, as functions of their tensors."""

import functools
import math

import torch

import unattn
from tests.harness.call import Call
from tests.harness.case import Case
from tests.harness.functions import SCORE_MODS
from tests.harness.targets import DEVICE

SMALL = Case(q_lens=(5, 5), heads=4, heads_kv=2, dim=3, dim_v=2, slack=2, dtype=torch.float64)
RAGGED = SMALL.but(q_lens=(4, 0, 6), kv_lens=(7, 3, 2), q_form="padded", kv_form="padded", lengths_as="cpu")
LEARNED = SMALL.but(capture_grad=True)
CASES = {
    "plain": SMALL.but(heads_kv=4),
    "causal": SMALL.but(causal=True, layout="bhsd", strides="stepped"),
    "window": SMALL.but(kv_lens=(8, 8), window=(2, 1), heads_kv=1, scale=-0.7, layout="sbhd"),
    "padded": RAGGED.but(causal=True, sinks=True),
    "unseen rows": RAGGED.but(causal=True, mask="bool"),
    "packed": SMALL.but(q_lens=(4, 1, 6), q_form="packed", layout="thd", causal=True, alibi="bh"),
    "counted": SMALL.but(q_lens=(4, 3), q_form="counted", mask="float", mask_axes="bk", mask_grad=True),
    "gapped": RAGGED.but(q_form="gapped", kv_form="gapped", align="top_left", window=(1, 1), max_logit=True),
    "softcap": SMALL.but(softcap=0.8, alibi="h"),
    "bias": SMALL.but(mask="float", mask_grad=True, softcap=1.5),
    "shared bias": SMALL.but(mask="float", mask_axes="qk", mask_grad=True),
    "sinks": SMALL.but(sinks=True, batch_invariant=True),
    "dropout": RAGGED.but(dropout=0.3, sinks=True, softcap=2.0),
    "no keys": SMALL.but(kv_lens=(0, 0), sinks=True),
    "relative": LEARNED.but(score_mod="relative", mask_mod="prefix"),
    "twice": LEARNED.but(score_mod="twice", softcap=1.0, mask="float", mask_grad=True),
    "gated": LEARNED.but(score_mod="gated", q_lens=(3, 5), q_form="packed", dropout=0.2),
    "hiding": SMALL.but(score_mod="hiding", block_size=(2, 3)),
    "nan if later": SMALL.but(score_mod="nan_if_later", mask_mod="causal"),
    "key indices": RAGGED.but(key_indices=9, causal=True, sinks=True, mask="float", mask_grad=True, softcap=2.0),
    "indices by head": LEARNED.but(key_indices=7, indices_by_head=True, score_mod="relative", dropout=0.2),
}


def as_function(case, backend="auto"):
    """A function to (out, lse) that draws the same dropout each time, and its arguments, which need no gradient."""
    call = Call(case, DEVICE, wild_padding=False)
    leaves = {name.removeprefix("d"): x.detach() for name, x in call.leaves().items()}

    def function(*tensors):
        given = dict(zip(leaves, tensors, strict=True))
        options = call.kwargs | {"attn_mask": given.get("mask", call.mask), "sinks": given.get("sinks")}
        if case.score_mod:
            options["score_mod"] = functools.partial(SCORE_MODS[case.score_mod], call.captures | given)
        if case.dropout:
            torch.manual_seed(1)
        out, lse, *_ = unattn.attention(*tensors[:3], backend=backend, **options)
        return out, torch.where(lse == -math.inf, 0, lse)

    return function, tuple(x.double() for x in leaves.values())


def like(tensors):
    return tuple(torch.randn(x.shape, dtype=x.dtype, device=x.device) for x in tensors)


def energy(function):
    """A scalar whose gradient by each result depends on that result."""
    return lambda *args: sum(x.sin().sum() for x in function(*args))
