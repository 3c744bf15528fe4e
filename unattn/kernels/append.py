"""The arguments of an append to a KV cache, and the append in plain torch, for where Triton cannot run it."""

from typing import NamedTuple

import torch
from torch import Tensor

from unattn.kernels.rotary import rotate
from unattn.problem import FLOAT8
from unattn.tokens import locate_packed


class Append(NamedTuple):
    """In the order of the op's schema."""

    key_cache: Tensor  # [pages, page_size, Hkv, D]; a padded cache has one page for each sequence
    value_cache: Tensor | None
    key: Tensor  # [sequences, new, Hkv, D], or [tokens, Hkv, D] with `offsets`; so are the next two
    value: Tensor | None
    query: Tensor | None
    lens: Tensor
    offsets: Tensor | None
    page_table: Tensor | None
    cos: Tensor | None
    sin: Tensor | None
    k_descale: Tensor | None
    v_descale: Tensor | None
    k_factor: float  # the descale, where it is not a tensor
    v_factor: float
    interleaved: bool
    rotary_offset: int

    @property
    def room(self) -> int:
        """How many tokens a sequence can hold."""
        return self.key_cache.shape[1] * (1 if self.page_table is None else self.page_table.shape[1])

    @property
    def rotates_query(self) -> bool:
        return self.query is not None and self.cos is not None


TENSORS = Append._fields.index("k_factor")  # how many of the fields are tensors


def append_in_torch(call: Append) -> Tensor | None:
    """Returns the rotated query, if there is one to rotate. Reads nothing back from a GPU."""
    if not (call.key.numel() and len(call.lens)) or (call.cos is not None and not len(call.cos)):
        return call.query.clone(memory_format=torch.contiguous_format) if call.rotates_query else None  # type: ignore[union-attr]
    sequence, position, is_live = _locate(call)
    key, rotated = call.key.flatten(0, -3), None
    if call.cos is not None and call.sin is not None:
        is_live = is_live & (position < len(call.cos))
        row = position.where(is_live, 0)
        rotary = call.cos[row, None], call.sin[row, None], call.interleaved, call.rotary_offset
        key = rotate(key, *rotary)
        if call.query is not None:
            query = call.query.flatten(0, -3)
            turned = rotate(query, *rotary)
            turned = turned.where(is_live[:, None, None], query.to(turned.dtype))
            rotated = _narrow(turned, query.dtype).contiguous().view(call.query.shape)
    pages, page_size = call.key_cache.shape[:2]
    if not (pages and call.room):
        return rotated

    is_live = is_live & (position < call.room)
    position = position.where(is_live, 0)
    page = sequence if call.page_table is None else call.page_table[sequence, position // page_size].long()
    is_live = is_live & (page >= 0) & (page < pages)
    places = page.where(is_live, 0), position % page_size
    values = None if call.value is None else call.value.flatten(0, -3)
    for cache, rows, descale, factor in (
        (call.key_cache, key, call.k_descale, call.k_factor),
        (call.value_cache, values, call.v_descale, call.v_factor),
    ):
        if cache is None or rows is None:
            continue
        if cache.dtype in FLOAT8:
            divisor = torch.full((), factor, dtype=torch.float32, device=rows.device) if descale is None else descale
            rows = rows.float() / divisor.float().expand(len(call.lens), rows.shape[1])[sequence, :, None]
        _scatter(cache, places, _narrow(rows, cache.dtype), is_live)
    return rotated


def _locate(call: Append) -> tuple[Tensor, Tensor, Tensor]:
    """Each new token's sequence, its position in it, and whether it has both."""
    token = torch.arange(call.key.shape[:-2].numel(), device=call.key.device)
    if call.offsets is None:
        sequence, index = token // call.key.shape[1], token % call.key.shape[1]
        is_inside = index >= 0
    else:
        sequence, index, is_inside = locate_packed(token, call.offsets.long().contiguous(), None)
    start = call.lens[sequence].long()
    position = start + index
    return sequence, position, is_inside & (start >= 0) & (position >= 0)


def _narrow(rows: Tensor, dtype: torch.dtype) -> Tensor:
    top = torch.finfo(dtype).max
    return (rows.clamp(-top, top) if dtype in FLOAT8 else rows).to(dtype)


def _scatter(cache: Tensor, places: tuple[Tensor, Tensor], rows: Tensor, is_live: Tensor) -> None:
    """Selecting the live rows would synchronise. So the others repeat a live one's write, or rewrite what is there."""
    if cache.dtype in FLOAT8:  # torch cannot index every float8 on every device
        cache, rows = cache.view(torch.uint8), rows.view(torch.uint8)
    source = torch.arange(len(rows), device=rows.device).where(is_live, is_live.int().argmax())
    page, slot = places[0][source], places[1][source]
    cache[page, slot] = rows[source].where(is_live.any(), cache[page[:1], slot[:1]])
