"""All that is known of a call's score and mask functions."""

import dataclasses
import functools
from typing import Any

import torch

from unattn.arguments.scalars import UNBOUNDED
from unattn.mods.bands import split_band
from unattn.mods.derivatives import Derivatives, differentiate
from unattn.mods.graph import BOOL, Node, cast
from unattn.mods.lower import Unsupported, lower
from unattn.mods.replay import Step, read_steps


@dataclasses.dataclass(frozen=True, eq=False)
class Function:
    argument: str  # "score_mod" or "mask_mod"
    result: Any  # as the tape encodes it
    graph: Node | None  # None if it must be replayed
    unsupported: str = ""  # what then keeps it from our kernels


@dataclasses.dataclass(frozen=True)
class Mods:
    """It holds no tensor and no size, so a kernel that is compiled for it serves every call that traces the same."""

    tape: str
    score_dtype: torch.dtype
    differentiated: frozenset[int] = frozenset()  # the captures that get gradients
    omits_band: bool = False  # the Problem has that part of the mask as `left` and `right`

    @functools.cached_property
    def steps(self) -> list[Step]:
        return read_steps(self.tape)

    @functools.cached_property
    def capture_axes(self) -> tuple[int, ...]:
        return tuple(step[3][1] for step in self.steps if step[0] == "capture")

    @functools.cached_property
    def capture_dtypes(self) -> tuple[torch.dtype, ...]:
        return tuple(getattr(torch, step[2][1]) for step in self.steps if step[0] == "capture")

    @functools.cached_property
    def score(self) -> Function | None:
        function = self._read("score_mod", self.steps[-1][1])
        is_identity = function and function.graph and function.graph.operation == "input"
        return None if is_identity else function

    @functools.cached_property
    def mask(self) -> Function | None:
        function = self._read("mask_mod", self.steps[-1][2])
        if function is None or function.graph is None:
            return function
        graph = split_band(function.graph)[2] if self.omits_band else function.graph
        return None if graph is None or graph.is_constant(True) else dataclasses.replace(function, graph=graph)

    @functools.cached_property
    def band(self) -> tuple[int, int]:
        """The `left` and `right` that the mask implies, aligned top-left."""
        return split_band(self.mask.graph)[:2] if self.mask and self.mask.graph else (UNBOUNDED, UNBOUNDED)

    @functools.cached_property
    def derivatives(self) -> Derivatives:
        assert self.score is not None and self.score.graph is not None
        return differentiate(self.score.graph, self.differentiated)

    @functools.cached_property
    def refusals(self) -> list[str]:
        """Of a backend that compiles graphs."""
        functions = filter(None, (self.score, self.mask))
        return [f"cannot compile {each.unsupported} in {each.argument}" for each in functions if each.unsupported]

    def _read(self, argument: str, result: Any) -> Function | None:
        if result == ["literal", None]:
            return None
        try:
            graph, dtype = lower(self.steps, result, self.score_dtype)
        except Unsupported as unsupported:
            return Function(argument, result, None, str(unsupported))
        except (IndexError, RuntimeError, TypeError) as error:  # from torch, on the examples
            raise ValueError(f"{argument} cannot be computed on scalars: {error}") from error
        if argument == "mask_mod" and dtype != BOOL:
            raise TypeError(f"mask_mod must return a bool, True where the key is visible, got {dtype}")
        return Function(argument, result, graph if argument == "mask_mod" else cast(graph, self.score_dtype))


mods_of = functools.lru_cache(maxsize=1024)(Mods)
