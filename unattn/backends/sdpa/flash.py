"""The flash kernel inside torch: FlashAttention-2 on CUDA, and AOTriton or CK on ROCm."""

import functools
import math
from collections.abc import Collection, Container, Sequence
from typing import Any

import torch
from torch import Tensor

from unattn import _torch
from unattn.architectures import FROM_AMPERE, ROCM
from unattn.backends.common.flash_style import (
    FlashStyle,
    by_offsets_alone,
    flash2_band,
    flash2_longest,
    flash2_refusals,
)
from unattn.backends.common.gaps import SILENT_LSE, is_dense
from unattn.device import Device
from unattn.problem import UNBOUNDED, Inputs, Outputs, Problem, Side
from unattn.tokens import locate_tokens


class Flash(FlashStyle):
    name = "sdpa"
    kernel = "flash"
    torch_switch = "flash"
    architectures: Container[str] = FROM_AMPERE
    # Not "deterministic": only torch's global flag makes it so, and that may change before the backward pass.
    features: Collection[str] = ("causal", "window", "bottom_right", "padded", "packed", "gapped", "gqa", "dropout")
    empty_lse: float | None = math.inf

    def probe(self, device: Device) -> str | None:
        return None if torch.backends.cuda.is_flash_attention_available() else "is not in this build of torch"

    def version(self) -> str:
        return f"torch {torch.__version__}"

    def refusals(self, problem: Problem, device: Device, backward: bool) -> list[str]:
        return super().refusals(problem, device, backward) + flash2_refusals(problem, device, backward)

    def locate(self, problem: Problem, inputs: Inputs, backward: bool) -> Inputs:
        return inputs if is_dense(problem) else by_offsets_alone(problem, inputs)

    def run_forward(self, problem: Problem, given: Inputs) -> tuple[Tensor, Tensor, Tensor | None]:
        return _torch.flash_forward(*given[:3], *_options(problem, given), False, **_keywords(problem))[:3]

    def run_backward(
        self, problem: Problem, given: Inputs, outputs: Outputs, grad_out: Tensor, grad_lse: Tensor | None
    ) -> Sequence[Tensor]:
        rng = self._rng_arguments(problem, outputs)
        return _torch.flash_backward(
            grad_out, *given[:3], *outputs[:2], *_options(problem, given), *rng, **_keywords(problem)
        )

    def _rng_arguments(self, problem: Problem, outputs: Outputs) -> tuple[Tensor, Tensor]:
        state = outputs.rng_state if problem.dropout_p else outputs.lse.new_empty(2, dtype=torch.int64)
        assert state is not None
        return state.view(torch.uint64), state.new_empty((), dtype=torch.uint64)


class RocmFlash(Flash):
    kernel = "ROCm flash"
    architectures = ROCM
    features = ("causal", "packed", "gqa")  # how it aligns unequal lengths is not documented
    empty_lse = None

    def run_forward(self, problem: Problem, given: Inputs) -> tuple[Tensor, Tensor, Tensor | None]:
        out, lse, _ = super().run_forward(problem, given)
        if given.q_offsets is not None and lse.ndim == 3:
            sequence, position = _places(given.q_offsets, len(out))
            lse = lse[sequence, :, position.clamp(0, lse.shape[2] - 1)].T
        return out, lse, None

    def run_backward(
        self, problem: Problem, given: Inputs, outputs: Outputs, grad_out: Tensor, grad_lse: Tensor | None
    ) -> Sequence[Tensor]:
        if given.q_offsets is not None and _pads_packed_lse(problem.device):
            offsets, lse = given.q_offsets, outputs.lse
            token = offsets[:-1, None] + torch.arange(flash2_longest(problem)[0], device=offsets.device)
            padded = lse[:, token.clamp(max=lse.shape[1] - 1)].masked_fill_(token >= offsets[1:, None], SILENT_LSE)
            outputs = outputs._replace(lse=padded.transpose(0, 1).contiguous())
        return super().run_backward(problem, given, outputs, grad_out, grad_lse)

    def _rng_arguments(self, problem: Problem, outputs: Outputs) -> tuple[Tensor, Tensor]:
        unused = outputs.lse.new_empty((), dtype=torch.int64)
        return unused, unused


def _options(problem: Problem, given: Inputs) -> tuple[Any, ...]:
    longest = (problem.q.longest, problem.kv.longest) if given.q_offsets is None else flash2_longest(problem)
    return given.q_offsets, given.kv_offsets, *longest, problem.dropout_p, flash2_band(problem)[0]


def _keywords(problem: Problem) -> dict[str, Any]:
    if problem.left == UNBOUNDED and problem.right <= 0:
        return {"scale": problem.scale}
    return {"scale": problem.scale, "window_size_left": problem.left, "window_size_right": problem.right}


def _places(offsets: Tensor, tokens: int) -> tuple[Tensor, Tensor]:
    """Each packed token's sequence, and its position there."""
    sequence = locate_tokens(Side("packed", 1, tokens, tokens), offsets, None, offsets.device)[0][0]
    return sequence, torch.arange(tokens, device=offsets.device) - offsets[sequence]


@functools.cache
def _pads_packed_lse(device: torch.device) -> bool:
    """Whether this build's packed LSE is [sequences, heads, longest]. No version number tells."""
    tokens = torch.zeros(16, 1, 64, dtype=torch.float16, device=device)
    offsets = torch.arange(0, 32, 16, dtype=torch.int32, device=device)
    return _torch.flash_forward(tokens, tokens, tokens, offsets, offsets, 16, 16, 0.0, False, False)[1].ndim == 3
