"""Validates the values of a side's lengths where they can be read, and puts them on the device as int32."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from unattn import env
from unattn.device import is_capturing
from unattn.problem import Form, Side

Lengths = Tensor | Sequence[int]


class Sequences(NamedTuple):
    side: Side
    number: int
    host_lens: Sequence[int] | None = None  # if they were read
    host_table: Sequence[Sequence[int]] | None = None  # likewise

    @property
    def known_lens(self) -> Sequence[int] | None:
        return [self.side.tokens] * self.number if self.side.form == "dense" else self.host_lens


def form_of(batch: int, offsets: Lengths | None, lens: Lengths | None, paged: bool) -> Form:
    if paged:
        return "paged"
    if offsets is not None:
        return "packed" if lens is None else "gapped"
    if lens is None:
        return "dense"
    return "padded" if batch == count_entries(lens) else "packed"


def count_entries(lengths: Lengths) -> int:
    # len() of a tensor would fix a size that torch.compile should leave dynamic.
    return lengths.shape[0] if isinstance(lengths, Tensor) else len(lengths)


def read_side(
    suffix: str,
    tensor: Tensor,
    offsets: Lengths | None,
    lens: Lengths | None,
    bound: int | None,
    compiled: bool,
    page_table: Tensor | None = None,
) -> Sequences:
    """`suffix` is "Q" or "KV", and `bound` is that side's max_seqlen."""
    batch, tokens = tensor.shape[:2]
    device = tensor.device
    form = form_of(batch, offsets, lens, page_table is not None)
    if form == "dense":
        return Sequences(Side(form, batch, tokens, tokens), batch)
    room = tokens if page_table is None else tokens * page_table.shape[1]
    may_sync = ((bound is None and not compiled) or env.checks_everything()) and not is_capturing(device)
    host_offsets, host_lens, host_table = _read(offsets, may_sync), _read(lens, may_sync), None

    if host_offsets is not None:
        if page_table is None:
            _check_offsets(suffix, host_offsets, host_lens, tokens)
        else:  # only their differences count
            _check_offsets(suffix, host_offsets, None, max(host_offsets))
        if lens is None:
            host_lens = _differences(host_offsets)
    if host_lens is None:
        longest = room if bound is None else min(bound, room)
    else:
        longest = _check_lens(suffix, host_lens, form, room, bound)
        host_table = _read(page_table, may_sync)

    count = count_entries(lens) if lens is not None else count_entries(offsets) - 1  # type: ignore[arg-type]
    return Sequences(Side(form, batch, tokens, longest), count, host_lens, host_table)


def place_side(
    side: Side, offsets: Lengths | None, lens: Lengths | None, device: torch.device
) -> tuple[Tensor | None, Tensor | None]:
    """The offsets and lengths that Inputs has for that side."""
    if side.form == "packed" and offsets is None:
        assert lens is not None
        offsets, lens = _accumulate(lens), None
    elif side.form == "paged" and offsets is not None:
        lens = _differences(offsets) if lens is None else lens
        offsets = None
    return to_device(offsets, device), to_device(lens, device)


def to_device(values: Lengths | None, device: torch.device) -> Tensor | None:
    if values is None:
        return None
    if not isinstance(values, Tensor):
        values = torch.tensor(values, dtype=torch.int32, device="cpu")
    if values.device == device:
        return (values if values.dtype == torch.int32 else values.int()).contiguous()
    if is_capturing(device) and values.numel():
        # A captured copy would reread host memory that is freed by then, so the values go into the graph itself.
        entries = [torch.full((), value, dtype=torch.int32, device=device) for value in values.flatten().tolist()]
        return torch.stack(entries).view(values.shape)
    # The copy is pageable, so it is staged at once and the caller may then overwrite a pinned original.
    return values.to(torch.int32, copy=True).contiguous().to(device, non_blocking=True)


def _read(values: Lengths | None, may_sync: bool) -> Sequence | None:
    if isinstance(values, Tensor):
        return values.tolist() if may_sync or values.is_cpu else None
    return values


def _accumulate(lens: Lengths) -> Lengths:
    if isinstance(lens, Tensor):
        return torch.nn.functional.pad(lens.cumsum(0, dtype=torch.int32), (1, 0))
    return [0, *itertools.accumulate(lens)]


def _differences(offsets: Lengths) -> Any:
    return (
        offsets.diff() if isinstance(offsets, Tensor) else [end - start for start, end in itertools.pairwise(offsets)]
    )


def _check_offsets(suffix: str, offsets: Sequence[int], lens: Sequence[int] | None, tokens: int) -> None:
    name = f"cumulative_seqlen_{suffix}"
    if offsets[0] < 0 or offsets[-1] > tokens:
        raise ValueError(f"{name} must lie between 0 and the {tokens} tokens, got {offsets[0]} to {offsets[-1]}")
    for index, (start, end) in enumerate(itertools.pairwise(offsets)):
        if end < start:
            raise ValueError(f"{name} must not decrease, got {start} then {end} at index {index}")
        if lens is not None and lens[index] > end - start:
            raise ValueError(
                f"seqlens_{suffix}[{index}] must fit the {end - start} tokens that {name} gives it, got {lens[index]}"
            )


def _check_lens(suffix: str, lens: Sequence[int], form: Form, room: int, bound: int | None) -> int:
    name, longest = f"seqlens_{suffix}", max(lens, default=0)
    if min(lens, default=0) < 0:
        raise ValueError(f"{name} must not be negative, got {min(lens)}")
    if form == "packed" and sum(lens) > room:
        raise ValueError(f"{name} must sum to at most the {room} packed tokens, got {sum(lens)}")
    if longest > room:
        raise ValueError(f"{name} must be at most the {room} tokens that a sequence has room for, got {longest}")
    if bound is not None and longest > bound:
        raise ValueError(f"max_seqlen_{suffix} must be at least the longest length, {longest}, got {bound}")
    return longest
