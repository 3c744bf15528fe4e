"""What a kernel is compiled for. Lengths, counts, sequence forms, the band and sinks are all run-time values."""

import dataclasses
import functools
from typing import Literal

import torch

from unattn.architectures import HOPPER
from unattn.device import Device
from unattn.kernels.triton.functions import Functions, functions_of
from unattn.problem import FLOAT8, Problem
from unattn.rounding import next_power_of_two

VECTOR_BYTES = 16
SMALLEST_TILE = 16  # of tl.dot, and the query rows of the decode kernel
MANY_SEQUENCES = 64
_WIDEST_SPLIT = 256
_LARGEST_SHORT_TILE, _LONGEST_SHORT_ROW_BYTES = 64, 256
_SHORT_FEATURES = frozenset(
    {"causal", "window", "top_left", "bottom_right", "gqa", "dim_v", "nonpositive_scale", "softcap", "alibi"}
    | {"mask", "mask_grad", "dropout", "lse_grad", "deterministic"}
)
_SMALLEST_DEFERRED_SCALE = 1e-30

# "keys" is one row for all heads and queries; "aligned" has rows that can be read in whole vectors.
MaskLayout = Literal["none", "keys", "aligned", "strided"]


@dataclasses.dataclass(frozen=True)
class Variant:
    query_dtype: torch.dtype  # these three as the kernel reads them: uint8 is e4m3 that it must decode itself
    key_dtype: torch.dtype
    value_dtype: torch.dtype
    out_dtype: torch.dtype
    dim: int
    dim_v: int
    page_size: int  # 0 unless paged
    mask: MaskLayout
    mask_dtype: torch.dtype  # uint8 stands for bool
    additive_mask: bool
    softcap: bool
    hardware_tanh: bool
    alibi: bool
    dropout: bool
    fp8: bool
    defers_scale: bool  # scores stay bare dot products, and the scale joins the exponent's factor
    neighborhood: bool
    functions: Functions | None
    score_mod: bool
    mask_mod: bool
    capture_grad: bool
    searches_mask: bool  # the finder reads the mask, which is any but a bias for each head
    batch_invariant: bool
    higher: bool  # for the tangent and second-order passes
    listed_heads: int  # with key_indices, the rows that a tile needs for a token's heads; else 0
    splits_float32: bool  # into terms that the tensor cores can multiply
    short_tile: tuple[int, int] | None  # the queries and keys of a tile that holds a whole sequence
    holds_mask: bool  # ... and whether all such sequences have one mask
    mask_grad: bool  # those kernels write the mask's gradient; the higher passes may be given its tangent

    @property
    def skips_tiles(self) -> bool:
        return (self.mask_mod or self.searches_mask) and not self.listed_heads

    @property
    def trims_keys(self) -> bool:
        """Whether only a bool mask over the keys hides any, so that a kernel with no lists can find its own edges."""
        return self.mask == "keys" and not self.additive_mask and not self.mask_mod


@functools.lru_cache(maxsize=256)
def variant_of(
    problem: Problem, device: Device, mask_is_aligned: bool, backward: bool, higher: bool = False
) -> Variant:
    mask, softcap, fp8 = problem.mask, problem.softcap > 0, problem.key_dtype in FLOAT8
    is_listed = problem.key_indices is not None
    layout: MaskLayout = "none"
    if mask is not None:
        layout = "keys" if mask.shape[1:3] == (1, 1) else "aligned" if mask_is_aligned and not is_listed else "strided"
    mask_dtype = torch.uint8 if mask is None or mask.dtype == torch.bool else mask.dtype
    additive_mask = mask_dtype != torch.uint8
    is_nvidia = device.vendor == "nvidia"
    hardware_tanh = is_nvidia and problem.out_dtype != torch.float32
    functions = (
        functions_of(problem.mods, backward, is_nvidia, hardware_tanh, higher, is_listed) if problem.mods else None
    )
    score_mod = functions is not None and functions.modify is not None
    splits = splits_float32(problem, device, higher)
    changes_scores = softcap or problem.alibi or additive_mask or fp8 or score_mod
    short_tile = short_tile_of(problem) if not higher and (device.arch in HOPPER or not device.vendor) else None
    return Variant(
        _as_read(problem.dtype, device),
        _as_read(problem.key_dtype, device),
        _as_read(problem.value_dtype, device),
        problem.out_dtype,
        problem.dim,
        problem.dim_v,
        problem.kv.tokens if problem.kv.form == "paged" else 0,
        layout,
        mask_dtype,
        additive_mask,
        softcap,
        softcap and hardware_tanh,
        problem.alibi,
        problem.dropout_p > 0,
        fp8,
        problem.scale > _SMALLEST_DEFERRED_SCALE and not changes_scores and not splits,  # whose errors would show it
        bool(problem.neighborhood),
        functions,
        score_mod,
        functions is not None and functions.is_visible is not None,
        functions is not None and functions.add_gradients is not None,
        mask is not None and (not additive_mask or mask.shape[1] == 1),
        problem.batch_invariant and not backward,
        higher,
        min(max(next_power_of_two(problem.heads // problem.heads_kv), 16), 128) if is_listed else 0,
        splits,
        short_tile,
        short_tile is not None and mask is not None and mask.shape[0] == 1,
        problem.mask_grad and (higher or (backward and short_tile is not None)),
    )


def splits_float32(problem: Problem, device: Device, higher: bool = False) -> bool:
    """Only Hopper has been measured. The terms of wider heads do not fit its shared memory."""
    fits = max(problem.dim, problem.dim_v) * (1 + higher) <= _WIDEST_SPLIT
    has_own_tiles = problem.batch_invariant or bool(problem.neighborhood or problem.key_indices)
    return problem.dtype == torch.float32 and device.arch in HOPPER and fits and not has_own_tiles


def short_tile_of(problem: Problem) -> tuple[int, int] | None:
    """The rows and keys of a tile, for a call of many dense sequences that each fit one. Decoding is no such call."""
    queries, keys = next_power_of_two(problem.q.longest), next_power_of_two(problem.kv.longest)
    if problem.sequences < MANY_SEQUENCES or keys > 2 * queries or queries == 1:
        return None
    rows = next_power_of_two(queries * problem.heads // problem.heads_kv)
    row_bytes = max(problem.dim, problem.dim_v) * problem.dtype.itemsize
    fits = max(rows, keys) <= _LARGEST_SHORT_TILE and row_bytes <= _LONGEST_SHORT_ROW_BYTES
    is_taken = fits and problem.features <= _SHORT_FEATURES
    return (max(rows, SMALLEST_TILE), max(keys, SMALLEST_TILE)) if is_taken else None


def _as_read(dtype: torch.dtype, device: Device) -> torch.dtype:
    converts_e4m3 = device.capability >= 89 or device.arch == "gfx950"
    return torch.uint8 if dtype == torch.float8_e4m3fn and not converts_e4m3 else dtype
