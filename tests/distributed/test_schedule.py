"""The schedules of all ranks, checked against each other without any processes."""

import itertools

import pytest
import torch

from benchmarks.context_parallel import LoneLink
from unattn.backends import Math
from unattn.distributed.agreement import Agreement
from unattn.distributed.attention import attend
from unattn.distributed.blocks import FAR, Pattern, own_blocks, remote_blocks
from unattn.distributed.ring import Mode
from unattn.distributed.ring_schedule import Geometry, make_schedule
from unattn.distributed.sharding import Segment, Sharding
from unattn.problem import UNBOUNDED

REACHES = (0, 1, 2, 5, FAR)


def positions(segments):
    return [position for segment in segments for position in segment.positions]


def visible_pairs(block):
    queries, keys, (left, right, bottom_right) = positions(block.queries), positions(block.keys), block.window
    assert min(left, right) >= UNBOUNDED
    shift = len(keys) - len(queries) if bottom_right else 0
    pairs = [
        (query, key)
        for (i, query), (j, key) in itertools.product(enumerate(queries), enumerate(keys))
        if (left == UNBOUNDED or j - i - shift >= -left) and (right == UNBOUNDED or j - i - shift <= right)
    ]
    assert ({query for query, _ in pairs}, {key for _, key in pairs}) == (set(queries), set(keys))
    return pairs


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize("by_distance", [False, True])
def test_blocks_cover_each_visible_pair_once(by_distance, batched):
    for left, right, length, ranks in itertools.product(REACHES, REACHES, (0, 1, 5, 12, 19, 30), (1, 2, 3)):
        pattern, sharding, pairs = Pattern(left, right, by_distance, batched), Sharding((length,), ranks), []
        held = [sharding.segments(range(rank, rank + 1))[0] for rank in range(ranks)]
        for own in held:
            others = [Segment(start, stop, start) for each in held if each is not own for start, stop, _ in each]
            blocks = own_blocks(pattern, own) + remote_blocks(pattern, own, others)
            assert [i for block in blocks if block.is_diagonal for i in positions(block.queries)] == positions(own)
            pairs += [pair for block in blocks for pair in visible_pairs(block)]
        assert sorted(pairs) == [(i, j) for i in range(length) for j in range(length) if -left <= j - i <= right]


def schedules(lengths, ranks, left=FAR, right=0, ulysses_size=1, peers=1):
    sharding = Sharding(lengths, ranks)
    geometry = Geometry(sharding, sharding, ulysses_size, Pattern(left, right, False, len(lengths) > 1), peers)
    return [make_schedule(geometry, rank) for rank in range(ranks)]


@pytest.mark.parametrize(("ranks", "ulysses_size", "peers"), [(3, 1, 1), (5, 1, 2), (6, 2, 1), (8, 1, 8)])
def test_each_rank_expects_what_the_others_send_and_uses_it_all(ranks, ulysses_size, peers):
    for left, right in itertools.product(REACHES, REACHES):
        rounds = [schedule.rounds for schedule in schedules((37, 0, 3, 16), ranks, left, right, ulysses_size, peers)]
        for at_once in zip(*rounds, strict=True):
            sends = {(rank, peer): rows.count for rank, x in enumerate(at_once) for peer, rows in x.sends.items()}
            receives = {(peer, rank): count for rank, x in enumerate(at_once) for peer, count in x.receives.items()}
            assert sends == receives and any(sends.values())
            for each in at_once:
                used = {row for call in each.calls for run in call.keys.runs for row in run}
                assert used == set(range(sum(each.receives.values())))


def test_a_causal_mask_gives_each_rank_the_same_work_in_one_call_a_round():
    for schedule in schedules((65536,), 8):
        assert [len(calls) for calls in (schedule.own_calls, *(each.calls for each in schedule.rounds))] == [1] * 8
        assert {call.queries.count * call.keys.count for call in schedule.calls[1:]} == {8192 * 4096}


def test_a_window_fetches_only_its_halo():
    for schedule in schedules((65536,), 8, left=512):
        assert len(schedule.rounds) == 2 and sum(sum(each.receives.values()) for each in schedule.rounds) <= 2 * 512


@pytest.mark.parametrize("left", [FAR, 40])
def test_packed_sequences_share_their_calls(left):
    for schedule in schedules(tuple(range(1, 400, 2)), 4, left):
        assert len(schedule.calls) <= 20


@pytest.mark.parametrize(
    "ranks, forward, backward",
    [(1, [False], [False]), (2, [True, False], [True, False]), (3, [True, True, False], [True] * 3)],
)
def test_kernels_leave_multiprocessors_free_only_while_a_transfer_is_in_flight(ranks, forward, backward, monkeypatch):
    link = LoneLink(0, ranks, torch.zeros(4096))
    monkeypatch.setattr(link, "sm_margin", lambda device: 8)
    margins, shard = [], torch.zeros(1, 8, 1, 8, requires_grad=True)

    def recording(run):
        return lambda self, problem, *rest: margins.append(problem.sm_margin) or run(self, problem, *rest)

    for name in ("forward", "backward"):
        monkeypatch.setattr(Math, name, recording(getattr(Math, name)))
    attend(link, Mode(1, False), Agreement(0), (shard,) * 3, {"backend": "math"}).sum().backward()
    assert margins == [8 * is_overlapped for is_overlapped in forward + backward]
