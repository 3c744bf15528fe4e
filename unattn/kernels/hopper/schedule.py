"""How a call is cut into tiles. These choices depend on lengths, so they are arguments of a kernel, not switches."""

import math
from typing import NamedTuple

from unattn.problem import UNBOUNDED, Problem, Side

MOST_SPLITS = 128  # that the combine kernel takes
FREELY, RELAY, STRICT_RELAY = range(3)  # see csrc/backward_dq.cuh
_LARGEST_PACK = 64
# Times are counted in steps, each one block of a tile's walk, or about a microsecond.
_TILE_OVERHEAD = 2
_LAUNCH_OVERHEAD = 3
_BYTES_PER_STEP = 2.5e6


class Schedule(NamedTuple):
    pack: int  # query heads in one tile
    tile_tokens: int
    splits: int  # tiles that share one walk
    final_tiles: int  # how many, at the end of the queue, are sorted longest first
    interleaved: int = 1  # heads whose tiles alternate in the rest of the queue
    pack_outermost: bool = False  # a backward tile finishes one head before it starts the next
    dq_order: int = FREELY

    def most_tiles(self, problem: Problem, own: Side) -> int:
        per_row = _ceil_div(own.tokens, self.tile_tokens) + (problem.sequences + 1 if own.is_packed else 0)
        return own.batch * per_row * (problem.heads // self.pack) * self.splits


def forward_schedule(problem: Problem, block_q: int, block_kv: int, processors: int) -> Schedule:
    mask = problem.mask
    # A tile reads one head's mask.
    packs = [1] if mask is not None and max(mask.shape[1:3]) > 1 else _divisors(problem.heads // problem.heads_kv)

    def tiles(pack: int) -> int:
        return _likely_tiles(problem, problem.q, block_q // pack) * (problem.heads // pack)

    pack = min((pack for pack in packs if pack <= _LARGEST_PACK), key=tiles)
    count, tile_tokens = tiles(pack), block_q // pack
    walk = _likely_walk(problem, problem.kv, tile_tokens, block_kv)
    partial_bytes = 8 * problem.q.batch * problem.q.tokens * problem.heads * problem.dim_v

    def cost(splits: int) -> float:
        merging = _LAUNCH_OVERHEAD + splits * partial_bytes / _BYTES_PER_STEP if splits > 1 else 0
        return _duration(problem, count * splits, _ceil_div(walk, splits), processors) + merging

    splits = min(range(1, min(walk, MOST_SPLITS, 8 * processors // count + 1) + 1), key=cost)
    return Schedule(pack, tile_tokens, splits, 3 * processors if _is_triangular(problem) else 0)


def backward_schedule(problem: Problem, block_q: int, block_kv: int, processors: int) -> Schedule:
    group = problem.heads // problem.heads_kv
    per_head = _likely_tiles(problem, problem.kv, block_kv)
    walk = _likely_walk(problem, problem.q, block_kv, block_q)
    # Tiles that share keys add into float sums, which must be zeroed before and rounded after.
    summed_bytes = 14 * problem.kv.batch * problem.kv.tokens * problem.heads_kv * (problem.dim + problem.dim_v)

    def cost(choice: tuple[int, int]) -> float:
        pack, splits = choice
        count, steps = per_head * (problem.heads // pack) * splits, pack * _ceil_div(walk, splits)
        if choice == (group, 1):
            return _duration(problem, count, steps, processors)
        summing = 2 * _LAUNCH_OVERHEAD + summed_bytes / _BYTES_PER_STEP
        return _duration(problem, count, steps + _TILE_OVERHEAD, processors) + summing

    most_splits = min(walk, 8 * processors // (per_head * problem.heads) + 1)
    choices = [(pack, 1) for pack in _divisors(group)] + [(1, splits) for splits in range(2, most_splits + 1)]
    pack, splits = (group, 1) if problem.deterministic else min(choices, key=cost)

    # Tiles that share queries should start a step or two apart, or they wait for each other's dq. Putting other
    # heads between them does that, but every head in flight takes room in L2.
    is_triangular = _is_triangular(problem)
    starts_per_step = processors * (1 + is_triangular) / (pack * walk)
    interleaved = max(1, int(starts_per_step * (1 + problem.deterministic))) if splits == 1 else 1
    final_tiles = processors // (1 + problem.kv.is_packed) if is_triangular else 0
    if problem.deterministic:  # short tiles must not run ahead of long ones, only to wait for them
        return Schedule(pack, block_kv, splits, final_tiles, interleaved, not is_triangular, STRICT_RELAY)
    return Schedule(pack, block_kv, splits, final_tiles, interleaved, True, RELAY)


def _duration(problem: Problem, tiles: int, longest_walk: int, processors: int) -> float:
    if _is_triangular(problem):
        return max(longest_walk + _TILE_OVERHEAD, tiles * (longest_walk / 2 + _TILE_OVERHEAD) / processors)
    if problem.q.form == problem.kv.form == "dense":
        return _ceil_div(tiles, processors) * (longest_walk + _TILE_OVERHEAD)
    # Walks of unknown length: half of one is left over at the end.
    return max(1, tiles / processors + 0.5 * (tiles > processors)) * (longest_walk + _TILE_OVERHEAD)


def _is_triangular(problem: Problem) -> bool:
    """Whether the walks of one sequence's tiles differ widely in length."""
    is_one_sided = (problem.left == UNBOUNDED) != (problem.right == UNBOUNDED)
    return is_one_sided and 2 * problem.q.longest > problem.kv.longest


def _likely_tiles(problem: Problem, side: Side, tile_tokens: int) -> int:
    """For one head."""
    if not side.is_packed:
        return side.batch * _ceil_div(side.tokens, tile_tokens)
    return max(problem.sequences, side.tokens // tile_tokens + _ceil_div(problem.sequences, 2))


def _likely_walk(problem: Problem, side: Side, tile_tokens: int, block: int) -> int:
    """The longest, in blocks."""
    tokens = side.longest
    if side.is_packed:  # `longest` may be a loose bound
        tokens = min(tokens, 4 * _ceil_div(side.tokens, problem.sequences))
    if UNBOUNDED not in (problem.left, problem.right):
        tokens = min(tokens, problem.left + problem.right + tile_tokens)
    return _ceil_div(tokens, block)


def _divisors(number: int) -> list[int]:
    """Largest first."""
    small = [divisor for divisor in range(1, math.isqrt(number) + 1) if number % divisor == 0]
    return sorted({*small, *(number // divisor for divisor in small)}, reverse=True)


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)
