"""A call in torch's plain operations, for `torch.onnx.export`, which maps SDPA to ONNX's Attention from opset 23.

It reads no tensor's values, and holds all the scores at once unless the runtime's Attention does better.
"""

import functools
import math
import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor

from unattn import _torch
from unattn.arguments.table import Options
from unattn.backends.math.neighborhood import window_bounds
from unattn.mods.evaluate import evaluate
from unattn.mods.mods import Function, mods_of
from unattn.mods.trace import Functions, trace
from unattn.ops.normalise import read_neighborhood
from unattn.problem import FLOAT8, UNBOUNDED, Inputs, lse_dtype


class _Tokens(NamedTuple):
    """Each field broadcasts to [batch, tokens]."""

    sequence: Tensor
    position: Tensor
    length: Tensor  # of its sequence
    inside: Tensor | None  # None if all are


@_torch.constant_when_compiled  # Dynamo would take it to be false
def is_exporting_to_onnx() -> bool:
    module = sys.modules.get("torch.onnx")
    return module is not None and module.is_in_onnx_export()


def decompose(inputs: Inputs, options: Options) -> tuple[Any, ...]:
    """The fields of Outputs."""
    if options.dropout_p or inputs.key.dtype in FLOAT8:
        raise NotImplementedError("unattn.attention cannot be exported to ONNX with dropout or float8 inputs")
    query, key, value = inputs[:3]
    if inputs.page_table is not None:
        key, value = (x[inputs.page_table.long() % x.shape[0]].flatten(1, 2) for x in (key, value))
    q = _locate(query, inputs.q_offsets, inputs.q_lens, False)
    kv = _locate(key, inputs.kv_offsets, inputs.kv_lens, inputs.page_table is not None)
    rows = query.shape[:2]
    query, key, value = _clear(query, q), _clear(key, kv), _clear(value, kv)
    if _is_packed(q) or _is_packed(kv):  # then one row holds every sequence
        q, kv = _in_one_row(q, query), _in_one_row(kv, key)
        query, key, value = (x.flatten(0, 1)[None] for x in (query, key, value))
    pairs = _Pairs(inputs, options, q, kv)
    out, lse, max_logit = _attend(query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2), pairs)
    out = out.transpose(1, 2).reshape(*rows, query.shape[2], value.shape[3])
    return out, None if lse is None else lse.transpose(1, 2).reshape(*rows, query.shape[2]).mT, max_logit, None


def _locate(tensor: Tensor, offsets: Any, lens: Any, is_paged: bool) -> _Tokens:
    (batch, tokens), device = tensor.shape[:2], tensor.device
    offsets, lens = (x if x is None else torch.as_tensor(x, device=device).long() for x in (offsets, lens))
    token, row = torch.arange(tokens, device=device)[None], torch.arange(batch, device=device)[:, None]
    if offsets is None and lens is None:
        return _Tokens(row, token, torch.full((1, 1), tokens, device=device), None)
    if lens is None:
        lens = offsets[1:] - offsets[:-1]
    if is_paged or (offsets is None and lens.shape[0] == batch):
        return _Tokens(row, token, lens[:, None], token < lens[:, None])
    starts = lens.cumsum(0) - lens if offsets is None else offsets[:-1]
    sequence = ((token[..., None] >= starts).sum(-1) - 1).clamp(min=0)
    position = token - starts[sequence]
    return _Tokens(sequence, position, lens[sequence], (position >= 0) & (position < lens[sequence]))


def _is_packed(tokens: _Tokens) -> bool:
    return not (isinstance(tokens.sequence.shape[1], int) and tokens.sequence.shape[1] == 1)


def _clear(tensor: Tensor, tokens: _Tokens) -> Tensor:
    """Padding may hold NaN."""
    return tensor if tokens.inside is None else torch.where(tokens.inside[..., None, None], tensor, 0)


def _in_one_row(tokens: _Tokens, tensor: Tensor) -> _Tokens:
    return _Tokens._make(x if x is None else x.expand(tensor.shape[:2]).reshape(1, -1) for x in tokens)


class _Pairs:
    """What a call does to each score, in tensors that broadcast to [batch, heads, queries, keys]."""

    def __init__(self, inputs: Inputs, options: Options, q: _Tokens, kv: _Tokens) -> None:
        self.options, self.sinks, self.dtype = options, inputs.sinks, lse_dtype(inputs.query.dtype)
        self._inputs, self._is_packed = inputs, _is_packed(q) or _is_packed(kv)
        self.q = _Tokens._make(x if x is None else x[:, None, :, None] for x in q)
        self._kv = _Tokens._make(x if x is None else x[:, None, None, :] for x in kv)
        self._heads = torch.arange(inputs.query.shape[2], device=inputs.query.device)[None, :, None, None]
        self._mods = None
        self._captures: tuple[Tensor, ...] = ()
        if isinstance(options.tape, Functions):
            tape, captures = trace(inputs.query, options.tape)
            self._mods, self._captures = mods_of(tape, self.dtype), captures or ()
        band = (), options.left, options.right
        self._axes, self._left, self._right = read_neighborhood(options.neighborhood) if options.neighborhood else band

    @property
    def has_score_mod(self) -> bool:
        return self._mods is not None and self._mods.score is not None

    @property
    def is_only_causal(self) -> bool:
        """In the sense of SDPA's `is_causal`."""
        is_top_left = self.options.alignment in ("top_left", "unnamed", "dont_care")  # the others have equal lengths
        others = (self.q.inside, self._kv.inside, self._inputs.mask, self._inputs.alibi, self._mods)
        is_causal = (self._left, self._right) == (UNBOUNDED, 0) and is_top_left
        return is_causal and all(x is None for x in (*others, self._inputs.key_indices))

    def bias(self) -> Tensor | None:
        mask, alibi, bias = self._inputs.mask, self._inputs.alibi, None
        if alibi is not None:
            slopes = alibi[(None,) * (2 - alibi.ndim)][..., None, None]
            bias = -self._pick(slopes).to(self.dtype) * self._distance().abs()
        if mask is not None and mask.dtype != torch.bool:
            bias = self._pick(mask).to(self.dtype) + (0 if bias is None else bias)
        return bias

    def modify(self, scores: Tensor) -> Tensor:
        return (
            self._run(self._mods.score, score=scores).expand_as(scores) if self._mods and self._mods.score else scores
        )

    def visible(self) -> Tensor | None:
        mask, conditions = self._inputs.mask, [x for x in (self.q.inside, self._kv.inside) if x is not None]
        if self._is_packed:
            conditions.append(self.q.sequence == self._kv.sequence)
        if self._left != UNBOUNDED:
            conditions.append(self._distance() >= -self._left)
        if self._right != UNBOUNDED:
            conditions.append(self._distance() <= self._right)
        if mask is not None:
            conditions.append(self._pick(mask if mask.dtype == torch.bool else mask != -math.inf))
        if self._mods is not None and self._mods.mask is not None:
            conditions.append(self._run(self._mods.mask))
        if self._inputs.key_indices is not None:
            conditions.append(self._is_listed(self._inputs.key_indices))
        if self._axes:
            positions, starts, ends = window_bounds(self._axes, self._heads.device)
            lines = torch.meshgrid(
                [torch.arange(x.length, device=starts.device) % x.dilation for x in self._axes], indexing="ij"
            )
            for position, start, end, line in zip(positions, starts, ends, lines, strict=True):
                conditions += [
                    position >= start[:, None],
                    position < end[:, None],
                    line.reshape(-1) == line.reshape(-1, 1),
                ]
        return functools.reduce(torch.logical_and, conditions) if conditions else None

    def _is_listed(self, indices: Tensor) -> Tensor:
        lists = (indices.flatten(0, 1)[None] if self._is_packed else indices).transpose(1, 2).long()
        rows, keys = lists.shape[:3], self._kv.position.shape[3]
        places = torch.where((lists >= 0) & (lists < keys), lists, keys)  # unused entries mark a spare column
        marks = lists.new_zeros((*rows, keys + 1)).scatter(3, places, torch.ones_like(places))
        is_listed = marks.gather(3, (self._kv.position % keys).expand(*rows, keys)) > 0
        return is_listed if rows[1] == 1 else is_listed.repeat_interleave(self._heads.shape[1] // rows[1], 1)

    def _distance(self) -> Tensor:
        distance = self._kv.position - self.q.position
        return distance if self.options.alignment == "top_left" else distance - (self._kv.length - self.q.length)

    def _pick(self, tensor: Tensor) -> Tensor:
        """From [sequences, heads, positions, positions], any of which may be 1."""
        tensor = tensor[(None,) * (4 - tensor.ndim)]
        if self.q.inside is None and self._kv.inside is None:
            return tensor
        # Only hidden pairs are out of range. The exporter mistranslates two clamps of one tensor.
        indices = (self.q.sequence, self._heads, self.q.position, self._kv.position)
        return tensor[tuple(x % size for x, size in zip(indices, tensor.shape, strict=True))]

    def _run(self, function: Function, **given: Tensor) -> Tensor:
        if function.graph is None:
            raise NotImplementedError(f"unattn cannot export {function.unsupported} in {function.argument} to ONNX")
        indices = {
            "b": self.q.sequence,
            "h": self._heads,
            "q": self.q.position.clamp(min=0),
            "kv": self._kv.position.clamp(min=0),
        }
        return evaluate([function.graph], indices | given, self._captures)[0]


def _attend(query: Tensor, key: Tensor, value: Tensor, pairs: _Pairs) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The tensors are [batch, heads, tokens, dim]."""
    options = pairs.options
    scale = query.shape[3] ** -0.5 if options.scale is None else options.scale
    needs_scores = options.return_lse or options.return_max_logit or pairs.sinks is not None or pairs.has_score_mod
    if not (needs_scores or options.softcap or scale <= 0):
        return _by_sdpa(query, key, value, scale, pairs), None, None
    key, value = (x.to(pairs.dtype).repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    scores = query.to(pairs.dtype) @ key.transpose(2, 3) * scale
    if options.softcap:
        scores = torch.tanh(scores / options.softcap) * options.softcap
    bias, visible = pairs.bias(), pairs.visible()
    scores = pairs.modify(scores if bias is None else scores + bias)
    if visible is not None:
        scores = torch.where(visible, scores, -math.inf)
    sinks = scores.new_full((), -math.inf) if pairs.sinks is None else pairs.sinks.to(pairs.dtype)[:, None, None]
    if pairs.q.inside is not None:
        sinks = torch.where(pairs.q.inside, sinks, -math.inf)
    largest = scores.amax(3, keepdim=True)
    peak = torch.maximum(largest, sinks).clamp(min=torch.finfo(pairs.dtype).min)
    weights = torch.exp(scores - peak)
    total = weights.sum(3, keepdim=True) + torch.exp(sinks - peak)
    out = weights @ value / torch.where(total == 0, 1, total)
    return out.to(query.dtype), (peak + total.log())[..., 0], largest.amax((0, 2, 3)).float()


def _by_sdpa(query: Tensor, key: Tensor, value: Tensor, scale: float, pairs: _Pairs) -> Tensor:
    sdpa = functools.partial(_torch.sdpa, query, key, value, scale=scale, enable_gqa=query.shape[1] != key.shape[1])
    if pairs.is_only_causal:
        return sdpa(is_causal=True)
    bias, visible = pairs.bias(), pairs.visible()
    if bias is None and visible is None:
        return sdpa()
    bias = query.new_zeros((1, 1, 1, 1)) if bias is None else bias.to(query.dtype)
    if visible is None:
        return sdpa(attn_mask=bias)
    # Runtimes disagree about a row that sees no key, and some do not broadcast a mask's last two axes.
    is_seeing = visible.any(-1, keepdim=True)
    mask = torch.where(is_seeing, torch.where(visible, bias, -math.inf), 0)
    return torch.where(is_seeing, sdpa(attn_mask=mask.expand(-1, -1, query.shape[2], key.shape[2])), 0)
