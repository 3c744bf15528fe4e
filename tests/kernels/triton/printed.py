"""A kernel that calls the printed functions on one tile and does nothing else."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tests.mods.test_graphs import trace
from unattn.kernels.triton import arguments, loader
from unattn.kernels.triton.functions import functions_of

SEQUENCE, HEAD = 1, 2
COLUMNS = tl.constexpr(8)  # of the blocks that are bounded


class Tile(NamedTuple):
    queries: range
    keys: range
    keys_are_rows: bool = False


@triton.jit
def on_tile(
    captures, grad_captures, b, h, first_query, first_key, scores, grad, results, QUERIES: tl.constexpr,
    KEYS: tl.constexpr, KEYS_ARE_ROWS: tl.constexpr, F: tl.constexpr,
):  # fmt: skip
    row, column = tl.arange(0, QUERIES), tl.arange(0, KEYS)
    if KEYS_ARE_ROWS:
        row, column = row[None, :], column[:, None]
    else:
        row, column = row[:, None], column[None, :]
    q, kv, place = first_query + row, first_key + column, row * KEYS + column
    if F.modify is not None:
        score, upstream = tl.load(scores + place), tl.load(grad + place)
        tl.store(results + place, F.modify(score, captures, b, h, q, kv))
        tl.store(results + QUERIES * KEYS + place, F.pull_back(upstream, score, captures, b, h, q, kv))
        if F.add_gradients is not None:
            F.add_gradients(grad_captures, upstream, score, captures, b, h, q, kv)
    else:
        tl.store(results + place, F.is_visible(captures, b, h, q, kv).to(tl.float32))
        block = tl.arange(0, COLUMNS)
        keys = first_key + block[None, :] * (KEYS // COLUMNS) + tl.arange(0, KEYS // COLUMNS)[:, None]
        is_full, is_hidden = F.bound(captures, b, h, first_query + tl.arange(0, 2)[:, None], keys)
        tl.store(results + QUERIES * KEYS + block, is_full.to(tl.float32) - is_hidden.to(tl.float32))


def build(argument, function, tile, device):
    """The kernel, and the tensors that the function captures."""
    mods, captures = trace(argument, function)
    assert not mods.refusals
    functions = functions_of(mods, True, device.vendor == "nvidia", False)
    floats = arguments.Type(torch.float32)
    types = {
        "captures": arguments.capture_types(functions),
        "grad_captures": (floats,) * len(captures),
        **dict.fromkeys(("b", "h", "first_query", "first_key"), arguments.Type("i32")),
        **dict.fromkeys(("scores", "grad", "results"), floats),
    }
    constants = len(tile.queries), len(tile.keys), tile.keys_are_rows, functions
    return loader._build(on_tile, types, constants, device, {}), captures


def run(kernel, captures, tile, scores, grad):
    """Two tiles of results, and the gradient of each capture by its id."""
    kinds = kernel.constants[-1].captures
    given = tuple(
        (x.detach(), tuple(size - 1 for size in x.shape), x.stride()) if kind else ()
        for x, kind in zip(captures, kinds, strict=True)
    )
    sums = tuple(scores.new_zeros(x.shape) for x in captures)
    results = scores.new_full((2, *scores.shape), math.nan)
    kernel.launch(1, 1, given, sums, SEQUENCE, HEAD, tile.queries[0], tile.keys[0], scores.detach(), grad, results)
    return *results, dict(zip(map(id, captures), sums, strict=True))


# Between them they use every operation of the table. `x` is a float of either width, and `i` an integer.
OF_FLOATS = (
    *("x / (x.abs() + 0.3)", "(x.abs() + 1).sqrt()", "x.exp()", "x.exp2()", "(x / 1e4).expm1() * 1e4", "x.tanh()"),
    *("x.abs().log()", "x.abs().log2()", "x.abs().log10()", "(x / 1e4).log1p() * 1e4", "x.abs() ** x", "x.erf()"),
    *(
        "(x * 100).sin()",
        "(x * 100).cos()",
        "(x * 3).floor()",
        "(x * 3).trunc()",
        "((x * 8).floor() / 4).round()",
        "1 / -(x - x) < 0",
    ),
    *("torch.fmod(x * 1e6, 7)", "torch.minimum(x.sqrt(), x).isnan()", "torch.maximum(x, x.sqrt()).isnan()"),
    *("x.bfloat16()", "x.half()", "x.detach()", "torch.where(x <= 0, x, 1)", "(x * 9).long()"),
)
OF_INTEGERS = (
    *("i // -7", "i // 16", "i % -7", "i % 16", "torch.div(i, 16, rounding_mode='trunc')", "torch.fmod(i, 16)"),
    *("((i << 3) ^ (i >> 2) | 5) & 255", "abs(-i).clamp(3, 20)"),
)
