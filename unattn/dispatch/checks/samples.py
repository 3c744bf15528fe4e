"""Small calls with fixed inputs, on which a backend is compared with float64."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from unattn.arguments.table import ALL_FEATURES
from unattn.kernels.triton.variant import MANY_SEQUENCES, short_tile_of
from unattn.mods.mods import Mods, mods_of
from unattn.mods.trace import Tape
from unattn.problem import FLOAT8, UNBOUNDED, Axis, Inputs, KeyIndices, Mask, Problem, Side
from unattn.rounding import ceil_div, next_power_of_two

_HEADS, _SEQUENCES, _TAIL, _LARGEST_PAGE = 4, 3, 3, 1024
_FEW_ROWS = 16  # queries of one KV head, up to which kernels take a path for decoding
_MOD_FEATURES, _REACH = ("score_mod", "mask_mod", "capture_grad"), 20
_LISTED = 200  # entries for each query, some of them unused
_WIDEST_ORDINARY_HEAD = 256
_GRID = (Axis(10, 4, 2, 1, False), Axis(15, 5, 1, 2, True))
# Queries and keys. Most lengths span more than one tile and end inside another; some kernels take only whole tiles.
_SQUARES, _OBLONGS, _CACHE = ((150, 150), (256, 256)), ((77, 256), (200, 131)), 512


class Operands(NamedTuple):
    """The dtypes and head dims of a call, which decide what code a kernel runs."""

    dtype: torch.dtype
    key_dtype: torch.dtype
    value_dtype: torch.dtype
    dim: int
    dim_v: int

    def __str__(self) -> str:
        dtypes = "/".join(str(dtype).removeprefix("torch.") for dtype in dict.fromkeys(self[:3]))
        return f"{dtypes} x {self.dim}" + ("" if self.dim == self.dim_v else f"/{self.dim_v}")


def operands_of(problem: Problem) -> Operands:
    return Operands(problem.dtype, problem.key_dtype, problem.value_dtype, problem.dim, problem.dim_v)


def name_of(sample: Problem) -> str:
    features = ", ".join(sorted(sample.features - {"dim_v", "fp8"})) or "dense"
    return f"the {features} call of {sample.q.longest} queries over {sample.kv.longest} keys"


def samples_like(problem: Problem) -> list[Problem]:
    """Small calls with all the features of `problem` at once, so that they run the very kernel that it would."""
    queries, is_few = problem.q.longest, has_few_queries(problem)
    if problem.neighborhood:
        sizes: tuple[tuple[int, int], ...] = ((math.prod(axis.length for axis in _GRID),) * 2,)  # type: ignore[assignment]
    elif short_tile_of(problem):
        return [_shortened(problem)]
    elif is_few:
        queries = min(queries, 3)
        sizes = ((queries, queries if problem.equal_lengths else _CACHE),)
    else:
        sizes = _SQUARES if problem.equal_lengths else _OBLONGS
    return [_resized(problem, *each) for each in sizes]


def has_few_queries(problem: Problem) -> bool:
    return problem.q.longest * problem.heads <= _FEW_ROWS * problem.heads_kv


def samples_with(device: torch.device, operands: Operands, *features: str, queries: int = 100) -> list[Problem]:
    """Those like a call of so many queries that uses these features."""
    changes: dict[str, Any] = {"equal_lengths": False, "bottom_right": True}
    for name in features:
        changes |= ALL_FEATURES[name].sample
    dtype, key_dtype, value_dtype, dim, dim_v = operands
    if changes.pop("is_float8", False):
        key_dtype = value_dtype = torch.float8_e4m3fn
    if changes.pop("grid", False):
        changes |= {"neighborhood": _GRID, "equal_lengths": True}
    if changes.pop("key_indices", False):
        changes["key_indices"] = KeyIndices(1, _LISTED)
    if kind := changes.pop("mask", None):
        mask_dtype = torch.bool if kind == "bool" else torch.float32 if dtype in FLOAT8 else dtype
        changes["mask"] = Mask(mask_dtype, (2, 1, 2, 2) if kind == "bool" else (1, 2, 2, 2))
    if any(asked := [changes.pop(name, False) for name in _MOD_FEATURES]):
        changes["mods"] = _sample_mods(*asked)
    q, kv = (
        Side(changes.pop("q_form", "dense"), 1, queries, queries),
        Side(changes.pop("kv_form", "dense"), 1, 256, 256),
    )
    is_trainable = key_dtype not in FLOAT8 and kv.form != "paged"
    call = Problem(
        device, dtype, key_dtype, value_dtype, 1, q, kv, _HEADS, _HEADS, dim, dim_v, 1.0, backward=is_trainable
    )
    return samples_like(call._replace(plain_float8=dtype in FLOAT8, **changes))


def samples_of_every_feature(device: torch.device, operands: Operands) -> Iterator[Problem]:
    """Each alone, with a causal mask, and when decoding."""
    for name in ALL_FEATURES:
        yield from samples_with(device, operands, name)
        if name != "neighborhood":
            yield from samples_with(device, operands, "causal", name)
            yield from samples_with(device, operands, name, queries=1)


def make_inputs(problem: Problem) -> Inputs:
    """A sample's inputs, on the CPU."""
    generator = torch.Generator("cpu").manual_seed(0)
    q, kv, sequences, heads = problem.q, problem.kv, problem.sequences, problem.heads

    def normal(dtype: torch.dtype, *shape: int) -> Tensor:
        return draw(generator, dtype, shape)

    def descale() -> Tensor | None:
        is_scaled = problem.key_dtype in FLOAT8 and not problem.plain_float8
        return normal(torch.float32, sequences, problem.heads_kv).sigmoid() + 0.5 if is_scaled else None

    mask = None
    if problem.mask is not None:
        noise = normal(torch.float32, *problem.mask.shape)
        noise[:, :, 3:4] = -math.inf  # a query that sees no key
        mask = noise > -0.5 if problem.mask.dtype == torch.bool else noise.to(problem.mask.dtype)
    (q_offsets, q_lens), (kv_offsets, kv_lens) = _lengths(q), _lengths(kv)
    query = normal(problem.dtype, q.batch, q.tokens, heads, problem.dim)
    key = normal(problem.key_dtype, kv.batch, kv.tokens, problem.heads_kv, problem.dim)
    value = normal(problem.value_dtype, kv.batch, kv.tokens, problem.heads_kv, problem.dim_v)
    return Inputs(
        query=query,
        key=key,
        value=key[..., : problem.dim_v] if _is_like_latent(problem) else value,
        mask=mask,
        sinks=normal(problem.lse_dtype, heads) + 3 if problem.sinks else None,
        alibi=normal(problem.lse_dtype, sequences, heads).abs() / 64 if problem.alibi else None,
        q_offsets=q_offsets,
        q_lens=q_lens,
        kv_offsets=kv_offsets,
        kv_lens=kv_lens,
        page_table=_int32(*reversed(range(kv.batch))).view(sequences, -1) if kv.form == "paged" else None,
        q_descale=descale() if problem.dtype in FLOAT8 else None,
        k_descale=descale(),
        v_descale=descale(),
        seed=torch.tensor([2**40 + 1], device="cpu") if problem.dropout_p else None,
        key_indices=problem.key_indices and _draw_key_indices(generator, problem, problem.key_indices),
        captures=problem.mods and (normal(torch.float32, _HEADS, 2 * _REACH + 1),),
    )


def with_nan_past_lengths(inputs: Inputs) -> Inputs:
    """For a paged sample, whose table names each page once."""
    table, lens, (pages, size, *_) = inputs.page_table, inputs.kv_lens, inputs.key.shape
    assert table is not None and lens is not None
    is_unused = torch.empty(pages, size, dtype=torch.bool, device="cpu")
    is_unused[table] = torch.arange(table.shape[1] * size, device="cpu").view(-1, size) >= lens[:, None, None]
    key, value = (
        x.float().masked_fill(is_unused[..., None, None], math.nan).to(x.dtype) for x in (inputs.key, inputs.value)
    )
    return inputs._replace(key=key, value=value)


def draw(generator: torch.Generator, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(dtype)


def _is_like_latent(problem: Problem) -> bool:
    """Such a call's value is most often a view of its key, for which a kernel may take another path."""
    return problem.dim > max(problem.dim_v, _WIDEST_ORDINARY_HEAD) and problem.key_dtype == problem.value_dtype


def _draw_key_indices(generator: torch.Generator, problem: Problem, lists: KeyIndices) -> Tensor:
    """Some lie before the sequence, and some past its end."""
    shape = (problem.q.batch, problem.q.tokens, lists.heads, max(problem.kv.longest + 2 * _REACH, lists.size))
    order = draw(generator, torch.float32, shape).argsort()
    return (order[..., : lists.size] - _REACH).int().contiguous()


def _shortened(problem: Problem) -> Problem:
    """As `_resized`, for many short sequences. Their lengths end inside the tile that the call's own would get."""
    group = problem.heads // problem.heads_kv
    queries, keys = (next_power_of_two(side.longest) * 3 // 4 + 1 for side in (problem.q, problem.kv))
    return _resized(problem, queries, keys, MANY_SEQUENCES, (2 * group, 2))


def _resized(
    problem: Problem, queries: int, keys: int, sequences: int = _SEQUENCES, both_heads: tuple[int, int] | None = None
) -> Problem:
    """Calls that differ only in their sizes and numbers give the same sample, and so share its verdict."""
    mask, lists = problem.mask, problem.key_indices
    heads, heads_kv = both_heads or (_HEADS, _HEADS if problem.heads == problem.heads_kv else _HEADS // 2)
    if mask is not None:
        sizes = zip(mask.shape, (sequences, heads, queries, keys), strict=True)
        mask = Mask(mask.dtype, tuple(1 if given == 1 else size for given, size in sizes))
    return problem._replace(
        sequences=sequences,
        q=_side(problem.q, queries, sequences),
        kv=_side(problem.kv, keys, sequences),
        heads=heads,
        heads_kv=heads_kv,
        scale=math.copysign(problem.dim**-0.5, problem.scale) if problem.scale else 0.0,
        left=UNBOUNDED if problem.left == UNBOUNDED else 40,
        right=problem.right if problem.right <= 0 else 9,
        softcap=float(problem.softcap > 0),
        dropout_p=0.25 * (problem.dropout_p > 0),
        mask=mask,
        shared_prefix=None,  # a promise that the sample's pages would break
        neighborhood=problem.neighborhood and _GRID,
        key_indices=lists and KeyIndices(1 if lists.heads == 1 else heads_kv, _LISTED),
        mods=problem.mods and _sample_mods(*(name in problem.features for name in _MOD_FEATURES)),
    )


@functools.cache
def _sample_mods(has_score: bool, has_mask: bool, has_gradient: bool) -> Mods:
    """They stand for every function, so that a new one needs no check of its own."""
    table = torch.empty(0, 0, dtype=torch.float32, device="cpu")
    tape = Tape(table, table)
    # A clamped distance can be the same for all the visible keys, and then the table's gradient is only noise.
    score = tape.run("score_mod", lambda score, b, h, q, kv: 0.75 * score + table[h, (q - kv) % (2 * _REACH + 1)])
    mask = tape.run("mask_mod", lambda b, h, q, kv: (q // 128 == kv // 128) | ((kv < 64) & ((q + kv + b) % 3 != 0)))
    text = tape.finish(score if has_score else None, mask if has_mask else None)
    return mods_of(text, torch.float32, frozenset([0] * has_gradient))


def _side(like: Side, longest: int, sequences: int) -> Side:
    if like.form == "paged":
        page_size = min(like.tokens, _LARGEST_PAGE)
        return Side("paged", sequences * ceil_div(longest, page_size), page_size, longest)
    if like.is_packed:
        gaps = sequences * _TAIL * (like.form == "gapped")
        return Side(like.form, 1, sum(_lens(longest)) + gaps + _TAIL, longest)
    return Side(like.form, sequences, longest, longest)


def _lens(longest: int) -> tuple[int, int, int]:
    return longest, min(longest, 5), longest // 2 + 1


def _lengths(side: Side) -> tuple[Tensor | None, Tensor | None]:
    """The offsets and the lengths."""
    lens, gap = _lens(side.longest), _TAIL * (side.form == "gapped")
    offsets = _int32(0, *itertools.accumulate(length + gap for length in lens)) if side.is_packed else None
    return offsets, None if side.form in ("dense", "packed") else _int32(*lens)


def _int32(*values: int) -> Tensor:
    return torch.tensor(values, dtype=torch.int32, device="cpu")
