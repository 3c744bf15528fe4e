"""Tile sizes by architecture, kernel and head dim. Nothing is timed at run time."""

import dataclasses
from collections.abc import Iterator

import torch

from unattn.architectures import architecture_of
from unattn.device import Device
from unattn.kernels.triton.variant import SMALLEST_TILE, Variant
from unattn.problem import Problem
from unattn.rounding import next_power_of_two

MAX_HEAD_DIM = 576
LARGEST_TILE = 256


@dataclasses.dataclass(frozen=True)
class Tiles:
    queries: int
    keys: int
    warps: int
    stages: int
    registers: int | None = None  # a cap for each thread, so that more programs share a multiprocessor
    columns: int = 0  # of a head, for the kernels that take a part of one at a time


# family -> kernel -> the largest head dim that an entry serves -> the fields of Tiles
TABLE: dict[str, dict[str, dict[int, tuple[int, ...]]]] = {
    "hopper": {
        "forward": {64: (64, 64, 4, 3, 128), 80: (128, 64, 8, 3, 128), 128: (128, 128, 8, 3), 192: (128, 64, 8, 3),
                    256: (128, 64, 8, 2), 576: (32, 64, 8, 2)},
        "decode": {128: (16, 64, 4, 3), 256: (16, 32, 4, 3), 576: (16, 32, 4, 2)},
        "grad_query": {64: (64, 32, 4, 3, 128), 80: (64, 64, 4, 3, 168), 192: (128, 64, 8, 3), 256: (128, 32, 8, 3),
                       576: (16, 32, 4, 2)},
        "grad_keys": {80: (32, 64, 4, 3, 168), 128: (64, 128, 8, 3), 256: (32, 128, 8, 3), 576: (64, 32, 8, 1)},
    },
    "blackwell": {
        "forward": {128: (128, 64, 8, 3), 256: (64, 32, 4, 3), 576: (32, 32, 8, 2)},
        "decode": {128: (16, 64, 4, 3), 256: (16, 32, 4, 3), 576: (16, 32, 4, 2)},
        "grad_query": {128: (128, 64, 8, 2), 256: (64, 32, 4, 2), 576: (32, 32, 8, 1)},
        "grad_keys": {128: (32, 128, 8, 2), 256: (32, 64, 4, 2), 576: (32, 32, 8, 1)},
    },
    "ampere": {
        "forward": {128: (128, 64, 8, 3), 256: (64, 32, 4, 3), 576: (32, 32, 8, 2)},
        "decode": {128: (16, 64, 4, 3), 256: (16, 32, 4, 3), 576: (16, 32, 4, 2)},
        "grad_query": {64: (128, 32, 4, 3), 128: (128, 32, 8, 2), 256: (32, 32, 4, 2), 576: (16, 16, 8, 1)},
        "grad_keys": {64: (32, 128, 8, 3), 128: (32, 64, 8, 2), 256: (32, 32, 4, 2), 576: (16, 16, 8, 1)},
    },
    "rtx": {
        "forward": {128: (128, 64, 8, 2), 256: (64, 32, 4, 2), 576: (16, 16, 4, 2)},
        "decode": {128: (16, 64, 4, 3), 256: (16, 32, 4, 3), 576: (16, 16, 4, 2)},
        "grad_query": {64: (64, 64, 4, 2), 128: (64, 32, 4, 2), 256: (32, 32, 4, 1), 576: (16, 16, 8, 1)},
        "grad_keys": {64: (32, 128, 8, 2), 128: (16, 64, 4, 2), 256: (32, 32, 4, 1), 576: (16, 16, 8, 1)},
    },
    "amd": {
        "forward": {128: (128, 64, 4, 1), 256: (64, 32, 4, 1), 576: (16, 16, 4, 1)},
        "decode": {128: (16, 64, 4, 1), 256: (16, 32, 4, 1), 576: (16, 16, 4, 1)},
        "grad_query": {128: (64, 64, 4, 1), 256: (32, 32, 4, 1), 576: (16, 16, 4, 1)},
        "grad_keys": {128: (32, 64, 4, 1), 256: (32, 32, 4, 1), 576: (16, 16, 4, 1)},
    },
    # A wave has half the threads of an Instinct's, and each thread half the registers.
    "radeon": {
        "forward": {64: (128, 32, 8, 1), 128: (128, 16, 8, 1), 256: (32, 32, 8, 1), 576: (16, 16, 8, 1)},
        "decode": {128: (16, 64, 4, 1), 256: (16, 32, 8, 1), 576: (16, 16, 8, 1)},
        "grad_query": {64: (64, 32, 8, 1), 576: (16, 16, 8, 1)},
        "grad_keys": {64: (32, 64, 8, 1), 128: (32, 32, 8, 1), 576: (16, 16, 8, 1)},
    },
    # float32 as three bfloat16 terms. They leave no room for stages, so two programs share a multiprocessor instead.
    "split": {
        "forward": {192: (64, 64, 4, 1), 256: (64, 32, 4, 1)},
        "decode": {128: (16, 64, 4, 2), 256: (16, 32, 4, 2)},
        "grad_query": {64: (64, 64, 4, 1), 128: (64, 32, 4, 1), 192: (64, 64, 4, 1), 256: (64, 32, 4, 1)},
        "grad_keys": {64: (64, 64, 4, 1), 128: (32, 64, 4, 1), 192: (64, 64, 4, 1), 256: (32, 64, 4, 1)},
    },
    # IEEE products use no tensor cores, so registers set the size on every GPU.
    "float32": {
        "forward": {64: (64, 32, 8, 2), 128: (32, 32, 8, 2), 576: (16, 16, 8, 1)},
        "decode": {128: (16, 32, 8, 2), 576: (16, 16, 8, 1)},
        "grad_query": {64: (32, 32, 8, 1), 576: (16, 16, 8, 1)},
        "grad_keys": {64: (32, 32, 8, 1), 576: (16, 16, 8, 1)},
    },
    "interpreter": {
        "forward": {576: (32, 16, 4, 1)},
        "decode": {576: (16, 64, 4, 1)},
        "grad_query": {576: (32, 16, 4, 1)},
        "grad_keys": {576: (16, 32, 4, 1)},
    },
}  # fmt: skip

# The same for the higher passes. They hold twice the operands, so other families take TABLE's entry for twice the dim.
HIGHER_TABLE: dict[str, dict[str, dict[int, tuple[int, ...]]]] = {
    "hopper": {
        "forward": {64: (64, 64, 4, 3), 128: (128, 64, 8, 2), 256: (32, 32, 8, 2), 576: (16, 16, 8, 1)},
        "grad_query": {64: (64, 32, 4, 3), 128: (128, 64, 8, 2), 256: (32, 32, 8, 2), 576: (16, 16, 8, 1)},
        "grad_keys": {64: (32, 64, 4, 3), 128: (32, 128, 8, 3), 256: (32, 32, 8, 2), 576: (16, 16, 8, 1)},
    },
    "split": {
        "forward": {32: (64, 64, 4, 1), 64: (128, 64, 8, 1), 128: (64, 32, 4, 1)},
        "grad_query": {32: (64, 64, 4, 1), 128: (64, 32, 4, 1)},
        "grad_keys": {32: (64, 64, 4, 1), 64: (32, 64, 4, 1), 128: (32, 32, 4, 1)},
    },
}

# The backward pass of key_indices, whatever the head dim: the most heads, keys, warps and stages, then the columns.
LISTED_TABLE: dict[str, dict[str, tuple[int, int, int, int, int]]] = {
    "hopper": {"grad_products": (64, 128, 4, 3, 64), "grad_query": (128, 64, 4, 5, 128),
               "grad_keys": (128, 64, 4, 2, 128)},
    "float32": {"grad_products": (32, 32, 4, 1, 32), "grad_query": (32, 32, 4, 1, 64), "grad_keys": (32, 32, 4, 1, 64)},
    "interpreter": {"grad_products": (32, 128, 4, 1, 64), "grad_query": (16, 32, 4, 1, 128),
                    "grad_keys": (32, 64, 4, 1, 256)},
    "other": {"grad_products": (64, 64, 4, 2, 64), "grad_query": (64, 64, 4, 3, 64), "grad_keys": (128, 32, 4, 2, 64)},
}  # fmt: skip

# Smaller boxes hug a neighborhood more closely. Entries of TABLE, and what takes their place.
_FOR_NEIGHBORHOODS: dict[tuple[str, tuple[int, ...]], tuple[int, ...]] = {
    ("forward", (128, 128, 8, 3)): (64, 64, 4, 3),
    ("grad_keys", (64, 128, 8, 3)): (32, 128, 8, 3),
}
SHORT_STAGES = {"forward": 3, "backward": 2}
_INTERPRETED_MULTIPROCESSORS = 32
_SMALL_BLOCK = 64


def is_decode(problem: Problem) -> bool:
    """Whether the queries that share a KV head fit the decode kernel's one tile."""
    return problem.q.longest * problem.heads <= SMALLEST_TILE * problem.heads_kv


def shared_memory(device: Device) -> int:
    return architecture_of(device.arch).shared_kib << 10


def multiprocessors(device: Device) -> int:
    return device.multiprocessors or _INTERPRETED_MULTIPROCESSORS


def candidates(kernel: str, variant: Variant, device: Device) -> Iterator[Tiles]:
    """The table's entry, then ever smaller tiles for the calls whose options need more shared memory."""
    if variant.short_tile:
        yield from _short_choices(kernel, *variant.short_tile)
        return
    if variant.batch_invariant:
        tiles = _for_lists(_invariant_choice(variant, device), variant)
        yield from (dataclasses.replace(tiles, stages=stages) for stages in range(tiles.stages, 0, -1))
        return
    tiles = (_listed_choice if variant.listed_heads else _first_choice)(kernel, variant, device)
    yield tiles
    while tiles.stages > 1 or max(tiles.queries, tiles.keys) > SMALLEST_TILE:
        if tiles.stages > 2 or max(tiles.queries, tiles.keys) == SMALLEST_TILE:
            tiles = dataclasses.replace(tiles, stages=tiles.stages - 1)
        elif tiles.keys >= tiles.queries:
            tiles = dataclasses.replace(tiles, keys=tiles.keys // 2, warps=4)
        else:
            tiles = dataclasses.replace(tiles, queries=tiles.queries // 2, warps=4)
        yield tiles


def _first_choice(kernel: str, variant: Variant, device: Device) -> Tiles:
    dim = max(variant.dim, variant.dim_v)
    if kernel == "grad_mask":
        has_tensor_cores = variant.out_dtype != torch.float32 or variant.splits_float32
        side = 64 if dim * variant.out_dtype.itemsize <= 256 and has_tensor_cores else SMALLEST_TILE
        return Tiles(side, min(side, 32) if variant.higher else side, 4, 1)
    entry = _entry(kernel, variant, device)
    tiles = Tiles(*_FOR_NEIGHBORHOODS.get((kernel, entry), entry) if variant.neighborhood else entry)
    sides = variant.functions.block_sides if variant.functions else ()
    if dim <= 128 and any(side % (2 * _SMALL_BLOCK) == _SMALL_BLOCK for side in sides):
        tiles = _within_small_blocks(kernel, tiles)
    if variant.mask != "none" or variant.functions or variant.dropout or variant.page_size or not variant.defers_scale:
        tiles = dataclasses.replace(tiles, registers=None)
    # These take registers for every score, so the tile that the loop steps by is narrower.
    is_hungry = variant.mask == "strided" or variant.dropout or variant.alibi or variant.score_mod
    if kernel == "grad_keys" and (is_hungry or (variant.mask == "aligned" and tiles.warps < 8)):
        tiles = dataclasses.replace(tiles, queries=min(tiles.queries, 32))
    elif kernel != "grad_keys" and (is_hungry or variant.mask == "aligned"):
        widest = 32 if variant.mask == "strided" or variant.higher else 64
        tiles = dataclasses.replace(tiles, keys=min(tiles.keys, widest))
    if kernel == "decode" and variant.fp8 and variant.out_dtype != torch.float32:  # as many bytes in flight
        tiles = dataclasses.replace(tiles, keys=2 * tiles.keys)
    if variant.page_size:
        # Triton shares the stages between the page table and the loads that depend on it.
        tiles = dataclasses.replace(tiles, stages=2 * tiles.stages - 1)
    return tiles


def _listed_choice(kernel: str, variant: Variant, device: Device) -> Tiles:
    if kernel == "forward":
        tiles = _first_choice("decode" if variant.listed_heads == SMALLEST_TILE else kernel, variant, device)
        return _for_lists(dataclasses.replace(tiles, keys=min(tiles.keys, _SMALL_BLOCK)), variant)
    if kernel == "statistics":
        return Tiles(SMALLEST_TILE, SMALLEST_TILE, 4, 1)
    heads, keys, warps, stages, columns = LISTED_TABLE.get(_family(variant, device), LISTED_TABLE["other"])[kernel]
    heads, columns = (
        min(heads, variant.listed_heads),
        min(columns, next_power_of_two(max(variant.dim, variant.dim_v, 16))),
    )
    return Tiles(heads, keys, warps if heads > _SMALL_BLOCK else 4, stages, columns=columns)


def _for_lists(tiles: Tiles, variant: Variant) -> Tiles:
    """With key_indices, a tile has one token, and the loads of keys wait for those of the list."""
    if not variant.listed_heads:
        return tiles
    heads = min(tiles.queries, variant.listed_heads)
    stages = tiles.stages + (tiles.stages - 1) // (2 if variant.page_size else 1)
    return Tiles(heads, tiles.keys, 4 if heads < tiles.queries and variant.dim_v <= 256 else tiles.warps, stages)


def _short_choices(kernel: str, queries: int, keys: int) -> Iterator[Tiles]:
    """The sides are fixed, so only fewer warps can avoid WGMMA and so miscompilation.py."""
    for warps in dict.fromkeys((queries // SMALLEST_TILE, min(queries // SMALLEST_TILE, 2))):
        for stages in range(SHORT_STAGES[kernel], 0, -1):
            yield Tiles(queries, keys, warps, stages)


def _invariant_choice(variant: Variant, device: Device) -> Tiles:
    """The sides and warps decide the order of every sum, so only the dtypes and head dims may choose them.

    They suit decoding and prefill alike, and leave room for any option.
    """
    tiles, dim = Tiles(*_entry("forward", variant, device)), variant.dim
    # Widened operands of different widths would meet miscompilation.py, which tiles below WGMMA's size never do.
    side = _SMALL_BLOCK // 2 if variant.fp8 and (dim != variant.dim_v or dim & (dim - 1)) else _SMALL_BLOCK
    warps = 4 if tiles.queries > side else tiles.warps
    stages = 2 * tiles.stages - 1 if variant.page_size else tiles.stages
    return Tiles(min(tiles.queries, side), min(tiles.keys, side), warps, stages)


def _entry(kernel: str, variant: Variant, device: Device) -> tuple[int, ...]:
    family, dim = _family(variant, device), max(variant.dim, variant.dim_v)
    if variant.higher and family in HIGHER_TABLE:
        entries = HIGHER_TABLE[family][kernel]
    else:
        entries, dim = TABLE[family][kernel], min(dim * (1 + variant.higher), MAX_HEAD_DIM)
    return entries[min(largest for largest in entries if largest >= dim)]


def _within_small_blocks(kernel: str, tiles: Tiles) -> Tiles:
    """A tile that spanned several blocks of a block mask would seldom be hidden or full."""
    if max(tiles.queries, tiles.keys) <= _SMALL_BLOCK:
        return tiles
    queries = min(tiles.queries, _SMALL_BLOCK // 2 if kernel == "grad_keys" else _SMALL_BLOCK)
    return Tiles(queries, min(tiles.keys, _SMALL_BLOCK), 4, tiles.stages)


def _family(variant: Variant, device: Device) -> str:
    if not device.vendor:
        return "interpreter"
    if variant.out_dtype == torch.float32:
        return "split" if variant.splits_float32 else "float32"
    family = architecture_of(device.arch).tiles
    assert family, f"no tiles for {device.arch}"
    return family
