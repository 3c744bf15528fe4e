"""The Hopper decode kernel, under each way of sharing out its work."""

import pytest
import torch

import unattn
from tests.harness.checker import assert_close, check
from tests.harness.targets import DEVICE
from tests.kernels.hopper.test_cache import BASE, BATCHES, KERNELS, attend_with_wrong_offsets_and_lengths
from tests.kernels.hopper.test_stream_k import forget_launches
from unattn.kernels.cuda.sm90 import forward
from unattn.kernels.cuda.sm90.schedule import Schedule
from unattn.kernels.cuda.sm90.variants import DecodeTiling
from unattn.rounding import ceil_div

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not unattn.is_hopper(), reason="needs a Hopper GPU")]
RAGGED_KERNELS = {
    **{
        name: KERNELS[name]
        for name in ("plain", "one head each", "pages of 5", "float8 cache", "float8 cache, by head")
    },
    "softcap and ALiBi": {"softcap": 20.0, "alibi": "bh", "heads": 14},
}
DENSE = BASE.but(q_lens=(1,) * 7, kv_lens=(1100,) * 7, kv_form="dense", heads=24, heads_kv=8, dim=64)
DENSE_CALLS = {
    "one query": DENSE,
    "one key": DENSE.but(kv_lens=(1,) * 7),
    "many short": DENSE.but(q_lens=(1,) * 300, kv_lens=(45,) * 300, heads=8, dim=24),
    "odd heads": DENSE.but(heads=15, heads_kv=5, dim=128),
    "draft": DENSE.but(q_lens=(5,) * 7, kv_lens=(1026,) * 7, dim=72, dtype=torch.float16),
    "several tiles": DENSE.but(q_lens=(12,) * 7, kv_lens=(9,) * 7, dim=40),
    "window": DENSE.but(q_lens=(4,) * 7, window=(300, 0), layout="bhsd"),
    "top left": DENSE.but(q_lens=(4,) * 7, causal=False, window=(1, 62), align="top_left"),
    "softcap and ALiBi": DENSE.but(softcap=20.0, alibi="bh", dim=96, dim_v=88),
    "float8 cache": DENSE.but(fp8="kv", descale="heads", dim=80),
}


@pytest.fixture
def use_decode_kernel(monkeypatch):
    """Gives every call to it, whatever its queries. The test fails unless one was."""
    seen = []

    def use(block_heads=1, team_sequences=0):
        def plan(problem, tilings, processors):
            seen.append(tilings[-1])
            group, teams = problem.heads // problem.heads_kv, processors // ceil_div(problem.heads_kv, block_heads)
            teams = ceil_div(problem.sequences, team_sequences) if team_sequences else teams
            schedule = Schedule(group, tilings[-1].block_q // group, 1, 0, teams=teams)
            return tilings[-1], schedule._replace(block_heads=block_heads, team_sequences=team_sequences)

        monkeypatch.setattr(forward, "plan_forward", plan)

    forget_launches()
    yield use
    forget_launches()
    assert seen and all(isinstance(tiling, DecodeTiling) for tiling in seen)


@pytest.mark.parametrize("batch", [name for name in BATCHES if "prefix" not in name])
@pytest.mark.parametrize("kernel", RAGGED_KERNELS)
def test_ragged_caches(kernel, batch, use_decode_kernel):
    use_decode_kernel()
    check(BATCHES[batch].but(**RAGGED_KERNELS[kernel]), "hopper", DEVICE)


@pytest.mark.parametrize("batch", ["decoding", "gapped", "padded window"])
@pytest.mark.parametrize("kernel", ["plain", "float8 cache, by head"])
@pytest.mark.parametrize("block_heads", [2, 8])
def test_ragged_caches_with_several_heads_in_a_thread_block(block_heads, kernel, batch, use_decode_kernel):
    use_decode_kernel(block_heads)
    check(BATCHES[batch].but(heads=14, heads_kv=7, **RAGGED_KERNELS[kernel]), "hopper", DEVICE)


@pytest.mark.parametrize("block_heads, team_sequences", [(1, 0), (1, 1), (2, 0), (4, 2), (8, 0), (8, 3)])
@pytest.mark.parametrize("call", DENSE_CALLS)
def test_dense_caches(call, block_heads, team_sequences, use_decode_kernel):
    use_decode_kernel(block_heads, team_sequences)
    check(DENSE_CALLS[call], "hopper", DEVICE)


@pytest.mark.parametrize("block_heads", [1, 2])
def test_wrong_offsets_and_lengths_stay_in_bounds(block_heads, use_decode_kernel):
    use_decode_kernel(block_heads)
    attend_with_wrong_offsets_and_lengths(shared_prefix=None)


@pytest.mark.parametrize("dim", [40, 64])
def test_a_dense_cache_grows(dim):
    key, value = torch.randn(2, 6, 1300, 4, dim, dtype=torch.bfloat16, device=DEVICE)
    for keys in [*range(316, 324), *range(1275, 1285)]:
        query = 3 * torch.randn(6, 1, 8, dim, dtype=torch.bfloat16, device=DEVICE)
        for cache in ((key[:, :keys], value[:, :keys]), (key[:, :keys].clone(), value[:, :keys].clone())):
            assert_close(*(unattn.attention(query, *cache, backend=name) for name in ("hopper", "math")))
