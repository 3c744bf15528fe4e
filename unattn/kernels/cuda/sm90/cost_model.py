"""The time of a set of forward tiles, fitted on an H100. Its unit is a step, one block of a mainloop: about 1 us."""

import math

from unattn.kernels.cuda.sm90.schedule import (
    MOST_SPLITS,
    MOST_STREAM_K_TILES,
    has_even_loops,
    is_triangular,
)
from unattn.problem import UNBOUNDED, Problem, Side
from unattn.rounding import ceil_div

TILE_OVERHEAD = 2
LAUNCH_OVERHEAD = 3
BYTES_PER_STEP = 4e6
# Stream-K and staggers put tiles out of step, so they share a loop only while L2 holds it.
CACHED_BYTES = 36e6
_STREAM_K_OVERHEAD = 6  # of evening out the last wave
_NARROW_DIM, _NARROW_STREAM_K_OVERHEAD = 64, 9  # whose steps are shorter


def duration(problem: Problem, tiles: int, loop: int, processors: int, overhead: float) -> float:
    """`loop` is the longest."""
    if is_triangular(problem):
        two_in_turn = 2 * (1 + overhead) if tiles > processors else 0
        return max(loop + overhead, tiles * (loop / 2 + overhead) / processors, two_in_turn)
    if problem.q.form == problem.kv.form == "dense":
        return ceil_div(tiles, processors) * (loop + overhead)
    # Loops of unknown length: half of one is left over at the end.
    return max(1, tiles / processors + 0.5 * (tiles > processors)) * (loop + overhead)


def stream_k_duration(problem: Problem, tiles: int, loop: int, processors: int, overhead: float) -> float:
    """With the last wave evened out, or infinite if it cannot be."""
    if allows_stream_k(problem, tiles, processors):
        is_narrow = max(problem.dim, problem.dim_v) <= _NARROW_DIM
        return tiles / processors * (loop + overhead) + (_NARROW_STREAM_K_OVERHEAD if is_narrow else _STREAM_K_OVERHEAD)
    return math.inf


def allows_stream_k(problem: Problem, tiles: int, processors: int) -> bool:
    return processors < tiles and processors <= MOST_STREAM_K_TILES and has_even_loops(problem)


def splits_that_fill(tiles: int, loop: int, processors: int) -> list[int]:
    """1, and the numbers of splits that come closest to filling a few whole waves of processors."""
    return sorted({1, *(max(1, min(waves * processors // tiles, loop, MOST_SPLITS)) for waves in (1, 2, 3, 4, 6, 8))})


def likely_tiles(problem: Problem, side: Side, tile_tokens: int) -> int:
    """For one head."""
    if not side.is_packed:
        return side.batch * ceil_div(side.tokens, tile_tokens)
    return max(problem.sequences, side.tokens // tile_tokens + ceil_div(problem.sequences, 2))


def likely_longest(problem: Problem, side: Side) -> int:
    """In tokens. For packed sequences, `longest` may be a loose bound."""
    return min(side.longest, 4 * ceil_div(side.tokens, problem.sequences)) if side.is_packed else side.longest


def likely_loop(problem: Problem, side: Side, tile_tokens: int, block: int) -> int:
    """The longest, in blocks."""
    tokens = likely_longest(problem, side)
    if UNBOUNDED not in (problem.left, problem.right):
        tokens = min(tokens, problem.left + problem.right + tile_tokens)
    return ceil_div(tokens, block)


def divisors(number: int) -> list[int]:
    """Largest first."""
    small = [divisor for divisor in range(1, math.isqrt(number) + 1) if number % divisor == 0]
    return sorted({*small, *(number // divisor for divisor in small)}, reverse=True)
