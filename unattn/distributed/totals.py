"""The total of the calls' results, each of which holds some of the rows. It is summed in at least float32."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from unattn.distributed.rows import Rows
from unattn.kernels.triton.utility import runs_on, try_merge
from unattn.problem import lse_dtype

# Parts wait, so that one pass over memory adds several. These limits count whole totals' worth of rows.
_HELD_TO_THE_END = 4  # if all fit, no float32 total is needed
_HELD_IF_UNKNOWN = 3
_MOST_WAITING = 6  # that the merge kernel takes without compiling again


class _Part(NamedTuple):
    rows: Rows
    values: Tensor  # [batch, rows, heads, dim]
    lse: Tensor | None  # [batch, heads, rows]


class Total:
    """A plain sum; or, if `is_softmax`, `merge_attentions` of parts that each come with an LSE."""

    def __init__(
        self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, rows: int = 0, is_softmax: bool = False
    ) -> None:
        """`rows` is how many the parts will hold in all, if that is known."""
        # On a long ring, which is chosen for its memory, parts do not wait.
        held = _HELD_IF_UNKNOWN if rows == 0 else _HELD_TO_THE_END if rows <= _HELD_TO_THE_END * shape[1] else 1
        self._most_rows = held * shape[1]
        self._rows_to_come = rows
        self._shape, self._dtype, self._device, self._is_softmax = shape, dtype, device, is_softmax
        self._all_rows, self._wide = Rows([range(shape[1])]), lse_dtype(dtype)
        self._fits_kernel = runs_on(device) and self._wide == torch.float32 and 0 < math.prod(shape[:3]) < 2**29
        self._folded: _Part | None = None
        self._waiting: list[_Part] = []

    def add(self, rows: Rows, values: Tensor, lse: Tensor | None = None) -> None:
        """It may overwrite `values` and `lse`."""
        self._waiting.append(_Part(rows, values, lse))
        self._rows_to_come -= rows.count
        is_full = sum(part.rows.count for part in self._waiting) >= self._most_rows
        if not self._fits_kernel:  # torch gains nothing by waiting, unless the first part is also the last
            is_full = self._folded is not None or len(self._waiting) > 1
        if (is_full or len(self._waiting) == _MOST_WAITING) and self._rows_to_come != 0:
            self._folded = self._fold(self._wide)

    def result(self) -> tuple[Tensor, Tensor | None]:
        is_alone = self._folded is None and len(self._waiting) == 1 and self._waiting[0].rows.covers(self._shape[1])
        _, values, lse = self._waiting.pop() if is_alone else self._fold(self._dtype)
        return values.to(self._dtype), lse

    def _fold(self, dtype: torch.dtype) -> _Part:
        parts = [self._folded, *self._waiting] if self._folded else self._waiting
        self._folded, self._waiting = None, []
        if parts and self._fits_kernel and (total := self._fold_in_one_kernel(parts, dtype)):
            return total
        if parts and parts[0].rows.covers(self._shape[1]):
            folded = parts[0]._replace(values=parts.pop(0).values.to(self._wide))
        else:
            values = torch.zeros(self._shape, dtype=self._wide, device=self._device)
            lse = self._new_lse()
            folded = _Part(self._all_rows, values, lse if lse is None else lse.fill_(-math.inf))
        for part in parts:
            _add_in_place(folded, part)
        return folded

    def _fold_in_one_kernel(self, parts: list[_Part], dtype: torch.dtype) -> _Part | None:
        parts = [
            _Part(rows, values.contiguous(), lse if lse is None else lse.contiguous()) for rows, values, lse in parts
        ]
        if (values := next((part.values for part in parts if self._can_hold(part, dtype)), None)) is None:
            values = torch.empty(self._shape, dtype=dtype, device=self._device)
        total = _Part(self._all_rows, values, self._new_lse())
        located = [(part.values, part.lse, *part.rows.locate(self._shape[1], self._device)) for part in parts]
        return total if try_merge(total.values, total.lse, located) else None

    def _can_hold(self, part: _Part, dtype: torch.dtype) -> bool:
        """Not if it is a slice of a larger buffer, which the total would keep alive."""
        is_in_larger = part.values.nbytes < part.values.untyped_storage().nbytes()
        return part.rows.covers(self._shape[1]) and part.values.dtype == dtype and not is_in_larger

    def _new_lse(self) -> Tensor | None:
        batch, tokens, heads, _ = self._shape
        return torch.empty(batch, heads, tokens, dtype=self._wide, device=self._device) if self._is_softmax else None


def _add_in_place(total: _Part, part: _Part) -> None:
    rows, values, lse = part
    if lse is None or total.lse is None:
        rows.add(total.values, 1, values)
        return
    old_lse = rows.take(total.lse, 2)
    # Where neither side saw a key, the difference is NaN.
    share = torch.sigmoid(lse - old_lse).masked_fill_(lse == -math.inf, 0).transpose(1, 2)
    rows.put(total.lse, 2, torch.logaddexp(old_lse, lse))
    rows.put(total.values, 1, torch.lerp(rows.take(total.values, 1), values.to(share.dtype), share[..., None]))
