"""Delayed scaling: exponents from the calls before, and the first run's own for a call that is being recomputed."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from unattn import _torch

CALLS = 1024  # how many are remembered, the newest first
_AMAXES, _TICKET, _EXPONENTS = slice(0, 3), 3, slice(4, 7)  # the columns of a journal


class History(NamedTuple):
    """The exponents that earlier calls needed, twice over."""

    saved: Tensor  # a module's buffer, which DistributedDataParallel overwrites with rank 0's at every step
    own: Tensor  # what this process has seen since that buffer was last loaded


def new_history(tensors: int) -> Tensor:
    return torch.zeros(CALLS, tensors, dtype=torch.uint8)


def new_journal(device: torch.device) -> Tensor:
    """A row for each call: what identifies it, and the exponents that it was given."""
    return torch.full((CALLS, _EXPONENTS.stop), -1.0, dtype=torch.float32, device=device)


def recall(needed: Tensor, history: History) -> Tensor:
    """The largest exponents in the history. Where it has none, those `needed` now."""
    earlier = torch.maximum(*history).amax(0)
    return torch.where(earlier > 0, earlier, needed)


def advance(needed: Tensor, history: History) -> Tensor:
    """As `recall`, and then `needed` joins the history."""
    return torch.ops.unattn.fp8_advance.default(needed, *history)


def advance_once(needed: Tensor, history: History, journal: Tensor, amaxes: Tensor) -> Tensor:
    """As `advance`, but a recomputation gets what its first run got, and changes nothing."""
    # Checkpointing replays the draw, which tells apart calls on equal inputs.
    ticket = torch.rand(1, dtype=torch.float32, device=journal.device)
    return torch.ops.unattn.fp8_advance_once.default(needed, *history, journal, amaxes, ticket)


def _advance(needed: Tensor, saved: Tensor, own: Tensor) -> Tensor:
    exponents = recall(needed, History(saved, own))
    _push(saved, needed)
    _push(own, needed)
    return exponents


def _advance_once(
    needed: Tensor, saved: Tensor, own: Tensor, journal: Tensor, amaxes: Tensor, ticket: Tensor
) -> Tensor:
    if not _torch.is_in_backward():
        exponents = _advance(needed, saved, own)
        _push(journal, torch.cat([amaxes, ticket, exponents.float()]))
        return exponents
    # A forward call within a backward pass is a recomputation. Either mark finds its first run: the ticket is lost
    # without preserve_rng_state, and the amaxes may move if the layers before do not repeat bit for bit.
    likeness = 2 * (journal[:, _AMAXES] == amaxes).all(1) + (journal[:, _TICKET] == ticket)
    first_run = journal.index_select(0, likeness.argmax(0, keepdim=True))[0]
    return torch.where(likeness.any(), first_run[_EXPONENTS].to(needed.dtype), recall(needed, History(saved, own)))


def _push(rows: Tensor, row: Tensor) -> None:
    rows.data.copy_(torch.cat([row[None], rows[:-1]]))


def _define(name: str, arguments: str, kernel: Callable[..., Tensor]) -> None:
    # Like native_batch_norm, these update their state without declaring it or bumping its version. A compiled graph
    # saves the state for its backward, and autograd would refuse that once a second call had moved it.
    # The compiler's CUDA graphs would replay a first run as its recomputation, hence the tag.
    torch.library.define(
        name, f"(Tensor needed, Tensor saved, Tensor own{arguments}) -> Tensor", tags=(torch.Tag.cudagraph_unsafe,)
    )
    torch.library.impl(name, "default", kernel)
    torch.library.register_fake(name, lambda needed, *_: torch.empty_like(needed))


_define("unattn::fp8_advance", "", _advance)
_define("unattn::fp8_advance_once", ", Tensor journal, Tensor amaxes, Tensor ticket", _advance_once)
