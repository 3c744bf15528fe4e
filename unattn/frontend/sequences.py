"""Checks the types and shapes of the arguments that split tensors into sequences. ops.lengths checks their values."""

import numbers
from typing import Any, NamedTuple

import torch
from torch import Tensor

from unattn.frontend.tensors import check_tensor
from unattn.ops.lengths import count_entries, form_of

_INTEGERS = (torch.int32, torch.int64, torch.int16, torch.int8, torch.uint8)


class Split(NamedTuple):
    sequences: int
    equal_lengths: bool = False  # known from the arguments alone
    by_position: bool = False  # a side is packed or paged, so a mask's axes are positions within a sequence
    tensors: tuple[Any, ...] = (None,) * 5  # the fields of Inputs from q_offsets to page_table


def read_split(
    query: Tensor, key: Tensor, q_offsets: Any, q_lens: Any, kv_offsets: Any, kv_lens: Any, page_table: Any
) -> Split:
    q_shape, kv_shape, paged = query.shape, key.shape, page_table is not None
    kv_is_dense = kv_offsets is None and kv_lens is None and not paged
    if kv_is_dense and q_offsets is None and q_lens is None:
        if q_shape[0] != kv_shape[0]:
            raise ValueError(f"query and key must have the same batch size, got {q_shape[0]} and {kv_shape[0]}")
        return Split(q_shape[0], q_shape[1] == kv_shape[1])
    if kv_is_dense:
        if q_shape[0] != kv_shape[0] or q_shape[1] != kv_shape[1]:
            raise ValueError(
                "seqlens_Q or cumulative_seqlen_Q alone means self-attention, so key must have query's batch and "
                f"tokens, {tuple(q_shape[:2])}, got {tuple(kv_shape[:2])}; give seqlens_KV or cumulative_seqlen_KV too"
            )
        kv_offsets, kv_lens = q_offsets, q_lens

    device = query.device
    same_offsets, same_lens = q_offsets is kv_offsets, q_lens is kv_lens
    q_offsets = read_lengths("cumulative_seqlen_Q", q_offsets, device)
    q_lens = read_lengths("seqlens_Q", q_lens, device)
    kv_offsets = q_offsets if same_offsets else read_lengths("cumulative_seqlen_KV", kv_offsets, device)
    kv_lens = q_lens if same_lens else read_lengths("seqlens_KV", kv_lens, device)
    sequences = _count("Q", q_shape[0], q_offsets, q_lens)
    kv_sequences = (
        _count_paged(page_table, kv_offsets, kv_lens, device)
        if paged
        else _count("KV", kv_shape[0], kv_offsets, kv_lens)
    )
    if sequences != kv_sequences:
        raise ValueError(
            f"the Q and KV sides must hold the same number of sequences, got {sequences} and {kv_sequences}; "
            "check seqlens_Q, seqlens_KV and their cumulative forms against the batch sizes"
        )
    forms = (form_of(q_shape[0], q_offsets, q_lens, False), form_of(kv_shape[0], kv_offsets, kv_lens, paged))
    return Split(
        sequences,
        same_lens and (q_lens is not None or same_offsets),
        forms[0] not in ("dense", "padded") or forms[1] not in ("dense", "padded"),
        (q_offsets, q_lens, kv_offsets, kv_lens, page_table),
    )


def read_bound(name: str, bound: Any) -> int | None:
    if bound is None:
        return None
    if isinstance(bound, bool) or not isinstance(bound, (int, torch.SymInt, numbers.Integral)):
        raise TypeError(f"{name} must be an int or None, got {bound!r}")
    if bound < 0:
        raise ValueError(f"{name} must not be negative, got {bound}")
    return bound if isinstance(bound, (int, torch.SymInt)) else int(bound)  # type: ignore[return-value]


def read_lengths(name: str, lengths: Any, device: torch.device) -> Tensor | list[int] | None:
    if lengths is None:
        return None
    if isinstance(lengths, Tensor):
        _check_integers(name, lengths, 1, device)
        return lengths
    if not isinstance(lengths, (list, tuple)):
        raise TypeError(f"{name} must be a list, a tuple or an integer tensor, got {type(lengths).__name__}")
    for length in lengths:
        if type(length) is not int and (isinstance(length, bool) or not isinstance(length, numbers.Integral)):
            raise TypeError(f"{name} must hold integers, got {length!r}")
    return [int(length) for length in lengths]


def _check_integers(name: str, tensor: Tensor, rank: int, device: torch.device) -> None:
    if tensor.dtype not in _INTEGERS:
        raise TypeError(f"{name} must have an integer dtype, got {tensor.dtype}")
    if tensor.ndim != rank:
        raise ValueError(f"{name} must be {rank}-D, got shape {tuple(tensor.shape)}")
    if tensor.device != device and tensor.device.type != "cpu":
        raise ValueError(f"{name} must be on the CPU or the query's device, {device}, got {tensor.device}")


def _count(suffix: str, batch: int, offsets: Any, lens: Any) -> int:
    if offsets is None:
        count = batch if lens is None else count_entries(lens)
        if batch != 1 and count != batch:
            raise ValueError(
                f"seqlens_{suffix} must have one entry for each of the {batch} batch rows, got {count}; "
                "packed sequences need a batch of 1"
            )
        return count
    name, count = f"cumulative_seqlen_{suffix}", count_entries(offsets) - 1
    if batch != 1:
        raise ValueError(f"{name} describes packed sequences, which need a batch of 1 or layout='thd', got {batch}")
    if count < 0:
        raise ValueError(f"{name} must have one entry more than there are sequences, got none")
    if lens is not None and count_entries(lens) != count:
        raise ValueError(f"seqlens_{suffix} must have one entry fewer than {name}, {count}, got {count_entries(lens)}")
    return count


def _count_paged(page_table: Any, offsets: Any, lens: Any, device: torch.device) -> int:
    check_tensor("page_table", page_table)
    _check_integers("page_table", page_table, 2, device)
    if lens is None or offsets is not None:
        raise ValueError("page_table needs seqlens_KV, and cannot be combined with cumulative_seqlen_KV")
    if page_table.shape[0] != count_entries(lens):
        raise ValueError(
            f"page_table must have a row for each of seqlens_KV's {count_entries(lens)} entries, "
            f"got shape {tuple(page_table.shape)}"
        )
    return page_table.shape[0]
