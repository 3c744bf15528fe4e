"""cuDNN's fused attention, through torch's op."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from unattn import _torch
from unattn.architectures import FROM_AMPERE, HOPPER_AND_SM10X
from unattn.backends.base import Backend
from unattn.backends.common.gaps import SILENT_LSE
from unattn.backends.common.memory import accumulator_refusals, aligned, fresh_copy, size_refusals
from unattn.device import Device
from unattn.problem import Inputs, Outputs, Problem
from unattn.rounding import round_up

_FASTEST_ON = HOPPER_AND_SM10X  # elsewhere torch too prefers its flash kernel
_FEW_QUERIES = 128
_TILE = 128
_PLANNED_SIZES = 16  # more than a model with fixed shapes has
_SIZES_FOR_A_SMALL_GAIN = 4


class Cudnn(Backend):
    name = "cudnn"
    kernel = "torch"
    install = "pip install --upgrade torch"
    torch_switch = "cudnn"
    device_types = ("cuda",)
    architectures = FROM_AMPERE
    # No masks: it gives a fully masked row a non-zero output, and NaN gradients when scores are very negative.
    features = ("causal", "top_left", "gqa", "dim_v")
    head_dim_multiple = 8
    max_head_dim = 192
    max_batch_and_heads = 65535

    def __init__(self) -> None:
        self._planned: set[tuple[int, int, int]] = set()

    def probe(self, device: Device) -> str | None:
        version = _cudnn_version()
        if version < 90000 or version in (91000, 91001):
            return f"needs a torch built with cuDNN 9, other than 9.10.0 and 9.10.1; found {self.version() or 'none'}"
        return None

    def version(self) -> str:
        version = _cudnn_version()
        return f"{version // 10000}.{version // 100 % 100}.{version % 100}" if version >= 90000 else ""

    def refusals(self, problem: Problem, device: Device, backward: bool) -> list[str]:
        reasons = super().refusals(problem, device, backward) + size_refusals(problem)
        dims, version = (problem.dim, problem.dim_v), _cudnn_version()
        takes_mla = device.arch in _FASTEST_ON and version >= 91100
        if max(dims) > 128 and not (takes_mla and dims == (192, 128)):
            reasons.append(f"takes head dims up to 128{', or (192, 128)' if takes_mla else ''}, not {dims}")
        if problem.kv.longest == 1:
            reasons.append("needs more than one key")
        if backward:
            reasons += accumulator_refusals(problem, problem.q.batch * round_up(problem.q.tokens, 128))
        return reasons

    def drawback(self, problem: Problem, device: Device, backward: bool) -> str | None:
        if problem.q.longest < _FEW_QUERIES:
            return "plans for 50 ms at each new length, and calls with few queries tend to change length"
        if backward and (problem.q.tokens | problem.kv.tokens) % _TILE:
            return f"would pad its backward pass to multiples of {_TILE} tokens"
        if device.arch not in _FASTEST_ON or _cudnn_version() <= 91500:
            return "leads only on Hopper and data-centre Blackwell, from version 9.15.1"
        return None

    def _replanning(self, problem: Problem, gains_little: bool) -> str | None:
        sizes = _SIZES_FOR_A_SMALL_GAIN if gains_little else _PLANNED_SIZES
        if len(self._planned) < sizes or _size(problem) in self._planned:
            return None
        return f"plans for 50 ms at each new length, and has had {sizes} already"

    def prepare(self, problem: Problem, backward: bool) -> None:
        if len(self._planned) < _PLANNED_SIZES:
            self._planned.add(_size(problem))

    def forward(self, problem: Problem, inputs: Inputs) -> tuple[Tensor, Tensor | None]:
        query, key, value = _heads_first(inputs.query), _heads_first(inputs.key), _heads_first(inputs.value)
        out, lse = _torch.cudnn_forward(
            query, key, value, None, problem.needs_lse, 0.0, problem.right == 0, scale=problem.scale
        )[:2]
        return out.transpose(1, 2), lse.squeeze(3) if problem.needs_lse else None

    def backward(
        self, problem: Problem, inputs: Inputs, outputs: Outputs, grad_out: Tensor, grad_lse: Tensor | None
    ) -> list[Tensor]:
        # It gives the rest of a partial tile a score of 0, whose weight overflows if the real scores are very negative.
        (queries, keys), lse, bias = (problem.q.tokens, problem.kv.tokens), outputs.lse, None
        grad_out, query, out = (_in_whole_tiles(x) for x in (grad_out, inputs.query, outputs.out))
        key, value = _in_whole_tiles(inputs.key), _in_whole_tiles(inputs.value)
        if queries % _TILE:
            lse = F.pad(lse, (0, -queries % _TILE), value=SILENT_LSE)
        if keys % _TILE and not (problem.right == 0 and queries <= keys):
            bias = F.pad(key.new_zeros((1, 1, 1, keys)), (0, -keys % _TILE), value=-math.inf)
        # torch caches cuDNN's plan by the strides of query, key and value alone, and shares it with SDPA. So the
        # output and its gradient must always lie as SDPA's would: dense, with their axes in the query's order.
        query = query if _is_in_order(query) else fresh_copy(query)
        no_seed = query.new_empty((), dtype=torch.int64)
        grads = _torch.cudnn_backward(
            *map(_heads_first, (grad_out.contiguous(), query, key, value, out)),
            _aligned_lse(lse),
            no_seed,
            no_seed,
            bias,
            None,  # offsets of packed queries
            None,  # and of keys
            query.shape[1],
            key.shape[1],
            0.0,
            problem.right == 0,
            scale=problem.scale,
        )
        return [grad.transpose(1, 2)[:, :tokens] for grad, tokens in zip(grads, (queries, keys, keys), strict=True)]


def _in_whole_tiles(tensor: Tensor) -> Tensor:
    missing = -tensor.shape[1] % _TILE
    return F.pad(tensor, (0, 0, 0, 0, 0, missing)) if missing else tensor


def _size(problem: Problem) -> tuple[int, int, int]:
    return problem.sequences, problem.q.tokens, problem.kv.tokens


def _cudnn_version() -> int:
    return 0 if torch.version.hip else torch.backends.cudnn.version() or 0


def _heads_first(tensor: Tensor) -> Tensor:
    # torch lays out results by sorting the input's strides, which a broadcast axis would confuse.
    return (fresh_copy(tensor) if 0 in tensor.stride() else aligned(tensor)).transpose(1, 2)


def _is_in_order(tensor: Tensor) -> bool:
    strides = [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]
    return strides == sorted(strides, reverse=True)


def _aligned_lse(lse: Tensor) -> Tensor:
    """[batch, heads, queries, 1], with the very strides that the forward op gives it."""
    lse = fresh_copy(lse) if lse.data_ptr() % 16 else lse
    _, heads, queries = lse.shape
    return lse.as_strided((*lse.shape, 1), (heads * queries, queries, 1, 1))
