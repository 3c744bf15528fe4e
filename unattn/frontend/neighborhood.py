"""`neighborhood_attention`."""

import numbers
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from unattn.frontend.choice import read_backend, read_backend_kwargs, read_torch_switches
from unattn.frontend.scores import read_factor, read_flag
from unattn.frontend.tensors import check_tensor, read_qkv
from unattn.ops.call import Options
from unattn.ops.library import is_watched, run_call
from unattn.problem import FLOAT8, UNBOUNDED, Inputs

_WHOLE_AXIS = -1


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
    inputs, options = _read_call(
        query, key, value, window_size, stride, dilation, is_causal, scale, return_lse, backend, backend_kwargs
    )
    out, lse, *_ = run_call(inputs, options, is_eager=not is_watched())
    grid = query.shape[1:-2]
    out = out.unflatten(1, grid)
    return (out, lse.transpose(1, 2).unsqueeze(3).unflatten(1, grid)) if return_lse else out


def _read_call(
    query: Any, key: Any, value: Any, window_size: Any, stride: Any, dilation: Any, is_causal: Any, scale: Any,
    return_lse: Any, backend: Any, backend_kwargs: Any,
) -> tuple[Inputs, Options]:  # fmt: skip
    _check_grids(query, key, value)
    neighborhood = _read_axes(query.shape[1:-2], window_size, stride, dilation, is_causal)
    query, key, value = read_qkv(query.flatten(1, -3), key.flatten(1, -3), value.flatten(1, -3), "bshd", paged=False)
    backend = read_backend(backend)
    options = Options(
        scale=None if scale is None else read_factor("scale", scale),
        left=UNBOUNDED,
        right=UNBOUNDED,
        alignment="equal",
        softcap=0.0,
        dropout_p=0.0,
        max_seqlen_q=None,
        max_seqlen_kv=None,
        return_lse=read_flag("return_lse", return_lse),
        return_max_logit=False,
        backward=torch.is_grad_enabled() and (query.requires_grad or key.requires_grad or value.requires_grad),
        mask_grad=False,
        deterministic=torch.are_deterministic_algorithms_enabled(),
        compiled=torch.compiler.is_compiling(),
        backend=backend,
        backend_kwargs="" if backend_kwargs is None else read_backend_kwargs(backend_kwargs, backend),
        switched_off=read_torch_switches(),
        neighborhood=neighborhood,
    )
    return Inputs(query, key, value), options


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
