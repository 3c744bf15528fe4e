"""`neighborhood_attention`."""

import numbers
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, overload

import torch
from torch import Tensor

from unattn import _torch
from unattn.arguments.scalars import read_flag
from unattn.frontend.attention import DEFAULTS
from unattn.frontend.call import Call, read_named_call, run_call
from unattn.frontend.tensors import check_tensor
from unattn.problem import FLOAT8

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from unattn.frontend.keywords import NeighborhoodKeywords

_WHOLE_AXIS = -1


# fmt: off
@overload
def neighborhood_attention(
    query: Tensor, key: Tensor, value: Tensor, window_size: int | Sequence[int], stride: int | Sequence[int] = ...,
    dilation: int | Sequence[int] = ..., is_causal: bool | Sequence[bool] = ...,
    *, return_lse: Literal[False] = ..., **keywords: "Unpack[NeighborhoodKeywords]",
) -> Tensor: ...
@overload
def neighborhood_attention(
    query: Tensor, key: Tensor, value: Tensor, window_size: int | Sequence[int], stride: int | Sequence[int] = ...,
    dilation: int | Sequence[int] = ..., is_causal: bool | Sequence[bool] = ...,
    *, return_lse: Literal[True], **keywords: "Unpack[NeighborhoodKeywords]",
) -> tuple[Tensor, Tensor]: ...
@overload
def neighborhood_attention(
    query: Tensor, key: Tensor, value: Tensor, window_size: int | Sequence[int], stride: int | Sequence[int] = ...,
    dilation: int | Sequence[int] = ..., is_causal: bool | Sequence[bool] = ...,
    *, return_lse: bool, **keywords: "Unpack[NeighborhoodKeywords]",
) -> Tensor | tuple[Tensor, Tensor]: ...
# fmt: on
def neighborhood_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    window_size: int | Sequence[int],
    stride: int | Sequence[int] = 1,
    dilation: int | Sequence[int] = 1,
    is_causal: bool | Sequence[bool] = False,
    *,
    scale: float | None = None,
    return_lse: bool = False,
    backend: str | None = "auto",
    backend_kwargs: dict[str, Any] | None = None,
) -> Any:
    """Attend from each token of a grid to the window of keys around it, which shifts inward at a border.

    `window_size`, `stride`, `dilation` and `is_causal` each take one value for every grid axis, or one for all.

    Args:
        query: `[B, *grid, H, D]`, with 1 to 3 grid axes.
        key: `[B, *grid, Hkv, D]`, where `Hkv` divides `H`.
        value: `[B, *grid, Hkv, Dv]`.
        window_size: how many keys a query sees along the axis; -1 is the whole axis.
        stride: how many consecutive queries share one window; at most `window_size`.
        dilation: the step between a window's keys; `window_size * dilation` must fit the axis.
        is_causal: the window ends at the query along that axis, and shrinks at its start.
        scale: multiplies the dot products; `D ** -0.5` by default.
        return_lse: also return the differentiable log-sum-exp, `[B, *grid, H, 1]`.
        backend: a name from `supported_backends()`, or "auto".
        backend_kwargs: keywords for a named backend.

    Returns:
        `out`, `[B, *grid, H, Dv]`; or `(out, lse)`.
    """
    call = read_neighborhood_call(
        query, key, value, window_size, stride, dilation, is_causal,
        scale=scale, return_lse=return_lse, backend=backend, backend_kwargs=backend_kwargs,
    )  # fmt: skip
    results, grid = run_call(call, is_eager=not _torch.is_traced()), query.shape[1:-2]
    return (results[0].unflatten(1, grid), results[1].unflatten(1, grid)) if return_lse else results.unflatten(1, grid)


def read_neighborhood_call(
    query: Any, key: Any, value: Any, window_size: Any, stride: Any, dilation: Any, is_causal: Any, **options: Any
) -> Call:
    """`options` are arguments of `attention`."""
    _check_grids(query, key, value)
    neighborhood = _read_axes(query.shape[1:-2], window_size, stride, dilation, is_causal)
    flat = {"query": query.flatten(1, -3), "key": key.flatten(1, -3), "value": value.flatten(1, -3)}
    # Dynamo would make a float in a global symbolic, and compile twice.
    call = read_named_call({**DEFAULTS, "dropout_p": 0.0, "batch_invariant": False, **flat, **options})
    return call._replace(options=call.options._replace(neighborhood=neighborhood))


def _check_grids(query: Any, key: Any, value: Any) -> None:
    """What flattening would hide from `read_qkv`, and the float8 that it would admit."""
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        check_tensor(name, tensor)
        shape = tuple(tensor.shape)
        if not 4 <= tensor.ndim <= 6:
            raise ValueError(f"{name} must be [B, *grid, H, D] with 1 to 3 grid axes, got shape {shape}")
        if tensor.shape[:-2] != query.shape[:-2]:
            raise ValueError(f"{name} must have query's batch and grid, {tuple(query.shape[:-2])}, got shape {shape}")
        if tensor.dtype in FLOAT8 or not tensor.is_floating_point():
            raise TypeError(f"{name} must be float16, bfloat16, float32 or float64, got {tensor.dtype}")


def _read_axes(grid: Sequence[int], window_size: Any, stride: Any, dilation: Any, is_causal: Any) -> tuple[int, ...]:
    """The `neighborhood` of Options."""
    fields: list[int] = []
    for axis, length in enumerate(grid):
        window = _read_integer("window_size", window_size, axis, len(grid))
        step = _read_integer("stride", stride, axis, len(grid))
        gap = _read_integer("dilation", dilation, axis, len(grid))
        causal = read_flag("is_causal", _pick("is_causal", is_causal, axis, len(grid)))
        if window < 1 and window != _WHOLE_AXIS:
            raise ValueError(f"window_size must be positive, or -1 for a whole axis, got {window} on grid axis {axis}")
        if step < 1 or gap < 1:
            raise ValueError(f"stride and dilation must be positive, got {step} and {gap} on grid axis {axis}")
        window = length if window == _WHOLE_AXIS else window
        if length > 0 and window * gap > length:
            raise ValueError(
                f"window_size * dilation must be at most the length of grid axis {axis}, {length}, got {window} * {gap}"
            )
        if length > 0 and step > window:
            raise ValueError(f"stride must be at most window_size, {window}, got {step} on grid axis {axis}")
        fields += [length, window, step, gap, 1 if causal else 0]
    return tuple(fields)


def _read_integer(name: str, given: Any, axis: int, axes: int) -> int:
    number = _pick(name, given, axis, axes)
    if isinstance(number, bool) or not isinstance(number, (int, numbers.Integral, torch.SymInt)):
        raise TypeError(f"{name} must be an integer, or a tuple or list of one for each grid axis, got {given!r}")
    return number if isinstance(number, (int, torch.SymInt)) else int(number)  # type: ignore[return-value]


def _pick(name: str, given: Any, axis: int, axes: int) -> Any:
    if not isinstance(given, (tuple, list)):
        return given
    if len(given) != axes:
        raise ValueError(f"{name} must be one value, or one for each of the {axes} grid axes, got {given!r}")
    return given[axis]
