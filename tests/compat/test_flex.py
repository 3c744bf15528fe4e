"""`unattn.flex_attention` beside torch's eager one."""

import inspect
import math

import pytest
import torch
from torch.nn.attention import flex_attention as flex

import unattn
from tests.harness.running import assert_same, results_of
from tests.harness.targets import DEVICE

QUERIES, KEYS = 40, 70
BOTH = flex.AuxRequest(lse=True, max_scores=True)
pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without", "ignore:return_lse is deprecated")


def qkv(heads_kv=4, batch_kv=2, queries=QUERIES, keys=KEYS):
    shapes = (2, 4, queries, 16), (batch_kv, heads_kv, keys, 16), (batch_kv, heads_kv, keys, 32)
    return [torch.randn(shape, device=DEVICE) for shape in shapes]


def score_mod(score, b, h, q, kv):
    return score * (b + 1) - (q - kv).abs() * h / 8


def mask_mod(b, h, q, kv):
    return (kv <= q + 9 * b) & (q != 3)  # one query sees nothing


def blocks(batch=2, heads=None, function=mask_mod):
    return flex.create_block_mask(function, batch, heads, QUERIES, KEYS, DEVICE, BLOCK_SIZE=16)


def plain_scores(query, key, modify=score_mod):
    b, h, q, kv = torch.meshgrid(*(torch.arange(n, device=DEVICE) for n in (*query.shape[:3], KEYS)), indexing="ij")
    scores = query @ key.repeat_interleave(4 // key.shape[1], 1).mT / 4
    return modify(scores, b, h, q, kv).masked_fill(~mask_mod(b, h, q, kv), -math.inf)


def assert_near(got, right):
    torch.testing.assert_close(got, right, rtol=1e-4, atol=1e-4)


def test_the_signature_is_torchs():
    ours, theirs = (inspect.signature(x).parameters.values() for x in (unattn.flex_attention, flex.flex_attention))
    assert [(x.name, x.kind, x.default) for x in ours] == [(x.name, x.kind, x.default) for x in theirs]


CALLS = {
    "plain": lambda: (qkv(), {}),
    "functions": lambda: (qkv(), {"score_mod": score_mod, "block_mask": blocks(), "scale": 0.4, "return_lse": True}),
    "grouped": lambda: (qkv(2), {"score_mod": score_mod, "enable_gqa": True, "return_aux": flex.AuxRequest(lse=True)}),
    "shared keys": lambda: (qkv(batch_kv=1), {"block_mask": blocks(), "return_aux": flex.AuxRequest()}),
    "a mask for a larger batch": lambda: (qkv(), {"block_mask": blocks(5, 4)}),
    "a mask for fewer heads": lambda: (qkv(), {"block_mask": blocks(2, 2), "kernel_options": {"BLOCK_M": 64}}),
    "a mask for any length": lambda: (qkv(), {"block_mask": flex._create_empty_block_mask(*qkv()[:2])}),
    "transposed": lambda: ([x.transpose(1, 2).contiguous().transpose(1, 2) for x in qkv()], {}),
    "narrower keys": lambda: ([x.bfloat16() if n else x for n, x in enumerate(qkv())], {}),
}


@pytest.mark.parametrize("name", CALLS)
def test_results_are_torchs(name):
    tensors, options = CALLS[name]()
    ours, theirs = (attend(*tensors, **options) for attend in (unattn.flex_attention, flex.flex_attention))
    assert type(ours) is type(theirs)
    assert_near(ours, theirs)
    if isinstance(ours, tuple):
        assert type(ours[1]) is type(theirs[1])
    else:
        assert ours.stride() == theirs.stride()


def test_gradients_flow_through_the_lse_to_shared_keys_and_a_capture():
    tensors = [x.requires_grad_() for x in (*qkv(2, 1), torch.randn(4, KEYS, device=DEVICE))]

    def ours(query, key, value, table):
        options = {"score_mod": lambda s, b, h, q, kv: s + table[h, kv], "block_mask": blocks(), "enable_gqa": True}
        out, aux = unattn.flex_attention(query, key, value, **options, return_aux=BOTH)
        assert not aux.max_scores.requires_grad
        return (out + aux.lse[..., None])[:, :, 4:]

    def plain(query, key, value, table):
        scores = plain_scores(query, key, lambda s, b, h, q, kv: s + table[h, kv])[:, :, 4:]
        return scores.softmax(-1) @ value.repeat_interleave(2, 1) + scores.logsumexp(-1, keepdim=True)

    assert_same(results_of(ours, *tensors), results_of(plain, *tensors))


def test_max_scores_over_several_tiles(monkeypatch):
    monkeypatch.setattr("unattn.backends.math.scores.tile_shape", lambda *_: (16, 32))
    query, key, value = qkv(2)
    _, aux = unattn.flex_attention(query, key, value, score_mod, blocks(), enable_gqa=True, return_aux=BOTH)
    assert_near(aux.max_scores, plain_scores(query, key).amax(-1))
    _, aux = unattn.flex_attention(*qkv(keys=0), return_aux=flex.AuxRequest(max_scores=True))
    assert aux.lse is None and aux.max_scores.shape == (2, 4, QUERIES) and (aux.max_scores == -math.inf).all()


def test_float8_gives_the_querys_dtype_and_can_train():
    tensors = [x.to(torch.float8_e4m3fn) for x in qkv()]
    right = unattn.flex_attention(*(x.float() for x in tensors))
    for trains in (False, True):
        out = unattn.flex_attention(*(x.requires_grad_(trains) for x in tensors))
        assert (out.dtype, out.requires_grad) == (torch.float8_e4m3fn, trains)
        assert (out.float() - right).norm() < 0.1 * right.norm()


@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_compiled_whole(compiler):
    torch.compiler.reset()
    table = torch.randn(4, 99, device=DEVICE, requires_grad=True)

    def attend(query, key, value, table, mask):
        out, aux = unattn.flex_attention(
            query, key, value, lambda s, b, h, q, kv: s + table[h, kv], mask, None, True, False, {}, return_aux=BOTH
        )
        return (out + (aux.lse - aux.max_scores)[..., None])[:, :, 4:]

    compiled = torch.compile(attend, fullgraph=True, backend=compiler)
    for keys in (KEYS, 50) if compiler == "aot_eager" else (KEYS,):
        tensors = [x.requires_grad_() for x in qkv(2, 1, keys=keys)]
        mask = flex.create_block_mask(mask_mod, 3, None, QUERIES, keys, DEVICE, BLOCK_SIZE=16)
        assert_same(*(results_of(run, *tensors, table, mask=mask) for run in (compiled, attend)))


BAD_CALLS = {
    r"query must be \[batch": lambda: ([x[0] for x in qkv()], {}),
    "key must have a float": lambda: ([x.int() if n else x for n, x in enumerate(qkv())], {}),
    "enable_gqa=True, got 4 and 2": lambda: (qkv(2), {}),
    "multiple of key's": lambda: (qkv(3), {"enable_gqa": True}),
    "the query's batch, 2, or 1": lambda: (qkv(batch_kv=3), {}),
    "made for 40 queries": lambda: (qkv(queries=30), {"block_mask": blocks()}),
    "must be torch's BlockMask": lambda: (qkv(), {"block_mask": torch.ones(3, 5, dtype=torch.bool)}),
    "kernel_options must be": lambda: (qkv(), {"kernel_options": 64}),
    "return_aux must be": lambda: (qkv(), {"return_aux": True}),
    "return_lse must be False": lambda: (qkv(), {"return_lse": True, "return_aux": BOTH}),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_a_bad_call_says_why(message):
    tensors, options = BAD_CALLS[message]()
    with pytest.raises((TypeError, ValueError), match=message):
        unattn.flex_attention(*tensors, **options)
