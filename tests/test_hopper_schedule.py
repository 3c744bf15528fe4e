"""How the host cuts a call of the Hopper kernels into tiles. None of this needs a GPU."""

import random
import struct

import pytest
import torch

from tests.harness.targets import problem_of
from unattn.kernels.hopper.params import pack_divisor
from unattn.kernels.hopper.schedule import plan_backward, plan_forward
from unattn.kernels.hopper.variants import backward_tilings, forward_tilings, work_of

PROCESSORS = 132


def dense(batch, tokens, heads, dim, **options):
    qkv = torch.empty(dim, dtype=torch.bfloat16).expand(3, batch, tokens, heads, dim)
    return problem_of(*qkv, **options)


def test_a_divisor_is_exact_below_two_to_the_31():
    rng = random.Random(0)
    for value in [*range(1, 300), 2**31 - 1, *(round(2 ** rng.uniform(8, 30)) for _ in range(300))]:
        _, multiplier, shift = struct.unpack("3I", pack_divisor(value))
        last_multiple = (2**31 - 1) // value * value
        for n in (0, value - 1, value, last_multiple - 1, last_multiple, 2**31 - 1, rng.randrange(2**31)):
            assert 2 * n * multiplier >> 32 >> shift == n // value


@pytest.mark.parametrize("shape", [(2, 4096, 10, 64), (1, 4608, 24, 128), (1, 5135, 16, 64), (1, 9000, 8, 128)])
def test_a_short_last_wave_is_cut_rather_than_split(shape):
    """Split keys would take several times the output's memory."""
    problem = dense(*shape)
    _, schedule = plan_forward(problem, forward_tilings(work_of(problem, backward=False)), PROCESSORS)
    assert (schedule.splits, schedule.cuts) == (1, PROCESSORS)


@pytest.mark.parametrize("deterministic", [False, True])
def test_a_strict_relay_is_neither_cut_nor_staggered(deterministic):
    """Its tiles wait for one another by name, so a cut could leave them waiting for ever."""
    problem = dense(1, 3000, 8, 128, deterministic=deterministic)
    _, schedule = plan_backward(problem, backward_tilings(work_of(problem, backward=True)), PROCESSORS)
    assert bool(schedule.cuts) == schedule.staggers == (not deterministic)


@pytest.mark.parametrize(
    "queries, keys, heads, heads_kv, field", [(32768, 16384, 8, 2, "cuts"), (32768, 2048, 16, 16, "staggers")]
)
def test_backward_tiles_stay_in_step_where_l2_cannot_hold_their_walk(queries, keys, heads, heads_kv, field):
    row = torch.empty(128, dtype=torch.bfloat16)
    problem = problem_of(row.expand(1, queries, heads, 128), *row.expand(2, 1, keys, heads_kv, 128))
    _, schedule = plan_backward(problem, backward_tilings(work_of(problem, backward=True)), PROCESSORS)
    assert not getattr(schedule, field)
