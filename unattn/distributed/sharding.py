"""Which tokens each rank holds. Every rank works this out for all from the lengths alone."""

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

    Under a causal mask an early chunk and a late one add up to the same work on every rank. In contiguous order there
    is one chunk for each rank.
    """

    lengths: tuple[int, ...]
    ranks: int
    fixed_chunk: int | None = None  # for the rows of a right-padded batch, which were cut alike whatever their lengths
    is_one_sequence: bool = False  # the lengths are its parts, each sharded alone
    is_contiguous: bool = False

    @property
    def chunks_held(self) -> int:
        return 1 if self.is_contiguous else 2

    def chunk(self, length: int) -> int:
        return self.fixed_chunk or ceil_div(length, self.chunks_held * self.ranks)

    @property
    def sequences(self) -> list[tuple[int, ...]]:
        """The lengths of each one's parts."""
        return [self.lengths] if self.is_one_sequence else list(zip(self.lengths))

    @property
    def longest(self) -> int:
        return sum(self.lengths) if self.is_one_sequence else max(self.lengths, default=0)

    @property
    def shard_tokens(self) -> int:
        """Padding included, so it is the same on every rank."""
        return self.chunks_held * sum([self.chunk(length) for length in self.lengths])

    def spans(self, parts: tuple[int, ...], members: range, start: int = 0) -> list[range]:
        """The positions that these consecutive ranks hold of a sequence that begins at `start`, without padding."""
        chunks = 2 * self.ranks
        if self.is_contiguous:
            bounds = [(members.start, members.stop)]
        elif members.stop == self.ranks:
            bounds = [(members.start, chunks - members.start)]
        else:
            bounds = [(members.start, members.stop), (chunks - members.stop, chunks - members.start)]
        spans = []
        for length in parts:
            chunk = self.chunk(length)
            spans += [range(start + first * chunk, start + min(end * chunk, length)) for first, end in bounds]
            start += length
        return list(filter(None, spans))

    def segments(self, members: range) -> list[list[Segment]]:
        """For each sequence, where its tokens lie once `rows_in_shards` has picked them."""
        segments: list[list[Segment]] = []
        row = 0
        for parts in self.sequences:
            segments.append([])
            for span in self.spans(parts, members):
                segments[-1].append(Segment(span.start, span.stop, row))
                row += len(span)
        return segments


@functools.lru_cache(maxsize=32)
def rows_in_shards(sharding: Sharding, members: range) -> Rows:
    """From these ranks' shards, laid end to end, picks the real tokens by sequence and then by position."""
    tokens, last = sharding.shard_tokens, 2 * sharding.ranks - 1
    chunks = [(rank, rank, 0) for rank in members]
    if not sharding.is_contiguous:
        chunks += [(last - rank, rank, 1) for rank in reversed(members)]
    runs, offset = [], 0
    for length in sharding.lengths:
        chunk = sharding.chunk(length)
        for index, rank, half in chunks:
            row = (rank - members.start) * tokens + offset + half * chunk
            runs.append(range(row, row + min(chunk, length - index * chunk)))
        offset += sharding.chunks_held * chunk
    return Rows(runs)


@functools.lru_cache(maxsize=32)
def rows_in_whole(sharding: Sharding, rank: int) -> Rows:
    """Picks a rank's tokens from the unsharded sequences."""
    return Rows(sharding.spans(sharding.lengths, range(rank, rank + 1)))
