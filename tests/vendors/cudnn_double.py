"""A double of cuDNN's graph API, which reads memory by nothing but the sizes, strides and offsets that it was told."""

import math
from types import SimpleNamespace

import torch

from tests.vendors.arithmetic import Kernel
from tests.vendors.signatures import bound_to

_LABEL = "nvidia-cudnn-frontend 1.18.0"


class Slot:
    def __init__(self, dim=None, stride=None, data_type=None):
        self.dim, self.stride, self.data_type, self.ragged_offset, self.output = dim, stride, data_type, None, False

    def __getattr__(self, name):
        assert name.startswith("set_") and name.removeprefix("set_") in vars(self)
        return lambda value: setattr(self, name.removeprefix("set_"), value) or self


class Graph:
    def __init__(self, plans, io_data_type, intermediate_data_type, compute_data_type, handle):
        self._plans, self._dtype, self._steps = plans, io_data_type, []
        self.tensor = Slot
        self.sdpa = bound_to(_LABEL, "sdpa", lambda call: self._describe(call, 2))
        self.sdpa_backward = bound_to(_LABEL, "sdpa_backward", lambda call: self._describe(call, 3))
        for step in ("validate", "build_operation_graph", "create_execution_plans", "check_support"):
            setattr(self, step, lambda *_: self._steps.append(None))

    def _describe(self, call, results):
        is_banded = call.diagonal_band_left_bound is not None or call.diagonal_alignment == "bottom_right"
        assert not (is_banded and call.q.dim[2] > call.k.dim[2])
        assert call.use_padding_mask or not call.q.ragged_offset
        self.queries, self.is_ragged = call.q.dim[2], call.q.ragged_offset is not None
        self._call, self._results = call, [Slot() for _ in range(results)]
        return self._results

    def build_plans(self):
        assert len(self._steps) == 4 and all(slot.output for slot in self._results)
        self._plans.append(self)

    def get_workspace_size(self):
        return 16

    def execute(self, buffers, workspace, handle):
        call = self._call
        for slot, buffer in buffers.items():
            assert buffer.dtype == (slot.data_type or self._dtype) and buffer.is_contiguous()
            assert buffer.data_ptr() % 16 == 0 and (slot.ragged_offset or buffer.numel() >= slot.dim[0])
        for number in range(call.q.dim[0]):
            queries, keys = call.q.dim[2], call.k.dim[2]
            if call.use_padding_mask:
                queries, keys = (int(buffers[lens][number]) for lens in (call.seq_len_q, call.seq_len_kv))
            assert (queries == 0) == (keys == 0)
            if queries:
                self._run(
                    lambda slot, n=number, sizes=(queries, keys): _view(buffers, slot, n, sizes[self._is_key(slot)])
                )

    def _is_key(self, slot):
        return any(
            slot is each for each in (self._call.k, self._call.v, *self._results[1:] * (len(self._results) == 3))
        )

    def _run(self, view):
        call, everything = self._call, [slice(None)]
        left = None if call.diagonal_band_left_bound is None else call.diagonal_band_left_bound - 1
        band = (left, call.diagonal_band_right_bound, call.diagonal_alignment == "bottom_right")
        kernel = Kernel(everything, everything, call.attn_scale or 1.0, *band, empty_lse=0.0, empty_out=math.nan)
        operands = [view(slot) for slot in (call.q, call.k, call.v)]
        if len(self._results) == 2:
            out, lse = kernel.forward(*operands)
            results = (out, lse[..., None])
        else:
            results = kernel.backward(*operands, view(call.o), view(call.stats)[..., 0], view(call.dO))
        for slot, result in zip(self._results, results, strict=True):
            view(slot).copy_(result)


def _view(buffers, slot, number, length):
    (_, heads, longest, dim), (_, head_stride, token_stride, last_stride) = slot.dim, slot.stride
    assert length <= longest
    start = int(buffers[slot.ragged_offset][number]) if slot.ragged_offset else number * slot.stride[0]
    memory = buffers[slot].flatten()[start:]
    return memory.as_strided((length, heads, dim), (token_stride, head_stride, last_stride))


def cudnn_module(plans):
    """`plans` collects the graphs that are built."""
    dtypes = dict(HALF=torch.half, BFLOAT16=torch.bfloat16, FLOAT=torch.float, INT32=torch.int32, INT64=torch.int64)
    return {
        "__version__": "1.18.0",
        "backend_version": lambda: 91900,
        "create_handle": lambda: 1,
        "set_stream": lambda handle, stream: None,
        "pygraph": lambda **options: Graph(plans, **options),
        "data_type": SimpleNamespace(**dtypes),
        "diagonal_alignment": SimpleNamespace(TOP_LEFT="top_left", BOTTOM_RIGHT="bottom_right"),
        "heur_mode": SimpleNamespace(A=0, FALLBACK=1),
    }
