"""Products and sums whose bits do not depend on the shapes around them.

BLAS chooses its order of addition by the shapes. So each row is cut into digits so short that float64 adds their
products with no rounding, and then the order cannot matter.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from unattn.rounding import next_power_of_two

_SIGNIFICANT_BITS = 53
_EXPONENT_BITS = 0x7FF << 52


class Digits(NamedTuple):
    """Each row of a matrix is its unit times the sum of its digits, to the precision that their number gives."""

    unit: Tensor  # [..., rows, 1]: a power of two, or inf if the row is not finite
    digits: list[Tensor]  # the most significant first

    def rows(self, index: slice) -> "Digits":
        return Digits(self.unit[..., index, :], [digit[..., index, :] for digit in self.digits])


def cut_rows(matrix: Tensor, count: int, terms: int) -> Digits:
    """Cuts a float64 matrix into `count` digits, for products that add up to `terms` terms."""
    bits = (_SIGNIFICANT_BITS - (terms - 1).bit_length()) // 2
    largest = matrix.abs().amax(-1, keepdim=True).clamp_(min=torch.finfo(torch.float64).tiny)
    unit = (largest.view(torch.int64) & _EXPONENT_BITS).view(torch.float64)
    rest, digits = (matrix / unit).nan_to_num_(0.0), []
    for place in range(1, count + 1):
        steps = 2.0 ** (place * bits - 1)
        digits.append((rest * steps).round_().div_(steps))
        if place < count:
            rest -= digits[-1]
    return Digits(unit, digits)


def multiply(left: list[Tensor], right: list[Tensor]) -> Tensor:
    """The matrix product of two sums of digits, without the terms that lie below the last digit."""
    product = left[0] @ right[0]
    for place in range(1, len(left)):
        for own in range(place + 1):
            product += left[own] @ right[place - own]
    return product


def sum_in_halves(rows: Tensor) -> Tensor:
    """Sums along the last axis in an order that trailing zeros do not change."""
    if padding := next_power_of_two(rows.shape[-1]) - rows.shape[-1]:
        rows = F.pad(rows, (0, padding))
    while rows.shape[-1] > 1:
        rows = torch.add(*rows.chunk(2, -1))
    return rows
