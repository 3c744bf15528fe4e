"""Covers the visible pairs between some queries and some keys of one sequence with blocks that any kernel can run."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from unattn.distributed.sharding import Segment
from unattn.problem import UNBOUNDED

FAR = 2**62  # how far an unbounded side of a Pattern reaches


class Pattern(NamedTuple):
    """What blocks must respect. The query at position i sees the keys from i - left to i + right."""

    left: int
    right: int
    by_distance: bool  # scores depend on how far apart a query and a key are, so a block's keys stay on one side
    batched: bool  # blocks of different sequences share a kernel call, so their windows must come from a fixed few


class Window(NamedTuple):
    """The band within a block, as in Problem."""

    left: int = UNBOUNDED
    right: int = UNBOUNDED
    bottom_right: bool = False


class Block(NamedTuple):
    queries: tuple[Segment, ...]  # in consecutive rows
    keys: tuple[Segment, ...]
    window: Window
    is_diagonal: bool = False  # its keys are its queries; every token is in exactly one such block


def spans_seen(pattern: Pattern, queries: Sequence[range], keys: Sequence[range]) -> list[range]:
    """The positions among `keys` that some query sees."""
    seen: list[range] = []
    for key, query in itertools.product(keys, queries):
        start = max(key.start, query.start - pattern.left, seen[-1].stop if seen else 0)
        if span := range(start, min(key.stop, query.stop + pattern.right)):
            if seen and seen[-1].stop == start:
                span = range(seen.pop().start, span.stop)
            seen.append(span)
    return seen


def own_blocks(pattern: Pattern, segments: Sequence[Segment]) -> list[Block]:
    """Between a rank's queries and its own keys."""
    left, right = (UNBOUNDED if reach == FAR else reach for reach in (pattern.left, pattern.right))
    window = Window(left, right)
    if left <= 0 and right <= 0 and not pattern.by_distance:
        # Only the order of the tokens matters, and the rows keep it.
        return [Block(tuple(segments), tuple(segments), window, True)] if segments else []
    blocks = [Block((segment,), (segment,), window, True) for segment in segments]
    for queries, keys in itertools.permutations(segments, 2):
        blocks += _cover(pattern, queries, keys)
    return blocks


def remote_blocks(pattern: Pattern, queries: Sequence[Segment], keys: Sequence[Segment]) -> list[Block]:
    """Between a rank's queries and the keys of others. Blocks that hide nothing are joined, to save kernel calls."""
    blocks = []
    open_keys: dict[tuple[Segment, bool], list[Segment]] = {}
    for pair in itertools.product(queries, keys):
        for block in _cover(pattern, *pair):
            if block.window == Window():
                side = pattern.by_distance and block.keys[0].start > block.queries[0].start
                open_keys.setdefault((block.queries[0], side), []).extend(block.keys)
            else:
                blocks.append(block)
    joined: list[Block] = []
    for (segment, _), seen in open_keys.items():
        shares_keys = joined and joined[-1].keys == tuple(seen) and not pattern.by_distance
        if shares_keys and joined[-1].queries[-1].rows.stop == segment.row:
            joined[-1] = joined[-1]._replace(queries=(*joined[-1].queries, segment))
        else:
            joined.append(Block((segment,), tuple(seen), Window()))
    return joined + blocks


def _cover(pattern: Pattern, queries: Segment, keys: Segment) -> Iterator[Block]:
    queries = queries.clip(keys.start - pattern.right, keys.stop + pattern.left)
    if not queries.positions:
        return
    # From the first query of the two, the window's left edge is past the first key. Before the second, its right
    # edge is short of the last key.
    leaves_first, reaches_last = keys.start + pattern.left, keys.stop - pattern.right - 1
    hides_left, hides_right = queries.stop - 1 > leaves_first, queries.start < reaches_last
    if not (hides_left or hides_right):
        yield Block((queries,), (keys,), Window())
    elif not pattern.batched:
        keys = keys.clip(queries.start - pattern.left, queries.stop + pattern.right)
        # Every query sees a key and every key is seen, so neither bound comes out negative.
        shift = keys.stop - queries.stop
        left = pattern.left + shift if hides_left else UNBOUNDED
        yield Block((queries,), (keys,), Window(left, pattern.right - shift if hides_right else UNBOUNDED, True))
    else:
        cuts = [leaves_first] * hides_left + [reaches_last + 1] * hides_right
        inner = (cut for cut in cuts if queries.start < cut < queries.stop)
        for start, stop in itertools.pairwise(sorted({queries.start, *inner, queries.stop})):
            on_left, on_right = hides_left and start >= leaves_first, hides_right and start <= reaches_last
            if on_right:
                window = Window(pattern.left + pattern.right if on_left else UNBOUNDED, 0, True)
            else:
                window = Window(left=0) if on_left else Window()
            seen = keys.clip(start - pattern.left, stop + pattern.right)
            yield Block((queries.clip(start, stop),), (seen,), window)
