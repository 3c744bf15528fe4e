"""What csrc/params.cuh is told: a variant's switches, and the Params of a launch, packed section by section."""

import functools
import math
import struct

import torch
from torch import Tensor

from unattn.kernels.hopper.schedule import MOST_CUTS, Schedule
from unattn.kernels.hopper.variants import MASK_ELEMENTS, BackwardTiling, Tiling, Work
from unattn.problem import UNBOUNDED, Inputs, Problem, Side
from unattn.rounding import ceil_div, round_up

LONGEST = 2**29  # no sequence may be this long, so that sums of three positions fit in an int
QUEUES = 256
QUEUE_BYTES = 4 * (2 + MOST_CUTS)
NO_MAP = bytes(128)
MAP_STEPS = struct.Struct("2i 56x")  # what a TokenMap adds to a map
NO_TOKEN_MAP = NO_MAP + bytes(MAP_STEPS.size)
SEQUENCES = struct.Struct("2Q2i 2Q2i 3Q 3q")  # from q to mask_strides
RESULTS = struct.Struct("7Q")  # from out to masses
DESCALES = struct.Struct("Q2q" * 3)
GRADIENTS = struct.Struct("Q 3q 8Q")  # from grad_out_data to grad_sinks
_SCALARS = struct.Struct("18i 4f")
_QUEUE = struct.Struct("12s" * 10 + "7I")  # from group on
_DIVISOR = struct.Struct("3I")
_SECTIONS = (SEQUENCES, RESULTS, DESCALES, GRADIENTS, _SCALARS, _QUEUE)
_USED_BYTES = 4 * len(NO_TOKEN_MAP) + len(NO_MAP) + sum(section.size for section in _SECTIONS)
NO_DESCALES = bytes(DESCALES.size)
PARAMS_BYTES = round_up(_USED_BYTES, 64)


def source_and_switches(work: Work, tiling: Tiling) -> tuple[str, dict[str, int | str]]:
    is_backward = isinstance(tiling, BackwardTiling)
    values = work._asdict() | tiling._asdict() | {"block_q": tiling.block_q, "is_backward": is_backward}
    values["is_bfloat16"] = values.pop("dtype") == torch.bfloat16
    values["mask_element"] = MASK_ELEMENTS[work.mask_dtype]
    del values["mask_dtype"]
    values["consumer_registers"] = tiling.consumer_registers(work)
    values |= {
        "params_bytes": PARAMS_BYTES,
        "queues": QUEUES,
        "most_cuts": MOST_CUTS,
        "shared_bytes": tiling.shared_bytes(work),
    }
    switches = {name.upper(): value if isinstance(value, str) else int(value) for name, value in values.items()}
    return "backward.cu" if is_backward else "forward.cu", switches


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def pack_sequences(problem: Problem, inputs: Inputs | None = None) -> bytes:
    """Without `inputs`, for a call with dense sides, no mask and no ALiBi. Slopes must be contiguous."""
    q, kv = problem.q, problem.kv
    if inputs is None:
        return SEQUENCES.pack(0, 0, q.tokens, q.tokens, 0, 0, kv.tokens, kv.tokens, 0, 0, 0, 0, 0, 0)
    mask, table = inputs.mask, inputs.page_table
    q_limit, kv_limit = q.tokens, kv.tokens if table is None else min(kv.tokens * table.shape[1], LONGEST - 1)
    mask_strides = (0, 0, 0)
    if mask is not None:
        steps = [0 if size == 1 else stride for size, stride in zip(mask.shape, mask.stride(), strict=True)]
        is_full = mask.shape[2] > 1
        mask_strides = (min(steps[0], 1), min(steps[1], 1), 1) if is_full else (steps[0], steps[1], steps[3])
        if not is_full and steps[3]:
            kv_limit = min(kv_limit, mask.shape[3])
    return SEQUENCES.pack(
        address(inputs.q_offsets), address(inputs.q_lens), q.tokens, q_limit,
        address(inputs.kv_offsets), address(inputs.kv_lens), kv.tokens, kv_limit,
        address(table), address(inputs.alibi), address(mask), *mask_strides,
    )  # fmt: skip


def pack_descales(inputs: Inputs) -> bytes:
    descales = (inputs.q_descale, inputs.k_descale, inputs.v_descale)
    return DESCALES.pack(
        *(field for x in descales for field in ((0, 0, 0) if x is None else (x.data_ptr(), *x.stride())))
    )


def pack_scalars(
    problem: Problem, schedule: Schedule, own: Side, table_width: int = 0, box_tokens: int = 0, slots: int = 0
) -> bytes:
    unit = problem.softcap or problem.scale
    has_bias = problem.alibi or problem.mask is not None
    exponent_scale = math.log2(math.e) * (1 if has_bias else unit)
    left, right = (LONGEST if reach == UNBOUNDED else reach for reach in (problem.left, problem.right))
    scalars = _SCALARS.pack(
        problem.sequences, problem.q.batch, problem.heads, problem.heads_kv, problem.dim, problem.dim_v,
        left, right, problem.bottom_right,
        schedule.pack, ceil_div(2**16, schedule.pack), schedule.pack_outermost, schedule.staggers,
        schedule.dq_order, slots, problem.kv.batch, table_width, box_tokens,
        problem.scale, unit, problem.scale / unit, exponent_scale,
    )  # fmt: skip
    return scalars + _pack_queue(problem, schedule, own) + bytes(PARAMS_BYTES - _USED_BYTES)


def _pack_queue(problem: Problem, schedule: Schedule, own: Side) -> bytes:
    """`own` is the side that is cut into tiles. The order is that of `order_of` in csrc/order.cuh."""
    packs, section, cuts = problem.heads // schedule.pack, schedule.interleaved, schedule.cuts
    units, ranks = packs * own.batch, ceil_div(own.tokens, schedule.tile_tokens) * schedule.splits
    least_final = min(units, max(schedule.final_tiles // ranks + 1, section))
    earlier, tiles = (units - least_final) // section * section, units * ranks
    divisors = (
        problem.heads // problem.heads_kv, schedule.tile_tokens, schedule.splits, schedule.sum_heads, cuts,
        ranks, own.batch if problem.shares_bias else packs, section, section * ranks, units - earlier,
    )  # fmt: skip
    first_cut = cuts and (tiles // cuts - 1) * cuts
    return _QUEUE.pack(
        *map(pack_divisor, divisors), earlier, earlier * ranks,
        tiles, first_cut, packs, schedule.final_tiles, problem.shares_bias,
    )  # fmt: skip


@functools.lru_cache(maxsize=1024)
def pack_divisor(value: int) -> bytes:
    shift = (value - 1).bit_length()
    return _DIVISOR.pack(value, value and ceil_div(2**31 << shift, value), shift)
