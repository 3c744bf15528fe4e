"""How a call is cut into tiles. These choices depend on lengths, so none of them compiles anything."""

from typing import NamedTuple

from unattn.kernels.cuda.sm90.grid import GridCut
from unattn.problem import UNBOUNDED, Mask, Problem, Side
from unattn.rounding import FEW_TOKENS, ceil_div, rounded_length

UNORDERED, ARRIVAL_ORDER, KEY_ORDER = range(3)  # see csrc/sm90/backward/dq.cuh
MOST_STREAM_K_TILES = 144  # the processors of a whole Hopper chip
MOST_SPLITS = 128  # that the combine kernel takes
INVARIANT_SPLIT_KEYS = 4096  # shorter splits would spread decoding better, and cost prefill more
WARPGROUP_ROWS = 64
_SHORTEST_PREFIX, _LONG_CACHE = 256, 1024
_FEW_QUERIES = 32  # in an average sequence
_TWO_BLOCKS, _LONG_FLOAT_MASK = 256, 2048  # keys
_SCORES_WORTH_LISTS = 3e7
_NARROW_MODEL = 256  # heads times head dim, up to which one sequence's lists save little


class Schedule(NamedTuple):
    pack: int  # query heads in one tile
    tile_tokens: int
    splits: int  # tiles that share one loop
    final_tiles: int  # how many, at the end of the queue, are sorted longest first
    interleaved: int = 1  # heads whose tiles alternate in the rest of the queue
    pack_outermost: bool = False  # a backward tile finishes one head before it starts the next
    dq_order: int = UNORDERED
    sum_heads: int = 0  # if not 0, how many heads' sums of dq there is room for
    staggers: bool = False  # each backward tile of a head begins its loop at another block
    stream_k_tiles: int = 0  # those that one block begins and another ends; see csrc/common/stream_k.cuh
    idle_processors: int = 0
    is_static: bool = False  # the blocks take the tiles in turn, where claiming them from a queue would take too long
    has_lists: bool = False  # of the blocks that a mask leaves visible; see csrc/common/find_blocks.cuh
    is_balanced: bool = False  # the device cuts and orders the tiles; see csrc/common/balance.cuh
    teams: int = 0  # that share the steps of all tiles evenly; see csrc/sm90/decode/steps.cuh
    block_heads: int = 1  # KV heads in each thread block of a team
    team_sequences: int = 0  # if not 0, each team takes this many whole sequences instead
    grid: GridCut | None = None  # of a neighborhood

    def tiles_in_a_row(self, own: Side) -> int:
        return self.grid.tile.in_grid if self.grid else ceil_div(own.tokens, self.tile_tokens)

    def team_blocks(self, problem: Problem) -> int:
        return ceil_div(problem.heads_kv, self.block_heads)

    def most_tiles(self, problem: Problem, own: Side) -> int:
        per_row = self.tiles_in_a_row(own) + (problem.sequences + 1 if own.is_packed else 0)
        return per_row * own.batch * (problem.heads // self.pack) * self.splits


def free_sides(problem: Problem, backward: bool) -> tuple[bool, bool]:
    """Whether a schedule holds for other numbers of query tokens, and of key tokens.

    It does not for a side that is cut into tiles row by row, since the order of the queue follows from its size.
    """
    q, kv = problem.q, problem.kv
    is_decoding = q.tokens <= FEW_TOKENS or q.tokens != kv.tokens >= _LONG_CACHE
    is_cache = kv.form == "padded" or (kv.form == "dense" and is_decoding and not problem.neighborhood)
    return q.is_packed, kv.is_packed or (is_cache and not backward)


def with_rounded_lengths(problem: Problem, backward: bool) -> Problem:
    """A problem whose schedule suits this one, and which many lengths share, so that few of them search for one."""
    q, kv, sequences, mask = problem.q, problem.kv, problem.sequences, problem.mask
    is_q_free, is_kv_free = free_sides(problem, backward)
    if q.form != "dense":
        sequences = rounded_length(sequences, 1) if is_q_free and (is_kv_free or not backward) else sequences
        q = Side(q.form, q.batch, rounded_length(q.tokens) if is_q_free else q.tokens, rounded_length(q.longest))
    if kv.form != "dense" or is_kv_free:
        batch, tokens = sequences if kv.form == "padded" else kv.batch, kv.tokens
        kv = Side(kv.form, batch, rounded_length(tokens) if is_kv_free else tokens, rounded_length(kv.longest))
    elif q.form == "dense" and mask is None:
        return problem
    mask = mask and Mask(mask.dtype, tuple([min(size, 2) for size in mask.shape]))
    prefix = _SHORTEST_PREFIX if (problem.shared_prefix or 0) >= _SHORTEST_PREFIX else None
    return problem._replace(sequences=sequences, q=q, kv=kv, mask=mask, shared_prefix=prefix)


def mask_varies(problem: Problem) -> tuple[bool, bool]:
    """Whether what is hidden may differ between sequences, and between heads."""
    mods, (sequences, heads) = problem.mods, problem.mask.shape[:2] if problem.mask else (1, 1)
    inputs = mods.mask.graph.inputs if mods and mods.mask and mods.mask.graph else frozenset()
    return (
        sequences > 1 or "b" in inputs or not problem.q.form == problem.kv.form == "dense",
        heads > 1 or "h" in inputs,
    )


def needs_lists(problem: Problem, backward: bool) -> bool:
    """Whether finding the hidden blocks is likely to pay. They would upset the key order of deterministic gradients."""
    mask, keys = problem.mask, problem.kv.longest
    serves_little = mask_varies(problem)[0] and problem.heads * problem.dim <= _NARROW_MODEL
    if (backward and problem.deterministic) or max(problem.q.longest, keys) <= _TWO_BLOCKS * (1 + serves_little):
        return False
    if problem.mods and problem.mods.mask:
        return True
    if mask is None or (mask.dtype.is_floating_point and (mask.shape[1] > 1 or keys < _LONG_FLOAT_MASK)):
        return False
    rows = max(
        problem.q.batch * problem.q.tokens * problem.heads, WARPGROUP_ROWS * problem.sequences * problem.heads_kv
    )
    return rows * keys >= _SCORES_WORTH_LISTS


def reads_prefix_once(problem: Problem) -> bool:
    """The prefix's tiles take the queries of all sequences together, so nothing may depend on a query's position."""
    options = (problem.alibi, problem.mask, problem.mods, problem.max_logit, problem.dropout_p)
    is_plain = problem.left == UNBOUNDED and not any(options)
    has_few_queries = problem.q.batch * problem.q.tokens <= _FEW_QUERIES * problem.sequences
    return bool(problem.shared_prefix) and is_plain and has_few_queries and problem.sequences > 1


def has_even_loops(problem: Problem) -> bool:
    is_dense = problem.q.form == problem.kv.form == "dense"
    return is_dense and not (is_triangular(problem) or needs_lists(problem, backward=False))


def is_triangular(problem: Problem) -> bool:
    """Whether the loops of one sequence's tiles differ widely in length."""
    is_one_sided = (problem.left == UNBOUNDED) != (problem.right == UNBOUNDED)
    return is_one_sided and 2 * problem.q.longest > problem.kv.longest
