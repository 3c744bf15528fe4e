"""What lets a repeated call go straight to its kernel."""

import abc
from collections.abc import Sequence
from typing import Any, Protocol

from torch import Tensor

from unattn.problem import Gradients, Inputs

RESULT_ALIGNMENT = 16  # in bytes


class Launch(abc.ABC):
    """A forward pass that knows everything about a call but its addresses."""

    @abc.abstractmethod
    def run(self, tensors: Sequence[Any], out: Tensor, lse: Tensor | None) -> bool:
        """Reads only addresses: of the fields of Inputs, and of results that lie in memory as contiguous ones do.

        Returns False, with nothing run, if it cannot take them.
        """

    def resized(self, query: Tensor, key: Tensor, value: Tensor) -> "Launch | None":
        """For a call that differs only in these tensors' strides, and in lengths of the same `length_class`."""
        return None


class BackwardLaunch(Protocol):
    """Likewise for a backward pass."""

    def run(
        self, inputs: Inputs, out: Tensor, lse: Tensor, grad_out: Tensor, grad_lse: Tensor | None
    ) -> Gradients | None:
        """`out` and `lse` are contiguous and aligned. Returns None, with nothing run, if it cannot take the others."""
