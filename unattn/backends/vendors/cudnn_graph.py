"""cuDNN through its graph API, which adds packed input, windows and bottom-right alignment to what torch's op takes.

Planning a graph takes up to a second. So every call is described as packed sequences, under bounds that are rounded up
to powers of two, and the true lengths are data.
"""

import functools
import importlib.metadata
import threading
from collections.abc import Sequence
from types import ModuleType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from unattn.backends import gaps
from unattn.backends.memory import aligned, fresh_copy, size_refusals
from unattn.backends.vendors.base import Vendor, version_fault
from unattn.device import BLACKWELL_DC, HOPPER, Device
from unattn.problem import UNBOUNDED, Inputs, Outputs, Problem
from unattn.rounding import next_power_of_two

_OLDEST_LIBRARY = 91501  # earlier ones each get some window, length or capture wrong
_FEWEST_TOKENS, _FEWEST_SEQUENCES = 128, 4
_lock = threading.Lock()  # a handle serves one stream at a time


class CudnnGraph(Vendor):
    name = "cudnn"
    kernel = "graph"
    install = "pip install nvidia-cudnn-frontend"
    torch_switch = "cudnn"
    architectures = (*HOPPER, *BLACKWELL_DC)  # others need another layout of the LSE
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
            return f"needs cuDNN {_OLDEST_LIBRARY} or later, not {library}"
        return version_fault("nvidia-cudnn-frontend", _cudnn().__version__, ">=1.18")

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
        _graph(_bounds_of(problem, backward), problem.device)

    def forward(self, problem: Problem, inputs: Inputs) -> tuple[Tensor, Tensor | None]:
        rows = (problem.q.batch, problem.q.tokens, problem.heads)
        out = inputs.query.new_empty((*rows, problem.dim_v))
        lse = out.new_empty(rows, dtype=torch.float32)
        _run(problem, inputs, False, [*map(_dense, inputs[:3]), out, lse])  # type: ignore[arg-type]
        wanted = lse.transpose(1, 2) if problem.needs_lse else None
        return gaps.clear_outside(gaps.seeing_queries(problem, inputs), out, lse=wanted)[0], wanted

    def backward(
        self, problem: Problem, inputs: Inputs, outputs: Outputs, grad_out: Tensor, grad_lse: Tensor | None
    ) -> tuple[Tensor, ...]:
        lse = fresh_copy(gaps.silence_keyless(problem, outputs.lse).transpose(1, 2))
        query, key, value, out, grad_out = map(_dense, (inputs.query, inputs.key, inputs.value, outputs.out, grad_out))
        dq, dk, dv = map(torch.empty_like, (query, key, value))
        _run(problem, inputs, True, [query, key, value, out, lse, grad_out, dq, dk, dv])
        return gaps.clear_gradients(problem, inputs, dq, dk, dv)


class _Bounds(NamedTuple):
    """All that a graph depends on."""

    dtype: torch.dtype
    sequences: int
    queries: int  # of one sequence
    keys: int
    heads: int
    heads_kv: int
    dim: int
    dim_v: int
    scale: float
    left: int
    right: int
    bottom_right: bool
    totals: tuple[int, int] | None  # all the queries and all the keys, which size the workspace; None for forward


class _Graph(NamedTuple):
    plan: Any
    slots: list[Any]  # the operands, then the offsets of query, key, value, output and LSE, then both sides' lengths


def _bounds_of(problem: Problem, backward: bool) -> _Bounds:
    def bound(size: int, least: int = _FEWEST_TOKENS) -> int:
        return max(next_power_of_two(size), least)

    q, kv = problem.q, problem.kv
    return _Bounds(
        problem.dtype, bound(problem.sequences, _FEWEST_SEQUENCES), bound(q.longest), bound(kv.longest),
        problem.heads, problem.heads_kv, problem.dim, problem.dim_v, problem.scale,
        problem.left, problem.right, "bottom_right" in problem.features,
        (bound(q.batch * q.tokens), bound(kv.batch * kv.tokens)) if backward else None,
    )  # fmt: skip


def _shapes(bounds: _Bounds) -> list[tuple[int, int, int]]:
    """The heads, tokens and dim of query, key, value, output and LSE."""
    q, kv = (bounds.heads, bounds.queries), (bounds.heads_kv, bounds.keys)
    return [(*q, bounds.dim), (*kv, bounds.dim), (*kv, bounds.dim_v), (*q, bounds.dim_v), (*q, 1)]


@functools.lru_cache(maxsize=256)
def _graph(bounds: _Bounds, device: torch.device) -> _Graph:
    cudnn, count, shapes = _cudnn(), bounds.sequences, _shapes(bounds)
    types = cudnn.data_type
    graph = cudnn.pygraph(
        io_data_type=types.HALF if bounds.dtype == torch.float16 else types.BFLOAT16,
        intermediate_data_type=types.FLOAT,
        compute_data_type=types.FLOAT,
        handle=_handle(device),
    )
    offsets = [graph.tensor((count + 1, 1, 1, 1), (1, 1, 1, 1), types.INT64) for _ in shapes]
    lens = [graph.tensor((count, 1, 1, 1), (1, 1, 1, 1), types.INT32) for _ in range(2)]

    def lay_out(kind: int, result: Any = None) -> Any:
        """An input laid out like that entry of `shapes`, or else `result` made so."""
        heads, tokens, dim = shapes[kind]
        sizes, strides = (count, heads, tokens, dim), (tokens * heads * dim, dim, heads * dim, 1)
        tensor = graph.tensor(sizes, strides) if result is None else result.set_output(True).set_dim(sizes)
        tensor.set_stride(strides).set_ragged_offset(offsets[kind])
        return tensor.set_data_type(types.FLOAT) if kind == 4 else tensor

    alignments = cudnn.diagonal_alignment
    options = {
        "attn_scale": bounds.scale,
        "use_padding_mask": True,
        "seq_len_q": lens[0],
        "seq_len_kv": lens[1],
        "diagonal_alignment": alignments.BOTTOM_RIGHT if bounds.bottom_right else alignments.TOP_LEFT,
        "diagonal_band_left_bound": None if bounds.left == UNBOUNDED else bounds.left + 1,  # it counts the diagonal
        "diagonal_band_right_bound": None if bounds.right == UNBOUNDED else bounds.right,
    }
    operands = [lay_out(kind) for kind in range(3)]
    if bounds.totals is None:
        out, lse = graph.sdpa(*operands, generate_stats=True, **options)
        operands += [lay_out(3, out), lay_out(4, lse)]
    else:
        out, lse, grad_out = lay_out(3), lay_out(4), lay_out(3)
        totals = dict(zip(("max_total_seq_len_q", "max_total_seq_len_kv"), bounds.totals, strict=True))
        grads = graph.sdpa_backward(*operands, out, grad_out, lse, **totals, **options)
        operands += [out, lse, grad_out, *(lay_out(kind, grad) for kind, grad in enumerate(grads))]
    with _lock, torch.cuda.device(device):
        graph.validate()
        graph.build_operation_graph()
        graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
        graph.check_support()
        graph.build_plans()
    return _Graph(graph, [*operands, *offsets, *lens])


def _run(problem: Problem, inputs: Inputs, backward: bool, operands: Sequence[Tensor]) -> None:
    bounds, device = _bounds_of(problem, backward), problem.device
    graph, spare = _graph(bounds, device), bounds.sequences - problem.sequences
    queries, keys = gaps.query_extents(problem, inputs), gaps.key_extents(problem, inputs)
    lens = torch.stack([queries.lengths(), keys.lengths()])
    if not problem.equal_lengths:
        lens *= lens.all(0)  # it is known to skip a sequence only if both sides are empty
    starts = torch.stack([queries.offsets, keys.offsets]).long()
    # The spare sequences are empty. One more column keeps each row aligned to 16 bytes.
    q_starts, kv_starts = torch.cat([starts, starts[:, -1:].expand(2, spare + 1)], 1)
    sides = (q_starts, kv_starts, kv_starts, q_starts, q_starts)
    offsets = torch._foreach_mul(sides, [heads * dim for heads, _, dim in _shapes(bounds)])
    buffers = dict(zip(graph.slots, [*operands, *offsets, *F.pad(lens, (0, spare))], strict=True))
    workspace = torch.empty(graph.plan.get_workspace_size(), dtype=torch.uint8, device=device)
    with _lock, torch.cuda.device(device):
        _cudnn().set_stream(_handle(device), torch.cuda.current_stream(device).cuda_stream)
        graph.plan.execute(buffers, workspace, handle=_handle(device))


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
