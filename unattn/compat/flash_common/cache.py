"""`flash_attn_with_kvcache`'s arguments -> `append_kv`, and the cache as `attention` takes it."""

from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from unattn import _torch
from unattn.arguments.scalars import read_bound
from unattn.compat.flash_common.arguments import read_window
from unattn.frontend.append import append_kv
from unattn.frontend.tensors import check_tensor
from unattn.kernels.rotary import rotate
from unattn.ops.validate import check_integers
from unattn.tokens import locate_packed

# Keys, values, their lengths unless every row is full, and any page table. A NamedTuple would cost a microsecond.
Cache = tuple[Tensor, Tensor, Tensor | None, Tensor | None]


class Rotary(NamedTuple):
    cos: Tensor
    sin: Tensor
    interleaved: bool
    starts: Tensor | None  # each sequence's first position, if that is not its length
    queries_advance: bool  # otherwise all of a sequence's queries are at its first position


def read_cache(
    q: Tensor, keys: Tensor, values: Tensor, lens: Any, rows: Any, padding: Any, table: Any, q_offsets: Any
) -> Cache:
    are_tensors = isinstance(q, Tensor) and isinstance(keys, Tensor) and isinstance(values, Tensor)
    if not (are_tensors and keys.ndim == values.ndim == 4 and q.ndim == (4 if q_offsets is None else 3)):
        _refuse_tensors(q, keys, values, q_offsets is not None)
    if table is not None and not (isinstance(table, Tensor) and table.ndim == 2):
        check_tensor("the page table", table)
        check_integers("the page table", table, 2, keys.device)
    if table is not None and rows is None and padding is None and isinstance(lens, Tensor):
        return keys, values, lens, table
    sequences = q.shape[0] if q_offsets is None else q_offsets.shape[0] - 1
    if padding is not None:
        check_each("cache_leftpad", padding, sequences, keys.device)
    if rows is not None:  # a row of a padded cache is one page
        check_each("cache_batch_idx", rows, sequences, keys.device)
        table = rows[:, None] if table is None else table[rows]
    elif table is None and keys.shape[0] > sequences:
        keys, values = keys[:sequences], values[:sequences]
    if isinstance(lens, Tensor) or (lens is None and table is None and q_offsets is None):
        return keys, values, lens, table
    room = room_of(keys, table)
    length: Any = room if lens is None else read_bound("cache_seqlens", lens)
    if length > room:
        raise ValueError(f"cache_seqlens must be at most the {room} tokens that there is room for, got {length}")
    return keys, values, torch.full((sequences,), length, dtype=torch.int32, device=keys.device), table


def room_of(keys: Tensor, table: Tensor | None) -> int:
    """Given this bound, `attention` does not read the lengths back."""
    return keys.shape[1] if table is None else keys.shape[1] * table.shape[1]


def read_rotary(
    cos: Any, sin: Any, interleaved: Any, starts: Any, causal: Any, window_size: Any, chunk: Any = 0
) -> Rotary | None:
    if cos is None and sin is None:
        return None
    check_tensor("rotary_cos", cos)
    check_tensor("rotary_sin", sin)
    cos, sin = detach(cos, sin)
    if cos.itemsize == 1:  # FlashAttention-3 wants them in the query's dtype
        cos, sin = cos.float(), sin.float()
    return Rotary(cos, sin, bool(interleaved), starts, bool(causal or chunk) or read_window(window_size) is not None)


def append(
    cache: Cache,
    cache_seqlens: Any,
    q: Tensor,
    k: Any,
    v: Any,
    rotary: Rotary | None,
    q_offsets: Tensor | None = None,
    k_offsets: Tensor | None = None,
    descale: tuple[Any, Any] | None = None,
) -> tuple[Tensor, Cache]:
    """Writes any new tokens. Returns the rotated query, and the cache with its new lengths."""
    if k is None and v is None:
        if rotary is not None or k_offsets is not None:
            raise ValueError("rotary_cos, rotary_sin and cu_seqlens_k_new are for new tokens, so they need k and v")
        return q, cache
    check_tensor("k", k)
    check_tensor("v", v)
    keys, values, lens, table = cache
    if cache_seqlens is None or lens is None:
        raise ValueError("k and v need cache_seqlens, which says where they go; got None")
    if isinstance(cache_seqlens, int) and k_offsets is None and cache_seqlens + k.shape[1] > room_of(keys, table):
        raise ValueError(
            f"cache_seqlens plus the {k.shape[1]} new tokens must be at most the {room_of(keys, table)} that there is "
            f"room for, got {cache_seqlens + k.shape[1]}"
        )
    fused: dict[str, Any] = {}
    if rotary is not None:
        starts = lens if rotary.starts is None else rotary.starts
        if rotary.starts is None:
            fused = {"rotary": (rotary.cos, rotary.sin), "rotary_interleaved": rotary.interleaved}
        else:
            check_each("rotary_seqlens", starts, lens.shape[0], keys.device)
            k = rotate_from(k, rotary, starts, k_offsets, advances=True)
        is_like_k = q_offsets is k_offsets and q.shape[:-2] == k.shape[:-2]
        if fused and is_like_k and (rotary.queries_advance or (q_offsets is None and q.shape[1] == 1)):
            fused["query"] = q
        else:
            q = rotate_from(q, rotary, starts, q_offsets, rotary.queries_advance)
    descale = None if k.itemsize == 1 else descale  # float8 tokens are stored as they come
    rotated = append_kv(
        keys, values, k, v, lens, page_table=table, cumulative_seqlen_Q=k_offsets, descale=descale, **fused
    )
    added = k.shape[1] if k_offsets is None else k_offsets.diff().to(lens.device)
    return q if rotated is None else rotated, (keys, values, lens + added, table)


def skip_left_padding(cache: Cache, padding: Tensor) -> Cache:
    """As pages of one token. A mask would let NaN in the padding through."""
    keys, values, lens, table = cache
    size, room, device = keys.shape[1], room_of(keys, table), keys.device
    padding, token = padding.to(device), torch.arange(room, dtype=torch.int32, device=device)
    position = (padding[:, None] + token).clamp(0, room - 1)
    if table is None:
        page = torch.arange(padding.shape[0], dtype=torch.int32, device=device)[:, None]
    else:
        page = table.to(device).gather(1, (position // size).long())
    lens = (room if lens is None else lens.to(device)) - padding
    return keys.flatten(0, 1)[:, None], values.flatten(0, 1)[:, None], lens, page * size + position % size


def detach(*tensors: Any) -> Sequence[Any]:
    """flash-attn records no gradient here, whatever its inputs require. torch.func would report that as a zero."""
    for tensor in tensors if torch.is_grad_enabled() else ():
        if tensor is not None and getattr(tensor, "requires_grad", False) and not _torch.is_transformed():
            return [x.detach() if isinstance(x, Tensor) else x for x in tensors]
    return tensors


def rotate_from(x: Tensor, rotary: Rotary, starts: Tensor, offsets: Tensor | None, advances: bool) -> Tensor:
    """Each sequence's tokens are at its start, or if they advance, at the positions from there on."""
    cos, sin, starts = rotary.cos, rotary.sin, starts.to(x.device)
    if cos.ndim != 2 or cos.shape != sin.shape or 2 * cos.shape[1] > x.shape[-1]:
        shapes = f"{tuple(cos.shape)} and {tuple(sin.shape)}"
        raise ValueError(f"rotary_cos and rotary_sin must both be [positions, at most dim / 2], got shapes {shapes}")
    token = torch.arange(x.shape[-3], device=x.device)
    if offsets is None:
        position = starts[:, None] + token * advances
    else:
        sequence, index, is_inside = locate_packed(token, offsets.to(x.device, torch.int64).contiguous(), None)
        position = (starts[sequence] + index * advances).where(is_inside, 0)
    return rotate(x, cos[position].unsqueeze(-2), sin[position].unsqueeze(-2), rotary.interleaved).to(x.dtype)


def check_each(name: str, entries: Tensor, sequences: int, device: torch.device) -> None:
    check_tensor(name, entries)
    check_integers(name, entries, 1, device)
    if entries.shape[0] != sequences:
        raise ValueError(f"{name} must have an entry for each of the {sequences} sequences, got {entries.shape[0]}")


def _refuse_tensors(q: Tensor, keys: Tensor, values: Tensor, is_packed: bool) -> NoReturn:
    for name, tensor in (("q", q), ("k_cache", keys), ("v_cache", values)):
        check_tensor(name, tensor)
        if name != "q" and tensor.ndim != 4:
            raise ValueError(f"{name} must be [batch or pages, tokens, heads, dim], got shape {tuple(tensor.shape)}")
    expected = "[total, heads, dim] with cu_seqlens_q" if is_packed else "[batch, seqlen, heads, dim]"
    raise ValueError(f"q must be {expected}, got shape {tuple(q.shape)}")
