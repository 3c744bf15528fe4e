"""What our mask function returns: arguments for `attention`, which turn into a tensor if a model computes on them."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from unattn import _torch
from unattn.integrations.transformers.formulas import MaskMod


def _on_tensor(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *args: function(self.additive(), *args)


class LazyMask:
    """Stands for eager attention's [B, 1, Sq, Skv] mask.

    It is no Tensor, because a tensor's attributes are lost when checkpointing detaches it or a device map moves it.
    """

    ndim = 4
    requires_grad = False

    def __init__(
        self,
        shape: tuple[int, ...],
        dtype: torch.dtype,
        device: torch.device,
        build: Callable[[], Tensor],
        options: dict[str, Any],
    ) -> None:
        self.shape, self.dtype, self.device = shape, dtype, device
        self.build = build  # makes the dense bool mask
        self.options = options  # keywords of `attention` that mean the same; with offsets, for the rows joined as one

    def visible(self) -> Tensor:
        return self.build().to(self.device)

    def additive(self) -> Tensor:
        return torch.where(self.visible(), torch.zeros((), dtype=self.dtype), torch.finfo(self.dtype).min)

    def dim(self) -> int:
        return self.ndim

    def size(self, axis: int | None = None) -> Any:
        return torch.Size(self.shape) if axis is None else self.shape[axis]

    def contiguous(self) -> "LazyMask":
        return self

    def to(self, *args: Any, **kwargs: Any) -> "LazyMask | Tensor":
        target = torch.empty(0, dtype=self.dtype, device=self.device).to(*args, **kwargs)
        if target.dtype != self.dtype:
            return self.additive().to(target)
        if target.device == self.device:
            return self
        movable = (Tensor, MaskMod)
        options = {name: x.to(target.device) if isinstance(x, movable) else x for name, x in self.options.items()}
        return LazyMask(self.shape, self.dtype, target.device, self.build, options)

    def __getitem__(self, index: Any) -> "LazyMask | Tensor":
        parts = index if isinstance(index, tuple) else (index,)
        if all(isinstance(x, slice) and not x.start and x.stop is None and x.step is None for x in parts):
            return self
        return self.additive()[index]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self.additive(), name)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = _torch.tree_map_only(cls, cls.additive, (args, kwargs or {}))
        return function(*args, **kwargs)

    __neg__ = _on_tensor(operator.neg)
    __add__ = __radd__ = _on_tensor(operator.add)
    __mul__ = __rmul__ = _on_tensor(operator.mul)
    __sub__, __rsub__ = _on_tensor(operator.sub), _on_tensor(Tensor.__rsub__)
    __truediv__ = _on_tensor(operator.truediv)
    __eq__, __ne__ = _on_tensor(operator.eq), _on_tensor(operator.ne)
    __lt__, __le__, __gt__, __ge__ = map(_on_tensor, (operator.lt, operator.le, operator.gt, operator.ge))
    __hash__ = object.__hash__
