"""`Fp8`: the settings of computed float8, and one layer's delayed-scaling state."""

from typing import Any

import torch
from torch import Tensor

from unattn.arguments.scalars import read_flag
from unattn.fp8 import delayed
from unattn.fp8.quantise import E4M3, descale_of, exponent_for
from unattn.fp8.step import Recipe

_SCALINGS = ("current", "delayed", "mxfp8")


class Fp8(torch.nn.Module):
    """Asks `attention` to quantise its 16-bit query, key and value to float8 e4m3. The call stays differentiable.

    With delayed scaling it holds one layer's state, so give each layer its own, as an attribute.

    Args:
        scaling: "current" scales each tensor by its own largest magnitude, and "delayed" by the largest of the last
            1024 calls in training mode. "mxfp8" scales each block of 32 values.
        backward: also quantise the output's gradient, to e5m2.
        output: return `out` in e4m3, with its descale as the last result. For inference.
    """

    _scaling: str
    history: Tensor | None
    gradient_history: Tensor | None

    def __init__(self, scaling: str = "current", backward: bool = False, *, output: bool = False) -> None:
        super().__init__()
        if not isinstance(scaling, str) or scaling not in _SCALINGS:
            raise ValueError(f"scaling must be one of {list(_SCALINGS)}, got {scaling!r}")
        self._scaling = scaling
        self._rounds_gradient, self._rounds_output = read_flag("backward", backward), read_flag("output", output)
        if output and scaling == "mxfp8":
            raise ValueError("output=True gives one descale, so scaling must be 'current' or 'delayed', got 'mxfp8'")
        # They hold integers, which no cast of the model touches.
        self.register_buffer("history", delayed.new_history(3) if scaling == "delayed" else None)
        self.register_buffer("gradient_history", delayed.new_history(1) if scaling == "delayed" else None)
        self._start_afresh()

    def reset_parameters(self) -> None:
        """Forget the history, as is needed after `to_empty`."""
        for history in self.buffers():
            history.zero_()
        self._forget_own()

    def extra_repr(self) -> str:
        return f"scaling={self._scaling!r}, backward={self._rounds_gradient}, output={self._rounds_output}"

    def _recipe(self) -> Recipe:
        return Recipe(self._scaling == "mxfp8", self._rounds_gradient, self.training)

    def _choose_descales(self, amaxes: Tensor) -> Tensor:
        """For query, key and value. This is where a forward call moves the history."""
        needed = exponent_for(amaxes, E4M3)
        if self.history is None:
            return descale_of(needed)
        history = delayed.History(self.history, self._own_history)
        if self.training:
            return descale_of(delayed.advance_once(needed, history, self._journal, amaxes))
        return descale_of(delayed.recall(needed, history))

    def _gradient_history(self) -> delayed.History | None:
        saved = self.gradient_history
        return None if saved is None else delayed.History(saved, self._own_gradient_history)

    def _move_state(self, device: torch.device, can_move: bool) -> None:
        if self.history is None or self.history.device == self._journal.device == device:
            return
        if self.history.is_meta or not can_move:
            raise ValueError(
                f"fp8 must have its history on the query's device, {device}, got {self.history.device}; "
                "move it with .to(device), or off the meta device with .to_empty and .reset_parameters"
            )
        with torch.inference_mode(False):
            self.to(device)

    def _apply(self, *args: Any, **kwargs: Any) -> "Fp8":
        super()._apply(*args, **kwargs)
        self._follow_history()
        return self

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self._follow_history()
        self._forget_own()

    def _follow_history(self) -> None:
        if self.history is not None and self._journal.device != self.history.device:
            self._start_afresh()

    def _start_afresh(self) -> None:
        """These are not buffers, or DistributedDataParallel would overwrite them with another rank's."""
        if self.history is not None and self.gradient_history is not None:
            self._journal = delayed.new_journal(self.history.device)
            self._own_history, self._own_gradient_history = map(torch.zeros_like, (self.history, self.gradient_history))

    def _forget_own(self) -> None:
        if self.history is not None:
            self._own_history.zero_()  # in place, since a captured graph holds them
            self._own_gradient_history.zero_()
