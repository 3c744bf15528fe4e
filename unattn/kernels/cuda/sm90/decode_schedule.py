"""Chooses how the decode kernel shares out a call; see csrc/sm90/decode/steps.cuh."""

from collections.abc import Iterator

from unattn.kernels.cuda.sm90.cost_model import likely_loop
from unattn.kernels.cuda.sm90.schedule import MOST_STREAM_K_TILES, Schedule, reads_prefix_once
from unattn.kernels.cuda.sm90.variants import DecodeTiling, work_of
from unattn.problem import Problem
from unattn.rounding import ceil_div

# One thread block merges a tile's parts, so it must not have very many.
_MOST_RAGGED_PARTS, _MOST_DENSE_PARTS = 17, 33
_PARTS_AT_ONCE = 8  # that a thread merges
# The lengths of a ragged cache are unknown. A schedule for short ones costs long ones a few microseconds at most.
_LIKELY_RAGGED_KEYS = 512
# In microseconds, fitted on an H200. In a round, each thread writes or merges four columns of a row.
_STEP, _TILE, _ROUND = 0.75, 1.1, 0.55
_MERGE, _MERGING_ROUND = 2.3, 0.85


def plan_decoding(problem: Problem, tiling: DecodeTiling, processors: int) -> Schedule | None:
    """None unless one tile holds all the rows that read a KV head, and there are enough tiles."""
    is_dense = problem.q.form == problem.kv.form == "dense"
    if not (is_dense or work_of(problem, backward=False).balances) or reads_prefix_once(problem):
        return None
    queries = problem.q.longest if problem.q.is_packed else problem.q.tokens
    rows = problem.heads // problem.heads_kv * max(queries, 1)
    if rows > tiling.block_q:
        return None
    keys = likely_loop(problem, problem.kv, 1, 1)
    keys = max(keys if is_dense else min(keys, _LIKELY_RAGGED_KEYS), 1)
    choices = _choices(problem, tiling, min(processors, MOST_STREAM_K_TILES), is_dense)
    return min(choices, key=lambda each: _duration(problem, each, tiling, rows, keys), default=None)


def _choices(problem: Problem, tiling: DecodeTiling, processors: int, is_dense: bool) -> Iterator[Schedule]:
    group, sequences = problem.heads // problem.heads_kv, problem.sequences
    most_teams = sequences * (_MOST_DENSE_PARTS if is_dense else _MOST_RAGGED_PARTS)
    for block_heads in (1, 2, 4, 8):
        schedule = Schedule(group, tiling.block_q // group, 1, 0, block_heads=block_heads)
        teams = processors // schedule.team_blocks(problem)
        if not 0 < teams <= most_teams or block_heads >= 2 * problem.heads_kv:
            continue
        yield schedule._replace(teams=teams)
        if is_dense:
            each = ceil_div(sequences, teams)
            yield schedule._replace(teams=ceil_div(sequences, each), team_sequences=each)
            yield schedule._replace(teams=min(teams, 2 * _PARTS_AT_ONCE * sequences))


def _duration(problem: Problem, schedule: Schedule, tiling: DecodeTiling, rows: int, keys: int) -> float:
    """Of one team, without its waits for memory, which are about the same for every schedule."""
    blocks = ceil_div(keys * schedule.block_heads, tiling.block_kv)
    rounds = ceil_div(rows * schedule.block_heads * problem.dim_v, 4 * 128 * tiling.consumers)
    writing = _TILE + _ROUND * rounds
    if schedule.team_sequences:
        return schedule.team_sequences * (blocks * _STEP + writing)
    stretch = ceil_div(problem.sequences * (blocks + 1), schedule.teams)
    tiles, parts = stretch / (blocks + 1), ceil_div(blocks, stretch) + (problem.sequences > 1)
    merging = _MERGE + _MERGING_ROUND * rounds * ceil_div(parts, _PARTS_AT_ONCE)
    return tiles * blocks * _STEP + max(tiles, 1) * writing + merging
