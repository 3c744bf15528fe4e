"""Doubles of the FlashAttentions, of AITER and of torch's flash op, with the quirks that their sources show."""

import math
from types import SimpleNamespace

import torch

from tests.vendors import cute_double
from tests.vendors.arithmetic import Kernel, check_operands, fill, heads_first, heads_last, spans
from tests.vendors.signatures import bound_to

AITER_VERSIONS = {"0.1.7.post2.dev18": "amd-aiter 0.1.7.post2.dev18", "0.1.99": "amd-aiter e4048607a5"}
AITER_VERSIONS["0.1.12"] = AITER_VERSIONS["0.1.99"]


class Flash2Style:
    """`lacks` is compiled out. `is_rocm` leaves queries that see no key undefined, and ignores a dense softcap."""

    def __init__(self, is_rocm=False, lacks=(), page_multiple=256):
        self.is_rocm, self.lacks, self.page_multiple, self.calls = is_rocm, lacks, page_multiple, []

    def forward(self, call):
        rng_state = torch.randint(2**31, (2,)) if get(call, "dropout_p") else torch.empty(2, dtype=torch.int64)
        out, lse = self.kernel(call, rng_state).forward(call.q, call.k, call.v)
        return out, heads_first(lse), None, rng_state

    def backward(self, call):
        check_operands(call.dout, call.out, call.dq, call.dk, call.dv)
        kernel = self.kernel(call, call.rng_state, backward=True)
        grads = kernel.backward(call.q, call.k, call.v, call.out, heads_last(call.softmax_lse), call.dout)
        fill((call.dq, call.dk, call.dv), grads)

    def with_cache(self, call):
        assert call.k is None and call.return_softmax_lse
        left, right = call.window_size
        renamed = dict(k=call.k_cache, v=call.v_cache, window_size_left=left, window_size_right=right)
        return self.forward(SimpleNamespace(**vars(call) | renamed | {"seqused_k": call.cache_seqlens}))[:2]

    def kernel(self, call, rng_state, backward=False):
        self.calls.append(call)
        check_operands(call.q, call.k, call.v)
        q_offsets, table, slopes = get(call, "cu_seqlens_q"), get(call, "block_table"), get(call, "alibi_slopes")
        softcap, dropout_p = get(call, "softcap") or get(call, "logits_soft_cap") or 0.0, get(call, "dropout_p") or 0.0
        for feature, is_used in {"softcap": softcap, "backward": backward, "alibi": slopes is not None}.items():
            if is_used and feature in self.lacks:
                raise RuntimeError(f"This flash attention build does not support {feature}.")
        assert not (softcap and dropout_p) and (table is None or call.k.shape[1] % self.page_multiple == 0)
        assert slopes is None or (slopes.dtype == torch.float32 and slopes.stride(-1) == 1)
        assert self.is_rocm or table is None or q_offsets is None, "its LSE may go out of bounds"
        q_spans = spans(call.q, q_offsets)
        kv_spans = spans(call.k, get(call, "cu_seqlens_k"), get(call, "seqused_k"), table)
        keys = get(call, "max_seqlen_k") or call.k.shape[1] * (1 if table is None else table.shape[1])
        left, right = (-1 if reach >= keys else reach for reach in (call.window_size_left, call.window_size_right))
        right = 0 if call.causal else keys if left >= 0 > right else right
        if get(call, "max_seqlen_q") == 1:
            assert len(call.q) == len(q_spans), "it reshapes the queries as if each sequence had one"
        assert slopes is None or len(slopes) == len(q_spans)
        return Kernel(
            q_spans, kv_spans, call.softmax_scale, *(None if reach < 0 else reach for reach in (left, right)),
            softcap=0.0 if self.is_rocm and q_offsets is None else softcap,
            slopes=slopes, slopes_by_key_alone=(left, right) == (-1, 0),
            dropout_p=dropout_p, seed=int(rng_state[0]) if dropout_p else 0,
            empty_lse=0.0 if self.is_rocm else math.inf, empty_out=math.nan if self.is_rocm else 0.0,
        )  # fmt: skip

    def functions(self, label, with_cache=False):
        passes = {"forward": self.forward, "backward": self.backward}
        named = {f"_flash_attn_{form}{name}": run for form in ("", "varlen_") for name, run in passes.items()}
        named |= {"flash_attn_with_kvcache": self.with_cache} if with_cache else {}
        return {name: bound_to(label, name, run) for name, run in named.items()}


class Aiter(Flash2Style):
    """`error` makes it as inaccurate as its kernels have been reported to be, for one packed query."""

    def __init__(self, error=0.0):
        super().__init__(is_rocm=True, page_multiple=128)
        self.error = error

    def forward(self, call):
        assert call.return_lse and call.bias is None
        out, *rest = super().forward(call)
        return out * (1 + self.error * (get(call, "cu_seqlens_q") is not None and call.max_seqlen_q <= 2)), *rest

    def backward(self, call):
        assert not call.dq.any(), "some kernels add to dq"
        super().backward(call)

    def kernel(self, call, *args, **kwargs):
        assert call.q.shape[-1] == call.v.shape[-1] or (call.q.shape[-1], call.v.shape[-1]) == (192, 128)
        if call.window_size_left <= 0 and call.window_size_right <= 0:  # the assembly kernels see no window
            call.window_size_left = call.window_size_right = -1
            if call.q.dtype == torch.bfloat16 and call.v.shape[-1] == 128 and call.alibi_slopes is None:
                call.logits_soft_cap = call.block_table = None
        return super().kernel(call, *args, **kwargs)


class TorchFlash(Flash2Style):
    """The aten op. `pads_lse` gives packed input the [sequences, heads, longest] LSE of some ROCm builds."""

    def __init__(self, is_rocm=False, pads_lse=False):
        super().__init__(is_rocm)
        self.pads_lse = pads_lse

    def register(self, library):
        library.impl("_flash_attention_forward", self._forward, "CPU")
        library.impl("_flash_attention_backward", self._backward, "CPU")

    def _forward(self, q, k, v, q_offsets, kv_offsets, queries, keys, dropout_p, causal, _, **keywords):
        call = self._call(q, k, v, q_offsets, kv_offsets, queries, keys, dropout_p, causal, **keywords)
        out, lse, _, rng_state = self.forward(call)
        if self.pads_lse and q_offsets is not None:
            padded = torch.full((len(q_offsets) - 1, q.shape[1], queries), math.nan)
            for row, span in zip(padded, spans(q, q_offsets), strict=True):
                row[:, : span.stop - span.start] = lse[:, span]
            lse = padded
        return out, lse, rng_state.view(torch.uint64), torch.empty(()), torch.empty(0)

    def _backward(self, dout, q, k, v, out, lse, q_offsets, *rest, **keywords):
        *options, rng_state, _ = rest
        assert (rng_state.dtype, rng_state.ndim) == ((torch.int64, 0) if self.is_rocm else (torch.uint64, 1))
        if self.pads_lse and q_offsets is not None:
            padded, lse = lse, torch.full((q.shape[1], len(q)), math.nan)
            assert padded.shape == (len(q_offsets) - 1, q.shape[1], options[1]) and padded.is_contiguous()
            for row, span in zip(padded, spans(q, q_offsets), strict=True):
                lse[:, span] = row[:, : span.stop - span.start]
        call = self._call(q, k, v, q_offsets, *options, **keywords)
        dq, dk, dv = map(torch.empty_like, (q, k, v))
        vars(call).update(
            dout=dout, out=out, softmax_lse=lse, dq=dq, dk=dk, dv=dv, rng_state=rng_state.view(torch.int64)
        )
        self.backward(call)
        return dq, dk, dv

    def _call(self, q, k, v, q_offsets, kv_offsets, queries, keys, dropout_p, causal, scale=1.0, **window):
        window = {"window_size_left": -1, "window_size_right": -1} | window
        lengths = dict(cu_seqlens_q=q_offsets, cu_seqlens_k=kv_offsets, max_seqlen_q=queries, max_seqlen_k=keys)
        lengths = {} if q_offsets is None else lengths
        return SimpleNamespace(
            q=q, k=k, v=v, dropout_p=dropout_p, causal=causal, softmax_scale=scale, **lengths, **window
        )


class Flash3:
    def __init__(self, lacks=()):
        self.lacks, self.calls = lacks, []

    def ops(self):
        passes = {"fwd": self.forward, "bwd": self.backward}
        return SimpleNamespace(**{name: bound_to("flash-attn-3 3.0.0", name, run) for name, run in passes.items()})

    def forward(self, call):
        out, lse = self.kernel(call).forward(call.q, call.k, call.v)
        return out, heads_first(lse), None, None

    def backward(self, call):
        assert not call.deterministic or call.q.shape[-1] <= 192
        grads = self.kernel(call).backward(call.q, call.k, call.v, call.out, heads_last(call.softmax_lse), call.dout)
        fill((call.dq, call.dk, call.dv), grads)
        if call.cu_seqlens_q is None and (call.seqused_q is not None or call.seqused_k is not None):
            call.dq.copy_(call.dq.sum(0))

    def kernel(self, call):
        is_fp8 = call.q.itemsize == 1
        for feature, is_used in {"FP8": is_fp8, "tanh softcapping": call.softcap}.items():
            if is_used and feature in self.lacks:
                raise RuntimeError(f"This flash attention build does not support {feature}.")
        assert call.q.dtype != torch.float8_e5m2
        self.calls.append(call)
        window = (call.window_size_left, 0 if call.is_causal else call.window_size_right)
        descales = tuple(get(call, f"{name}_descale") if is_fp8 else None for name in "qkv")
        return _later_flash(call, *(None if reach < 0 else reach for reach in window), descales=descales)


class Flash4:
    def __init__(self):
        self.calls, self.loads_whole_pages = [], False

    def functions(self):
        passes = {"_flash_attn_fwd": self.forward, "_flash_attn_bwd": self.backward}
        functions = {name: bound_to("flash-attn-4 4.0.0b43", name, run) for name, run in passes.items()}
        return functions | {
            "TensorwiseScales": lambda *descales: descales,
            "BlockSparseTensorsTorch": cute_double.block_sparse_tensors,
        }

    def forward(self, call):
        assert call.scales is None or call.q.itemsize == 1
        assert all(x is None or x.stride(-1) == 1 for x in (*(call.scales or ()), call.learnable_sink))
        kernel = self.kernel(call, sinks=call.learnable_sink, descales=call.scales or (None,) * 3)
        out, lse = kernel.forward(call.q, call.k, call.v)
        if call.page_table is not None and self.loads_whole_pages and call.v.isnan().any():
            out.fill_(math.nan)
        return out, heads_first(lse) if call.return_lse else None, None, None, None

    def backward(self, call):
        lse, grad_lse = heads_last(call.lse), None if call.dlse is None else heads_last(call.dlse)
        grads = self.kernel(call, backward=True).backward(call.q, call.k, call.v, call.out, lse, call.dout, grad_lse)
        if call.learnable_sink is None:
            return grads
        pull = (0 if grad_lse is None else grad_lse) - (call.dout.float() * call.out).sum(-1)
        return *grads, (torch.exp(call.learnable_sink - lse) * pull).flatten(0, -2).sum(0)

    def kernel(self, call, backward=False, **options):
        self.calls.append(call)
        if call.mask_mod:  # which turns the band off
            return _later_flash(
                call, None, None, visible=lambda b: cute_double.visible_pairs(call, b, backward), **options
            )
        window = (call.window_size_left, 0 if call.causal else call.window_size_right)
        assert all(reach is None or reach >= 0 for reach in window), "some releases take -1 literally"
        return _later_flash(call, *window, **options)


def _later_flash(call, left, right, **options):
    check_operands(call.q, call.k, call.v, multiple=16 // call.q.itemsize)
    dims, table = (call.q.shape[-1], call.v.shape[-1]), get(call, "page_table")
    assert call.q.dtype == call.k.dtype == call.v.dtype and (dims[0] == dims[1] or dims == (192, 128))
    assert table is None or call.cu_seqlens_k is None
    assert (call.cu_seqlens_q is None or call.max_seqlen_q) and (call.cu_seqlens_k is None or call.max_seqlen_k)
    q_spans = spans(call.q, call.cu_seqlens_q, call.seqused_q)
    kv_spans = spans(call.k, call.cu_seqlens_k, call.seqused_k, table)
    return Kernel(q_spans, kv_spans, call.softmax_scale, left, right, softcap=call.softcap, **options)


def get(call, name):
    return getattr(call, name, None)
