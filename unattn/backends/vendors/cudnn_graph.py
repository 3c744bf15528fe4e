"""cuDNN through its graph API, which adds packed input, windows and bottom-right alignment to what torch's op takes.

Planning a graph takes up to a second. So only the first size of each kind of call is planned exactly, which serves a
model with fixed shapes. Any other is described as packed sequences, under bounds that are rounded up to powers of two,
and the true lengths are data.
"""

import functools
import importlib.metadata
import threading
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from unattn.architectures import HOPPER, HOPPER_AND_SM10X
from unattn.backends.common import gaps
from unattn.backends.common.memory import aligned, fresh_copy, size_refusals
from unattn.backends.vendors.base import Vendor, version_fault
from unattn.backends.vendors.offsets import ragged
from unattn.device import Device
from unattn.problem import UNBOUNDED, Inputs, Outputs, Problem
from unattn.rounding import next_power_of_two

_TILE = 128
_OLDEST_LIBRARY = 91501  # earlier ones each get some window, length or capture wrong
_VERSIONS = ">=1.18"
_FEWEST_TOKENS, _FEWEST_SEQUENCES = 128, 4
_OUT, _LSE = 3, 4  # after query, key and value
_lock = threading.Lock()  # a handle serves one stream at a time


class CudnnGraph(Vendor):
    name = "cudnn"
    kernel = "graph"
    install = f'pip install "nvidia-cudnn-frontend{_VERSIONS}"'
    torch_switch = "cudnn"
    architectures = HOPPER_AND_SM10X  # others need another layout of the LSE
    features = ("causal", "window", "top_left", "bottom_right", "padded", "packed", "gapped", "gqa", "dim_v")
    head_dim_multiple = 8
    max_head_dim = 256
    unequal_head_dims = ((192, 128),)
    max_batch_and_heads = 32768
    reads_padding = True

    def probe(self, device: Device) -> str | None:
        if not any(importlib.metadata.distributions(name="nvidia-cudnn-frontend")):
            return "needs nvidia-cudnn-frontend"
        if (library := _cudnn().backend_version()) < _OLDEST_LIBRARY:
            return f"needs cuDNN {_OLDEST_LIBRARY} or later, which comes with a newer torch, not {library}"
        return version_fault("nvidia-cudnn-frontend", _cudnn().__version__, _VERSIONS)

    def version(self) -> str:
        return f"frontend {_cudnn().__version__}"

    def refusals(self, problem: Problem, device: Device, backward: bool) -> list[str]:
        reasons = super().refusals(problem, device, backward) + size_refusals(problem)
        dims, used = (problem.dim, problem.dim_v), problem.features
        if backward and device.arch not in HOPPER and max(dims) > 128 and dims != (192, 128):
            reasons.append(f"has a backward pass on {device.arch} for head dims up to 128 or (192, 128), not {dims}")
        if (problem.left != UNBOUNDED or "bottom_right" in used) and problem.q.longest > problem.kv.longest:
            reasons.append("does not support a window or bottom-right alignment with more queries than keys")
        if "bottom_right" in used and problem.right == UNBOUNDED:
            reasons.append("aligns a window bottom-right only if it has a right bound")
        return reasons

    def prepare(self, problem: Problem, backward: bool) -> None:
        _graph(*_describe(problem, backward), problem.device)

    def forward(self, problem: Problem, inputs: Inputs) -> tuple[Tensor, Tensor | None]:
        kind, size = _describe(problem, backward=False)
        batch, tokens, heads, _ = inputs.query.shape
        out = inputs.query.new_empty((batch, tokens, heads, problem.dim_v))
        lse = out.new_empty((batch, tokens, heads) if size.is_packed else (batch, heads, tokens), dtype=torch.float32)
        queries, _ = _run(problem, inputs, kind, size, [*map(_dense, inputs[:3]), out, lse])  # type: ignore[arg-type]
        wanted = (lse.transpose(1, 2) if size.is_packed else lse) if problem.needs_lse else None
        return gaps.clear_outside(queries, out, lse=wanted)[0], wanted

    def backward(
        self, problem: Problem, inputs: Inputs, outputs: Outputs, grad_out: Tensor, grad_lse: Tensor | None
    ) -> tuple[Tensor, ...]:
        kind, size = _describe(problem, backward=True)
        # Under a padding mask it may read the LSE of the padding too.
        is_finite = not gaps.may_outrun_keys(problem) and (size.is_packed or problem.q.form == "dense")
        lse = outputs.lse if is_finite else gaps.silenced(outputs.lse)
        if size.is_packed:
            lse = fresh_copy(lse.transpose(1, 2))
        elif lse.data_ptr() % 16:
            lse = fresh_copy(lse)
        query, key, value, out, grad_out = map(_dense, (inputs.query, inputs.key, inputs.value, outputs.out, grad_out))
        dq, dk, dv = map(torch.empty_like, (query, key, value))
        queries, keys = _run(problem, inputs, kind, size, [query, key, value, out, lse, grad_out, dq, dk, dv])
        return *gaps.clear_outside(queries, dq), *gaps.clear_outside(keys, dk, dv)


class _Kind(NamedTuple):
    """All that a graph depends on but its size."""

    dtype: torch.dtype
    heads: int
    heads_kv: int
    dim: int
    dim_v: int
    scale: float
    left: int
    right: int
    bottom_right: bool
    backward: bool


class _Size(NamedTuple):
    form: str  # "dense", "padded" or "packed"
    sequences: int
    queries: int  # of one sequence
    keys: int
    totals: tuple[int, int] | None = None  # all the queries and all the keys, which size a packed backward's workspace

    @property
    def is_packed(self) -> bool:
        return self.form == "packed"


class _Graph(NamedTuple):
    plan: Any
    operands: list[Any]
    lens: list[Any]  # of the queries and of the keys, unless it is dense
    offsets: list[Any]  # of query, key, value, output and LSE, if it is packed


def _describe(problem: Problem, backward: bool) -> tuple[_Kind, _Size]:
    kind = _Kind(
        problem.dtype, problem.heads, problem.heads_kv, problem.dim, problem.dim_v, problem.scale,
        problem.left, problem.right, "bottom_right" in problem.features, backward,
    )  # fmt: skip
    q, kv = problem.q, problem.kv

    def packed(bound: Callable[[int], int]) -> _Size:
        sizes = (q.longest, kv.longest, q.batch * q.tokens, kv.batch * kv.tokens)
        queries, keys, *totals = (max(bound(size), _FEWEST_TOKENS) for size in sizes)
        sequences = max(bound(problem.sequences), _FEWEST_SEQUENCES)
        return _Size("packed", sequences, queries, keys, (totals[0], totals[1]) if backward else None)

    # With no padding mask, a backward pass scores the rest of a partial tile as 0, and that weight can overflow.
    has_partial_tile = backward and gaps.is_dense(problem) and (q.tokens | kv.tokens) % _TILE
    if not (q.is_packed or kv.is_packed or has_partial_tile) and _FEWEST_TOKENS <= q.tokens <= kv.tokens:
        exact = _Size("dense" if gaps.is_dense(problem) else "padded", problem.sequences, q.tokens, kv.tokens)
    else:
        exact = packed(int)
    return kind, exact if _first_size(kind).setdefault("size", exact) == exact else packed(next_power_of_two)


@functools.lru_cache(maxsize=256)
def _first_size(kind: _Kind) -> dict[str, _Size]:
    return {}


@functools.lru_cache(maxsize=256)
def _graph(kind: _Kind, size: _Size, device: torch.device) -> _Graph:
    cudnn, count = _cudnn(), size.sequences
    types = cudnn.data_type
    graph = cudnn.pygraph(
        io_data_type=types.HALF if kind.dtype == torch.float16 else types.BFLOAT16,
        intermediate_data_type=types.FLOAT,
        compute_data_type=types.FLOAT,
        handle=_handle(device),
    )
    q, kv = (kind.heads, size.queries), (kind.heads_kv, size.keys)
    shapes = [(*q, kind.dim), (*kv, kind.dim), (*kv, kind.dim_v), (*q, kind.dim_v), (*q, 1)]
    offsets = [graph.tensor((count + 1, 1, 1, 1), (1, 1, 1, 1), types.INT64) for _ in shapes if size.is_packed]
    lens = [graph.tensor((count, 1, 1, 1), (1, 1, 1, 1), types.INT32) for _ in range(2) if size.form != "dense"]

    def lay_out(like: int, result: Any = None) -> Any:
        """An input laid out like query, key, value, output or LSE; or else `result` made so."""
        heads, tokens, dim = shapes[like]
        sizes, strides = (count, heads, tokens, dim), (tokens * heads * dim, dim, heads * dim, 1)
        if like == _LSE and not size.is_packed:
            strides = (heads * tokens, tokens, 1, 1)
        tensor = graph.tensor(sizes, strides) if result is None else result.set_output(True).set_dim(sizes)
        tensor.set_stride(strides)
        if offsets:
            tensor.set_ragged_offset(offsets[like])
        return tensor.set_data_type(types.FLOAT) if like == _LSE else tensor

    alignments = cudnn.diagonal_alignment
    options = {
        "attn_scale": kind.scale,
        "use_padding_mask": bool(lens),
        **dict(zip(("seq_len_q", "seq_len_kv"), lens, strict=False)),
        "diagonal_alignment": alignments.BOTTOM_RIGHT if kind.bottom_right else alignments.TOP_LEFT,
        "diagonal_band_left_bound": None if kind.left == UNBOUNDED else kind.left + 1,  # it counts the diagonal
        "diagonal_band_right_bound": None if kind.right == UNBOUNDED else kind.right,
    }
    operands = [lay_out(like) for like in range(3)]
    if kind.backward:
        out, lse, grad_out = lay_out(_OUT), lay_out(_LSE), lay_out(_OUT)
        totals = dict(zip(("max_total_seq_len_q", "max_total_seq_len_kv"), size.totals or (), strict=False))
        grads = graph.sdpa_backward(*operands, out, grad_out, lse, **totals, **options)
        operands += [out, lse, grad_out, *map(lay_out, range(3), grads)]
    else:
        operands += map(lay_out, (_OUT, _LSE), graph.sdpa(*operands, generate_stats=True, **options))
    with _lock, torch.cuda.device(device):
        graph.validate()
        graph.build_operation_graph()
        graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
        graph.check_support()
        graph.build_plans()
    return _Graph(graph, operands, lens, offsets)


def _run(
    problem: Problem, inputs: Inputs, kind: _Kind, size: _Size, operands: Sequence[Tensor]
) -> tuple[gaps.Extents | None, gaps.Extents | None]:
    """Returns the queries and the keys whose results mean something; None is all."""
    device, count = problem.device, problem.sequences
    graph, queries, keys = _graph(kind, size, device), None, None
    buffers = dict(zip(graph.operands, operands, strict=True))
    if graph.lens:
        q_widths = (1, kind.heads * kind.dim, kind.heads * kind.dim_v, kind.heads)
        kv_widths = (1, kind.heads_kv * kind.dim, kind.heads_kv * kind.dim_v)
        q_starts, kv_starts, lens = ragged(problem, inputs, size.sequences, q_widths, kv_widths)
        (q_tokens, query, out, lse), (kv_tokens, key, value) = q_starts, kv_starts
        buffers |= zip([*graph.lens, *graph.offsets], [*lens, query, key, value, out, lse], strict=False)
        if not gaps.is_dense(problem):
            queries = gaps.Extents(q_tokens[: count + 1], lens[0, :count])
            keys = gaps.Extents(kv_tokens[: count + 1], lens[1, :count])
    workspace = torch.empty(graph.plan.get_workspace_size(), dtype=torch.uint8, device=device)
    with _lock, torch.cuda.device(device):
        _cudnn().set_stream(_handle(device), torch.cuda.current_stream(device).cuda_stream)
        graph.plan.execute(buffers, workspace, handle=_handle(device))
    return gaps.seeing_queries(problem, inputs) if gaps.may_outrun_keys(problem) else queries, keys


def _dense(tensor: Tensor) -> Tensor:
    return aligned(tensor.contiguous())


@functools.cache
def _handle(device: torch.device) -> int:
    with torch.cuda.device(device):
        return _cudnn().create_handle()


@functools.cache
def _cudnn() -> ModuleType:
    torch.backends.cudnn.version()  # loads torch's cuDNN first, so that both use one
    return importlib.import_module("cudnn")
