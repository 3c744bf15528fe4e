"""Case -> the tensors and arguments of a call, and where each sequence lies in them."""

import functools
import itertools
import math
import random
from typing import NamedTuple

import torch

from benchmarks.accuracy import make_hard
from tests.harness.functions import LEARNED, MASK_MODS, SCORE_MODS, draw_captures

STRIDES = ("contiguous", "wide", "permuted", "transposed", "stepped", "offset1", "offset2", "offset3", "broadcast")
_PACKED = ("packed", "counted", "gapped")


class Placement(NamedTuple):
    """Where one side's sequences lie in its [batch, tokens] grid."""

    batch: int
    tokens: int
    spans: list  # for each sequence, an index that picks its tokens in order
    offsets: list | None = None
    lens: list | None = None
    table: list | None = None


class Call:
    """`blank` leaves out the contents. `wild_padding` fills padding with NaN and spare page entries with junk."""

    def __init__(self, case, device, wild_padding=True, blank=False):
        self.case, self.device, self._blank = case, torch.device(device), blank
        self._generator = torch.Generator().manual_seed(case.seed)
        self._wild = wild_padding and not blank
        is_self = case.kv_lens is None
        self.q_lens, self.kv_lens = case.q_lens, case.q_lens if is_self else case.kv_lens
        self.q_form, self.kv_form = case.q_form, case.q_form if is_self else case.kv_form
        self.heads_kv, self.dim_v = case.heads_kv or case.heads, case.dim_v or case.dim
        self.q, self.kv = self._place(self.q_form, self.q_lens), self._place(self.kv_form, self.kv_lens)
        is_4d = self.kv_form == "paged" or (case.layout == "thd" and self.kv_form not in _PACKED)
        self.kv_layout = "bshd" if is_4d else case.layout

        self.query, self.key, self.value = self._make_qkv()
        self.mask = self._make_mask() if case.mask else None
        self.sinks = self.slopes = self.descale = None
        if case.sinks:
            self.sinks = self._put(self._normal(case.heads) + 2).requires_grad_(case.has_gradients)
        if case.alibi:
            shape = (len(self.q_lens), case.heads)[-len(case.alibi) :]
            self.slopes = self._put(self._uniform(*shape) * 8 / max((*self.q_lens, *self.kv_lens, 16)))
        if case.descale:
            shape = (len(self.q_lens), self.heads_kv)
            q, k, v = (0.75, 1.5, 0.625) if case.descale == "scalar" else map(self._put, self._uniform(3, *shape) + 0.5)
            self.descale = (q if case.fp8 == "qkv" else None, k, v)
        self.captures, self.block_mask = self._make_captures(), self._make_block_mask()
        self.key_indices = None if case.key_indices is None else self._make_key_indices()
        self.args = (self.query, self.key, self.value)
        self.kwargs = self._options() | self._lengths("Q", self.q, self.q_lens)
        if not is_self:
            self.kwargs |= self._lengths("KV", self.kv, self.kv_lens)

    def leaves(self):
        """The inputs that get a gradient, by its name."""
        named = {"dq": self.query, "dk": self.key, "dv": self.value, "dmask": self.mask, "dsinks": self.sinks}
        named |= {f"d{name}": tensor for name, tensor in self.captures.items()}
        return {name: tensor for name, tensor in named.items() if tensor is not None and tensor.requires_grad}

    def make_gradient(self, like):
        data = self._normal(*like.shape).to(self.device, like.dtype)
        if self.case.grad_strides == "broadcast" and data.numel():
            return (data.flatten()[0].abs() + 0.5).expand(like.shape)
        return restride(data, self.case.grad_strides)

    def _place(self, form, lens):
        count, slack, longest = len(lens), self.case.slack, max(lens, default=0)
        if form in ("dense", "padded"):
            assert form == "padded" or len(set(lens)) <= 1, f"a dense side needs equal lengths: {self.case}"
            spans = [(row, slice(0, length)) for row, length in enumerate(lens)]
            if form == "dense":
                return Placement(count, longest, spans)
            return Placement(count, longest + slack, spans, lens=list(lens))
        if form == "paged":
            return self._place_pages(lens)
        gap = slack if form == "gapped" else 0
        offsets = list(itertools.accumulate((length + gap for length in lens), initial=gap))
        spans = [(0, slice(start, start + length)) for start, length in zip(offsets, lens, strict=False)]
        given = (None if form == "counted" else offsets, None if form == "packed" else list(lens))
        return Placement(1, offsets[-1] + slack, spans, *given)

    def _place_pages(self, lens):
        size = self.case.page_size
        needs = [-(-length // size) for length in lens]
        free = list(range(sum(needs) + 2))
        random.Random(self.case.seed).shuffle(free)
        spare = [2**30, -7] if self._wild else [0]
        table, spans, shared = [], [], -(-(self.case.shared_prefix or 0) // size)
        prefix = [free.pop() for _ in range(shared)]
        for length, need in zip(lens, needs, strict=True):
            pages = prefix[:need] + [free.pop() for _ in range(need - shared)]
            table.append(pages + [spare[i % len(spare)] for i in range(max(needs) + 1 - need)])
            position = torch.arange(length)
            spans.append((torch.tensor(pages, dtype=torch.int64)[position // size], position % size))
        return Placement(sum(needs) + 2, size, spans, lens=list(lens), table=table)

    def _make_qkv(self):
        case = self.case
        query = self._normal(self.q.batch, self.q.tokens, case.heads, case.dim)
        key = self._normal(self.kv.batch, self.kv.tokens, self.heads_kv, case.dim)
        value = self._normal(self.kv.batch, self.kv.tokens, self.heads_kv, self.dim_v)
        if case.data == "zero_query":
            query.zero_()
        elif case.data == "very_negative":
            level = (128 / case.dim**0.5) ** 0.5
            query, key = level + query / 4, key / 4 - level
        elif case.data == "very_large":
            query, key = torch.full_like(query, 133120), torch.full_like(key, 133120)
        elif case.data != "normal":
            query, key, value = make_hard(case.data, query, key, value)
        stored = case.fp8_dtype if case.fp8 else case.dtype
        query = self._finish(query, self.q, self.q_form, case.layout, stored if case.fp8 == "qkv" else case.dtype)
        key = self._finish(key, self.kv, self.kv_form, self.kv_layout, stored)
        if case.latent:  # a leaf of its own, so that each gradient is checked apart
            return query, key, key.detach()[..., : self.dim_v].requires_grad_(case.has_gradients)
        return query, key, self._finish(value, self.kv, self.kv_form, self.kv_layout, stored)

    def _finish(self, data, placement, form, layout, dtype):
        if self._wild and form in ("padded", "paged"):
            data[~inside(placement)] = math.nan
        if self.case.strides == "broadcast":
            tensor = to_layout(data[:, :, :1].to(dtype).to(self.device).expand(data.shape), layout)
        else:
            tensor = self._put(to_layout(data, layout).to(dtype))
        return tensor.detach().requires_grad_(self.case.has_gradients)

    def _make_mask(self):
        case = self.case
        sizes = (self.q.tokens, self.kv.tokens)
        rows = {"dense", "padded", *["counted"] * (len(self.q_lens) == 1)}  # one length in one row counts as padded
        if not {self.q_form, self.kv_form} <= rows:
            sizes = (max(self.q_lens, default=0) + case.slack, max(self.kv_lens, default=0) + case.slack)
        full = (len(self.q_lens), case.heads, *sizes)
        shape = [size if axis in case.mask_axes else 1 for axis, size in zip("bhqk", full, strict=True)]
        shown = self._uniform(*shape) < 0.75 if "k" in case.mask_axes else torch.ones(shape, dtype=torch.bool)
        if case.mask_blocks:
            rows, columns = (torch.arange(size) // case.mask_blocks for size in shape[2:])
            kinds = self._uniform(*shape[:2], int(rows[-1]) + 1, int(columns[-1]) + 1)[:, :, rows[:, None], columns]
            shown = (kinds > 0.7) | (shown & (kinds > 0.5))
        shown[:, :, 3:4] = False  # a row with no visible key, if rows differ
        if case.mask in ("bool", "true"):
            mask = shown | (case.mask == "true")
        else:
            dtype = case.out_dtype if case.mask == "float" else torch.float32
            mask = self._normal(*shape).masked_fill(~shown, -math.inf).to(dtype)
        mask = self._put(mask[0, 0] if case.mask_axes in ("qk", "k") else mask)
        return mask.requires_grad_(case.mask_grad and case.has_gradients and mask.is_floating_point())

    def _make_captures(self):
        case = self.case
        if not (case.score_mod or case.mask_mod):
            return {}
        sizes = (len(self.q_lens), case.heads, max(self.q_lens, default=0), max(self.kv_lens, default=0))
        captures = {
            name: self._put(x) if x.ndim else x.to(self.device)
            for name, x in draw_captures(self._generator, *sizes).items()
        }
        for name in LEARNED[case.score_mod] if case.capture_grad and case.has_gradients else ():
            captures[name].requires_grad_()
        return captures

    def _make_block_mask(self):
        case = self.case
        if case.block_size is None:
            return None
        is_dense = self.q_form == self.kv_form == "dense"
        lengths = (max(lens, default=0) + case.slack * (not is_dense) for lens in (self.q_lens, self.kv_lens))
        blocks = [-(-length // size) for length, size in zip(lengths, case.block_size, strict=True)]
        leading = [size if axis in case.mask_axes else 1 for axis, size in (("b", len(self.q_lens)), ("h", case.heads))]
        return self._put(self._uniform(*leading, *blocks) < 0.5)

    def _make_key_indices(self):
        """Distinct positions in any order. Some lie just outside the sequence, and some far outside it."""
        case = self.case
        rows = (self.q.batch, self.q.tokens, self.heads_kv if case.indices_by_head else 1)
        choices = max(max(self.kv_lens, default=0) + 6, case.key_indices)
        indices = self._uniform(*rows, choices).argsort()[..., : case.key_indices] - 3
        indices[:, 3:4] = -1  # a query that lists no key
        if case.lengths_as == "device":
            indices = torch.where(indices % 7 == 0, indices + 2**32 * (indices % 2 * 2 - 1), indices)
        else:
            indices = torch.where(indices == -2, 2**31 - 1, torch.where(indices == -3, -(2**31), indices)).int()
        return self._put(to_layout(indices, case.layout))

    def _options(self):
        case = self.case
        return {
            "is_causal": case.causal,
            "causal_type": None if case.kv_lens is None else case.align,
            "return_lse": case.lse or case.lse_grad,
            "scale": case.scale,
            "layout": case.layout,
            "window_size": case.window,
            "attn_mask": self.mask,
            "alibi_slopes": self.slopes,
            "softcap": case.softcap,
            "sinks": self.sinks,
            "dropout_p": case.dropout,
            "descale": self.descale,
            "return_max_logit": case.max_logit,
            "deterministic": case.deterministic,
            "batch_invariant": case.batch_invariant,
            "shared_prefix": case.shared_prefix,
            "score_mod": case.score_mod and functools.partial(SCORE_MODS[case.score_mod], self.captures),
            "mask_mod": case.mask_mod and functools.partial(MASK_MODS[case.mask_mod], self.captures),
            "block_mask": self.block_mask,
            "block_size": case.block_size,
            "key_indices": self.key_indices,
        }

    def _lengths(self, suffix, placement, lens):
        how = self.case.lengths_as
        given = {f"cumulative_seqlen_{suffix}": placement.offsets, f"seqlens_{suffix}": placement.lens}
        given = {name: values for name, values in given.items() if values is not None}
        dtype = torch.int64 if how == "device" else torch.int32
        device = self.device if how in ("device", "bounded") else "cpu"
        if how != "list":
            given = {name: torch.tensor(values, dtype=dtype, device=device) for name, values in given.items()}
        if placement.table is not None:
            given["page_table"] = torch.tensor(placement.table, dtype=dtype, device=device)
        if how == "bounded" and given:
            given[f"max_seqlen_{suffix}"] = max(lens, default=0) + self.case.slack
        return given

    def _put(self, tensor):
        strides = "contiguous" if self._blank or self.case.strides == "broadcast" else self.case.strides
        return restride(tensor.to(self.device), strides)

    def _normal(self, *shape):
        return torch.empty(shape) if self._blank else torch.randn(shape, generator=self._generator)

    def _uniform(self, *shape):
        return torch.empty(shape) if self._blank else torch.rand(shape, generator=self._generator)


def inside(placement):
    """Bool [batch, tokens] on the CPU: whether each token is in a sequence."""
    marks = torch.zeros(placement.batch, placement.tokens, dtype=torch.bool)
    for span in placement.spans:
        marks[span] = True
    return marks


def to_layout(tensor, layout):
    if layout == "thd":
        return tensor.squeeze(0)
    return tensor.permute(["bshd".index(axis) for axis in layout])


def to_bshd(tensor, layout):
    return tensor[None] if layout == "thd" else to_layout(tensor, layout)


def restride(tensor, kind):
    """An equal tensor with other strides. The memory between its elements holds NaN."""
    if kind in ("contiguous", "broadcast") or tensor.numel() == 0:
        return tensor.contiguous()
    if kind in ("permuted", "transposed"):
        axes = (0, -2) if kind == "permuted" else (-1, -2)
        return tensor.transpose(*axes).contiguous().transpose(*axes) if tensor.ndim > 1 else tensor
    *outer, last = tensor.shape

    def storage(*shape):
        return torch.full(shape, math.nan, device=tensor.device).to(tensor.dtype)

    if kind == "wide":  # as from a fused QKV projection
        view = storage(*outer, 3 * last)[..., last : 2 * last]
    elif kind == "stepped":
        view = storage(*outer, 2 * last)[..., ::2]
    else:
        offset = int(kind.removeprefix("offset"))
        view = storage(tensor.numel() + offset)[offset:].view(tensor.shape)
    return view.copy_(tensor).detach()
