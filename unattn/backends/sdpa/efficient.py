"""torch's memory-efficient GPU kernel: the one with masks and float32."""

import math
from collections.abc import Collection, Container

import torch
import torch.nn.functional as F
from torch import Tensor

from unattn import _torch
from unattn.architectures import FROM_MAXWELL, ROCM
from unattn.backends.base import Backend
from unattn.backends.common.memory import OFFSET_LIMIT, accumulator_refusals, aligned, size_refusals
from unattn.backends.sdpa.masks import as_bias, mark_empty_rows, without_repeats
from unattn.device import Device
from unattn.problem import Gradients, Inputs, Mask, Outputs, Problem
from unattn.rounding import round_up

_NOT_CAUSAL, _TOP_LEFT, _BOTTOM_RIGHT = range(3)  # the op's custom_mask_type


class Efficient(Backend):
    name = "sdpa"
    kernel = "efficient"
    torch_switch = "mem_efficient"
    device_types = ("cuda",)
    architectures: Container[str] = FROM_MAXWELL
    dtypes = (torch.float16, torch.bfloat16, torch.float32)
    features: Collection[str] = ("causal", "top_left", "bottom_right", "dim_v", "mask", "mask_grad", "deterministic")
    head_dim_multiple = 8
    max_head_dim = 65536
    max_batch_and_heads = 65535
    lse_multiple = 32  # it pads the LSE's queries

    def version(self) -> str:
        return f"torch {torch.__version__}"

    def refusals(self, problem: Problem, device: Device, backward: bool) -> list[str]:
        reasons = super().refusals(problem, device, backward) + size_refusals(problem)
        if problem.dtype == torch.bfloat16 and 0 < device.capability < 80:
            reasons.append(f"takes bfloat16 from sm80, not on {device.arch}")
        if (_diagonal(problem) or 0) < 0:
            reasons.append("does not support bottom-right alignment with more queries than keys")
        if backward:
            reasons += accumulator_refusals(problem, problem.q.batch * round_up(problem.q.tokens, 128))
        return reasons if problem.mask is None else reasons + _mask_refusals(problem, problem.mask, backward)

    def forward(self, problem: Problem, inputs: Inputs) -> tuple[Tensor, Tensor | None]:
        bias = _bias(problem, inputs.mask)
        out, lse, *_ = _torch.efficient_forward(
            aligned(inputs.query),
            aligned(inputs.key),
            aligned(inputs.value),
            _expand(problem, bias),
            *(None,) * 4,  # the offsets and longest lengths of packed input
            0.0,
            _causal_type(problem),
            True,  # without the LSE, a shortcut for broadcast KV heads drops the causal mask
            scale=problem.scale,
        )
        if not problem.needs_lse:
            return out, None
        lse = lse[..., : problem.q.tokens]
        if bias is not None:
            mark_empty_rows(lse, bias, _diagonal(problem))
        return out, lse

    def backward(
        self, problem: Problem, inputs: Inputs, outputs: Outputs, grad_out: Tensor, grad_lse: Tensor | None
    ) -> Gradients:
        queries, diagonal = problem.q.tokens, _diagonal(problem)
        # An LSE of +inf makes a row's probabilities 0.
        lse = F.pad(outputs.lse, (0, round_up(queries, self.lse_multiple) - queries), value=math.inf)
        lse = lse.nan_to_num(math.nan, math.inf, math.inf)
        no_seed = lse.new_empty((), dtype=torch.int64)
        dq, dk, dv, dbias = _torch.efficient_backward(
            aligned(grad_out.contiguous()),
            aligned(inputs.query),
            aligned(inputs.key),
            aligned(inputs.value),
            _expand(problem, _bias(problem, inputs.mask)),
            aligned(outputs.out),
            None,  # offsets of packed queries
            None,  # and of keys
            queries,
            problem.kv.tokens,
            lse,
            0.0,
            no_seed,
            no_seed,
            _causal_type(problem),
            problem.mask_grad,
            scale=problem.scale,
            num_splits_key=1 if problem.deterministic else None,
        )
        if inputs.mask is None or not problem.mask_grad:
            return Gradients(dq, dk, dv)
        if diagonal is not None:
            dbias = dbias.tril(diagonal)  # the tiles that it skipped were never written
        return Gradients(dq, dk, dv, dbias.sum_to_size(inputs.mask.shape).to(inputs.mask.dtype))


class RocmEfficient(Efficient):
    kernel = "ROCm efficient"
    architectures = ROCM
    features = ("causal", "top_left", "mask")
    max_head_dim = 256
    lse_multiple = 1

    def refusals(self, problem: Problem, device: Device, backward: bool) -> list[str]:
        reasons = super().refusals(problem, device, backward)
        if problem.mask is not None and problem.is_causal:  # torch drops AOTriton's error, and returns unwritten memory
            reasons.append("has no kernel for attn_mask together with is_causal")
        return reasons


def _mask_refusals(problem: Problem, mask: Mask, backward: bool) -> list[str]:
    reasons = []
    _, _, rows, columns = mask.shape
    if mask.dtype not in (torch.bool, problem.dtype) and problem.dtype != torch.float32:
        reasons.append(f"would round a {mask.dtype} attn_mask to the query's {problem.dtype}")
    if columns < problem.kv.tokens:
        reasons.append("would write out an attn_mask that broadcasts over the keys")
    if backward and problem.mask_grad and rows < problem.q.tokens:
        reasons.append("would write out the gradient of an attn_mask that broadcasts over the queries")
    if rows * round_up(columns, 8) >= OFFSET_LIMIT:
        reasons.append(f"takes an attn_mask of under 2**31 elements a head, not {rows} x {columns}")
    return reasons


def _diagonal(problem: Problem) -> int | None:
    """The last key that the first query sees, if the call is causal."""
    if problem.right != 0:
        return None
    return problem.kv.tokens - problem.q.tokens if problem.bottom_right else 0


def _causal_type(problem: Problem) -> int:
    return _NOT_CAUSAL if problem.right != 0 else _BOTTOM_RIGHT if _diagonal(problem) else _TOP_LEFT


def _bias(problem: Problem, mask: Tensor | None) -> Tensor | None:
    if mask is None:
        return None
    mask = without_repeats(mask).expand(-1, -1, -1, problem.kv.tokens)
    batch_stride, head_stride, row_stride, key_stride = mask.stride()
    is_aligned = mask.data_ptr() % 16 == 0 and (batch_stride | head_stride | row_stride) % 8 == 0
    is_usable = key_stride == 1 and is_aligned and mask.shape[2] * row_stride < OFFSET_LIMIT
    return mask if is_usable and mask.dtype == problem.dtype else as_bias(mask, problem.dtype)


def _expand(problem: Problem, bias: Tensor | None) -> Tensor | None:
    return None if bias is None else bias.expand(problem.sequences, problem.heads, problem.q.tokens, -1)
