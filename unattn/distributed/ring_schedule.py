"""What one rank sends, receives and computes in each round."""

import collections
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from unattn.distributed.blocks import Block, Pattern, own_blocks, remote_blocks, spans_seen
from unattn.distributed.call import BlockCall
from unattn.distributed.rows import Rows
from unattn.distributed.sharding import Segment, Sharding

_Lengths = tuple[tuple[int, ...], tuple[int, ...]]  # the parts of a sequence's queries, and of its keys


class Geometry(NamedTuple):
    """All that the schedules depend on. It is the same on every rank."""

    queries: Sharding
    keys: Sharding
    ulysses_size: int  # consecutive ranks that have scattered their heads, and so hold the same tokens
    pattern: Pattern
    ranks_per_round: int
    bottom_right: bool = False

    @property
    def sequences(self) -> list[_Lengths]:
        return list(zip(self.queries.sequences, self.keys.sequences, strict=True))

    def first_query(self, lengths: _Lengths) -> int:
        """The position of the key that it is level with."""
        return sum(lengths[1]) - sum(lengths[0]) if self.bottom_right else 0


def ulysses_group_of(rank: int, ulysses_size: int) -> range:
    first = rank - rank % ulysses_size
    return range(first, first + ulysses_size)


class Round(NamedTuple):
    """One exchange of keys and values, and the calls on those that arrive."""

    sends: dict[int, Rows]  # for each peer, by rank
    receives: dict[int, int]  # how many rows from each, in the order in which they are laid out
    calls: list[BlockCall]


class RingSchedule(NamedTuple):
    own_calls: list[BlockCall]
    rounds: list[Round]

    @property
    def calls(self) -> list[BlockCall]:
        return [*self.own_calls, *(call for each in self.rounds for call in each.calls)]

    def steps(self, backward: bool) -> list[tuple[list[BlockCall], bool]]:
        """The own calls and then each round's, with whether keys are coming or gradients are going meanwhile."""
        is_last_overlapped = backward and len(self.rounds) > 1
        steps = [self.own_calls, *(each.calls for each in self.rounds)]
        return [(calls, calls is not steps[-1] or is_last_overlapped) for calls in steps]


def make_schedule(geometry: Geometry, rank: int) -> RingSchedule:
    pattern, members = geometry.pattern, ulysses_group_of(rank, geometry.ulysses_size)
    queries = own = geometry.keys.segments(members)
    if geometry.queries == geometry.keys:
        blocks = [own_blocks(pattern, segments) for segments in own]
    else:
        starts = map(geometry.first_query, geometry.sequences)
        queries = [
            [Segment(x.start + start, x.stop + start, x.row) for x in segments]
            for start, segments in zip(starts, geometry.queries.segments(members), strict=True)
        ]
        blocks = [remote_blocks(pattern, *pair) for pair in zip(queries, own, strict=True)]
    shifts = range(geometry.ulysses_size, geometry.keys.ranks, geometry.ulysses_size)
    used = [shift for shift in shifts if _is_used(geometry, shift)]
    # A few peers left over join the other rounds, which is cheaper than a round of their own.
    step = geometry.ranks_per_round
    count = max((len(used) + (step - 1) // 2) // step, bool(used))
    groups = [used[len(used) * n // count : len(used) * (n + 1) // count] for n in range(count)]
    return RingSchedule(_batch(geometry, blocks), [_make_round(geometry, rank, queries, own, x) for x in groups])


def _needed(geometry: Geometry, lengths: _Lengths, reader: int, owner: int) -> list[range]:
    size = geometry.ulysses_size
    queries = geometry.queries.spans(lengths[0], ulysses_group_of(reader, size), geometry.first_query(lengths))
    return spans_seen(geometry.pattern, queries, geometry.keys.spans(lengths[1], ulysses_group_of(owner, size)))


def _is_used(geometry: Geometry, shift: int) -> bool:
    """Whether any rank needs a key from the one `shift` before it. All must agree, so that their rounds match."""
    ranks = geometry.keys.ranks
    pairs = itertools.product(set(geometry.sequences), range(0, ranks, geometry.ulysses_size))
    return any(_needed(geometry, lengths, reader, (reader - shift) % ranks) for lengths, reader in pairs)


def _make_round(
    geometry: Geometry, rank: int, queries: list[list[Segment]], own: list[list[Segment]], shifts: Sequence[int]
) -> Round:
    lengths, ranks = geometry.sequences, geometry.keys.ranks
    sends = {
        reader: Rows(
            segment.clip(span.start, span.stop).rows
            for length, segments in zip(lengths, own, strict=True)
            for span in _needed(geometry, length, reader, rank)
            for segment in segments
        )
        for reader in sorted((rank + shift) % ranks for shift in shifts)
    }
    receives = dict.fromkeys(sorted((rank - shift) % ranks for shift in shifts), 0)
    arrivals: list[list[Segment]] = [[] for _ in lengths]
    row = 0
    for owner in receives:
        for length, segments in zip(lengths, arrivals, strict=True):
            for span in _needed(geometry, length, rank, owner):
                segments.append(Segment(span.start, span.stop, row))
                row += len(span)
                receives[owner] += len(span)
    blocks = [remote_blocks(geometry.pattern, *pair) for pair in zip(queries, arrivals, strict=True)]
    return Round(sends, receives, _batch(geometry, blocks))


def _batch(geometry: Geometry, blocks_by_sequence: list[list[Block]]) -> list[BlockCall]:
    """A call takes at most one block from a sequence, so that no row is in it twice."""
    batches: dict[Any, dict[int, Block]] = {}
    for sequence, blocks in enumerate(blocks_by_sequence):
        taken: collections.Counter[Any] = collections.Counter()
        for block in blocks:
            kind = (block.window, block.is_diagonal, None if geometry.pattern.batched else sequence)
            batches.setdefault((kind, taken[kind]), {})[sequence] = block
            taken[kind] += 1
    first_queries = list(map(geometry.first_query, geometry.sequences))
    return [BlockCall(batch, first_queries) for batch in batches.values()]
