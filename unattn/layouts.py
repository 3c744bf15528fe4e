"""Views between a caller's layout and [batch, tokens, heads, dim]."""

from operator import itemgetter

from torch import Tensor

# Each reorders a shape or strides.
AXES_FROM_BSHD = {
    "bshd": itemgetter(0, 1, 2, 3),
    "bhsd": itemgetter(0, 2, 1, 3),
    "sbhd": itemgetter(1, 0, 2, 3),
    "thd": itemgetter(1, 2, 3),
}


def from_bshd(tensor: Tensor, layout: str) -> Tensor:
    if layout == "bshd":
        return tensor
    return tensor.squeeze(0) if layout == "thd" else tensor.transpose(1, 2 if layout == "bhsd" else 0)


def as_bshd(tensor: Tensor, layout: str) -> Tensor:
    return tensor.unsqueeze(0) if layout == "thd" else from_bshd(tensor, layout)


def lse_from_bhs(lse: Tensor, layout: str) -> Tensor:
    """With the axes of the output."""
    return from_bshd(lse.transpose(1, 2).unsqueeze(3), layout)


def spell(layout: str) -> str:
    return f"[{', '.join(layout.upper())}]"
