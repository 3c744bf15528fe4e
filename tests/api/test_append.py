"""`append_kv`'s errors, and its use with `attention` and torch's compiler."""

import pytest
import torch

import unattn
from tests.harness.targets import DEVICE


def arguments(new=2, sequences=2):
    """Keys beside values in one paged tensor."""
    cache, tokens = (
        torch.randn(8, 4, 2, 32, device=DEVICE),
        [torch.randn(sequences, new, 2, 16, device=DEVICE) for _ in range(3)],
    )
    table = torch.randperm(8)[: 2 * sequences].view(sequences, 2)
    return cache, *tokens, torch.arange(sequences) % 2 + 1, table, tuple(torch.randn(2, 7, 4, device=DEVICE))


def step(cache, query, key, value, lens, table, rotary):
    keys, values = cache.split(16, -1)
    query = unattn.append_kv(keys, values, key, value, lens, page_table=table, query=query, rotary=rotary)
    return unattn.attention(query, keys, values, True, "bottom_right", None, lens + key.shape[1], page_table=table)


def test_decoding_over_appended_tokens_is_causal_attention():
    query, key, value = torch.randn(3, 2, 5, 2, 16, device=DEVICE)
    keys, values = torch.full((2, 2, 8, 2, 16), torch.nan, device=DEVICE)
    outs = []
    for start, end in ((0, 3), (3, 4), (4, 5)):
        assert unattn.append_kv(keys, values, key[:, start:end], value[:, start:end], [start] * 2) is None
        outs.append(unattn.attention(query[:, start:end], keys, values, True, "bottom_right", seqlens_KV=[end] * 2))
    torch.testing.assert_close(torch.cat(outs, 1), unattn.attention(query, key, value, True))


def test_empty_calls_write_nothing():
    cache, query, key, _, lens, table, rotary = arguments(new=0)
    before = cache.clone()
    rotated = unattn.append_kv(cache[..., :16], None, key, None, lens, page_table=table, query=query, rotary=rotary)
    assert rotated.shape == query.shape and torch.equal(cache, before)


@pytest.mark.parametrize("how", ["compiled", "exported"])
def test_a_recorded_step_writes_the_cache_for_any_lengths(how):
    torch.compiler.reset()
    if how == "compiled":
        recorded = torch.compile(
            step, fullgraph=True, dynamic=True, backend="inductor" if DEVICE.type == "cuda" else "aot_eager"
        )
    else:
        module, auto = type("Step", (torch.nn.Module,), {"forward": staticmethod(step)})(), torch.export.Dim.AUTO
        shapes = (None, *[(auto, auto, None, None)] * 3, (auto,), (auto, None), (None, None))
        recorded = torch.export.export(module, arguments(3, 3), dynamic_shapes=shapes).run_decompositions({}).module()
    for stance, new, sequences in (("default", 5, 3), ("fail_on_recompile", 3, 4)):
        cache, *rest = arguments(new, sequences)
        twin = cache.clone()
        with torch.compiler.set_stance(stance):
            torch.testing.assert_close(recorded(cache, *rest), step(twin, *rest))
        assert torch.equal(cache, twin)


def test_the_op_is_well_formed():
    cache, query, key, value, lens, table, (cos, sin) = arguments()
    caches = [x.clone() for x in cache.split(16, -1)]
    call = (*caches, key, value, query, lens, None, table, cos, sin, None, None, 1.0, 1.0, False, 0)
    assert set(torch.library.opcheck(torch.ops.unattn.append_kv.default, call).values()) == {"SUCCESS"}


def test_autograd_notices_the_write():
    cache, weight = torch.randn(1, 4, 1, 8, device=DEVICE), torch.ones(8, device=DEVICE, requires_grad=True)
    loss = (cache * weight).sum()
    unattn.append_kv(cache, None, torch.ones(1, 1, 1, 8, device=DEVICE), None, [0])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def zeros(*shape, **options):
    return torch.zeros(shape, device=DEVICE, **options)


E4M3 = {"key_cache": zeros(8, 4, 2, 16, dtype=torch.float8_e4m3fn)}
BAD = [
    ({"seqlens_KV": [1, 7], "rotary": None}, r"seqlens_KV\[1\] plus its 2 new tokens must be at most the 8"),
    ({"seqlens_KV": [1, 6]}, "rotary must have 8 rows"),
    ({"seqlens_KV": [1, -1]}, "must not be negative"),
    ({"seqlens_KV": [1, 2, 3]}, "a batch row for each of seqlens_KV's 3"),
    ({"seqlens_KV": torch.ones(2)}, "seqlens_KV must have an integer dtype"),
    ({"seqlens_KV": None}, "seqlens_KV must be a torch.Tensor"),
    ({"seqlens_KV": [1, 3], "page_table": torch.tensor([[0, -1], [1, 8]])}, r"page_table\[1\] must name pages 0 to 7"),
    ({"page_table": None}, "key_cache must have a row for each"),
    ({"cumulative_seqlen_Q": [0, 1, 2]}, r"key must be \[tokens, 2, 16\]"),
    ({"value": None}, "both be tensors or"),
    ({"value": zeros(2, 3, 2, 16)}, "as many tokens as key"),
    ({"key": zeros(2, 2, 2, 16, dtype=torch.float16)}, "key must have the dtype of key_cache"),
    ({"key": zeros(2, 2, 2, 16, requires_grad=True)}, "for inference, but key requires"),
    ({"key_cache": zeros(1, 4, 2, 16).expand(8, -1, -1, -1)}, "must not be expanded"),
    (dict.fromkeys(["key_cache", "value_cache"], zeros(8, 4, 2, 16)), "must not overlap"),
    ({"query": zeros(2, 1, 2, 16)}, "query must have key's shape"),
    ({"rotary": zeros(7, 4)}, "rotary must be a pair"),
    ({"rotary": (zeros(7, 4), zeros(7, 3))}, r"both be \[positions, r / 2\]"),
    ({"rotary_offset": 9}, "at most the head dim, 16"),
    ({"rotary_offset": -1}, "must not be negative"),
    ({"descale": (0.5, None)}, "is for a float8 key_cache"),
    ({"descale": (0.5, None, None)}, "must be a pair"),
    ({"descale": (0, None), **E4M3}, "must not be 0"),
    ({"descale": (zeros(3), None), **E4M3}, "must broadcast to"),
]


@pytest.mark.parametrize("change, message", BAD, ids=[message for _, message in BAD])
def test_bad_input_is_named_and_nothing_is_written(change, message):
    cache, query, key, value, lens, table, rotary = arguments()
    given = dict(zip(("key_cache", "value_cache"), cache.split(16, -1), strict=True), key=key, value=value)
    given |= dict(seqlens_KV=lens, page_table=table, query=query, rotary=rotary)
    unattn.append_kv(**given | {"key": -key, "value": -value})  # a remembered call must be checked too
    before = cache.clone()
    with pytest.raises((ValueError, TypeError), match=message):
        unattn.append_kv(**given | change)
    assert torch.equal(cache, before)
