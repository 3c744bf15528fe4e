"""Everything that hides keys in a call, as one graph of `b`, `h`, `q` and `kv`."""

import functools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from unattn import _torch
from unattn.backends.math.mods import TileMods
from unattn.device import is_capturing
from unattn.mods.evaluate import evaluate
from unattn.mods.graph import BOOL, INT64, Node, apply, arithmetic_dtype, cast, constant, load, position
from unattn.problem import UNBOUNDED, Axis, Inputs, Problem, Side

TILE = 128

_INDICES = ("b", "h", "q", "kv")


class Visibility:
    """It keeps the call's masks, lengths and captures, but not its query, key or value. It reads them when asked."""

    def __init__(self, problem: Problem, inputs: Inputs) -> None:
        """`inputs` are as the caller gave them."""
        self.problem = problem
        self._mask = None if inputs.mask is None else _without_expansion(inputs.mask.detach())
        self._captures = tuple(x.detach() for x in inputs.captures or ())
        self._sides: list[Any] = [(inputs.q_offsets, inputs.q_lens), (inputs.kv_offsets, inputs.kv_lens)]
        self._function = problem.mods and problem.mods.mask
        self.is_replayed = bool(self._function and self._function.graph is None)  # so `graph` leaves it out
        self._indices = inputs.key_indices  # which `graph` leaves out too
        self.is_all_in_graph = not self.is_replayed and self._indices is None
        is_on_device = self._mask is not None or self._function or self._indices is not None
        self.device = problem.device if is_on_device else torch.device("cpu")

    @property
    def is_readable(self) -> bool:
        captures = self._captures if self._function else ()
        given = (self._mask, self._indices, *captures, *self._sides[0], *self._sides[1])
        tensors = [x for x in (*given, torch.empty(0, device="cpu")) if isinstance(x, Tensor)]  # a mode may fake that
        has_no_values = self.device.type == "meta" or any(x.is_meta or _torch.is_fake(x) for x in tensors)
        return not (has_no_values or is_capturing(self.problem.device))

    @functools.cached_property
    def extent(self) -> tuple[int, int]:
        """The queries and keys of each sequence, padding included. A packed or paged one is padded to the longest."""
        queries, keys = (
            side.tokens if side.form in ("dense", "padded") else max(lens.tolist(), default=0)
            for side, lens in zip((self.problem.q, self.problem.kv), self._lengths, strict=True)
        )
        return queries, keys

    @functools.cached_property
    def graph(self) -> Node:
        problem, (b, _, q, kv), first = self.problem, map(position, _INDICES), len(self._captures)
        q_len, kv_len = (
            constant(side.tokens, INT64) if side.form == "dense" else load(first + number, torch.int32, [b])
            for number, side in enumerate((problem.q, problem.kv))
        )
        conditions = [at < n for at, n in ((q, q_len), (kv, kv_len)) if n.operation != "constant"]
        diagonal = q + kv_len - q_len if problem.bottom_right and not problem.equal_lengths else q
        if problem.left != UNBOUNDED:
            conditions.append(kv >= diagonal - problem.left)
        if problem.right != UNBOUNDED:
            conditions.append(kv <= diagonal + problem.right)
        conditions += _within_windows(problem.neighborhood, q, kv)
        if self._mask is not None:
            conditions.append(self._graph_of_mask(self._mask, first + 2))
        if self._function and self._function.graph:
            conditions.append(self._function.graph)
        return functools.reduce(operator.and_, conditions, constant(True, BOOL))

    def depends_on(self, index: str) -> bool:
        return not self.is_all_in_graph or index in self.graph.inputs

    def evaluate(self, nodes: list[Node], inputs: dict[str, Tensor]) -> list[Tensor]:
        """Of `graph`, or of nodes that are derived from it."""
        tensors: list[Any] = [*self._captures, *self._lengths, self._mask, *self._tiles_of_mask]
        return evaluate(nodes, inputs, tensors)

    def of_pairs(self, b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        """[n], [n], [n, queries] and [n, keys] -> [n, queries, keys]."""
        indices = b[:, None, None], h[:, None, None], q[:, :, None], kv[:, None, :]
        (visible,) = self.evaluate([self.graph], dict(zip(_INDICES, indices, strict=True)))
        if self.is_replayed:
            visible = visible & ~torch.vmap(self._hidden_by_replay)(b[:, None], h[:, None], q, kv)
        if self._indices is not None:
            visible = visible & self._are_listed(self._indices, *indices)
        return visible.expand(len(b), q.shape[1], kv.shape[1])

    def _are_listed(self, indices: Tensor, b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        side, (offsets, _), lists = self.problem.q, self._sides[0], indices.shape[2]
        starts = torch.arange(self.problem.sequences, device=self.device) * side.tokens
        if side.is_packed:
            lens = self._lengths[0]
            starts = lens.cumsum(0) - lens if offsets is None else torch.as_tensor(offsets, device=self.device)
        wanted = (((starts[b] + q) * lists + h * lists // self.problem.heads) << 32) + kv
        return self._entries[torch.searchsorted(self._entries[:-1], wanted)] == wanted

    @functools.cached_property
    def _entries(self) -> Tensor:
        """Those of all lists, in order, each with its list's number in the upper half; then one that matches none."""
        assert self._indices is not None
        lists = self._indices.flatten(0, 2).long().clamp(-1, 2**31).sort().values
        return F.pad(
            (lists + (torch.arange(len(lists), device=self.device)[:, None] << 32)).flatten(), (0, 1), value=-1
        )

    def _graph_of_mask(self, mask: Tensor, capture: int) -> Node:
        at = [position(x) if size > 1 else constant(0, INT64) for x, size in zip(_INDICES, mask.shape, strict=True)]
        entry = cast(load(capture, mask.dtype, at), arithmetic_dtype(mask.dtype))
        visible = entry if mask.dtype == BOOL else ~entry.equals(-math.inf)
        if not self._tiles_of_mask:
            return visible
        tile = [*at[:2], *(apply("floor_divide", index, TILE) for index in at[2:])]
        return load(capture + 2, BOOL, tile) | (load(capture + 1, BOOL, tile) & visible)

    @functools.cached_property
    def _tiles_of_mask(self) -> tuple[Tensor, ...]:
        """Whether any and whether all of each tile is visible. Intervals cannot bound a full mask's entries."""
        if self._mask is None or min(self._mask.shape[2:]) <= 1:
            return ()
        some, every, padding = [], [], (0, -self._mask.shape[3] % TILE)
        for strip in self._mask.split(TILE, 2):
            visible = strip if strip.dtype == BOOL else strip != -math.inf
            some.append(F.pad(visible.amax(2), padding, value=False).unflatten(2, (-1, TILE)).amax(3))
            every.append(F.pad(visible.amin(2), padding, value=True).unflatten(2, (-1, TILE)).amin(3))
        return torch.stack(some, 2), torch.stack(every, 2)

    def _hidden_by_replay(self, *indices: Tensor) -> Tensor:
        assert self.problem.mods is not None
        with _torch.without_autocast():
            hidden: Any = TileMods(self.problem.mods, self._captures, *indices).hidden()
        return hidden[0, 0]

    @functools.cached_property
    def _lengths(self) -> list[Tensor]:
        sides = zip((self.problem.q, self.problem.kv), self._sides, strict=True)
        return [self._lengths_of(side, *given) for side, given in sides]

    def _lengths_of(self, side: Side, offsets: Any, lens: Any) -> Tensor:
        if side.form == "dense":
            lens = [side.tokens] * self.problem.sequences
        given = torch.as_tensor(offsets if lens is None else lens, dtype=torch.int32, device=self.device)
        return (given.diff() if lens is None else given).clamp(0, side.longest)


def _within_windows(axes: Sequence[Axis], q: Node, kv: Node) -> Iterator[Node]:
    """As `Axis.keys_seen`, along each axis."""
    for axis in reversed(axes):
        (q, i), (kv, j) = (_divide(token, axis.length) for token in (q, kv))
        (query, line), (key, key_line) = (_divide(index, axis.dilation) for index in (i, j))
        last_start = _divide(axis.length - 1 - line, axis.dilation)[0] + 1 - axis.window
        start = apply("minimum", apply("maximum", query - _divide(query, axis.stride)[1] - axis.lag, 0), last_start)
        yield line.equals(key_line) & (key >= start) & (key <= query if axis.causal else key < start + axis.window)


def _divide(number: Node, divisor: int) -> tuple[Node, Node]:
    return apply("floor_divide", number, divisor), apply("modulo", number, divisor)


def _without_expansion(mask: Tensor) -> Tensor:
    """With four axes, of size 1 where it repeats."""
    mask = mask[(None,) * (4 - mask.ndim)]
    return mask[tuple(slice(None) if stride else slice(1) for stride in mask.stride())]
