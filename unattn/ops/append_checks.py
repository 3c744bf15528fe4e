"""Checks an append: its dtypes, devices and shapes, and the values of whatever lengths are on the host."""

import itertools
from collections.abc import Sequence

from torch import Tensor

from unattn.kernels.append import Append
from unattn.ops.lengths import read_side
from unattn.ops.validate import FLOATS, _broadcasts, check_integers
from unattn.problem import FLOAT8
from unattn.rounding import ceil_div


def validate(call: Append) -> None:
    cache, key, query, offsets, table = call.key_cache, call.key, call.query, call.offsets, call.page_table
    _check_pair("key", cache, key, call)
    if (call.value_cache is None) != (call.value is None):
        raise ValueError("value_cache and value must both be tensors or, for MLA, both None; got one of each")
    if call.value_cache is not None and call.value is not None:
        _check_pair("value", call.value_cache, call.value, call)
    if query is not None:
        _check_floats("query", query, cache, FLOATS + FLOAT8)
        if query.ndim != key.ndim or query.shape[:-2] != key.shape[:-2] or query.shape[-1] != key.shape[-1]:
            raise ValueError(f"query must have key's shape, {tuple(key.shape)}, but for its heads; got {_shape(query)}")

    check_integers("seqlens_KV", call.lens, 1, cache.device)
    sequences = call.lens.shape[0]
    if offsets is not None:
        check_integers("cumulative_seqlen_Q", offsets, 1, cache.device)
        if offsets.shape[0] != sequences + 1:
            raise ValueError(
                f"cumulative_seqlen_Q must have one entry more than seqlens_KV, {sequences + 1}, got {offsets.shape[0]}"
            )
    elif key.shape[0] != sequences:
        raise ValueError(f"key must have a batch row for each of seqlens_KV's {sequences} entries, got {_shape(key)}")
    if table is not None:
        check_integers("page_table", table, 2, cache.device)
    name, rows = ("key_cache", cache) if table is None else ("page_table", table)
    if rows.shape[0] != sequences:
        raise ValueError(f"{name} must have a row for each of seqlens_KV's {sequences} entries, got {_shape(rows)}")
    _check_rotary(call)
    for index, descale in enumerate((call.k_descale, call.v_descale)):
        if descale is not None:
            _check_floats(f"descale[{index}]", descale, cache, FLOATS)
            if not _broadcasts(descale.shape, (sequences, cache.shape[2])):
                raise ValueError(
                    f"descale[{index}] must broadcast to [sequences, Hkv] = {(sequences, cache.shape[2])}, "
                    f"got {_shape(descale)}"
                )


def check_host_values(call: Append) -> None:
    """Whatever can be told without reading from a GPU."""
    counts: Sequence[int] | None = [call.key.shape[1]] * len(call.lens) if call.offsets is None else None
    if call.offsets is not None and call.offsets.is_cpu:
        counts = read_side("Q", call.key[None], call.offsets, None, None, compiled=False).host_lens
    if not call.lens.is_cpu:
        return
    room, (pages, page_size) = call.room, call.key_cache.shape[:2]
    table = call.page_table.tolist() if call.page_table is not None and call.page_table.is_cpu else None
    for sequence, (start, count) in enumerate(zip(call.lens.tolist(), counts or itertools.repeat(0), strict=False)):
        if start < 0:
            raise ValueError(f"seqlens_KV must not be negative, got {start}")
        if start + count > room:
            raise ValueError(
                f"seqlens_KV[{sequence}] plus its {count} new tokens must be at most the {room} that a sequence "
                f"has room for, got {start + count}"
            )
        if count and call.cos is not None and start + count > len(call.cos):
            raise ValueError(
                f"rotary must have {start + count} rows for seqlens_KV[{sequence}] plus its {count} new tokens, "
                f"got {len(call.cos)}"
            )
        used = table[sequence][start // page_size : ceil_div(start + count, page_size)] if table and count else ()
        if wrong := [page for page in used if not 0 <= page < pages]:
            raise ValueError(f"page_table[{sequence}] must name pages 0 to {pages - 1} for new tokens, got {wrong[0]}")


def _check_pair(name: str, cache: Tensor, new: Tensor, call: Append) -> None:
    _check_floats(f"{name}_cache", cache, call.key_cache, FLOATS + FLOAT8)
    _check_floats(name, new, call.key_cache, FLOATS + FLOAT8)
    if new.dtype != cache.dtype and cache.dtype not in FLOAT8:
        raise TypeError(f"{name} must have the dtype of {name}_cache, {cache.dtype}, got {new.dtype}")
    if cache.ndim != 4 or cache.shape[:3] != call.key_cache.shape[:3] or cache.shape[2] == 0 or cache.shape[3] == 0:
        expected = "[n, S, Hkv, D] or [pages, page_size, Hkv, D]" if name == "key" else "key_cache's shape but for Dv"
        raise ValueError(f"{name}_cache must be {expected}, with heads and a head dim, got {_shape(cache)}")
    for axis in range(4):
        if cache.stride(axis) == 0 and cache.shape[axis] > 1 and cache.numel() > 0:
            raise ValueError(f"{name}_cache must not be expanded, since it is written; got strides {cache.stride()}")
    tokens = ("n", "new") if call.offsets is None else ("tokens",)
    if new.ndim != len(tokens) + 2 or new.shape[-2:] != cache.shape[2:] or new.shape[:-2] != call.key.shape[:-2]:
        expected = ", ".join([*tokens, str(cache.shape[2]), str(cache.shape[3])])
        raise ValueError(
            f"{name} must be [{expected}] for this {name}_cache {'without' if call.offsets is None else 'with'} "
            f"cumulative_seqlen_Q{'' if name == 'key' else ', and have as many tokens as key'}, got {_shape(new)}"
        )


def _check_rotary(call: Append) -> None:
    cos, sin, dim = call.cos, call.sin, call.key.shape[-1]
    if cos is None or sin is None:
        return
    _check_floats("rotary[0]", cos, call.key_cache, FLOATS)
    _check_floats("rotary[1]", sin, call.key_cache, FLOATS)
    if cos.ndim != 2 or cos.shape != sin.shape or cos.shape[1] == 0:
        raise ValueError(f"rotary's cos and sin must both be [positions, r / 2], got {_shape(cos)} and {_shape(sin)}")
    if call.rotary_offset + 2 * cos.shape[1] > dim:
        raise ValueError(
            f"rotary_offset plus twice rotary's columns must be at most the head dim, {dim}, "
            f"got {call.rotary_offset} + 2 * {cos.shape[1]}"
        )


def _check_floats(name: str, tensor: Tensor, key_cache: Tensor, dtypes: tuple[object, ...]) -> None:
    if tensor.device != key_cache.device:
        raise ValueError(f"{name} must be on key_cache's device, {key_cache.device}, got {tensor.device}")
    if tensor.dtype not in dtypes:
        raise TypeError(f"{name} must have one of the dtypes {dtypes}, got {tensor.dtype}")


def _shape(tensor: Tensor) -> str:
    return f"shape {tuple(tensor.shape)}"
