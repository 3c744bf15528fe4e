"""torch's CPU flash kernel, called once for each sequence, or for each block of queries under a window."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from unattn import _torch
from unattn.backends.base import Backend
from unattn.backends.common.precision import rounds_float32_matmul
from unattn.backends.common.spans import read_spans
from unattn.backends.sdpa.masks import as_bias, mark_empty_rows, without_repeats
from unattn.device import Device
from unattn.problem import UNBOUNDED, Inputs, Outputs, Problem, lse_dtype
from unattn.rounding import ceil_div, next_power_of_two

_BLOCK_QUERIES = 256  # fewer waste less at a window's edges, but the kernel slows below 192
_FEW_KEYS = 32
_FEW_SEQUENCES = 16
_WORTH_A_CALL = 2**17  # multiplications in one sequence's scores

Index = tuple[slice, slice, slice]  # into [batch, heads, tokens]


class Block(NamedTuple):
    """One call of the kernel."""

    queries: Index
    keys: Index
    is_causal: bool  # top-left
    bias: Tensor | None


class CpuFlash(Backend):
    name = "sdpa"
    kernel = "cpu"
    torch_switch = "flash"
    device_types = ("cpu",)
    dtypes = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
    features = (
        *("causal", "window", "top_left", "bottom_right"),
        *("padded", "packed", "gapped", "paged", "gqa", "mask", "deterministic"),
    )
    forward_only_features = ("paged",)
    _judges_by_kind = _skips_unseen_pages = True

    def version(self) -> str:
        return f"torch {torch.__version__}"

    def drawback(self, problem: Problem, device: Device, backward: bool) -> str | None:
        sequences = next_power_of_two(problem.sequences)
        if problem.q.form == problem.kv.form == "dense" or sequences <= _FEW_SEQUENCES:
            return None
        queries, keys = (
            next_power_of_two(side.tokens) / sequences if side.is_packed else next_power_of_two(side.longest)
            for side in (problem.q, problem.kv)
        )
        is_small = queries * keys * problem.heads * problem.dim < _WORTH_A_CALL
        return "would be called once for each of many short sequences" if is_small else None

    def forward(self, problem: Problem, inputs: Inputs) -> tuple[Tensor, Tensor]:
        dtype, q = _arithmetic_dtype(problem), problem.q
        problem, query, _ = _scale_first(problem, _heads_first(inputs.query, dtype))
        keys_of = _key_source(problem, inputs, dtype)
        if block := _whole_call(problem, inputs, dtype):
            out, lse = _attend(problem, block, query, *keys_of(block.keys))
        else:
            out = query.new_zeros((q.batch, q.tokens, problem.heads, problem.dim_v)).transpose(1, 2)
            lse = query.new_full(out.shape[:3], -math.inf, dtype=problem.lse_dtype)
            for block in _blocks(problem, inputs, dtype):
                parts = query[block.queries], *keys_of(block.keys)
                out[block.queries], lse[block.queries] = _attend(problem, block, *parts)
        if dtype != problem.dtype:
            out, lse = out.to(problem.dtype), lse.to(problem.lse_dtype)
        return out.transpose(1, 2), lse

    def backward(
        self, problem: Problem, inputs: Inputs, outputs: Outputs, grad_out: Tensor, grad_lse: Tensor | None
    ) -> list[Tensor]:
        dtype = _arithmetic_dtype(problem)
        dout, query, key, value, out = (_heads_first(x, dtype) for x in (grad_out, *inputs[:3], outputs.out))
        problem, query, moved_scale = _scale_first(problem, query)
        lse = outputs.lse.to(lse_dtype(dtype)).nan_to_num(math.nan, math.inf, 0.0)  # its mark of an empty row
        if block := _whole_call(problem, inputs, dtype):
            grads = _differentiate(problem, block, dout, query, key, value, out, lse)
        else:
            grads = tuple(x.new_zeros(x.shape, dtype=lse.dtype).transpose(1, 2) for x in inputs[:3])
            for block in _blocks(problem, inputs, dtype):
                i, j = block.queries, block.keys
                parts = _differentiate(problem, block, dout[i], query[i], key[j], value[j], out[i], lse[i])
                for grad, index, part in zip(grads, (i, j, j), parts, strict=True):
                    grad[index].add_(part)
        if moved_scale != 1:
            grads[0].mul_(moved_scale)
        return [grad.transpose(1, 2).to(problem.dtype) for grad in grads]


def _scale_first(problem: Problem, query: Tensor) -> tuple[Problem, Tensor, float]:
    """Moves the scale into the query, and says by what that was multiplied.

    The kernel's two passes round a scaled score differently, which spoils the gradients of large ones. A power of two
    rounds nothing, and in 16 bits scaling the query would cost more accuracy than it saves.
    """
    if query.itemsize == 2 or math.frexp(problem.scale)[0] == 0.5:
        return problem, query, 1.0
    return problem._replace(scale=1.0), query * problem.scale, problem.scale


def _key_source(problem: Problem, inputs: Inputs, dtype: torch.dtype) -> Callable[[Index], list[Tensor]]:
    """A function from a block's `keys` to its keys and values. Pages are gathered for one block at a time."""
    table, size = inputs.page_table, problem.kv.tokens
    if table is None:
        whole = [_heads_first(tensor, dtype) for tensor in (inputs.key, inputs.value)]
        return lambda index: [tensor[index] for tensor in whole]

    def gather(index: Index) -> list[Tensor]:
        rows, _, keys = index
        pages = table[rows, keys.start // size : ceil_div(keys.stop, size)]
        first = keys.start % size
        gathered = (cache[pages].flatten(1, 2).narrow(1, first, keys.stop - keys.start) for cache in inputs[1:3])  # type: ignore[index]
        return [_heads_first(tensor, dtype) for tensor in gathered]

    return gather


def _attend(problem: Problem, block: Block, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    bias = block.bias
    if bias is None and (key.shape[2] < _FEW_KEYS or (block.is_causal and query.shape[2] < _FEW_KEYS)):
        # With no mask and less than a SIMD vector of keys, it turns a row of NaN scores into zeros.
        bias = query.new_zeros((1, key.shape[2]))
    out, lse = _torch.cpu_forward(query, key, value, 0.0, block.is_causal, attn_mask=bias, scale=problem.scale)
    if problem.needs_lse and problem.mask is not None and bias is not None and not lse.all():
        mark_empty_rows(lse, bias, 0 if block.is_causal else None)
    return out, lse


def _differentiate(problem: Problem, block: Block, *tensors: Tensor) -> tuple[Tensor, ...]:
    return _torch.cpu_backward(*tensors, 0.0, block.is_causal, attn_mask=block.bias, scale=problem.scale)


def _arithmetic_dtype(problem: Problem) -> torch.dtype:
    return torch.float64 if problem.dtype == torch.float32 and rounds_float32_matmul(problem.device) else problem.dtype


def _heads_first(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    # It ignores the last stride, and BLAS refuses rows that overlap.
    _, token_stride, _, last_stride = tensor.stride()
    if last_stride != 1 or token_stride < tensor.shape[3] or tensor.dtype != dtype:
        tensor = tensor.new_empty(tensor.shape, dtype=dtype).copy_(tensor)
    return tensor.transpose(1, 2)


def _bias(mask: Tensor, dtype: torch.dtype) -> Tensor:
    mask = without_repeats(mask)
    # With 16-bit queries it also takes a float32 mask.
    dtype = dtype if mask.dtype in (torch.bool, dtype) else lse_dtype(dtype)
    return mask if mask.dtype == dtype and mask.stride(3) == 1 else as_bias(mask, dtype)


def _whole_call(problem: Problem, inputs: Inputs, dtype: torch.dtype) -> Block | None:
    """The one block that is the whole call, if the kernel can take it as it is."""
    is_causal = problem.right == 0 and (not problem.bottom_right or problem.q.tokens == problem.kv.tokens)
    is_dense = problem.q.form == problem.kv.form == "dense"
    if not (is_dense and problem.left == UNBOUNDED and (is_causal or problem.right == UNBOUNDED)):
        return None
    everything = (slice(None),) * 3
    return Block(everything, everything, is_causal, None if inputs.mask is None else _bias(inputs.mask, dtype))


def _blocks(problem: Problem, inputs: Inputs, dtype: torch.dtype) -> Iterator[Block]:
    """None is empty, which would kill the process, and the band leaves each of its queries a key."""
    band_bias = functools.lru_cache(1)(_band_bias)  # all but a sequence's first and last blocks share one
    for sequences, (q_rows, q_start, q_len), (kv_rows, kv_start, kv_len) in _sequences(problem, inputs):
        shift = kv_len - q_len if problem.bottom_right else 0
        # Query i sees the keys from i + low to i + high.
        low = -q_len if problem.left == UNBOUNDED else shift - problem.left
        high = kv_len if problem.right == UNBOUNDED else shift + problem.right
        first, end = max(0, -high), min(q_len, kv_len - low) if kv_len else 0
        is_causal = low <= 1 - q_len and high <= 0
        is_banded = not is_causal and (low > 1 - q_len or high < kv_len - 1)
        height = _BLOCK_QUERIES if is_banded else max(q_len, 1)
        for top in range(first, end, height):
            i = slice(top, min(top + height, end))
            j = slice(max(0, top + low), min(kv_len, i.stop + high))
            bias = None
            if is_banded:
                bias = band_bias(i.stop - top, j.stop - j.start, top + low - j.start, top + high - j.start, dtype)
            if inputs.mask is not None:
                index = zip(inputs.mask.shape, (sequences, slice(None), i, j), strict=True)
                given = _bias(inputs.mask[tuple(slice(None) if size == 1 else part for size, part in index)], dtype)
                bias = given if bias is None else given.where(bias == 0, -math.inf).contiguous()
            queries = (q_rows, slice(None), slice(q_start + i.start, q_start + i.stop))
            keys = (kv_rows, slice(None), slice(kv_start + j.start, kv_start + j.stop))
            yield Block(queries, keys, is_causal, bias)


def _sequences(
    problem: Problem, inputs: Inputs
) -> Iterator[tuple[slice, tuple[slice, int, int], tuple[slice, int, int]]]:
    """Which sequences, then each side's batch rows, first token and length. A dense batch goes as one."""
    if problem.q.form == problem.kv.form == "dense":
        yield slice(None), (slice(None), 0, problem.q.tokens), (slice(None), 0, problem.kv.tokens)
        return
    q_spans = read_spans(problem.q, problem.sequences, inputs.q_offsets, inputs.q_lens)
    kv_spans = read_spans(problem.kv, problem.sequences, inputs.kv_offsets, inputs.kv_lens)
    for index, spans in enumerate(zip(q_spans, kv_spans, strict=True)):
        q, kv = ((slice(row, row + 1), start, length) for row, start, length in spans)
        yield slice(index, index + 1), q, kv


def _band_bias(queries: int, keys: int, low: int, high: int, dtype: torch.dtype) -> Tensor:
    visible = torch.ones((queries, keys), dtype=torch.bool, device="cpu").triu_(low).tril_(high)
    return as_bias(visible, dtype)
