"""Seeded random cases. What decides which kernel is compiled comes from a fixed pool; the rest is drawn freely."""

import random

import torch

from tests.harness.call import STRIDES
from tests.harness.case import Case


def variants(dtype):
    """The pool. Plain ones recur, so that they are drawn more often."""
    other = torch.bfloat16 if dtype == torch.float16 else torch.float16
    pool = [{"dim": dim} for dim in (64, 128) * 4 + (8, 33, 72, 80, 96, 256, 512)]
    pool += [{"dim": 192, "dim_v": 128}, {"dim": 64, "dim_v": 128}, {"dim": 64, "dim_v": 24}]
    pool += [{"dtype": other}, {"dtype": other, "dim": 128}, {"dtype": torch.float32}, {"dtype": torch.float64}]
    pool += [{"dtype": torch.bfloat16, "dim": 128}]
    for dim in (64, 128):
        options = [{"softcap": 3.0}, {"alibi": "h"}, {"mask": "bool"}, {"mask": "float"}, {"kv_form": "paged"}]
        pool += [option | {"dim": dim} for option in options]
    pool += [{"dropout": 0.25}, {"mask": "float32"}, {"mask": "float", "mask_grad": True}]
    pool += [{"softcap": 30.0, "dim": 256}, {"softcap": 4.0, "alibi": "bh"}]
    pool += [{"fp8": "kv", "dim": 128}, {"fp8": "qkv", "dim": 128}, {"fp8": "kv", "dim": 128, "kv_form": "paged"}]
    return [Case(**{"dtype": dtype, "kv_lens": (5, 5)} | variant) for variant in pool]


def draw(seed, variant, tile):
    """A case with the options of `variant`, and lengths of up to five times `tile`."""
    rng = random.Random(seed)

    def sometimes(chance, choices, usual=None):
        return rng.choice(choices) if rng.random() < chance else usual

    def length():
        edge = tile * rng.randint(1, 4) // rng.choice((1, 2)) + rng.randint(-1, 1)
        return rng.choices((0, rng.randint(1, 8), edge, rng.randint(1, 5 * tile)), (1, 3, 6, 8))[0]

    def lengths(form):
        return (length(),) * count if form == "dense" else tuple(length() for _ in range(count))

    def reach():
        return rng.choice((None, 0, rng.randint(1, 9), tile + rng.randint(-1, 1), rng.randint(1, 4 * tile)))

    count, split = rng.randint(1, 5), ("padded", "packed", "packed", "counted", "gapped")
    q_form = sometimes(0.55, split, "dense")
    q_lens = lengths(q_form)
    kv_form, kv_lens = variant.kv_form, None
    if kv_form == "paged" or rng.random() < 0.65:
        if kv_form != "paged":
            kv_form = sometimes(0.45 if q_form == "dense" else 1, split, "dense")
        kv_lens = lengths(kv_form)
        if rng.random() < 0.2:  # decoding
            q_lens, kv_lens = tuple(min(n, 1 + seed % 4) for n in q_lens), tuple(3 * n for n in kv_lens)
    heads_kv = rng.randint(1, 3)
    layouts = ("bhsd", "sbhd", "thd")[: 2 if q_form in ("dense", "padded") else 3]
    return variant.but(
        q_lens=q_lens,
        kv_lens=kv_lens,
        q_form=q_form,
        kv_form=kv_form,
        lengths_as=rng.choice(("list", "cpu", "device", "bounded", "bounded")),
        slack=rng.choice((0, 1, 5, tile + 3)),
        page_size=rng.choice((1, 16, 48, 64, 128, 256)) if kv_form == "paged" else variant.page_size,
        heads=heads_kv * rng.choice((1, 1, 2, 3, 4, 8)),
        heads_kv=heads_kv,
        layout=sometimes(0.4, layouts, "bshd"),
        strides=sometimes(0.3, STRIDES, "contiguous"),
        grad_strides=sometimes(0.3, STRIDES, "contiguous"),
        causal=rng.random() < 0.4,
        window=(reach(), reach()) if rng.random() < 0.35 else None,
        align=sometimes(0.4, ["top_left"], "bottom_right"),
        scale=sometimes(0.15, (0.03, 0.15, -0.1, 0.0)),
        alibi=variant.alibi and rng.choice(("h", "bh")),
        mask_axes=rng.choice(("bhqk", "bk", "hqk", "bqk", "qk", "k")) if variant.mask else variant.mask_axes,
        sinks=rng.random() < 0.2,
        descale=variant.fp8 and rng.choice((None, "scalar", "heads")),
        grad=rng.random() < 0.75,
        lse=rng.random() < 0.8,
        lse_grad=rng.random() < 0.3,
        max_logit=rng.random() < 0.15,
        deterministic=rng.random() < 0.1,
        seed=seed,
    )
