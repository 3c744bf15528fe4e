"""What the Hopper kernels are told: a variant's switches, and the Params of a launch."""

import array
import ctypes
import functools
import math
from typing import Any

import torch

from unattn.kernels.boxes import AXES, boxes_on_a_line
from unattn.kernels.cuda.mods import header_for
from unattn.kernels.cuda.sm90.grid import GridCut
from unattn.kernels.cuda.sm90.schedule import INVARIANT_SPLIT_KEYS, MOST_SPLITS, MOST_STREAM_K_TILES, Schedule
from unattn.kernels.cuda.sm90.variants import MASK_ELEMENTS, Tiling, WideTiling, Work, holds_keys, kernel_of
from unattn.kernels.cuda.source import Source, Words, header_of, struct
from unattn.kernels.dropout import DROPOUT_BITS, dropout_rate
from unattn.mods.lower import MOST_AXES
from unattn.problem import UNBOUNDED, Problem, Side
from unattn.rounding import ceil_div, round_up

LONGEST = 2**29  # no sequence may be this long, so that sums of three positions fit in an int
QUEUES = 256
MOST_SORTED_TILES = 2**15
QUEUE_BYTES = 4 * (2 + MOST_STREAM_K_TILES)

TensorMap = struct("TensorMap", ("u64", "address"), ("u64", "layout", 15), is_in_csrc=True)
Divisor = struct("Divisor", ("int", "value"), ("u32", "multiplier"), ("u32", "shift"), is_in_csrc=True)
_Order = struct(
    "Order<Divisor>",
    *[(Divisor, name) for name in ("section_units", "section_tiles", "final_units")],
    *[("u32", name) for name in ("earlier_units", "earlier_tiles")],
    is_in_csrc=True,
)
# A map of [batch, tokens, heads, dim] that can be clipped at any token; see clipped_corner in csrc/.
TokenMap = struct(
    "TokenMap",
    (TensorMap, "map"),
    ("int", "row_step"),  # along its sliding axis
    ("int", "token_step"),
    ("u64", "slide_bytes"),  # the stride of that axis
    ("u64", "head_bytes"),
    ("int", "head_step"),  # in a map of a grid, whose sliding axis stands for the batch and the heads
    ("int", "padding", 9),
)
_Side = struct(
    "Side",
    ("const int*", "offsets"),  # null unless packed
    ("const int*", "lens"),  # null if each sequence fills its place
    ("int", "tokens"),  # in a batch row, or in a page
    ("int", "limit"),  # no length is taken to be above this
)
_PerHead = struct("PerHead", ("const float*", "data"), ("i64", "sequence_stride"), ("i64", "head_stride"))

# See csrc/common/block_list.cuh. The pointers are null in a call that has no lists.
Lists = struct(
    "Lists",
    ("Entry*", "entries"),  # [units, tiles, blocks]
    ("ListHead*", "heads"),  # [units, tiles]
    ("int*", "order"),  # [units, tiles], longest first; or null
    ("u32*", "final_tiles"),  # in place of that in Params, if there is an order
    ("u8*", "listings"),  # [units, blocks, tiles]
    ("i64", "mask_strides", 3),  # of a full mask, in bytes: sequence, head, query
    *[("int", name) for name in ("sequences", "packs")],  # the units; either is 1 if the mask is the same along it
    *[("int", name) for name in ("tiles", "blocks", "tiles_at_once", "processors")],
)
# See csrc/common/balance.cuh. The pointers are null in a call that the host has scheduled.
Balance = struct(
    "Balance",
    ("Piece*", "pieces"),
    ("Merge*", "merges"),  # with room for every token
    ("BalanceCounts*", "counts"),
    *[("u32", name) for name in ("most_pieces", "most_partials")],
    ("int", "processors"),
    ("int", "prefix"),  # keys that are in the same pages for every sequence
)
_Dropout = struct(
    "DropoutRate",
    ("const u64*", "seed"),
    ("u32", "drop_below"),  # out of 2^32
    ("float", "keep_scale"),
)
# See csrc/sm90/backward/mask_gradient.cuh.
MaskGradient = struct(
    "MaskGradient",
    ("float*", "sums"),  # null if each entry is stored
    ("MaskElement*", "entries"),
    *[("i64", name) for name in ("sequence_stride", "head_stride")],
    *[("int", name) for name in ("queries", "keys")],
)
_Cut = struct("Cut", (Divisor, "side"), (Divisor, "boxes"))  # of a line
# See csrc/common/grid.cuh. A step is from one to the next along this axis.
_GridAxis = struct(
    "GridAxis",
    *[("int", name) for name in ("length", "window", "lag", "is_causal")],
    *[(Divisor, name) for name in ("stride", "dilation")],
    *[(_Cut, name) for name in ("tile", "block")],
    *[(Divisor, name) for name in ("alike", "unlike")],  # tiles that share their windows, and such groups of tiles
    *[(Divisor, name) for name in ("alike_step", "unlike_step")],  # in the queue
    ("int", "token_step"),  # in the flattened grid
    ("int", "number_step"),  # among all blocks
    ("int", "column_shift"),  # the logarithm of the step among a block's columns
    ("u32", "repeats"),  # a bit for each of a thread's columns at which the axis begins anew
)
Capture = struct(
    "Capture",
    ("u8*", "data"),
    ("i64", "strides", MOST_AXES - 1),  # in bytes
    ("u32", "last_stride"),
    ("int", "lasts", MOST_AXES),  # the last index along each axis
)

_FIELDS = (
    *[(TokenMap, name) for name in ("query", "key", "value", "grad_out")],
    (TensorMap, "mask"),  # a full one
    (_Side, "q"),
    (_Side, "kv"),
    ("const int*", "page_table"),
    ("const MaskElement*", "key_mask"),
    ("i64", "mask_strides", 3),  # sequence, head, key; for a full mask, 1, or 0 if the axis is broadcast
    *[(_PerHead, name) for name in ("slopes", "sinks", "query_descale", "key_descale", "value_descale")],
    ("Element*", "out"),  # contiguous, like every result
    ("float*", "lse"),  # may be null in the forward pass
    ("Queue*", "queue"),  # null if the blocks take the tiles in turn
    ("float*", "max_logit"),
    ("float*", "partial_out"),  # [splits, batch, tokens, heads, dim], with split-KV
    ("SoftmaxState*", "softmax_states"),  # of those rows; or [stream_k_tiles, BLOCK_Q], of the first parts
    ("const Element*", "grad_out_data"),
    ("i64", "grad_out_strides", 3),
    ("const float*", "grad_lse"),
    ("float*", "statistics"),  # a Statistics for each slot
    ("float*", "dq_sums"),  # 16 x DIM for each group
    ("DqSemaphore*", "dq_semaphores"),  # one for each slot
    ("Element*", "dq"),
    ("void*", "dk"),  # float sums if several tiles share keys
    ("void*", "dv"),
    ("float4*", "key_sums"),  # those of dk, then those of dv; or null
    ("i64", "key_rows"),  # in each
    ("float*", "grad_sinks"),  # [heads, parts], to be summed
    *[("int", name) for name in ("sequences", "batch", "heads", "heads_kv", "dim", "dim_v")],
    *[("int", name) for name in ("left", "right")],  # of the band; an unbounded side is longer than any sequence
    ("int", "bottom_right"),
    ("int", "pack"),  # query heads in one tile
    ("int", "pack_reciprocal"),  # 2^16 / pack, rounded up
    ("int", "pack_outermost"),  # in the mainloop of a backward tile
    ("int", "staggers"),  # each backward tile of a head begins its mainloop at another block
    ("int", "dq_order"),
    ("int", "slots"),  # see first_slot in csrc/
    ("int", "sum_groups"),  # see first_sum_group
    ("int", "pages"),  # in the cache
    ("int", "table_width"),  # pages for each sequence
    ("int", "box_tokens"),  # keys in one copy from a page
    ("float", "scale"),
    ("float", "unit"),  # a score is this times the dot product, or times its tanh: the scale, or the softcap
    ("float", "scale_over_cap"),
    ("float", "exponent_scale"),  # log2(e), times `unit` unless there is a bias
    (Divisor, "group"),  # query heads for each KV head
    (Divisor, "tile_tokens"),  # queries of a forward tile, keys of a backward one
    (Divisor, "splits"),  # tiles that share the other side's tokens
    (Divisor, "sum_heads"),  # if not 0, dq_sums has room for this many heads of a sequence, and is reused
    (Divisor, "stream_k_tiles"),
    (Divisor, "block_heads"),  # KV heads in a thread block of the decode kernel, a power of two
    (Divisor, "team_blocks"),  # the thread blocks that hold all the heads
    ("int", "team_sequences"),  # if not 0, each team takes this many whole sequences of equal length
    (Divisor, "ranks"),  # tiles for each pack of heads, in a batch row
    (Divisor, "inner"),  # packs in a sequence; or sequences, if heads are outermost
    (_Order, "order"),  # of a batch of rows
    *[("u32", name) for name in ("tiles", "first_stream_k")],  # likewise
    ("u32", "packs"),
    ("u32", "final_tiles"),  # about this many are in the final section of a packed sequence
    ("int", "heads_outermost"),  # in the queue, so that sequences share a bias while it is in L2
    (Lists, "lists"),
    ("u32*", "dq_sharers"),  # for each slot, how many tiles list it
    (Balance, "balance"),
    ("float4*", "carries"),  # for each consumer warp, the splits that it has folded so far
    (Divisor, "page_tokens"),
    ("const int*", "key_indices"),
    *[("int", name) for name in ("index_heads", "index_count")],  # its last two axes
    (_Dropout, "dropout"),
    (MaskGradient, "grad_mask"),
)


@functools.cache
def params_with(captures: int, has_grid: bool = False) -> Any:
    """The tensors of a score or mask function and the grid come last, so that other calls do not have to copy them."""
    last = [(Capture, "captures", captures), (_GridAxis, "grid", AXES * has_grid)]
    return struct("Params", *_FIELDS, *(field for field in last if field[2]))


Params = params_with(0)


def count_captures(work: Work) -> int:
    """With the gradients that follow them."""
    return len(work.mods.capture_axes) + len(work.mods.differentiated) if work.mods else 0


def words_of(value: Any, size: int = 0) -> Words:
    """A struct's memory as words of 8 bytes, which are copied and set far faster than its fields."""
    return array.array("Q", bytes(value).ljust(size, b"\0"))


def word_of(field: str) -> int:
    return getattr(Params, field).offset // 8


def token_map_words(field: str) -> slice:
    return slice(word_of(field), word_of(field) + ctypes.sizeof(TokenMap) // 8)


Q_SIZES, KV_SIZES = (word_of(side) + _Side.tokens.offset // 8 for side in ("q", "kv"))  # tokens, then limit
# Where each tensor of Inputs has its address. A mask goes to both of its places.
ADDRESS_WORDS = {
    "query": [word_of("query")],
    "key": [word_of("key")],
    "value": [word_of("value")],
    "mask": [word_of("mask"), word_of("key_mask")],
    "sinks": [word_of("sinks")],
    "alibi": [word_of("slopes")],
    "q_offsets": [word_of("q") + _Side.offsets.offset // 8],
    "q_lens": [word_of("q") + _Side.lens.offset // 8],
    "kv_offsets": [word_of("kv") + _Side.offsets.offset // 8],
    "kv_lens": [word_of("kv") + _Side.lens.offset // 8],
    "page_table": [word_of("page_table")],
    "key_indices": [word_of("key_indices")],
    "q_descale": [word_of("query_descale")],
    "k_descale": [word_of("key_descale")],
    "v_descale": [word_of("value_descale")],
    "seed": [word_of("dropout")],
}


def source_of(work: Work, tiling: Tiling) -> Source:
    is_backward, result = holds_keys(tiling), tiling.result if isinstance(tiling, WideTiling) else None
    values = work._asdict() | tiling._asdict() | {"block_q": tiling.block_q, "is_backward": is_backward}
    values["is_bfloat16"] = values.pop("dtype") == torch.bfloat16
    values["mask_element"] = MASK_ELEMENTS[work.mask_dtype]
    del values["mask_dtype"], values["mods"]
    values |= {
        "consumer_registers": tiling.consumer_registers(work),
        "has_score_mod": bool(work.mods and work.mods.score),
        "has_mask_mod": bool(work.mods and work.mods.mask),
        "captures": count_captures(work),
        "queues": QUEUES,
        "most_sorted_tiles": MOST_SORTED_TILES,
        "most_splits": MOST_SPLITS,
        "invariant_split_keys": INVARIANT_SPLIT_KEYS,
        "widens": work.widens,
        "stored_stages": getattr(tiling, "stored_stages", 0),
        "output_groups": getattr(tiling, "output_groups", 0),
        "most_stream_k_tiles": MOST_STREAM_K_TILES,
        "shared_bytes": tiling.shared_bytes(work),
    }
    switches = tuple((name.upper(), value if isinstance(value, str) else int(value)) for name, value in values.items())
    name = f"sm90/{kernel_of(tiling)}/kernel.cu"
    params = header_of(params_with(count_captures(work), work.has_grid))
    mods = header_for(work.mods, is_backward or result == "DQ")
    headers = (("generated/params.cuh", params), ("generated/mods.cuh", mods))
    return Source(name, "sm_90a", switches, headers, fuses_multiply_add=not work.is_invariant)


def scheduled_params(problem: Problem, work: Work, schedule: Schedule, own: Side) -> Words:
    """Params, with all that holds for every call with this schedule. Tiles are cut from `own`."""
    unit = problem.softcap or problem.scale
    p = params_with(count_captures(work), work.has_grid)(
        batch=problem.q.batch, heads=problem.heads, heads_kv=problem.heads_kv, dim=problem.dim, dim_v=problem.dim_v,
        left=LONGEST if problem.left == UNBOUNDED else problem.left,
        right=LONGEST if problem.right == UNBOUNDED else problem.right,
        bottom_right=problem.bottom_right,
        scale=problem.scale, unit=unit, scale_over_cap=problem.scale / unit,
        exponent_scale=math.log2(math.e) * (1 if work.has_bias else unit),
        pack=schedule.pack, pack_reciprocal=ceil_div(2**16, schedule.pack), pack_outermost=schedule.pack_outermost,
        staggers=schedule.staggers, dq_order=schedule.dq_order, final_tiles=schedule.final_tiles,
        group=divisor(problem.heads // problem.heads_kv), tile_tokens=divisor(schedule.tile_tokens),
        splits=divisor(schedule.splits), sum_heads=divisor(schedule.sum_heads),
        stream_k_tiles=divisor(schedule.stream_k_tiles), heads_outermost=problem.shares_bias,
        block_heads=divisor(schedule.block_heads), team_blocks=divisor(schedule.team_blocks(problem)),
        team_sequences=schedule.team_sequences,
    )  # fmt: skip
    p.index_heads, p.index_count = problem.key_indices or (0, 0)
    if work.has_dropout:
        drop_below, p.dropout.keep_scale = dropout_rate(problem.dropout_p)
        p.dropout.drop_below = min(drop_below << 32 - DROPOUT_BITS, 2**32 - 1)
    if schedule.grid:
        _set_grid(p, schedule.grid)
    _set_order(p, problem, schedule, own)
    return words_of(p, round_up(ctypes.sizeof(p), 64) + 8)  # as the kernel copies it, and a word for the launch


def _set_grid(p: Any, grid: GridCut) -> None:
    axes, tile, block = grid.tile.axes[::-1], grid.tile.sides[::-1], grid.block.sides[::-1]
    alike, unlike, blocks = [], [], []
    for axis, tile_side, block_side in zip(axes, tile, block, strict=True):
        tiles = boxes_on_a_line(axis, tile_side)
        alike.append(math.gcd(tiles, axis.stride // tile_side) if axis.stride % tile_side == 0 else 1)
        unlike.append(tiles * axis.dilation // alike[-1])
        blocks.append(boxes_on_a_line(axis, block_side) * axis.dilation)
    for at, axis in enumerate(axes):
        order = alike[at], unlike[at], math.prod(alike[:at]), math.prod(alike + unlike[:at])
        period = math.prod(block[: at + 1])
        own_period = max(period // 4, min(period, 2))  # a thread has two of every eight columns
        p.grid[at] = _GridAxis(
            axis.length, axis.window, axis.lag, axis.causal, divisor(axis.stride), divisor(axis.dilation),
            *(_Cut(divisor(side), divisor(boxes_on_a_line(axis, side))) for side in (tile[at], block[at])),
            *map(divisor, order), math.prod(each.length for each in axes[:at]), math.prod(blocks[:at]),
            math.prod(block[:at]).bit_length() - 1, sum(1 << bit for bit in range(0, 32, own_period)),
        )  # fmt: skip


def _set_order(p: Any, problem: Problem, schedule: Schedule, own: Side) -> None:
    """As `order_of` in csrc/common/tile_order.cuh."""
    packs, section, wave = problem.heads // schedule.pack, schedule.interleaved, schedule.stream_k_tiles
    units, ranks = packs * own.batch, schedule.tiles_in_a_row(own) * schedule.splits
    least_final = min(units, max(schedule.final_tiles // ranks + 1, section))
    earlier, tiles = (units - least_final) // section * section, units * ranks
    p.packs, p.ranks, p.inner = packs, divisor(ranks), divisor(own.batch if problem.shares_bias else packs)
    p.order = _Order(divisor(section), divisor(section * ranks), divisor(units - earlier), earlier, earlier * ranks)
    p.tiles, p.first_stream_k = tiles, wave and (tiles // wave - 1) * wave


@functools.lru_cache(maxsize=1024)
def divisor(value: int) -> Any:
    shift = (value - 1).bit_length()
    return Divisor(value, value and ceil_div(2**31 << shift, value), shift)
