"""Checks the dtypes, devices and shapes of a call's tensors. ops.lengths checks the values of its lengths.

The ops check again when they run, because a recorded program may be given other tensors than its example.
"""

from typing import Any

import torch
from torch import Tensor

from unattn.arguments.table import Options
from unattn.layouts import from_bshd, spell
from unattn.ops.lengths import count_entries
from unattn.problem import DIFFERENTIABLE, FLOAT8, UNBOUNDED, Inputs

FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_INTEGERS = (torch.int32, torch.int64, torch.int16, torch.int8, torch.uint8)
_LENGTH_NAMES = ("cumulative_seqlen_Q", "seqlens_Q", "cumulative_seqlen_KV", "seqlens_KV")


def validate(inputs: Inputs, options: Options, layout: str = "bshd") -> None:
    """`layout` is the one that the caller used, for the messages."""
    query, key, value, mask, sinks, alibi, q_offsets, q_lens, kv_offsets, kv_lens, table = inputs[:11]
    device, q_shape, kv_shape = query.device, query.shape, key.shape
    check_qkv(query, key, value, layout)
    is_dense = q_offsets is None and q_lens is None and kv_offsets is None and kv_lens is None and table is None
    if is_dense and q_shape[0] != kv_shape[0]:
        raise ValueError(f"query and key must have the same batch size, got {q_shape[0]} and {kv_shape[0]}")
    sequences = q_shape[0] if is_dense else _count_sequences(inputs, device)
    heads = q_shape[2]
    if options.shared_prefix is not None and table is None:
        raise ValueError(f"shared_prefix is for a paged cache, so it needs page_table, got {options.shared_prefix}")
    if mask is not None:
        # One length in one row is both padded and packed, so its mask may be either's.
        by_position = table is not None or (not is_dense and (q_shape[0] == 1 or kv_shape[0] == 1))
        check_mask(mask, (sequences, heads, q_shape[1], kv_shape[1]), by_position, device)
    if sinks is not None:
        _check_floats("sinks", sinks, device)
        if sinks.ndim != 1 or sinks.shape[0] != heads:
            raise ValueError(f"sinks must be [H] = ({heads},), got shape {tuple(sinks.shape)}")
    if alibi is not None:
        _check_floats("alibi_slopes", alibi, device)
        if alibi.ndim not in (1, 2) or alibi.shape[-1] != heads or not _broadcasts(alibi.shape, (sequences, heads)):
            raise ValueError(
                f"alibi_slopes must be [H] = ({heads},) or [B, H] = {(sequences, heads)}, "
                f"got shape {tuple(alibi.shape)}"
            )
    if not (inputs.q_descale is None and inputs.k_descale is None and inputs.v_descale is None):
        _check_descales(inputs, (sequences, kv_shape[2]))
    if inputs.key_indices is not None:
        _check_key_indices(inputs.key_indices, query, kv_shape[2], layout)
    for capture in inputs.captures or ():
        _check_device("a tensor that score_mod or mask_mod uses", capture, device)
        if capture.is_nested or capture.layout != torch.strided:
            raise TypeError("score_mod and mask_mod can index only plain strided tensors, got a nested or sparse one")
    if options.left != UNBOUNDED or options.right != UNBOUNDED or alibi is not None:
        _check_alignment(options.alignment, is_dense, q_shape[1], kv_shape[1])


def with_gradient_needs(inputs: Inputs, options: Options) -> Options:
    """Sets whether a backward pass may follow, and which of the mask and the captures it must give gradients."""
    if not torch.is_grad_enabled():
        return options
    if inputs.alibi is not None and inputs.alibi.requires_grad:
        raise ValueError("alibi_slopes gets no gradient but requires one; detach it, or learn a float attn_mask")
    is_float8, backward = inputs.key.dtype in FLOAT8, False
    for index, descale in enumerate((inputs.q_descale, inputs.k_descale, inputs.v_descale) if is_float8 else ()):
        if isinstance(descale, Tensor) and descale.requires_grad:
            raise ValueError(f"descale[{index}] gets no gradient but requires one; detach it")
    for index in DIFFERENTIABLE[:-1]:
        tensor: Any = inputs[index]
        backward = backward or (tensor is not None and tensor.requires_grad)
    capture_grads = sum([1 << number for number, x in enumerate(inputs.captures or ()) if x.requires_grad])
    backward = backward or capture_grads != 0
    if backward and (inputs.page_table is not None or is_float8):
        raise ValueError(
            f"{'float8 inputs are' if inputs.page_table is None else 'page_table is'} for inference, but an input "
            "requires a gradient; call attention under torch.no_grad(), or detach the inputs"
        )
    mask_grad = inputs.mask is not None and inputs.mask.requires_grad
    return options._replace(backward=True, mask_grad=mask_grad, capture_grads=capture_grads) if backward else options


def has_sequences_in_rows(inputs: Inputs) -> bool:
    """Whether each row of the batch is one sequence, so that rows can be added or taken away. Reads only shapes."""
    if not (inputs.q_offsets is None and inputs.kv_offsets is None and inputs.page_table is None):
        return False
    (batch, queries, _, _), (kv_batch, keys, _, _) = inputs.query.shape, inputs.key.shape
    for lens in (inputs.q_lens, inputs.kv_lens):
        if lens is not None and (len(lens) if isinstance(lens, list) else lens.shape[0]) != batch:
            return False
    # A single row's mask may be a packed one's.
    return batch == kv_batch and (inputs.mask is None or _broadcasts(inputs.mask.shape[-2:], (queries, keys)))


def check_qkv(query: Tensor, key: Tensor, value: Tensor, layout: str) -> None:
    device, dtype = query.device, query.dtype
    if key.device != device or value.device != device:
        _check_device("key", key, device)
        _check_device("value", value, device)
    if not (dtype == key.dtype == value.dtype and dtype in FLOATS):
        _check_float8_dtypes(dtype, key.dtype, value.dtype)
    (_, _, heads, dim), (kv_batch, kv_tokens, heads_kv, dim_k), v_shape = query.shape, key.shape, value.shape
    if dim != dim_k or dim == 0:
        raise ValueError(f"query and key must have the same positive head dim, got {dim} and {dim_k}")
    if v_shape[0] != kv_batch or v_shape[1] != kv_tokens or v_shape[2] != heads_kv or v_shape[3] == 0:
        shapes = [tuple(from_bshd(x, layout).shape) for x in (key, value)]
        raise ValueError(
            "value must have key's shape but for its head dim, which must be positive, "
            f"got key {shapes[0]} and value {shapes[1]}"
        )
    if heads == 0 or heads_kv == 0 or heads % heads_kv != 0:
        raise ValueError(
            f"query's heads must be a positive multiple of key's, got {heads} and {heads_kv}, "
            f"reading layout={layout!r} as {spell(layout)}"
        )


def check_mask(mask: Tensor, full: tuple[int, ...], by_position: bool, device: torch.device) -> None:
    """If `by_position`, its last two axes are positions within a sequence, which `normalise` checks."""
    _check_device("attn_mask", mask, device)
    if mask.dtype != torch.bool and mask.dtype not in FLOATS:
        raise TypeError(f"attn_mask must be bool (True is visible) or a float (it is added), got {mask.dtype}")
    fixed_axes = 2 if by_position else 4
    shape = (1,) * (4 - mask.ndim) + tuple(mask.shape)
    if mask.ndim > 4 or not _broadcasts(shape[:fixed_axes], full[:fixed_axes]):
        expected = (*full[:2], "longest Q", "longest KV") if by_position else full
        raise ValueError(f"attn_mask must broadcast to [B, H, Sq, Skv] = {expected}, got shape {tuple(mask.shape)}")


def check_integers(name: str, tensor: Tensor, rank: int, device: torch.device) -> None:
    if tensor.dtype not in _INTEGERS:
        raise TypeError(f"{name} must have an integer dtype, got {tensor.dtype}")
    if tensor.ndim != rank:
        raise ValueError(f"{name} must be {rank}-D, got shape {tuple(tensor.shape)}")
    if tensor.device != device and tensor.device.type != "cpu":
        raise ValueError(f"{name} must be on the CPU or the query's device, {device}, got {tensor.device}")


def _count_sequences(inputs: Inputs, device: torch.device) -> int:
    q_offsets, q_lens, kv_offsets, kv_lens = lengths = inputs[6:10]
    q_batch, kv_batch, table = inputs.query.shape[0], inputs.key.shape[0], inputs.page_table
    is_shared = q_offsets is kv_offsets and q_lens is kv_lens
    for index in range(2 if is_shared else 4):
        tensor = lengths[index]
        if tensor is not None and not isinstance(tensor, list):
            check_integers(_LENGTH_NAMES[index], tensor, 1, device)
    sequences = _count("Q", q_batch, q_offsets, q_lens)
    if table is not None:
        kv_sequences = _count_paged(inputs.key, table, kv_offsets, kv_lens)
    else:
        kv_sequences = sequences if is_shared and q_batch == kv_batch else _count("KV", kv_batch, kv_offsets, kv_lens)
    if sequences != kv_sequences:
        raise ValueError(
            f"the Q and KV sides must hold the same number of sequences, got {sequences} and {kv_sequences}; "
            "check seqlens_Q, seqlens_KV and their cumulative forms against the batch sizes"
        )
    return sequences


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


def _count_paged(key: Tensor, table: Tensor, offsets: Any, lens: Any) -> int:
    if key.shape[1] == 0:
        raise ValueError(f"key must be [pages, page_size, Hkv, D] with a positive page size, got {tuple(key.shape)}")
    check_integers("page_table", table, 2, key.device)
    if lens is None and offsets is None:
        raise ValueError("page_table needs seqlens_KV or cumulative_seqlen_KV")
    count = _count("KV", 1, offsets, lens)
    if table.shape[0] != count:
        given = f"cumulative_seqlen_KV's {count} sequences" if lens is None else f"seqlens_KV's {count} entries"
        raise ValueError(f"page_table must have a row for each of {given}, got shape {tuple(table.shape)}")
    return table.shape[0]


def _check_descales(inputs: Inputs, shape: tuple[int, int]) -> None:
    if inputs.key.dtype not in FLOAT8:
        raise ValueError(f"descale is for float8 keys and values, got {inputs.key.dtype}")
    for index, descale in enumerate((inputs.q_descale, inputs.k_descale, inputs.v_descale)):
        if isinstance(descale, Tensor):
            name = f"descale[{index}]"
            _check_floats(name, descale, inputs.key.device)
            if not _broadcasts(descale.shape, shape):
                raise ValueError(
                    f"{name} must broadcast to [sequences, Hkv] = {shape}, got shape {tuple(descale.shape)}"
                )


def _check_key_indices(indices: Tensor, query: Tensor, heads_kv: int, layout: str) -> None:
    _check_device("key_indices", indices, query.device)
    check_integers("key_indices", indices, 4, query.device)
    (batch, tokens, heads, _), (q_batch, q_tokens, _, _) = indices.shape, query.shape
    if batch != q_batch or tokens != q_tokens or (heads != heads_kv and heads != 1):
        raise ValueError(
            f"key_indices must have the shape of query, {tuple(from_bshd(query, layout).shape)}, but with {heads_kv} "
            f"or 1 heads and any last axis, got {tuple(from_bshd(indices, layout).shape)}"
        )


def _check_alignment(alignment: str, is_dense: bool, queries: int, keys: int) -> None:
    if alignment in ("top_left", "bottom_right") or (queries == keys if is_dense else alignment != "unnamed"):
        return
    lengths = f"there are {queries} queries and {keys} keys" if is_dense else "they may differ here"
    raise ValueError(
        f"causal_type={'DontCare' if alignment == 'dont_care' else None} needs equal lengths, but {lengths}. Choose "
        "CausalType.TopLeft (the first query is level with the first key) or CausalType.BottomRight (the last with the "
        "last, as in decoding)"
    )


def _check_float8_dtypes(query: torch.dtype, key: torch.dtype, value: torch.dtype) -> None:
    if not (query in FLOATS + FLOAT8 and key in FLOAT8 and value in FLOAT8):
        raise TypeError(
            "query, key and value must share one of float16, bfloat16, float32 and float64, unless key and value, "
            f"or all three, are float8_e4m3fn or float8_e5m2; got {query}, {key} and {value}"
        )


def _check_floats(name: str, tensor: Tensor, device: torch.device) -> None:
    _check_device(name, tensor, device)
    if not tensor.is_floating_point():
        raise TypeError(f"{name} must have a float dtype, got {tensor.dtype}")


def _check_device(name: str, tensor: Tensor, device: torch.device) -> None:
    if tensor.device != device:
        raise ValueError(f"{name} must be on the query's device, {device}, got {tensor.device}")


def _broadcasts(shape: tuple[int, ...], full: tuple[int, ...]) -> bool:
    # A loop, because torch 2.9 cannot trace all() over symbolic sizes.
    for axis in range(1, min(len(shape), len(full)) + 1):
        if shape[-axis] != full[-axis] and shape[-axis] != 1:
            return False
    return len(shape) <= len(full)
