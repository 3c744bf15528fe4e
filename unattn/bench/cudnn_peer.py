"""cuDNN's graph API as a peer, planned for a workload's exact shape."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from unattn.bench.workloads import Case

_Run = Callable[[Sequence[Tensor]], None]


def cudnn_forward(case: Case) -> Callable[[], Tensor]:
    plan = functools.cache(functools.partial(_plan, case))
    return functools.partial(_Attention.apply, case.query, case.key, case.value, case, plan)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, case: Case, plan: Callable[[bool], _Run]) -> Tensor:
        out, lse = torch.empty_like(case.grad_out), q.new_empty(q.shape[:3], dtype=torch.float32)
        plan(False)([q, k, v, out, lse])
        ctx.save_for_backward(q, k, v, out, lse)
        ctx.plan = plan
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        grads = [torch.empty_like(x) for x in ctx.saved_tensors[:3]]
        ctx.plan(True)([*ctx.saved_tensors, grad_out, *grads])
        return *grads, None, None


def _plan(case: Case, backward: bool) -> _Run:
    import cudnn

    w, types, device, handle = case.workload, cudnn.data_type, case.query.device, cudnn.create_handle()
    io = types.HALF if case.query.dtype == torch.float16 else types.BFLOAT16
    graph = cudnn.pygraph(
        io_data_type=io, intermediate_data_type=types.FLOAT, compute_data_type=types.FLOAT, handle=handle
    )
    _, q_spans, kv_spans = zip(*w.sequences(), strict=True)
    lens = [[span.stop - span.start for span in spans] for spans in (q_spans, kv_spans)]
    count, constants = len(q_spans), {}

    def constant(values: Sequence[int], dtype: torch.dtype, kind: Any) -> Any:
        slot = graph.tensor((len(values), 1, 1, 1), (1, 1, 1, 1), kind)
        constants[slot] = torch.tensor(values, dtype=dtype, device=device)
        return slot

    def lay_out(which: int, result: Any = None) -> Any:
        """Like query, key, value, output or LSE."""
        side, dim = int(which in (1, 2)), (w.dim, w.dim, w.dim_v, w.dim_v, 1)[which]
        heads, tokens = (w.heads, w.heads_kv)[side], (w.longest if w.lens_q else (w.seq_q, w.seq_kv))[side]
        sizes, strides = (count, heads, tokens, dim), (tokens * heads * dim, dim, heads * dim, 1)
        if which == 4 and not w.lens_q:
            strides = (heads * tokens, tokens, 1, 1)
        slot = graph.tensor(sizes, strides) if result is None else result.set_output(True).set_dim(sizes)
        slot.set_stride(strides).set_data_type(types.FLOAT if which == 4 else io)
        if w.lens_q:
            starts = [heads * dim * start for start in itertools.accumulate(lens[side], initial=0)]
            slot.set_ragged_offset(constant(starts, torch.int64, types.INT64))
        return slot

    left, right = w.band
    is_aligned = w.band == (-1, -1) or lens[0] == lens[1]
    options = {
        "attn_scale": w.dim**-0.5,
        "diagonal_alignment": getattr(cudnn.diagonal_alignment, "TOP_LEFT" if is_aligned else "BOTTOM_RIGHT"),
        "diagonal_band_left_bound": None if left == -1 else left + 1,
        "diagonal_band_right_bound": None if right == -1 else right,
    }
    if w.lens_q or w.key_lens:
        q_lens, kv_lens = (constant(each, torch.int32, types.INT32) for each in lens)
        options |= {"use_padding_mask": True, "seq_len_q": q_lens, "seq_len_kv": kv_lens}
    slots = [lay_out(which) for which in range(3)]
    if backward:
        out, lse, grad_out = map(lay_out, (3, 4, 3))
        totals = {"max_total_seq_len_q": w.seq_q, "max_total_seq_len_kv": w.seq_kv} if w.lens_q else {}
        grads = graph.sdpa_backward(*slots, out, grad_out, lse, **totals, **options)
        slots += [out, lse, grad_out, *map(lay_out, range(3), grads)]
    else:
        slots += map(lay_out, (3, 4), graph.sdpa(*slots, generate_stats=True, **options))
    graph.build([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])

    def run(tensors: Sequence[Tensor]) -> None:
        workspace = torch.empty(graph.get_workspace_size(), dtype=torch.uint8, device=device)
        cudnn.set_stream(handle, torch.cuda.current_stream(device).cuda_stream)
        graph.execute(constants | dict(zip(slots, tensors, strict=True)), workspace, handle=handle)

    return run
