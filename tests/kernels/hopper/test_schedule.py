"""How the host cuts a call of the Hopper kernels into tiles. None of this needs a GPU."""

import itertools
import random

import pytest
import torch

from tests.harness.targets import problem_of
from unattn.kernels.cuda.sm90.backward_schedule import plan_backward
from unattn.kernels.cuda.sm90.forward_schedule import plan_forward
from unattn.kernels.cuda.sm90.params import divisor
from unattn.kernels.cuda.sm90.schedule import ARRIVAL_ORDER, UNORDERED, with_rounded_lengths
from unattn.kernels.cuda.sm90.variants import backward_tilings, forward_tilings, kernel_of, work_of

PROCESSORS = 132


def dense(batch, tokens, heads, dim, **options):
    qkv = torch.empty(dim, dtype=torch.bfloat16).expand(3, batch, tokens, heads, dim)
    return problem_of(*qkv, **options)


def test_a_divisor_is_exact_below_two_to_the_31():
    rng = random.Random(0)
    for value in [*range(1, 300), 2**31 - 1, *(round(2 ** rng.uniform(8, 30)) for _ in range(300))]:
        multiplier, shift = divisor(value).multiplier, divisor(value).shift
        last_multiple = (2**31 - 1) // value * value
        for n in (0, value - 1, value, last_multiple - 1, last_multiple, 2**31 - 1, rng.randrange(2**31)):
            assert 2 * n * multiplier >> 32 >> shift == n // value


@pytest.mark.parametrize("shape", [(2, 4096, 10, 64), (1, 4608, 24, 128), (1, 5135, 16, 64), (1, 9000, 8, 128)])
def test_a_short_last_wave_takes_stream_k_rather_than_split_kv(shape):
    """Split keys would take several times the output's memory."""
    problem = dense(*shape)
    _, schedule = plan_forward(problem, forward_tilings(work_of(problem, backward=False)), PROCESSORS)
    assert (schedule.splits, schedule.stream_k_tiles) == (1, PROCESSORS)


@pytest.mark.parametrize("deterministic", [False, True])
def test_key_order_has_neither_stream_k_nor_staggers(deterministic):
    """Its tiles wait for one another by name, so stream-K could leave them waiting for ever."""
    problem = dense(1, 3000, 8, 128, deterministic=deterministic)
    _, schedule = plan_backward(problem, backward_tilings(work_of(problem, backward=True)), PROCESSORS)
    assert bool(schedule.stream_k_tiles) == schedule.staggers == (not deterministic)


@pytest.mark.parametrize(
    "queries, keys, heads, heads_kv, field", [(32768, 16384, 8, 2, "stream_k_tiles"), (32768, 2048, 16, 16, "staggers")]
)
def test_backward_tiles_stay_in_step_where_l2_cannot_hold_their_mainloop(queries, keys, heads, heads_kv, field):
    row = torch.empty(128, dtype=torch.bfloat16)
    problem = problem_of(row.expand(1, queries, heads, 128), *row.expand(2, 1, keys, heads_kv, 128))
    _, schedule = plan_backward(problem, backward_tilings(work_of(problem, backward=True)), PROCESSORS)
    assert not getattr(schedule, field)


@pytest.mark.parametrize(
    "sequences, queries, heads, heads_kv, options, expected",
    [
        (64, 1, 32, 8, {}, ("decode", 16)),
        (32, 2, 64, 8, {}, ("decode", 16)),
        (32, 3, 64, 8, {}, ("forward", 128)),
        (2, 1, 8, 1, {}, ("forward", 128)),
        (64, 1, 32, 8, {"batch_invariant": True}, ("forward", 128)),
    ],
)
def test_the_decode_kernel_takes_few_rows_in_few_parts(sequences, queries, heads, heads_kv, options, expected):
    row = torch.empty(128, dtype=torch.bfloat16)
    query, cache = row.expand(sequences, queries, heads, 128), row.expand(sequences, 8192, heads_kv, 128)
    problem = problem_of(query, cache, cache, seqlens_KV=[8192] * (sequences - 1) + [9], **options)
    tiling, _ = plan_forward(problem, forward_tilings(work_of(problem, backward=False)), PROCESSORS)
    assert (kernel_of(tiling), tiling.block_q) == expected


def plan_of_decoding(sequences, keys, heads_kv, dim=64, processors=PROCESSORS, **options):
    row = torch.empty(dim, dtype=torch.bfloat16)
    cache = row.expand(sequences, keys, heads_kv, dim)
    problem = problem_of(row.expand(sequences, 1, 4 * heads_kv, dim), cache, cache, **options)
    return problem, *plan_forward(problem, forward_tilings(work_of(problem, backward=False)), processors)


@pytest.mark.parametrize(
    "sequences, heads_kv, dim, kernel",
    [(8, 8, 64, "decode"), (8, 8, 128, "decode"), (8, 8, 192, "forward"), (2, 1, 64, "forward")],
)
def test_the_decode_kernel_takes_a_dense_cache_with_enough_tiles(sequences, heads_kv, dim, kernel):
    assert kernel_of(plan_of_decoding(sequences, 4000, heads_kv, dim)[1]) == kernel


def test_a_wide_cache_is_read_by_at_least_half_the_processors():
    problem, _, schedule = plan_of_decoding(5, 9000, 8, dim=192)
    assert PROCESSORS / 2 <= schedule.most_tiles(problem, problem.q) <= PROCESSORS


@pytest.mark.parametrize(
    "batch, tokens, options, block_kv",
    [(1, 12000, {}, 128), (21, 61, {}, 64), (32, 1024, {"is_causal": True}, 64), (1, 12000, {"dropout_p": 0.1}, 64)],
)
def test_only_long_plain_loops_take_wide_blocks_at_head_dim_64(batch, tokens, options, block_kv):
    problem = dense(batch, tokens, 8, 64, **options)
    tiling, _ = plan_forward(problem, forward_tilings(work_of(problem, backward=False)), PROCESSORS)
    assert tiling.block_kv == block_kv


@pytest.mark.parametrize("is_ragged", [False, True])
def test_a_thread_block_takes_several_heads_only_of_many_sequences(is_ragged):
    def block_heads(sequences):
        options = {"seqlens_KV": [300] * (sequences - 1) + [9]} if is_ragged else {}
        return plan_of_decoding(sequences, 300, 8, **options)[2].block_heads

    assert block_heads(2) == 1 and block_heads(500) >= 4


@pytest.mark.parametrize("processors", [40, 114, 132])
@pytest.mark.parametrize("heads_kv", [1, 5, 8, 25, 200])
def test_decoding_teams_fit_the_gpu_and_cover_the_batch(heads_kv, processors):
    for sequences, keys in itertools.product((5, 33, 131, 1000), (1, 300, 9000)):
        problem, _, schedule = plan_of_decoding(sequences, keys, heads_kv, processors=processors)
        assert 0 < schedule.teams * schedule.team_blocks(problem) <= processors
        assert schedule.teams * schedule.team_sequences >= sequences or not schedule.team_sequences


@pytest.mark.parametrize("tokens, is_causal, is_static", [(100, False, True), (100, True, False), (300, False, False)])
def test_only_tiny_and_equal_tiles_need_no_queue(tokens, is_causal, is_static):
    problem = dense(70, tokens, 6, 64, is_causal=is_causal)
    _, schedule = plan_forward(problem, forward_tilings(work_of(problem, backward=False)), PROCESSORS)
    assert schedule.is_static == is_static


@pytest.mark.parametrize("batch, order", [(1, UNORDERED), (8, ARRIVAL_ORDER)])
def test_a_small_causal_call_adds_dq_in_no_order(batch, order):
    problem = dense(batch, 2100, 7, 128, is_causal=True)
    _, schedule = plan_backward(problem, backward_tilings(work_of(problem, backward=True)), PROCESSORS)
    assert schedule.dq_order == order


def test_a_causal_call_that_fills_the_gpu_splits_no_loop():
    problem = dense(1, 12000, 4, 64, is_causal=True)
    _, schedule = plan_forward(problem, forward_tilings(work_of(problem, backward=False)), PROCESSORS)
    assert schedule.splits == 1


@pytest.mark.parametrize("dim", [64, 96, 128, 256])
def test_all_invariant_tilings_have_the_same_blocks(dim):
    tilings = forward_tilings(work_of(dense(1, 300, 4, dim, batch_invariant=True), backward=False))
    assert len({tiling.block_kv for tiling in tilings}) == 1


def test_a_few_long_packed_sequences_are_spread_by_their_heads():
    """With all of a group's heads, the longest tile would outlast the rest of the call."""
    row, lens = torch.empty(128, dtype=torch.bfloat16), [6000, 9000, 4000]
    query, cache = row.expand(1, sum(lens), 8, 128), row.expand(1, sum(lens), 2, 128)
    problem = problem_of(query, cache, cache, is_causal=True, seqlens_Q=lens)
    _, schedule = plan_backward(problem, backward_tilings(work_of(problem, backward=True)), PROCESSORS)
    assert schedule.pack < 4


@pytest.mark.parametrize("sequences, invariant, rows", [(64, True, 64), (64, False, 128), (512, True, 128)])
def test_a_prefix_with_fixed_splits_is_spread_by_its_rows(sequences, invariant, rows):
    row, lens = torch.empty(128, dtype=torch.bfloat16), torch.full((sequences,), 8192, dtype=torch.int32)
    cache, table = row.expand(512, 16, 8, 128), torch.arange(512, dtype=torch.int32).repeat(sequences, 1)
    options = {"page_table": table, "seqlens_KV": lens, "shared_prefix": 8000, "batch_invariant": invariant}
    problem = problem_of(row.expand(sequences, 1, 32, 128), cache, cache, **options)
    _, schedule = plan_forward(problem, forward_tilings(work_of(problem, backward=False)), PROCESSORS)
    assert schedule.is_balanced and schedule.pack * schedule.tile_tokens == rows


def test_new_lengths_share_a_few_schedules():
    row, offsets = torch.empty(64, dtype=torch.bfloat16), [0, 100, 900]
    decoding, packed = set(), set()
    for tokens in range(1024, 2048):
        cache = row.expand(1, tokens, 8, 64)
        decoding.add(with_rounded_lengths(problem_of(row.expand(1, 1, 8, 64), cache, cache), backward=False))
        packed.add(with_rounded_lengths(problem_of(cache, cache, cache, cumulative_seqlen_Q=offsets), backward=True))
    assert len(decoding) == len(packed) == 17
    assert all(problem.q.tokens == 1 for problem in decoding)
