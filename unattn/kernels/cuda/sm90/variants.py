"""The compile-time switches of a kernel: what it computes, and its tile shape. No length is among them."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from unattn.mods.graph import in_order
from unattn.mods.mods import Mods, mods_of
from unattn.problem import Problem
from unattn.rounding import round_up

SHARED_BYTES = 227 * 1024
MASK_ELEMENTS = {torch.bool: "bool", torch.float16: "Float16", torch.bfloat16: "BFloat16", torch.float32: "float"}
CACHE_FORMATS = {torch.float8_e4m3fn: "E4M3", torch.float8_e5m2: "E5M2"}
# A call takes the first pair that holds its head dims.
TILE_DIMS = ((32, 32), (64, 64), (80, 80), (96, 96), (128, 128), (192, 128), (160, 160), (192, 192), (256, 256))
CACHE_TILE_DIMS = tuple(dims for dims in TILE_DIMS if dims[0] not in (32, 160))  # a cache is bound by memory
FLOAT8_TILE_DIMS = ((64, 64), (96, 96), (128, 128), (192, 128))
WIDE_TILE_DIMS = ((64, 64), (128, 128), (320, 256), (512, 512), (576, 512))  # the first two only for key_indices
WIDE_BACKWARD_DIMS = (512, 512)
_BARRIER_BYTES, _MATRIX_ALIGNMENT = 2048, 1024
_SWIZZLED_ROWS = 8  # TMA copies whole multiples of these


class Work(NamedTuple):
    """What a kernel computes."""

    dtype: torch.dtype  # of the output
    dim: int
    dim_v: int
    has_softcap: bool = False
    has_alibi: bool = False
    has_max_logit: bool = False
    mask: str = "NO_MASK"  # or KEY_MASK, which is the same for every query, or FULL_MASK
    mask_dtype: torch.dtype = torch.bool
    is_float8: bool = False  # query, key and value are e4m3
    has_lists: bool = False  # of the blocks that a mask leaves visible
    mods: Mods | None = None
    cache: str = "AS_QUERY"  # or one of CACHE_FORMATS, which is widened on its way to the tensor cores
    gathers: bool = False  # token by token, from pages too small for TMA
    balances: bool = False  # it can take pieces that were cut on the device
    is_invariant: bool = False
    has_dropout: bool = False
    has_mask_grad: bool = False
    has_grid: bool = False  # its tiles and blocks are boxes of a neighborhood
    has_indices: bool = False

    @property
    def is_wide(self) -> bool:
        """Whether it is for csrc/sm90/wide/."""
        return self.has_indices or self.dim > TILE_DIMS[-1][0]

    @property
    def widens(self) -> bool:
        return self.cache != "AS_QUERY"

    @property
    def modifies_scores(self) -> bool:
        return self.has_softcap or self.has_bias

    @property
    def has_bias(self) -> bool:
        """As HAS_BIAS in csrc/."""
        return self.has_alibi or self.mask_dtype != torch.bool or bool(self.mods and self.mods.score)


class ForwardTiling(NamedTuple):
    consumers: int  # warpgroups, with 64 queries each
    block_kv: int
    tile_stages: int  # buffers of queries
    stages: int  # buffers of keys, and of values
    mask_stages: int = 0
    stored_stages: int = 0  # buffers of a cache that is yet to be widened

    @property
    def block_q(self) -> int:
        return 64 * self.consumers

    def consumer_registers(self, work: Work) -> int:
        if work.dim_v > 192 and not (work.balances or work.gathers or work.has_lists or work.has_grid):
            return 240  # the output needs them, and the loading warp does not
        return {2: 208 if work.widens else 232, 3: 160, 4: 112}[self.consumers]

    def shared_bytes(self, work: Work) -> int:
        size = 1 if work.is_float8 else 2
        queries = self.tile_stages * _matrix_bytes(self.block_q, work.dim, size)
        stage = _matrix_bytes(self.block_kv, work.dim, size) + _matrix_bytes(self.block_kv, work.dim_v, size)
        transposed = work.is_float8 * _matrix_bytes(work.dim_v, self.block_kv, size)
        carries = work.is_float8 * self.block_q * (2 * work.dim_v + 32)
        stored = _matrix_bytes(self.block_kv, work.dim, 1) + _matrix_bytes(self.block_kv, work.dim_v, 1)
        blocks = self.stages * (stage + transposed) + self.stored_stages * stored + _mask_bytes(self, work)
        return queries + blocks + carries + _BARRIER_BYTES


class BackwardTiling(NamedTuple):
    block_q: int
    dq_columns: int  # in one warpgroup's piece of dq
    tile_stages: int  # buffers of keys and values
    stages: int  # buffers of queries and output gradients
    mask_stages: int = 0
    writes_dq: bool = True  # from the main kernel
    has_staging: bool = True  # there is room to turn dq into whole rows
    holds_operands: bool = False  # keys and values stay in registers
    computes_dk: bool = True  # and dq
    computes_dv: bool = True
    consumers: int = 2
    block_kv: int = 128
    folds_statistics: bool = False  # into the MMAs; see csrc/sm90/backward/statistics.cuh

    @property
    def statistics_bytes(self) -> int:
        """Of a block."""
        return self.block_q * (32 if self.folds_statistics else 8)

    def consumer_registers(self, work: Work) -> int:
        """The most there is leaves the loading warps short, so it is taken only when the accumulators need it."""
        accumulators = (self.computes_dk * work.dim + self.computes_dv * work.dim_v) // 2 + self.block_q
        return 240 if accumulators >= 192 else 232

    def shared_bytes(self, work: Work) -> int:
        held = _matrix_bytes(self.block_kv, work.dim) + self.computes_dk * _matrix_bytes(self.block_kv, work.dim_v)
        looped = _matrix_bytes(self.block_q, work.dim) + _matrix_bytes(self.block_q, work.dim_v) + self.statistics_bytes
        grad_scores = self.computes_dk * 2 * _matrix_bytes(self.block_kv, self.block_q)
        dq = self.has_staging * _matrix_bytes(128, 64)
        blocks = self.tile_stages * held + self.stages * looped + _mask_bytes(self, work)
        return round_up(blocks + grad_scores + dq + _BARRIER_BYTES, _MATRIX_ALIGNMENT)


class WideTiling(NamedTuple):
    result: str  # OUT, DQ, DK or DV
    output_groups: int  # warpgroups that hold the sum
    tile_stages: int
    stages: int  # buffers that keys and values take in turn, or queries and output gradients
    panel_stages: int = 0  # of 64 columns, for the weights' gradient
    consumers: int = 1
    block_q: int = 64
    block_kv: int = 64

    def consumer_registers(self, work: Work) -> int:
        return 176

    def shared_bytes(self, work: Work) -> int:
        blocks = (self.tile_stages + self.stages) * _matrix_bytes(64, work.dim)
        own_factor = _matrix_bytes(64, work.dim_v) if self.panel_stages else 0
        return blocks + own_factor + (1 + self.panel_stages) * _matrix_bytes(64, 64) + _BARRIER_BYTES


class DecodeTiling(NamedTuple):
    block_kv: int
    block_q: int = 16
    stages: int = 2
    consumers: int = 2

    def consumer_registers(self, work: Work) -> int:
        return 240

    def shared_bytes(self, work: Work) -> int:
        block = sum(_matrix_bytes(self.block_kv, dim, 1 if work.widens else 2) for dim in (work.dim, work.dim_v))
        results = 64 * self.consumers * 4 * (round_up(work.dim_v, 32) + 8)
        return self.stages * block + results + _BARRIER_BYTES


QueryTiling = ForwardTiling | WideTiling | DecodeTiling
Tiling = QueryTiling | BackwardTiling
Launches = tuple[BackwardTiling, ...]  # one backward pass

# More warpgroups hide the softmax better and share each key among more queries, so there are as many as the
# registers allow. Later entries leave room for a full mask.
_FORWARD = {
    (32, 32): [ForwardTiling(4, 64, 3, 8), ForwardTiling(3, 64, 2, 4), ForwardTiling(3, 64, 2, 2)],
    (64, 64): [ForwardTiling(4, 64, 3, 8), ForwardTiling(3, 64, 2, 4), ForwardTiling(3, 64, 2, 2)],
    (80, 80): [ForwardTiling(3, 96, 2, 2), ForwardTiling(3, 64, 2, 2), ForwardTiling(2, 64, 2, 2)],
    (96, 96): [ForwardTiling(3, 96, 2, 2), ForwardTiling(3, 64, 2, 2), ForwardTiling(2, 64, 2, 2)],
    (128, 128): [ForwardTiling(3, 80, 2, 2), ForwardTiling(3, 64, 2, 2), ForwardTiling(2, 64, 2, 2)],
    (192, 128): [ForwardTiling(2, 128, 1, 2), ForwardTiling(2, 64, 1, 2)],
    (160, 160): [ForwardTiling(2, 112, 1, 2), ForwardTiling(2, 64, 1, 2)],
    (192, 192): [ForwardTiling(2, 112, 1, 2), ForwardTiling(2, 64, 1, 2)],
    (256, 256): [ForwardTiling(2, 80, 1, 2), ForwardTiling(2, 64, 1, 2), ForwardTiling(2, 32, 1, 2)],
}
_FLOAT8_FORWARD = {
    (64, 64): [ForwardTiling(3, 128, 2, 3), ForwardTiling(2, 64, 2, 3)],
    (96, 96): [ForwardTiling(3, 96, 2, 3), ForwardTiling(2, 64, 2, 2)],
    (128, 128): [ForwardTiling(3, 96, 2, 3), ForwardTiling(2, 64, 2, 2)],
    (192, 128): [ForwardTiling(3, 96, 1, 2), ForwardTiling(2, 64, 1, 2)],
}
_BACKWARD = {
    (32, 32): BackwardTiling(64, 32, 2, 4, holds_operands=True),
    (64, 64): BackwardTiling(64, 64, 2, 4, holds_operands=True),
    (80, 80): BackwardTiling(64, 80, 1, 3, folds_statistics=True),
    (96, 96): BackwardTiling(64, 96, 1, 3, folds_statistics=True),
    (128, 128): BackwardTiling(64, 64, 1, 3, folds_statistics=True),
    (192, 128): BackwardTiling(64, 64, 1, 2, folds_statistics=True),
    (160, 160): BackwardTiling(64, 64, 1, 2, has_staging=False),
    (192, 192): BackwardTiling(64, 64, 1, 2, has_staging=False, computes_dv=False),
    (256, 256): BackwardTiling(64, 128, 1, 1, has_staging=False, computes_dv=False),
}
_WIDE_FORWARD = {
    (64, 64): WideTiling("OUT", 1, 2, 12),
    (128, 128): WideTiling("OUT", 1, 2, 10),
    (320, 256): WideTiling("OUT", 2, 1, 4),
    (512, 512): WideTiling("OUT", 2, 1, 2),
    (576, 512): WideTiling("OUT", 2, 1, 2),
}
WIDE_BACKWARD = (WideTiling("DQ", 2, 1, 1, 3), WideTiling("DK", 2, 1, 1, 3), WideTiling("DV", 2, 1, 2))
# For plain scores, a second tiling is compiled beside the first, and each call takes the one that suits its lengths.
_SECOND_FORWARD = {(dim, dim): ForwardTiling(2, 128, 3, 2) for dim in (80, 96, 128)}
LONG_LOOP_FORWARD = ForwardTiling(3, 128, 2, 4)  # the second at head dim 64
# Tilings with equal blocks give equal bits. The first suits prefill, and the second has more keys in flight.
_INVARIANT_FORWARD = (ForwardTiling(3, 80, 2, 2), ForwardTiling(2, 80, 2, 4))
_SECOND_BACKWARD = {
    (32, 32): BackwardTiling(128, 32, 2, 2, holds_operands=True),
    (64, 64): BackwardTiling(128, 64, 2, 2, folds_statistics=True),
}


def kernel_of(tiling: Tiling) -> str:
    """Its folder in csrc/sm90/."""
    return type(tiling).__name__.removesuffix("Tiling").lower()


def holds_keys(tiling: Tiling) -> bool:
    """Whether its tiles are of keys, and loop over queries."""
    return tiling.result in ("DK", "DV") if isinstance(tiling, WideTiling) else isinstance(tiling, BackwardTiling)


def is_wide(problem: Problem) -> bool:
    return problem.key_indices is not None or max(problem.dim, problem.dim_v) > TILE_DIMS[-1][0]


def work_of(problem: Problem, backward: bool) -> Work:
    work, kv = _work_of_both_passes(problem, backward), problem.kv
    if backward:
        return work._replace(has_mask_grad=problem.mask_grad)
    work = work._replace(
        cache="AS_QUERY" if work.is_float8 else CACHE_FORMATS.get(problem.key_dtype, "AS_QUERY"),
        gathers=kv.form == "paged" and kv.tokens % _SWIZZLED_ROWS != 0,
        balances=(_reads_cache(problem) or problem.batch_invariant) and not work.has_lists,
        is_invariant=problem.batch_invariant,
    )
    if problem.key_indices is not None:
        return work._replace(has_indices=True, gathers=True, balances=False, has_lists=False)
    if work.is_wide:  # it widens what it gathers, and stays invariant by never splitting a loop
        return work._replace(gathers=work.gathers or work.widens, balances=work.balances and not work.is_invariant)
    return work


def _reads_cache(problem: Problem) -> bool:
    return problem.kv.form == "paged" or (problem.kv.form == "padded" and not problem.backward)


def _work_of_both_passes(problem: Problem, backward: bool) -> Work:
    is_float8, has_max_logit = problem.dtype.itemsize == 1, problem.max_logit and not backward
    sizes: Sequence[tuple[int, int]] = FLOAT8_TILE_DIMS if is_float8 else TILE_DIMS
    if is_wide(problem):
        sizes = [WIDE_BACKWARD_DIMS] if backward else WIDE_TILE_DIMS
    elif not is_float8 and (problem.key_dtype.itemsize == 1 or _reads_cache(problem) or problem.batch_invariant):
        sizes = CACHE_TILE_DIMS  # invariance needs the same tile for every form
    dims = next(dims for dims in sizes if problem.dim <= dims[0] and problem.dim_v <= dims[1])
    work = Work(problem.out_dtype, *dims, problem.softcap > 0, problem.alibi, has_max_logit, is_float8=is_float8)
    work = work._replace(has_dropout=problem.dropout_p > 0, has_grid=bool(problem.neighborhood))
    if (mods := problem.mods) is not None:
        work = work._replace(
            has_lists=mods.mask is not None,
            mods=mods if backward else mods_of(mods.tape, mods.score_dtype, frozenset(), mods.omits_band),
        )
    if (mask := problem.mask) is None:
        return work
    # A float mask that differs between heads is a bias, which seldom hides a whole block.
    has_lists = work.has_lists or mask.dtype == torch.bool or mask.shape[1] == 1
    return work._replace(
        mask="KEY_MASK" if mask.shape[2] == 1 else "FULL_MASK", mask_dtype=mask.dtype, has_lists=has_lists
    )


def forward_tilings(work: Work) -> tuple[QueryTiling, ...]:
    """Those that a call chooses from."""
    if work.is_wide:
        return (_WIDE_FORWARD[work.dim, work.dim_v],)
    return *_narrow_forward_tilings(work), *_decode_tilings(work)


def _decode_tilings(work: Work) -> list[DecodeTiling]:
    has_other_options = work.is_invariant or work.is_float8 or work.has_max_logit or work.mods or work.mask != "NO_MASK"
    if has_other_options or work.has_dropout or work.has_grid or work.dim > 128:
        return []
    return [next(tiling for tiling in map(DecodeTiling, (256, 128)) if tiling.shared_bytes(work) <= SHARED_BYTES)]


def _narrow_forward_tilings(work: Work) -> tuple[ForwardTiling, ...]:
    dims = work.dim, work.dim_v
    tilings = (_FLOAT8_FORWARD if work.is_float8 else _FORWARD)[dims]
    if work.is_invariant and work.mask == "KEY_MASK":  # as one query's row of a full mask is
        return (_narrow_forward_tilings(work._replace(mask="FULL_MASK"))[0]._replace(mask_stages=0),)
    if work.widens:
        return (_widening_tiling(work),)
    if work.mask == "FULL_MASK" and work.mask_dtype.itemsize == 2 and _has_room_for_four(work):
        return (ForwardTiling(4, 64, 2, 3, mask_stages=3),)
    if work.has_grid:
        return _masked_forward_tiling(work), *([_SECOND_FORWARD[128, 128]] if work.dim <= 128 else [])
    if work.mods or (work.has_lists and not work.modifies_scores):
        return (_masked_forward_tiling(work),)
    if not work.modifies_scores:
        has_second = dims in _SECOND_FORWARD and not work.is_float8
        deeper = tilings[0]._replace(stages=3)  # for gathers, which are slower
        first = deeper if has_second and work.gathers and deeper.shared_bytes(work) <= SHARED_BYTES else tilings[0]
        plain = (first, _SECOND_FORWARD[dims]) if has_second else (first,)
        if work.is_invariant:
            return _INVARIANT_FORWARD if dims == (128, 128) else plain[-1:]
        is_simple = not (work.is_float8 or work.balances or work.gathers or work.has_dropout)
        return (first, LONG_LOOP_FORWARD) if dims == (64, 64) and is_simple else plain
    if work.mask == "FULL_MASK":
        tilings = [tiling._replace(mask_stages=2) for tiling in tilings[1:]]
    elif tilings[0].consumers > 2:  # biases need the registers
        tilings = tilings[1:]
    return (next(tiling for tiling in tilings if tiling.shared_bytes(work) <= SHARED_BYTES),)


def _has_room_for_four(work: Work) -> bool:
    """Whether four warpgroups have the registers for its bias."""
    has_more = work.has_softcap or work.has_alibi or work.has_dropout or (work.mods and work.mods.score)
    return work.dim <= 64 and not (has_more or work.is_float8 or work.is_invariant or work.balances or work.gathers)


def _widening_tiling(work: Work) -> ForwardTiling:
    """A wide block counts for most. The room that is left goes to blocks in flight."""
    shapes = [(128, 2, 3), (128, 1, 2), (64, 2, 3), (64, 1, 3), (32, 1, 2)]
    tilings = (
        ForwardTiling(2, block_kv, tile_stages, 2, 2 * (work.mask == "FULL_MASK"), stored_stages)
        for block_kv, tile_stages, fewest in shapes
        for stored_stages in range(6, fewest - 1, -1)
    )
    return next(tiling for tiling in tilings if tiling.shared_bytes(work) <= SHARED_BYTES)


def _masked_forward_tiling(work: Work) -> ForwardTiling:
    """Its blocks are 64 or 128 keys wide, as those of a mask tend to be."""
    table_columns = _table_columns(work.mods)
    block_kv = 64 if table_columns % 128 or work.dim_v > 128 or work.is_float8 else 128
    shapes = [
        (2, block_kv, 2, 4),
        (2, block_kv, 3, 2),
        (2, block_kv, 2, 2),
        (2, block_kv, 1, 2),
        (2, 64, 1, 2),
        (2, 32, 1, 2),
    ]
    if work.dim <= 128 and not table_columns:
        shapes = [(3, 64, 2, 4), (3, 64, 2, 3), (3, 64, 2, 2), *shapes]
    tilings = (ForwardTiling(*shape, mask_stages=2 * (work.mask == "FULL_MASK")) for shape in shapes)
    return next(tiling for tiling in tilings if tiling.shared_bytes(work) <= SHARED_BYTES)


def _table_columns(mods: Mods | None) -> int:
    """The keys in a block, if the mask looks blocks up in a table. Neighbouring blocks then have little in common."""
    loads = in_order([mods.mask.graph]) if mods and mods.mask and mods.mask.graph else []
    for each in in_order(x for x in loads if x.operation == "load" and x.inputs >= {"q", "kv"}):
        if each.operation == "truncate_divide" and each.inputs == {"kv"} and each.operands[1].operation == "constant":
            return each.operands[1].value
    return 0


def backward_tilings(work: Work) -> tuple[Launches, ...]:
    """Those that a call chooses from; none if nothing fits in shared memory."""
    dims = work.dim, work.dim_v
    best = _for_options(_BACKWARD[dims], work)
    if work.has_grid:
        best = best._replace(writes_dq=False, has_staging=False)
    elif dims in _SECOND_BACKWARD and not (work.modifies_scores or work.has_lists):
        return (best,), (_for_options(_SECOND_BACKWARD[dims], work),)
    if sum(dims) > 256 and (work.modifies_scores or work.has_dropout or work.has_grid):  # which need the registers
        best = best._replace(computes_dv=False)
    launches = [best]
    if not best.computes_dv:
        launches.append(
            best._replace(computes_dk=False, computes_dv=True, writes_dq=False, has_staging=False, stages=2)
        )
    fitted = tuple(tiling for wanted in launches if (tiling := _fit_backward(wanted, work)))
    return (fitted,) if len(fitted) == len(launches) else ()


def _for_options(tiling: BackwardTiling, work: Work) -> BackwardTiling:
    if work.mods and work.mods.score:  # which needs the registers
        tiling = tiling._replace(holds_operands=False)
    has_room = work.dim <= 128 or not (work.has_grid or work.mask == "FULL_MASK")
    # These act on a product before the statistics are subtracted.
    is_plain = not (work.modifies_scores or work.has_dropout)
    return tiling._replace(folds_statistics=tiling.folds_statistics and is_plain and has_room)


def _fit_backward(best: BackwardTiling, work: Work) -> BackwardTiling | None:
    if work.mask != "FULL_MASK":
        return best
    smaller = (
        best._replace(tile_stages=tile_stages, stages=stages, mask_stages=mask_stages, has_staging=has_staging)
        for tile_stages, stages, mask_stages in ((best.tile_stages, 3, 3), (1, 2, 2), (1, 2, 1), (1, 1, 2), (1, 1, 1))
        for has_staging in (best.has_staging, False)
    )
    return next((tiling for tiling in smaller if tiling.shared_bytes(work) <= SHARED_BYTES), None)


def _matrix_bytes(rows: int, columns: int, itemsize: int = 2) -> int:
    return rows * round_up(columns * itemsize, 128)


def _mask_bytes(tiling: ForwardTiling | BackwardTiling, work: Work) -> int:
    return tiling.mask_stages * _matrix_bytes(tiling.block_q, tiling.block_kv, work.mask_dtype.itemsize)
