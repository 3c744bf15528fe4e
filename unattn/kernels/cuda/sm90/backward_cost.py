"""The time of a backward pass, in microseconds, fitted on about 500 shapes on an H200."""

import math

from unattn.kernels.cuda.sm90.cost_model import CACHED_BYTES, allows_stream_k, likely_longest, likely_tiles
from unattn.kernels.cuda.sm90.schedule import is_triangular
from unattn.kernels.cuda.sm90.variants import BackwardTiling, WideTiling, work_of
from unattn.problem import UNBOUNDED, Problem
from unattn.rounding import ceil_div

# Each pair is a fixed time, and one that is in proportion to the size, given for 128 keys by 64 queries of 128.
_STEP, _TILE = (0.28, 1.6), (1.5, 3.6)
_SECOND_LAUNCH = 1.3  # a step is so much longer where dv has a kernel of its own
# Tiles that share keys add into float sums, which must be zeroed before and rounded after.
_ADDING_TO_SUMS, _ROUNDING_LAUNCH, _FOR_EACH_SUM, _FOR_EACH_SPLIT = 4.0, 1.0, 1.4e-6, 1.5
_FILLING_STEPS, _STREAM_K_STEPS = 2.8, 9  # the former pass before the turns at dq have settled
# So much of the longest tile outlasts the others: in whole waves, if they are sorted, and if they are not.
_LATE_IN_WAVES, _LATE_IF_SORTED, _LATE_IF_UNSORTED = 0.13, 0.21, 0.43


class BackwardCost:
    def __init__(self, problem: Problem, tiling: BackwardTiling | WideTiling, processors: int) -> None:
        self._problem, self._tiling, self._processors = problem, tiling, processors
        work, keys = work_of(problem, backward=True), tiling.block_kv / 128
        products = keys * tiling.block_q / 64 * (3 * work.dim + 2 * work.dim_v) / 640
        is_one_launch = isinstance(tiling, BackwardTiling) and tiling.computes_dv
        self._step = _STEP[0] + _STEP[1] * products * (1 if is_one_launch else _SECOND_LAUNCH)
        self._tile_size = keys * (work.dim + work.dim_v) / 256
        self._tile_overhead = _TILE[0] + _TILE[1] * self._tile_size
        self._tiles_of_a_head = likely_tiles(problem, problem.kv, tiling.block_kv)
        self.longest_loop, self.mean_loop = _loops(problem, tiling.block_kv, tiling.block_q)

    def tiles(self, pack: int, splits: int) -> int:
        return self._tiles_of_a_head * (self._problem.heads // pack) * splits

    def with_whole_tiles(self, pack: int, splits: int) -> float:
        problem, waves = self._problem, self.tiles(pack, splits) / self._processors
        shares_dq = problem.kv.longest > self._tiling.block_kv
        overhead, once = self._tile_overhead, (_FILLING_STEPS if shares_dq else 1) * self._step
        if splits > 1 or pack * problem.heads_kv < problem.heads:
            sums = problem.kv.batch * problem.kv.tokens * problem.heads_kv * (problem.dim + problem.dim_v)
            overhead += _ADDING_TO_SUMS * self._tile_size
            once += _ROUNDING_LAUNCH + _FOR_EACH_SUM * sums + _FOR_EACH_SPLIT * splits * self._tile_size
        longest = pack * ceil_div(self.longest_loop, splits) * self._step + overhead
        if problem.q.form == problem.kv.form == "dense" and self.mean_loop >= 0.9 * self.longest_loop:
            return once + (math.ceil(waves) + _LATE_IN_WAVES) * longest
        mean = pack * self.mean_loop / splits * self._step + overhead
        late = _LATE_IF_SORTED if is_triangular(problem) else _LATE_IF_UNSORTED
        return once + max(longest, waves * mean + late * longest)

    def with_stream_k(self) -> float:
        """Each tile has all the heads of its keys. Infinite if the last wave cannot be evened out."""
        problem, processors, group = self._problem, self._processors, self._problem.heads // self._problem.heads_kv
        tiles = self.tiles(group, 1)
        if isinstance(self._tiling, WideTiling) or problem.deterministic:
            return math.inf
        if not allows_stream_k(problem, tiles, processors):
            return math.inf
        if not are_cached(problem, group * self.longest_loop * self._tiling.block_q):
            return math.inf
        mean = group * self.mean_loop * self._step + self._tile_overhead
        return tiles / processors * mean + (_FILLING_STEPS + _STREAM_K_STEPS) * self._step


def are_cached(problem: Problem, queries: float) -> bool:
    """With their output gradients and their float sums of dq."""
    return queries * (6 * problem.dim + 2 * problem.dim_v) <= CACHED_BYTES


def _loops(problem: Problem, tile: int, block: int) -> tuple[int, float]:
    """The longest loop over one head's queries, and the mean one, in blocks."""
    q, left, right = problem.q, problem.left, problem.right
    tokens = likely_longest(problem, q)
    longest = ceil_div(tokens, block)
    typical, mean = float(tokens), float(longest)
    if q.is_packed:  # long sequences have more of the tiles
        typical = (2 * q.tokens / problem.sequences + tokens) / 3
        mean = typical / block + 0.5
    if UNBOUNDED not in (left, right):
        band = ceil_div(left, block) + ceil_div(right + tile, block)
        if band < longest:  # the ends of a sequence cut it short
            return band, min(band, mean) * (1 - min(1, (left + right) / typical) / 2)
    elif is_triangular(problem):
        mean = min(longest, (mean + (1 + tile / block) / 2) / 2)
    return longest, mean
