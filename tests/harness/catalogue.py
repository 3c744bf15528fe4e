"""The conformance cases, by name.

Each distinct `Case.variant` costs our GPU backends a compilation, so most cases keep one dtype and head dim.
"""

import itertools

import torch

from tests.harness.call import STRIDES
from tests.harness.case import Case
from tests.harness.functions import LEARNED, MASK_MODS, SCORE_MODS

ALIGNS = ("top_left", "bottom_right")
LENGTHS_AS = ("bounded", "list", "device", "cpu")
LATENT = {"heads": 20, "heads_kv": 1, "dim": 576, "dim_v": 512, "latent": True}


def catalogue(tile, dtype):
    """Lengths reach about three times `tile`, with ragged edges. Cases that are not about dtypes use `dtype`."""
    t = tile
    dense = Case(q_lens=(2 * t + 9,) * 2, dtype=dtype)
    cross = dense.but(q_lens=(t + 5,) * 2, kv_lens=(3 * t - 7,) * 2)
    packed = dense.but(q_lens=(2 * t + 3, 1, 0, t, t - 3), q_form="packed", lengths_as="bounded")
    ragged = packed.but(kv_lens=(t + 1, 3 * t - 2, 7, 0, 2 * t), kv_form="packed")
    groups = {
        "shape": _shapes(t, dense, cross, packed),
        "band": _bands(t, dense, cross, packed, ragged),
        "form": _forms(t, packed, ragged),
        "memory": _memory(dense, cross, packed, ragged),
        "score": _scores(t, dense, cross, ragged),
        "mask": _masks(cross, ragged),
        "function": _functions(t, dense, cross, ragged),
        "inference": _inference(t, dense, cross, ragged),
        "serving": _serving(t, dense, ragged),
        "indices": _key_indices(t, cross, packed, ragged),
        "listed-latent": _listed_latent(t, cross, ragged),
        "latent": _latent(t, cross, ragged),
        "wide": _wide_heads(t, dense, cross, packed, ragged),
        "data": _hard_data(t, dense),
        "pitfall": _pitfalls(dense),
    }
    named = [(f"{group}-{name}", case) for group, cases in groups.items() for name, case in cases]
    assert len(dict(named)) == len(named), "two cases share a name"
    return dict(sorted(named, key=lambda item: item[1].variant))


def _shapes(t, dense, cross, packed):
    for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
        name = str(dtype).removeprefix("torch.")
        yield name, cross.but(dtype=dtype)
        yield f"{name}-causal-gqa", dense.but(dtype=dtype, causal=True, heads_kv=2, lse_grad=True)
        yield f"{name}-packed", packed.but(dtype=dtype, causal=True)
    for dim, dim_v in [(d, None) for d in (1, 8, 33, 72, 80, 96, 128, 256, 512)] + [(192, 128), (64, 128), (64, 24)]:
        name = f"dim{dim}" + (f"x{dim_v}" if dim_v else "")
        sized = {"dim": dim, "dim_v": dim_v, "heads": 2}
        yield name, cross.but(**sized)
        yield f"{name}-forward", dense.but(**sized, causal=True, grad=False, lse=False)
        yield f"{name}-packed", packed.but(**sized, causal=True, heads_kv=1, lse_grad=True)
    for heads, heads_kv in ((1, 1), (6, 1), (6, 2), (9, 3), (16, 2)):
        yield f"heads{heads}over{heads_kv}", cross.but(heads=heads, heads_kv=heads_kv)
    for len_q, len_kv in ((1, 1), (2 * t, 1), (t, t), (2 * t, 3 * t), (t + 1, t - 1), (0, 9), (9, 0), (0, 0)):
        yield f"{len_q}over{len_kv}", dense.but(q_lens=(len_q,) * 2, kv_lens=(len_kv,) * 2)
    yield "no-batch", dense.but(q_lens=())
    yield "no-keys-sinks", dense.but(kv_lens=(0, 0), sinks=True, lse_grad=True, max_logit=True)
    yield "no-lse", dense.but(lse=False)
    yield "no-lse-causal-gqa", dense.but(lse=False, causal=True, heads_kv=2)
    yield "forward", cross.but(grad=False)
    yield "deterministic", dense.but(deterministic=True, causal=True, heads_kv=2)
    yield "deterministic-packed", packed.but(deterministic=True)
    # More tiles than a GPU has multiprocessors, which a persistent kernel must loop over.
    yield "many-tiles", dense.but(q_lens=(2 * t + 9,) * 5, heads=t // 8, heads_kv=t // 16, causal=True)
    yield "many-sequences", packed.but(q_lens=tuple(7 * i % 23 for i in range(40)), causal=True)
    # Long enough for several tiles of any kernel, whatever `tile` is.
    long = dense.but(q_lens=(1100,), heads=2, heads_kv=1) if t >= 128 else dense.but(q_lens=(1100,), heads=1, dim=8)
    yield "long-causal", long.but(causal=True, lse_grad=True)
    yield "long-window", long.but(kv_lens=(1300,), window=(300, 70))


def _bands(t, dense, cross, packed, ragged):
    tall = cross.but(q_lens=cross.kv_lens, kv_lens=cross.q_lens)
    bands = {
        "causal": {"causal": True},
        "causal-window": {"causal": True, "window": (t + 2, None)},
        "window": {"window": (t // 2, t + 1)},
        "left": {"window": (t - 1, -1)},
        "right": {"window": (None, 3)},
        "diagonal": {"window": (0, 0), "lse_grad": True},
    }
    for name, band in bands.items():
        yield name, dense.but(**band)
        yield f"{name}-packed", packed.but(**band)
        yield f"{name}-dim128", ragged.but(**band, dim=128, heads=2)
        for align, (shape, base) in itertools.product(ALIGNS, {"wide": cross, "tall": tall, "ragged": ragged}.items()):
            yield f"{name}-{shape}-{align}", base.but(**band, align=align)
    yield "dont_care", dense.but(kv_lens=dense.q_lens, causal=True, align="dont_care")
    yield "dont_care-packed", ragged.but(kv_lens=ragged.q_lens, causal=True, align="dont_care")
    yield "huge-window", cross.but(window=(2**40, 2**31 - 1))
    yield "causal-beats-right", dense.but(causal=True, window=(5, 9))


def _forms(t, packed, ragged):
    split = ("padded", "packed", "counted", "gapped")
    for index, form in enumerate(split):
        yield f"self-{form}", packed.but(q_form=form, lengths_as=LENGTHS_AS[index])
        yield f"self-{form}-tight", packed.but(q_form=form, causal=True, slack=0, lse=False, lengths_as="list")
        yield f"self-{form}-sinks", packed.but(q_form=form, sinks=True, lse_grad=True)
    for index, (q_form, kv_form) in enumerate(itertools.product(("dense", *split), split)):
        mixed = ragged.but(q_form=q_form, kv_form=kv_form, heads_kv=2)
        if q_form == "dense":
            mixed = mixed.but(q_lens=(t + 3,) * 5)
        yield f"{q_form}-over-{kv_form}", mixed.but(lengths_as=LENGTHS_AS[(index + index // 4) % 4])
        yield f"{q_form}-over-{kv_form}-causal", mixed.but(causal=True, align=ALIGNS[index % 3 > 0], lse_grad=True)
    yield "packed-none-empty", ragged.but(q_lens=(t + 3, 9, 2 * t), kv_lens=(2 * t + 1, t, 5), slack=0)
    yield "one-padded-row", packed.but(q_lens=(t + 7,), q_form="padded", causal=True)
    yield "all-empty", ragged.but(q_lens=(0, 0), kv_lens=(0, 0))
    yield "no-keys", ragged.but(q_lens=(3, t), kv_lens=(0, 0), sinks=True)
    yield "no-sequences", packed.but(q_lens=())
    yield "loose-bound", ragged.but(slack=2 * t + 1, causal=True)


def _memory(dense, cross, packed, ragged):
    for layout in ("bhsd", "sbhd"):
        yield layout, cross.but(layout=layout, heads_kv=2, lse_grad=True)
        yield f"{layout}-causal", dense.but(layout=layout, causal=True, lse=False)
        yield f"{layout}-padded", ragged.but(layout=layout, q_form="padded", kv_form="padded")
    for layout in ("bhsd", "sbhd", "thd"):
        yield f"{layout}-packed", ragged.but(layout=layout, causal=True, lse_grad=True)
    yield "thd-one-sequence", dense.but(layout="thd", q_lens=dense.q_lens[:1])
    yield "thd-over-cache", ragged.but(layout="thd", kv_form="padded", causal=True)
    for strides in STRIDES[1:]:
        yield strides, cross.but(strides=strides, heads_kv=2)
        yield f"{strides}-packed", packed.but(strides=strides, grad_strides=strides, causal=True, sinks=True)
        yield f"{strides}-gradient", cross.but(grad_strides=strides, lse_grad=True)


def _scores(t, dense, cross, ragged):
    options = {
        "scale": {"scale": 0.3},
        "negative-scale": {"scale": -0.2},
        "zero-scale": {"scale": 0.0},
        "softcap": {"softcap": 2.0},
        "alibi": {"alibi": "h"},
        "alibi-batch": {"alibi": "bh", "align": "top_left"},
        "sinks": {"sinks": True},
        "max_logit": {"max_logit": True},
        "dropout": {"dropout": 0.25},
    }
    for name, option in options.items():
        yield name, cross.but(**option)
        yield f"{name}-causal", dense.but(**option, causal=True, heads_kv=2, lse_grad=True)
        yield f"{name}-ragged", ragged.but(**option, window=(t, 2))
    yield "tiny-scale", dense.but(scale=1e-18, causal=True, grad=False)
    yield "huge-softcap", dense.but(softcap=1e18, causal=True, dtype=torch.float32)
    yield "softcap-off", dense.but(softcap=0.0)
    yield "softcap-dim256", dense.but(softcap=30.0, causal=True, dim=256, heads=2)
    yield "softcap-negative-scale", cross.but(softcap=2.0, scale=-0.2, max_logit=True)
    yield "max_logit-padded", ragged.but(q_form="padded", kv_form="padded", max_logit=True, lse=False, grad=False)
    yield "dropout-padded", ragged.but(dropout=0.5, q_form="padded", kv_form="padded", layout="bhsd", lse=False)
    yield "dropout-all", dense.but(dropout=1.0, lse_grad=True)
    most = ragged.but(causal=True, heads_kv=2, softcap=4.0, alibi="bh", sinks=True, max_logit=True, lse_grad=True)
    yield "most", most
    yield "everything", most.but(mask="float", mask_grad=True, dropout=0.125, q_form="gapped", strides="stepped")


def _masks(cross, ragged):
    for kind in ("bool", "float"):
        for axes in ("bhqk", "bk", "hqk", "bqk", "qk", "k", "bq"):
            yield f"{kind}-{axes}", cross.but(mask=kind, mask_axes=axes)
        yield f"{kind}-causal", cross.but(mask=kind, causal=True, heads_kv=2, lse_grad=True, layout="sbhd")
        yield f"{kind}-packed", ragged.but(mask=kind, causal=True, sinks=True)
        yield f"{kind}-padded", ragged.but(mask=kind, mask_axes="bk", q_form="padded", kv_form="padded")
        for strides in ("offset1", "transposed", "stepped"):
            yield f"{kind}-{strides}", cross.but(mask=kind, strides=strides)
    for axes in ("bhqk", "hqk", "bk", "qk"):
        yield f"gradient-{axes}", cross.but(mask="float", mask_axes=axes, mask_grad=True, lse_grad=axes == "hqk")
    yield "gradient-causal", cross.but(mask="float", mask_grad=True, causal=True, heads_kv=2)
    yield "gradient-packed", ragged.but(mask="float", mask_axes="hqk", mask_grad=True, causal=True)
    yield "float32", cross.but(mask="float32", mask_axes="hqk")
    yield "bool-max_logit", cross.but(mask="bool", max_logit=True)
    t = cross.q_lens[0] - 5
    blocky = cross.but(q_lens=(3 * t + 5,) * 2, kv_lens=(5 * t - 7,) * 2, mask_blocks=t, heads_kv=2)
    for kind in ("bool", "float"):
        for axes in ("bhqk", "bqk", "bk"):
            yield f"{kind}-blocks-{axes}", blocky.but(mask=kind, mask_axes=axes, causal=axes == "bk")
        yield f"{kind}-blocks-packed", ragged.but(mask=kind, mask_axes="bqk", mask_blocks=t, heads_kv=1)
        decoding = blocky.but(q_lens=(3, 3), kv_lens=(9 * t, 20 * t + 1), kv_form="paged", dim=128)
        yield f"{kind}-blocks-decoding", decoding.but(mask=kind, mask_axes="bqk")


def _functions(t, dense, cross, ragged):
    long = dense.but(q_lens=(5 * t + 9,) * 2)
    for name in MASK_MODS:
        yield name, long.but(mask_mod=name, heads_kv=2, lse_grad=name == "nothing")
    for name in SCORE_MODS:
        yield name, cross.but(score_mod=name, mask_mod="causal" if name == "nan_if_later" else None, max_logit=True)
    for name in LEARNED:
        yield f"{name}-learned", dense.but(score_mod=name, capture_grad=True, heads_kv=2, lse_grad=name == "twice")
    for size in ((t, t), (t // 2, t // 2), (t // 4 + 3, 5)):
        yield "blocks-{}x{}".format(*size), long.but(block_size=size, heads=2)
    yield "blocks-shared", long.but(block_size=(t, t), mask_axes="qk", heads_kv=1, causal=True)
    yield "blocks-packed", ragged.but(block_size=(t, t), causal=True)
    yield "blocks-and-function", long.but(block_size=(t, 2 * t), mask_mod="prefix", dim=128, heads=2)
    for form in ("padded", "packed", "gapped"):
        yield f"prefix-{form}", ragged.but(mask_mod="prefix", q_form=form, kv_form=form, sinks=True, heads_kv=1)
    yield "prefix-window", long.but(mask_mod="prefix", window=(t + 3, 2 * t), layout="bhsd", strides="stepped")
    yield "prefix-few-queries", cross.but(mask_mod="prefix", q_lens=(2, 2), kv_lens=(20 * t,) * 2, heads_kv=1)
    yield "prefix-paged", ragged.but(mask_mod="prefix", kv_form="paged", heads_kv=2)
    yield "causal-beside-bottom-right", cross.but(mask_mod="causal", window=(2 * t, None))
    yield "documents-deterministic", long.but(mask_mod="documents", deterministic=True)
    yield "documents-bool-mask", long.but(mask_mod="documents", mask="bool", mask_axes="bqk", mask_blocks=t)
    for dim, dim_v in ((128, None), (72, None), (192, 128), (256, None)):
        sized = long.but(dim=dim, dim_v=dim_v, heads=2, heads_kv=1)
        yield f"streaming-dim{dim}", sized.but(mask_mod="streaming", score_mod="relative", capture_grad=True)
    yield "streaming-float8", long.but(mask_mod="streaming", score_mod="relative", fp8="qkv", descale="heads", dim=128)
    yield "twice-long", long.but(score_mod="twice", capture_grad=True, heads_kv=2, causal=True)
    yield "by_token-bias", long.but(mask_mod="by_token", mask="float", mask_grad=True, dim=32)
    yield "by_token-blocks", long.but(mask_mod="by_token", block_size=(t, t), dim=128, heads=2)
    yield "relative-deterministic", dense.but(score_mod="relative", capture_grad=True, deterministic=True)
    yield "gated-packed", ragged.but(score_mod="gated", capture_grad=True, causal=True)
    most = ragged.but(score_mod="gated", capture_grad=True, mask_mod="by_head", softcap=4.0, alibi="bh", sinks=True)
    yield "most", most.but(mask="float", lse_grad=True, max_logit=True)
    yield "everything", most.but(mask="float", mask_grad=True, dropout=0.125, heads_kv=2)


def _inference(t, dense, cross, ragged):
    cache_lens = (9 * t + 5, 1, 0, 2 * t, 4 * t - 1)
    decode = ragged.but(q_lens=(1,) * 5, q_form="dense", kv_lens=cache_lens, kv_form="padded", grad=False)
    decode = decode.but(heads=8, heads_kv=2, dim=128, causal=True)
    yield "decode", decode
    yield "decode-dense", decode.but(kv_lens=(9 * t + 5,) * 5, kv_form="dense", lse=False)
    yield "decode-single", decode.but(q_lens=(1,), kv_lens=(33 * t + 1,), kv_form="dense")
    yield "decode-dim64", decode.but(dim=64, heads_kv=8, lengths_as="list")
    yield "decode-speculative", decode.but(q_lens=(4,) * 5, heads=6)
    yield "decode-window-sinks", decode.but(window=(t + 1, 0), sinks=True, max_logit=True)
    yield "decode-top_left", decode.but(q_lens=(3,) * 5, align="top_left")
    yield "decode-mask", decode.but(dim=64, mask="bool", mask_axes="bk")
    yield "decode-gradients", decode.but(grad=True)
    prefill = ragged.but(kv_form="paged", causal=True, heads_kv=2, dim=128)
    for index, size in enumerate((1, 16, 48, 64, 256)):
        yield f"paged{size}-decode", decode.but(kv_form="paged", page_size=size, lengths_as=LENGTHS_AS[index % 4])
        yield f"paged{size}-prefill", prefill.but(page_size=size, layout=("thd", "bhsd", "bshd")[index % 3])
    yield "paged256-dim64", prefill.but(page_size=256, dim=64)
    yield "paged-window-sinks", prefill.but(window=(t, 0), sinks=True, q_form="padded", strides="permuted")
    yield "paged-scores", prefill.but(dim=64, softcap=3.0, alibi="h", mask="bool", align="top_left")
    for stored in ("kv", "qkv"):
        yield f"fp8-{stored}", cross.but(fp8=stored, dim=128)
        yield f"fp8-{stored}-scalar", dense.but(fp8=stored, dim=128, descale="scalar", causal=True, scale=-0.1)
        yield f"fp8-{stored}-packed", ragged.but(fp8=stored, dim=128, descale="heads", heads_kv=2)
        yield f"fp8-{stored}-decode", decode.but(fp8=stored, descale="heads")
    yield "fp8-e5m2", cross.but(fp8="kv", fp8_dtype=torch.float8_e5m2, descale="heads", strides="offset1")
    for dim, dim_v, queries in ((64, 32, 20), (64, 16, 20), (128, 32, 300)):
        narrow = cross.but(q_lens=(queries,) * 3, kv_lens=(370,) * 3, heads_kv=2, dim=dim, dim_v=dim_v)
        yield f"fp8-dim{dim}x{dim_v}", narrow.but(fp8="kv")
    yield "fp8-paged", decode.but(fp8="kv", kv_form="paged", descale="heads")


def _serving(t, dense, ragged):
    paged = ragged.but(kv_form="paged", causal=True, heads_kv=2, dim=128, grad=False)
    decode = paged.but(q_lens=(1,) * 5, q_form="dense", kv_lens=(9 * t + 5, 3 * t, 0, 4 * t, 4 * t - 1), heads=8)
    mixed = decode.but(q_lens=(t + 3, 1, 0, 4, 1), q_form="packed")
    prefixed = {
        "decode": decode.but(shared_prefix=3 * t),
        "within-a-page": decode.but(shared_prefix=2 * t + 5, lengths_as="list", lse=False),
        "pages-of-1": decode.but(shared_prefix=2 * t + 5, page_size=1),
        "none": decode.but(shared_prefix=0),
        "mixed": mixed.but(shared_prefix=2 * t, sinks=True),
        "queries-inside-it": mixed.but(shared_prefix=3 * t, q_lens=(1, t + 3, 0, 2 * t, 1)),
        "window": mixed.but(shared_prefix=3 * t, window=(2 * t, 0)),
        "scores": mixed.but(shared_prefix=2 * t, dim=64, softcap=3.0, alibi="bh", max_logit=True),
        "fp8": decode.but(shared_prefix=3 * t, fp8="kv", descale="heads"),
    }
    invariant = {
        "training": dense.but(causal=True, heads_kv=2, lse_grad=True),
        "ragged": ragged.but(window=(t, 2), sinks=True, max_logit=True),
        "peaked": dense.but(data="peaked", causal=True),
        "very-negative": dense.but(data="very_negative", grad=False),
        "float64": ragged.but(dtype=torch.float64),
        "scores": ragged.but(softcap=4.0, alibi="bh", mask="float", grad=False),
        "functions": dense.but(mask_mod="streaming", score_mod="relative", grad=False),
        "decode": decode,
        "shared-prefix": prefixed["mixed"],
        "fp8": mixed.but(fp8="kv", descale="heads"),
    }
    yield from ((f"prefix-{name}", case) for name, case in prefixed.items())
    yield from ((f"invariant-{name}", case.but(batch_invariant=True)) for name, case in invariant.items())


def _key_indices(t, cross, packed, ragged):
    dense = cross.but(q_lens=(t // 4 + 2,) * 2, heads=8, heads_kv=2, key_indices=t + 7)
    ragged = ragged.but(q_lens=(t // 4 + 3, 1, 0, 2, 5), heads=8, heads_kv=2, key_indices=t + 7)
    decode = ragged.but(q_lens=(1,) * 5, q_form="dense", kv_form="paged", causal=True)
    yield "dense", dense
    yield "by-head", dense.but(indices_by_head=True, lse_grad=True, layout="bhsd", lengths_as="device")
    yield "self-causal", packed.but(key_indices=t, causal=True, indices_by_head=True, layout="thd")
    yield "one", dense.but(key_indices=1, strides="stepped")
    yield "more-than-keys", dense.but(kv_lens=(9, 9), strides="permuted", scale=-0.1)
    yield "long", dense.but(q_lens=(3,), kv_lens=(1500,), key_indices=1100)
    yield "padded", ragged.but(q_form="padded", kv_form="padded", window=(t, 2), sinks=True, max_logit=True)
    yield "gapped", ragged.but(q_form="gapped", kv_form="gapped", causal=True, align="top_left", lengths_as="list")
    yield "peaked", dense.but(data="peaked", dim=128)
    yield "very-negative", dense.but(data="very_negative", grad=False)
    yield "odd-dims", dense.but(dim=72, dim_v=40, heads=6)
    yield "deterministic", dense.but(deterministic=True)
    yield "scores", ragged.but(softcap=3.0, alibi="bh", mask="float", mask_grad=True, indices_by_head=True)
    yield "key-mask", dense.but(mask="bool", mask_axes="bk")
    yield "functions", ragged.but(mask_mod="streaming", score_mod="relative", capture_grad=True, indices_by_head=True)
    yield "dropout", ragged.but(dropout=0.25, indices_by_head=True)
    yield "paged", decode.but(lengths_as="device", indices_by_head=True)
    yield "paged-window", decode.but(q_lens=(3,) * 5, window=(t // 2, 0), page_size=3)
    yield "fp8", decode.but(fp8="kv", descale="heads")
    yield "invariant", ragged.but(batch_invariant=True, causal=True)
    yield "no-groups", dense.but(heads=3, heads_kv=3, indices_by_head=True, dim=128, sinks=True)
    yield "large-group", dense.but(q_lens=(5, 5), heads=134, dim=128, lse_grad=True)
    yield "float16", dense.but(dtype=torch.float16, data="peaked", causal=True)
    yield "float32", ragged.but(dtype=torch.float32, sinks=True, lse_grad=True)
    yield "blocks", dense.but(block_size=(4, t // 2), mask="bool")
    yield "decode-long", decode.but(q_lens=(1, 1), kv_lens=(1500, 700), key_indices=1100, dim=128, max_logit=True)


def _listed_latent(t, cross, ragged):
    dense = cross.but(q_lens=(9,), kv_lens=(2 * t,), key_indices=t + 7, **LATENT)
    ragged = ragged.but(q_lens=(11, 1, 0, 9, 5), key_indices=t + 7, causal=True, **LATENT)
    decode = ragged.but(q_lens=(1,) * 5, q_form="dense", kv_form="paged", page_size=64)
    yield "causal", dense.but(causal=True)
    yield "peaked", dense.but(data="peaked", heads=67, lse_grad=True)
    yield "128-heads", dense.but(q_lens=(5,), heads=128, key_indices=2 * t)
    yield "long", dense.but(q_lens=(2,), kv_lens=(1200,), key_indices=1100, heads=5)
    yield "value-apart", dense.but(latent=False, heads=6, heads_kv=2, indices_by_head=True)
    yield "packed", ragged.but(layout="thd", sinks=True, max_logit=True)
    yield "padded", ragged.but(q_form="padded", kv_form="padded", heads=7)
    yield "paged", decode.but(sinks=True)
    yield "pages-of-1", decode.but(page_size=1, q_lens=(3,) * 5, lengths_as="device")
    yield "fp8", decode.but(fp8="kv", descale="heads")
    yield "invariant", decode.but(batch_invariant=True)


def _latent(t, cross, ragged):
    """Absorbed MLA."""
    dense = cross.but(q_lens=(t // 4 + 5,) * 2, **LATENT).but(heads=5)
    ragged = ragged.but(q_lens=(t // 4 + 3, 1, 0, 9, 20), causal=True, **LATENT).but(heads=7)
    decode = ragged.but(q_lens=(1,) * 5, q_form="dense", kv_lens=(9 * t + 5, 1, 0, 2 * t, 4 * t - 1), kv_form="paged")
    decode = decode.but(heads=16, page_size=64)
    yield "dense", dense
    yield "causal-peaked", dense.but(causal=True, data="peaked", lse_grad=True)
    yield "very-negative", dense.but(data="very_negative", grad=False)
    yield "float16", dense.but(dtype=torch.float16, data="peaked", grad=False)
    yield "value-apart", dense.but(latent=False, heads=6, heads_kv=2, causal=True)
    yield "strided", dense.but(strides="wide", layout="bhsd", heads=6, heads_kv=2, grad=False)
    yield "packed", ragged.but(layout="thd", sinks=True)
    yield "padded-decode", decode.but(kv_form="padded", grad=False, lse=False)
    for index, size in enumerate((1, 16, 48, 64)):
        yield f"paged{size}-decode", decode.but(page_size=size, lengths_as=LENGTHS_AS[index])
        yield f"paged{size}-prefill", ragged.but(kv_form="paged", page_size=size)
    short = decode.but(kv_lens=(2 * t + 5, 1, 0, t, t - 1))
    for heads in (1, 67, 128):
        yield f"{heads}-heads", short.but(heads=heads, data="peaked")
    for drafts, heads in ((2, 64), (3, 5), (8, 16)):
        yield f"{drafts}-drafts", short.but(q_lens=(drafts,) * 5, heads=heads)
    yield "one-long-sequence", decode.but(q_lens=(1,), kv_lens=(33 * t + 1,), heads=3, sinks=True)
    yield "window-sinks", decode.but(window=(t + 1, 0), sinks=True, max_logit=True)
    yield "softcap", short.but(softcap=3.0, scale=-0.05)
    yield "fp8", decode.but(fp8="kv", descale="heads")
    yield "fp8-prefill", ragged.but(fp8="kv", descale="scalar", kv_form="paged", sinks=True)
    yield "shared-prefix", decode.but(kv_lens=(9 * t + 5, 3 * t, 0, 4 * t, 4 * t - 1), shared_prefix=2 * t + 5)
    yield "invariant", decode.but(q_lens=(2,) * 5, batch_invariant=True)


def _wide_heads(t, dense, cross, packed, ragged):
    for dim, dim_v in ((512, 512), (320, 256)):
        sized, name = {"dim": dim, "dim_v": dim_v, "heads": 3, "heads_kv": 1}, f"dim{dim}x{dim_v}"
        yield f"{name}-one-head", dense.but(**sized).but(heads=1, lse=False)
        yield f"{name}-causal-peaked", dense.but(**sized, causal=True, data="peaked", lse_grad=True)
        yield f"{name}-window-sinks", ragged.but(**sized, window=(t // 2, 3), sinks=True, max_logit=True)
        yield f"{name}-padded", packed.but(**sized, q_form="padded", causal=True).but(heads=6, heads_kv=2)
        yield f"{name}-paged", ragged.but(**sized, q_lens=(2,) * 5, q_form="dense", kv_form="paged", causal=True)
    wide = cross.but(dim=512, heads=2, heads_kv=1)
    yield "deterministic", wide.but(deterministic=True, causal=True, layout="bhsd", grad_strides="broadcast")
    yield "float16", wide.but(dtype=torch.float16, data="peaked")
    yield "very-negative", wide.but(data="very_negative")
    yield "scores", wide.but(softcap=3.0, alibi="h", mask="bool", mask_axes="bk")
    yield "odd-dims", wide.but(dim=264, dim_v=392, heads=5, causal=True)
    yield "latent-dim320x256", wide.but(dim=320, dim_v=256, latent=True, heads=5, causal=True)


def _hard_data(t, dense):
    """Random normal inputs hide errors of the softmax. test_accuracy.py holds our kernels to a tighter limit."""
    long = dense.but(q_lens=(5 * t + 3,), heads=2)
    for kind in ("peaked", "sharp", "one_hot", "sink", "rising", "large_mean"):
        # In 16 bits, every fused kernel loses the gradients that all but cancel.
        has_gradients = kind in ("peaked", "rising") or (dense.dtype == torch.float32 and kind == "large_mean")
        yield kind, long.but(data=kind, grad=has_gradients)
        yield f"{kind}-causal", long.but(data=kind, grad=has_gradients, causal=True, heads_kv=1, dim=128)


def _pitfalls(dense):
    """Inputs on which kernels have been seen to fail. test_pitfalls.py and test_large.py have the rest."""
    one = dense.but(q_lens=(128,), heads=2)
    packed = one.but(q_form="packed", kv_form="packed")
    yield "row-with-no-key", one.but(mask="bool", mask_axes="qk", lse_grad=True)
    yield "nan-in-cache", one.but(q_lens=(1,) * 4, kv_lens=(32, 64, 96, 48), kv_form="padded", slack=32)
    yield "empty-sequences", packed.but(q_lens=(0, 1, 0, 1), kv_lens=(0, 3, 0, 5), heads=9, heads_kv=3, causal=True)
    lonely = packed.but(q_lens=(0, 1208, 840, 0), kv_lens=(2538, 1742, 840, 3072), dim=256, heads=1, slack=0)
    is_small = dense.q_lens[0] < 128
    yield "keys-with-no-queries", lonely.but(q_lens=(0, 38, 26, 0), kv_lens=(79, 54, 26, 96)) if is_small else lonely
    yield "packed-tail", packed.but(q_lens=(40, 60), slack=28, lengths_as="bounded")
    for (len_q, len_kv), align in itertools.product(((2, 5), (5, 2), (1, 5)), ALIGNS):
        yield (
            f"causal-{len_q}over{len_kv}-{align}",
            one.but(q_lens=(len_q,), kv_lens=(len_kv,), causal=True, align=align),
        )
    yield "window-off-by-one", one.but(data="zero_query", causal=True, window=(3, 0))
    for window, align in itertools.product(((100, 100), (10, 70), (70, 10)), ALIGNS):
        tall = one.but(q_lens=(256,), kv_lens=(64,), window=window, align=align)
        yield f"tall-window-{window[0]}-{window[1]}-{align}", tall
    yield "lse-base", one.but(data="zero_query")
    yield "very-negative", one.but(q_lens=(704,), heads=1, data="very_negative", mask="true", mask_axes="qk")
    yield "very-negative-unmasked", one.but(q_lens=(70,), heads=1, data="very_negative")
    for queries, keys in ((704, 704), (1, 128), (130, 256), (256, 200)):
        yield f"very-negative-{queries}over{keys}", one.but(q_lens=(queries,), kv_lens=(keys,), data="very_negative")
    yield "very-negative-causal", one.but(q_lens=(200,), data="very_negative", causal=True)
    yield "very-negative-packed", packed.but(q_lens=(200, 70), data="very_negative", slack=0)
    yield "very-large", one.but(data="very_large", dim=16, dtype=torch.bfloat16, grad=False)
    yield "one-query-packed", packed.but(q_lens=(1,), kv_lens=(512,), slack=0, grad=False)
    for len_kv in (127, 128, 4099):
        yield f"fp8-edge-{len_kv}", one.but(q_lens=(1,), kv_lens=(len_kv,), fp8="qkv", dim=128)
