"""mypy reads this: the result's type follows the flags of the call."""

from torch import Tensor
from typing_extensions import assert_type

from unattn import Fp8, attention, neighborhood_attention


def results(x: Tensor, flag: bool) -> None:
    assert_type(attention(x, x, x), Tensor)
    assert_type(attention(x, x, x, True, "top_left", [3], window_size=(5, 0), backend="math"), Tensor)
    assert_type(attention(x, x, x, return_lse=True), tuple[Tensor, Tensor])
    assert_type(attention(x, x, x, return_max_logit=True), tuple[Tensor, Tensor])
    assert_type(attention(x, x, x, return_lse=True, return_max_logit=True), tuple[Tensor, Tensor, Tensor])
    assert_type(attention(x, x, x, return_lse=flag), Tensor | tuple[Tensor, ...])
    assert_type(attention(x, x, x, fp8=Fp8()), Tensor | tuple[Tensor, ...])
    assert_type(neighborhood_attention(x, x, x, 3, scale=1.0), Tensor)
    assert_type(neighborhood_attention(x, x, x, 3, return_lse=True), tuple[Tensor, Tensor])
