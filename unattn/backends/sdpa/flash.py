"""The FlashAttention-2 inside torch, on CUDA."""

import math
from typing import Any

import torch
from einops import rearrange
from torch import Tensor

from unattn.backends.base import Backend
from unattn.backends.memory import accumulator_refusals, aligned, size_refusals
from unattn.device import Device
from unattn.problem import UNBOUNDED, Inputs, Outputs, Problem, Side
from unattn.rounding import round_up
from unattn.tokens import locate_tokens

_GRID_LIMIT = 65535
_SMALL_SHARED_MEMORY = (86, 89, 120, 121)
_MAX_DROPOUT = 0.9


class Flash(Backend):
    name = "sdpa"
    kernel = "flash"
    torch_switch = "flash"
    device_types = ("cuda",)
    # Not "deterministic": only torch's global flag makes it so, and that may change before the backward pass.
    features = ("causal", "window", "bottom_right", "padded", "packed", "gapped", "gqa", "dropout")
    head_dim_multiple = 8
    max_head_dim = 256
    max_batch_and_heads = _GRID_LIMIT

    def probe(self, device: Device) -> str | None:
        if not 80 <= device.capability <= 121:
            return f"runs on NVIDIA sm80 to sm121, not {device.arch}"
        return None if torch.backends.cuda.is_flash_attention_available() else "is not in this build of torch"

    def version(self) -> str:
        return f"torch {torch.__version__}"

    def refusals(self, problem: Problem, device: Device, backward: bool) -> list[str]:
        reasons = super().refusals(problem, device, backward) + size_refusals(problem)
        queries, keys, dim = problem.q.longest, problem.kv.longest, problem.dim
        # It takes a right bound of the key count for none, and none for the key count.
        if problem.right >= keys or (problem.right == UNBOUNDED != problem.left and queries - 1 > keys):
            reasons.append(f"gets this window wrong with more queries than keys ({queries} over {keys})")
        if problem.dropout_p > _MAX_DROPOUT:
            reasons.append(f"draws dropout from 8 bits, too few for dropout_p above {_MAX_DROPOUT}")
        segments = problem.sequences * (3 if _has_gaps(problem) else 1)
        if problem.sequences <= _GRID_LIMIT < segments:
            reasons.append(f"takes up to {_GRID_LIMIT // 3} padded or gapped sequences, not {problem.sequences}")
        if backward:
            q = problem.q
            rows = q.batch * round_up(q.tokens, 128) if _is_dense(problem) else q.batch * q.tokens + 128 * segments
            reasons += accumulator_refusals(problem, rows)
        if backward and device.capability in _SMALL_SHARED_MEMORY and dim > 192 and (dim <= 224 or problem.dropout_p):
            reasons.append(f"has too little shared memory on {device.arch} for this backward pass at head dim {dim}")
        return reasons

    def forward(self, problem: Problem, inputs: Inputs) -> tuple[Tensor | None, ...]:
        out, lse, rng_state, _, _ = torch.ops.aten._flash_attention_forward.default(
            *_operands(problem, inputs.query, inputs.key, inputs.value),
            *_lengths(problem, inputs),
            problem.dropout_p,
            _is_causal(problem),
            False,
            **_keywords(problem),
        )
        if not _is_dense(problem):
            outside = _outside(problem.q, inputs.q_offsets, inputs.q_lens, problem.device)
            out = _unpack(out, problem.q, outside)
            lse = rearrange(lse, "h (b s) -> b h s", b=problem.q.batch)
            if problem.needs_lse and outside is not None:
                lse.masked_fill_(outside[:, None], -math.inf)
        if problem.needs_lse and _may_have_empty_rows(problem):
            lse.nan_to_num_(math.nan, -math.inf, -math.inf)  # it gives such rows +inf
        return out, lse if problem.needs_lse else None, None, rng_state.view(torch.int64) if problem.dropout_p else None

    def backward(
        self, problem: Problem, inputs: Inputs, outputs: Outputs, grad_out: Tensor, grad_lse: Tensor | None
    ) -> tuple[Tensor, ...]:
        lse = outputs.lse
        if _may_have_empty_rows(problem):
            lse = lse.nan_to_num(math.nan, math.inf, math.inf)
        if not _is_dense(problem):
            lse = rearrange(lse, "b h s -> h (b s)").contiguous()
        rng_state = lse.new_empty(2, dtype=torch.int64) if not problem.dropout_p else outputs.rng_state
        assert rng_state is not None
        dq, dk, dv = torch.ops.aten._flash_attention_backward.default(
            *_operands(problem, grad_out.contiguous(), inputs.query, inputs.key, inputs.value, outputs.out),
            lse,
            *_lengths(problem, inputs),
            problem.dropout_p,
            _is_causal(problem),
            rng_state.view(torch.uint64),
            lse.new_empty((), dtype=torch.uint64),  # unused
            **_keywords(problem),
        )
        if _is_dense(problem):
            return dq, dk, dv
        q_outside = _outside(problem.q, inputs.q_offsets, inputs.q_lens, problem.device)
        kv_outside = _outside(problem.kv, inputs.kv_offsets, inputs.kv_lens, problem.device)
        return _unpack(dq, problem.q, q_outside), *(_unpack(grad, problem.kv, kv_outside) for grad in (dk, dv))


def _is_dense(problem: Problem) -> bool:
    return problem.q.form == problem.kv.form == "dense"


def _has_gaps(problem: Problem) -> bool:
    return problem.q.form in ("padded", "gapped") or problem.kv.form in ("padded", "gapped")


def _is_causal(problem: Problem) -> bool:
    return problem.left == UNBOUNDED and problem.right == 0


def _may_have_empty_rows(problem: Problem) -> bool:
    return not _is_dense(problem) or (problem.right != UNBOUNDED and problem.q.tokens > problem.kv.tokens)


def _keywords(problem: Problem) -> dict[str, Any]:
    if problem.left == UNBOUNDED and problem.right <= 0:
        return {"scale": problem.scale}
    return {"scale": problem.scale, "window_size_left": problem.left, "window_size_right": problem.right}


def _operands(problem: Problem, *tensors: Tensor) -> list[Tensor]:
    if _is_dense(problem):
        return [aligned(tensor) for tensor in tensors]
    return [aligned(tensor.flatten(0, 1)[None])[0] for tensor in tensors]


def _lengths(problem: Problem, inputs: Inputs) -> tuple[Tensor | None, Tensor | None, int, int]:
    """The op's offsets and longest lengths.

    It knows no gaps, so each sequence that may have one becomes three: itself, its spare queries over no keys, and no
    queries over its spare keys. The padding then meets nothing, whatever it holds.
    """
    if _is_dense(problem):
        return None, None, problem.q.longest, problem.kv.longest
    q_offsets = _offsets(problem, problem.q, inputs.q_offsets)
    kv_offsets = _offsets(problem, problem.kv, inputs.kv_offsets)
    if _has_gaps(problem):
        q_ends, kv_ends = _ends(q_offsets, inputs.q_lens), _ends(kv_offsets, inputs.kv_lens)
        q_offsets = _interleave(q_offsets, q_ends, q_offsets[1:])
        kv_offsets = _interleave(kv_offsets, kv_ends, kv_ends)
    # Told of at most one query, it assumes that each sequence has exactly one.
    return q_offsets, kv_offsets, max(problem.q.longest, 2), problem.kv.longest


def _offsets(problem: Problem, side: Side, offsets: Tensor | None) -> Tensor:
    if offsets is not None:
        return offsets
    return torch.arange(0, (side.batch + 1) * side.tokens, side.tokens, dtype=torch.int32, device=problem.device)


def _ends(offsets: Tensor, lens: Tensor | None) -> Tensor:
    return offsets[1:] if lens is None else (offsets[:-1] + lens).clamp_(offsets[:-1], offsets[1:])


def _interleave(offsets: Tensor, second: Tensor, third: Tensor) -> Tensor:
    return torch.cat([offsets[:1], torch.stack([second, third, offsets[1:]], 1).flatten()])


def _outside(side: Side, offsets: Tensor | None, lens: Tensor | None, device: torch.device) -> Tensor | None:
    """[batch, tokens]: the tokens in no sequence, which the kernel may leave unwritten."""
    if side.form == "dense":
        return None
    if offsets is not None and lens is None:  # in a third of the launches that the general case takes
        token = torch.arange(side.tokens, dtype=torch.int32, device=device)[None]
        return (token < offsets[0]) | (token >= offsets[-1])
    return ~locate_tokens(side, offsets, lens, device)[1]


def _unpack(packed: Tensor, side: Side, outside: Tensor | None) -> Tensor:
    tensor = packed.unflatten(0, (side.batch, side.tokens))
    if outside is not None:
        tensor.view(torch.int64).masked_fill_(outside[..., None, None], 0)  # four elements at a time
    return tensor
