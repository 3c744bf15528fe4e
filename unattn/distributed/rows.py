"""Picks runs of rows out of a tensor, and puts them back."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from unattn import _torch

_MOST_SLICES = 16  # beyond this, one indexed copy beats a copy for each run


class Constant:
    """A tensor that is built on the host when first needed, and stays on the devices that ask for it."""

    def __init__(self, build: Callable[[], Tensor]) -> None:
        self._build = build
        self._copies: dict[Any, Tensor] = {}

    def on(self, device: torch.device) -> Tensor:
        # The upload is not waited for, so only the stream that made it may read it.
        place = torch.cuda.current_stream(device) if device.type == "cuda" else device
        if place not in self._copies:
            self._copies[place] = self._build().to(device, non_blocking=True)
        return self._copies[place]


def enumerate_runs(runs: Iterable[range]) -> Tensor:
    """The numbers in the runs, in order, on the host."""
    starts, sizes = torch.tensor([(run.start, len(run)) for run in runs], dtype=torch.int64, device="cpu").unbind(1)
    shifts = (starts - (sizes.cumsum(0) - sizes)).repeat_interleave(sizes)
    return shifts + torch.arange(len(shifts), device="cpu")


class Rows:
    """An ordered choice of rows along one axis."""

    def __init__(self, runs: Iterable[range]) -> None:
        joined: list[range] = []
        for run in filter(None, runs):
            if joined and joined[-1].stop == run.start:
                joined[-1] = range(joined[-1].start, run.stop)
            else:
                joined.append(run)
        self.runs = joined
        self.count = sum(map(len, joined))
        self._index = Constant(lambda: enumerate_runs(joined))
        self._places: dict[int, Constant] = {}

    @property
    def is_slice(self) -> bool:
        return len(self.runs) <= 1

    def covers(self, size: int) -> bool:
        """Whether these are all of `size` rows, in order."""
        return self.is_slice and self.count == size

    def take(self, tensor: Tensor, dim: int) -> Tensor:
        """A view if `is_slice`, and otherwise a copy."""
        if self.is_slice:
            return tensor.narrow(dim, self.runs[0].start if self.runs else 0, self.count)
        if len(self.runs) > _MOST_SLICES:
            return tensor.index_select(dim, self._index.on(tensor.device))
        with _torch.without_autocast():
            return torch.cat([tensor.narrow(dim, run.start, len(run)) for run in self.runs], dim)

    def put(self, tensor: Tensor, dim: int, values: Tensor) -> None:
        if len(self.runs) > _MOST_SLICES:
            tensor.movedim(dim, 0)[self._index.on(tensor.device)] = values.movedim(dim, 0)
            return
        for target, source in self._pairs(tensor, dim, values):
            target.copy_(source)

    def add(self, tensor: Tensor, dim: int, values: Tensor) -> None:
        if len(self.runs) > _MOST_SLICES:
            tensor.index_add_(dim, self._index.on(tensor.device), values.to(tensor.dtype))
            return
        for target, source in self._pairs(tensor, dim, values):
            target.add_(source)

    def spread(self, values: Tensor, dim: int, size: int, fill: float = 0) -> Tensor:
        """The inverse of `take`: a new tensor of `size` rows, with `fill` in those not chosen."""
        shape = (*values.shape[:dim], size, *values.shape[dim + 1 :])
        tensor = values.new_empty(shape) if self.count == size else values.new_full(shape, fill)
        self.put(tensor, dim, values)
        return tensor

    def locate(self, size: int, device: torch.device) -> tuple[Tensor | None, int]:
        """None and the first row, if `is_slice`. Otherwise the place of each of `size` rows among these, or -1."""
        if self.is_slice:
            return None, self.runs[0].start if self.runs else 0
        if size not in self._places:
            places = functools.partial(self.spread, dim=0, size=size, fill=-1)
            self._places[size] = Constant(lambda: places(torch.arange(self.count, device="cpu")))
        return self._places[size].on(device), 0

    def _pairs(self, tensor: Tensor, dim: int, values: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        done = 0
        for run in self.runs:
            yield tensor.narrow(dim, run.start, len(run)), values.narrow(dim, done, len(run))
            done += len(run)
