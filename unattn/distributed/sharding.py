"""Which tokens each rank holds, in zigzag order. Every rank works this out for all from the lengths alone."""

import functools
from typing import NamedTuple

from unattn.distributed.rows import Rows
from unattn.rounding import ceil_div


class Segment(NamedTuple):
    """Consecutive positions of one sequence, which lie in consecutive rows of a tensor."""

    start: int
    stop: int
    row: int  # of `start`

    @property
    def positions(self) -> range:
        return range(self.start, self.stop)

    @property
    def rows(self) -> range:
        return range(self.row, self.row + self.stop - self.start)

    def clip(self, start: int, stop: int) -> "Segment":
        start = max(start, self.start)
        return Segment(start, max(start, min(stop, self.stop)), self.row + start - self.start)


class Sharding(NamedTuple):
    """Each sequence is padded at its end and cut into 2 * ranks chunks. Rank r holds the r-th from either end.

    Under a causal mask an early chunk and a late one add up to the same work on every rank.
    """

    lengths: tuple[int, ...]
    ranks: int

    def chunk(self, length: int) -> int:
        return ceil_div(length, 2 * self.ranks)

    @property
    def shard_tokens(self) -> int:
        """Padding included, so it is the same on every rank."""
        return 2 * sum(map(self.chunk, self.lengths))

    def spans(self, length: int, members: range) -> list[range]:
        """The positions that these consecutive ranks hold of a sequence, without padding."""
        chunk, chunks = self.chunk(length), 2 * self.ranks
        if members.stop == self.ranks:
            bounds = [(members.start, chunks - members.start)]
        else:
            bounds = [(members.start, members.stop), (chunks - members.stop, chunks - members.start)]
        return [range(first * chunk, min(end * chunk, length)) for first, end in bounds if first * chunk < length]

    def segments(self, members: range) -> list[list[Segment]]:
        """For each sequence, where its tokens lie once `rows_in_shards` has picked them."""
        segments: list[list[Segment]] = []
        row = 0
        for length in self.lengths:
            segments.append([])
            for span in self.spans(length, members):
                segments[-1].append(Segment(span.start, span.stop, row))
                row += len(span)
        return segments


@functools.lru_cache(maxsize=32)
def rows_in_shards(sharding: Sharding, members: range) -> Rows:
    """From these ranks' shards, laid end to end, picks the real tokens by sequence and then by position."""
    tokens, last = sharding.shard_tokens, 2 * sharding.ranks - 1
    chunks = [(rank, rank, 0) for rank in members] + [(last - rank, rank, 1) for rank in reversed(members)]
    runs, offset = [], 0
    for length in sharding.lengths:
        chunk = sharding.chunk(length)
        for index, rank, half in chunks:
            row = (rank - members.start) * tokens + offset + half * chunk
            runs.append(range(row, row + min(chunk, length - index * chunk)))
        offset += 2 * chunk
    return Rows(runs)


@functools.lru_cache(maxsize=32)
def rows_in_whole(sharding: Sharding, rank: int) -> Rows:
    """Picks a rank's tokens from the unsharded sequences."""
    runs, offset = [], 0
    for length in sharding.lengths:
        runs += [
            range(offset + span.start, offset + span.stop) for span in sharding.spans(length, range(rank, rank + 1))
        ]
        offset += length
    return Rows(runs)
