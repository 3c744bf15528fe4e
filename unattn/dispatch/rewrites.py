"""Exact rewrites, which bring a call within the reach of a backend that lacks one of its features."""

import abc
import math

import torch
import torch.nn.functional as F
from einops import reduce
from torch import Tensor

from unattn.arguments.table import FIELDS
from unattn.backends import Backend
from unattn.backends.common.precision import take
from unattn.backends.common.sinks import sinks_gradient
from unattn.dispatch.steps import Step
from unattn.problem import FLOAT8, Gradients, Inputs, Outputs, Problem, Side
from unattn.rounding import round_up
from unattn.tokens import keys_seen, locate_tokens


class Rewrite(abc.ABC):
    """A step that turns its problem into a simpler one for the step inside it."""

    description: str
    feature: str  # the one that it removes
    copies_keys = False  # so costly that `auto` prefers a backend that does without

    def __init__(self, problem: Problem, inner: Step) -> None:
        self.problem = problem
        self.inner = inner

    @classmethod
    def is_needed(cls, problem: Problem, backend: Backend, backward: bool) -> bool:
        lacks = cls.feature not in backend.features or (backward and cls.feature in backend.forward_only_features)
        return lacks and cls.feature in problem.features

    @staticmethod
    @abc.abstractmethod
    def simplify(problem: Problem, backend: Backend) -> Problem: ...

    def convert(self, inputs: Inputs) -> Inputs:
        return inputs

    def forward(self, inputs: Inputs) -> Outputs:
        return self.inner.forward(self.convert(inputs))

    def backward(self, inputs: Inputs, outputs: Outputs, grad_out: Tensor, grad_lse: Tensor | None) -> Gradients:
        return self.inner.backward(self.convert(inputs), outputs, grad_out, grad_lse)


class GatherPages(Rewrite):
    description = "gather the pages into a padded cache"
    feature = "paged"
    copies_keys = True

    @classmethod
    def is_needed(cls, problem: Problem, backend: Backend, backward: bool) -> bool:
        # Sequences may share a page and differ in their descales, so pages are gathered before they are dequantised.
        dequantised = problem.kv.form == "paged" and Dequantise.is_needed(problem, backend, backward)
        # Under so narrow a window, the only page that is seen may have padding, and cannot stand in for the others.
        is_narrow = ReplaceUnseenPages.is_needed(problem, backend, backward) and 0 <= problem.left < problem.kv.tokens
        return dequantised or is_narrow or super().is_needed(problem, backend, backward)

    @staticmethod
    def simplify(problem: Problem, backend: Backend) -> Problem:
        kv = problem.kv
        padded = Side("padded", problem.sequences, round_up(kv.longest, kv.tokens), kv.longest)
        return problem._replace(kv=padded, shared_prefix=None)  # each copy of the prefix may get its own descale

    def convert(self, inputs: Inputs) -> Inputs:
        assert inputs.page_table is not None
        pages, padded = self.problem.kv, self.inner.problem.kv
        # Entries past a sequence's end may hold anything.
        table = inputs.page_table[:, : padded.tokens // pages.tokens].clamp(0, pages.batch - 1)
        key, value = (take(cache, table).flatten(1, 2) for cache in (inputs.key, inputs.value))
        if self.problem.may_have_unseen_pages:
            (first, end), position = keys_seen(self.problem, inputs), torch.arange(padded.tokens, device=table.device)
            is_unseen = ((position < first) | (position >= end))[..., None, None]
            for gathered in (key, value):
                (gathered.view(torch.uint8) if gathered.itemsize == 1 else gathered).masked_fill_(is_unseen, 0)
        return inputs._replace(key=key, value=value, page_table=None)


class ReplaceUnseenPages(Rewrite):
    description = "replace the pages outside the window with one inside it"
    feature = "paged"

    @classmethod
    def is_needed(cls, problem: Problem, backend: Backend, backward: bool) -> bool:
        return problem.may_have_unseen_pages and not backend._skips_unseen_pages

    @staticmethod
    def simplify(problem: Problem, backend: Backend) -> Problem:
        return problem

    def convert(self, inputs: Inputs) -> Inputs:
        assert inputs.page_table is not None
        (first, end), table, (_, pages, size, _) = keys_seen(self.problem, inputs), inputs.page_table, self.problem.kv
        entry, first_entry = torch.arange(table.shape[1], device=table.device), first // size
        source = torch.where((entry >= first_entry) & (entry * size < end), entry, first_entry)
        return inputs._replace(page_table=table.gather(1, source.clamp_(max=table.shape[1] - 1)).clamp_(0, pages - 1))


class Dequantise(Rewrite):
    description = "dequantise float8"
    feature = "fp8"
    copies_keys = True

    @staticmethod
    def simplify(problem: Problem, backend: Backend) -> Problem:
        return problem._replace(dtype=problem.out_dtype, key_dtype=problem.out_dtype, value_dtype=problem.out_dtype)

    def convert(self, inputs: Inputs) -> Inputs:
        problem = self.problem
        q_sequence, _ = locate_tokens(problem.q, inputs.q_offsets, inputs.q_lens, problem.device)
        kv_sequence, _ = locate_tokens(problem.kv, inputs.kv_offsets, inputs.kv_lens, problem.device)
        return inputs._replace(
            query=self._dequantise(inputs.query, inputs.q_descale, q_sequence),
            key=self._dequantise(inputs.key, inputs.k_descale, kv_sequence),
            value=self._dequantise(inputs.value, inputs.v_descale, kv_sequence),
            q_descale=None,
            k_descale=None,
            v_descale=None,
        )

    def _dequantise(self, stored: Tensor, descale: Tensor | None, sequence: Tensor) -> Tensor:
        widened = stored.to(self.problem.out_dtype, copy=descale is not None)
        if descale is not None:
            widened.unflatten(2, (self.problem.heads_kv, -1)).mul_(descale[sequence][..., None, None])
        return widened


class SinksThroughLse(Rewrite):
    description = "apply the sinks through the LSE"
    feature = "sinks"

    @staticmethod
    def simplify(problem: Problem, backend: Backend) -> Problem:
        return problem._replace(sinks=False, needs_lse=True)

    def convert(self, inputs: Inputs) -> Inputs:
        return inputs._replace(sinks=None)

    def forward(self, inputs: Inputs) -> Outputs:
        assert inputs.sinks is not None
        outputs = super().forward(inputs)
        _, inside = locate_tokens(self.problem.q, inputs.q_offsets, inputs.q_lens, self.problem.device)
        lse = torch.logaddexp(outputs.lse, torch.where(inside[:, None], inputs.sinks[:, None], -math.inf))
        share_of_keys = torch.where(lse == -math.inf, 0, torch.exp(outputs.lse - lse))
        return outputs._replace(out=outputs.out.mul_(share_of_keys.transpose(1, 2)[..., None]), lse=lse)

    def backward(self, inputs: Inputs, outputs: Outputs, grad_out: Tensor, grad_lse: Tensor | None) -> Gradients:
        # A sink is a key whose value is zero, so the real keys need only the final output and LSE.
        grads = super().backward(inputs, outputs, grad_out, grad_lse)
        return grads._replace(sinks=sinks_gradient(inputs, outputs, grad_out, grad_lse))


class PositiveScale(Rewrite):
    description = "move the sign of the scale into the query"
    feature = "nonpositive_scale"

    @classmethod
    def is_needed(cls, problem: Problem, backend: Backend, backward: bool) -> bool:
        return problem.dtype not in FLOAT8 and super().is_needed(problem, backend, backward)

    @staticmethod
    def simplify(problem: Problem, backend: Backend) -> Problem:
        return problem._replace(scale=-problem.scale or 1.0)

    def _signed(self, tensor: Tensor) -> Tensor:
        return tensor * (-1 if self.problem.scale else 0)

    def convert(self, inputs: Inputs) -> Inputs:
        return inputs._replace(query=self._signed(inputs.query))

    def backward(self, inputs: Inputs, outputs: Outputs, grad_out: Tensor, grad_lse: Tensor | None) -> Gradients:
        grads = super().backward(inputs, outputs, grad_out, grad_lse)
        return grads._replace(query=self._signed(grads.query))


class PadHeadDims(Rewrite):
    description = "pad the head dims with zeros"
    feature = "dim_v"

    @classmethod
    def is_needed(cls, problem: Problem, backend: Backend, backward: bool) -> bool:
        return cls.simplify(problem, backend) != problem

    @staticmethod
    def simplify(problem: Problem, backend: Backend) -> Problem:
        dim, dim_v = (round_up(size, backend.head_dim_multiple) for size in (problem.dim, problem.dim_v))
        if problem.lse_grad and "lse_grad" not in backend.features:
            dim_v = max(dim_v, 2)  # the two columns of LseGradient
        lacks = "dim_v" not in backend.features or (problem.backward and "dim_v" in backend.forward_only_features)
        pairs = backend.unequal_head_dims
        if lacks or dim == dim_v or (pairs is not None and (dim, dim_v) not in pairs):
            wider = max(dim, dim_v)
            dim = dim_v = next((size for size in backend.head_dim_sizes if size >= wider), wider)
        return problem._replace(dim=dim, dim_v=dim_v)

    def convert(self, inputs: Inputs) -> Inputs:
        padded = self.inner.problem
        return inputs._replace(
            query=pad_head_dim(inputs.query, padded.dim),
            key=pad_head_dim(inputs.key, padded.dim),
            value=pad_head_dim(inputs.value, padded.dim_v),
        )

    def forward(self, inputs: Inputs) -> Outputs:
        outputs = super().forward(inputs)
        return outputs._replace(out=outputs.out[..., : self.problem.dim_v])

    def backward(self, inputs: Inputs, outputs: Outputs, grad_out: Tensor, grad_lse: Tensor | None) -> Gradients:
        dim, dim_v, padded_v = self.problem.dim, self.problem.dim_v, self.inner.problem.dim_v
        outputs = outputs._replace(out=pad_head_dim(outputs.out, padded_v))
        grads = super().backward(inputs, outputs, pad_head_dim(grad_out, padded_v), grad_lse)
        return grads._replace(query=grads.query[..., :dim], key=grads.key[..., :dim], value=grads.value[..., :dim_v])


class RepeatKvHeads(Rewrite):
    description = "repeat the KV heads"
    feature = "gqa"
    copies_keys = True

    @staticmethod
    def simplify(problem: Problem, backend: Backend) -> Problem:
        lists = problem.key_indices
        lists = lists._replace(heads=problem.heads) if lists and lists.heads > 1 else lists
        return problem._replace(heads_kv=problem.heads, key_indices=lists)

    def convert(self, inputs: Inputs) -> Inputs:
        group = self.problem.heads // self.problem.heads_kv
        by_kv_head = {name: x for name, x in inputs._asdict().items() if x is not None and "g" in FIELDS[name].axes}
        if self.problem.key_indices and self.problem.key_indices.heads == 1:
            del by_kv_head["key_indices"]
        return inputs._replace(
            **{name: _repeat(x, group, FIELDS[name].axes.index("g")) for name, x in by_kv_head.items()}
        )

    def backward(self, inputs: Inputs, outputs: Outputs, grad_out: Tensor, grad_lse: Tensor | None) -> Gradients:
        grads = super().backward(inputs, outputs, grad_out, grad_lse)
        key, value = (
            reduce(grad, "b s (h group) d -> b s h d", "sum", h=self.problem.heads_kv)
            for grad in (grads.key, grads.value)
        )
        return grads._replace(key=key, value=value)


class LseGradient(Rewrite):
    """A backward has dS = P * (dO V^T - sum(dO * O)). With V = 0 and sum(dO * O) = -dLSE, that is the LSE term."""

    description = "get the LSE's gradient from a second backward pass"
    feature = "lse_grad"

    @classmethod
    def is_needed(cls, problem: Problem, backend: Backend, backward: bool) -> bool:
        return backward and super().is_needed(problem, backend, backward)

    @staticmethod
    def simplify(problem: Problem, backend: Backend) -> Problem:
        return problem._replace(lse_grad=False)

    def backward(self, inputs: Inputs, outputs: Outputs, grad_out: Tensor, grad_lse: Tensor | None) -> Gradients:
        grads = self.inner.backward(inputs, outputs, grad_out, None)
        if grad_lse is None:
            return grads
        target = -grad_lse.transpose(1, 2)
        out, ones = torch.zeros_like(outputs.out), torch.zeros_like(outputs.out)
        out[..., 0] = target
        out[..., 1] = target - out[..., 0]  # what rounding to 16 bits lost
        ones[..., :2] = 1
        no_values = inputs._replace(value=torch.zeros_like(inputs.value))
        extra = self.inner.backward(no_values, outputs._replace(out=out), ones, None)
        mask = None if grads.mask is None or extra.mask is None else grads.mask + extra.mask
        return grads._replace(
            query=grads.query + extra.query,
            key=grads.key + extra.key,
            mask=mask,
            sinks=sinks_gradient(inputs, outputs, grad_out, grad_lse),
            captures=grads.captures
            and [x if x is None else x + y for x, y in zip(grads.captures, extra.captures or (), strict=True)],
        )


# Outermost first.
REWRITES: tuple[type[Rewrite], ...] = (
    GatherPages,
    ReplaceUnseenPages,
    Dequantise,
    SinksThroughLse,
    PositiveScale,
    PadHeadDims,
    RepeatKvHeads,
    LseGradient,
)


def _repeat(tensor: Tensor, times: int, axis: int) -> Tensor:
    """torch copies a broadcast tensor an element at a time, so wider elements are several times as fast."""
    steps = (tensor.storage_offset(), tensor.shape[-1], *tensor.stride()[:-1])
    is_aligned = tensor.data_ptr() % 8 == 0 and all(step * tensor.itemsize % 8 == 0 for step in steps)
    if axis == tensor.ndim - 1 or tensor.stride(-1) != 1 or not is_aligned:
        return tensor.repeat_interleave(times, axis)
    return tensor.detach().view(torch.int64).repeat_interleave(times, axis).view(tensor.dtype)


def pad_head_dim(tensor: Tensor, dim: int) -> Tensor:
    return tensor if tensor.shape[-1] == dim else F.pad(tensor, (0, dim - tensor.shape[-1]))
