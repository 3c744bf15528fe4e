"""The definition of a neighborhood, as a mask for the float64 oracle. It shares no code with the package."""

import functools

import torch

from tests.harness.oracle import attend_batch


def keys_of(index, length, window, stride, dilation, causal):
    """The indices that the query at `index` sees along one axis."""
    members = list(range(index % dilation, length, dilation))
    position, last = members.index(index), len(members) - 1
    first_of_stride = position // stride * stride
    if causal:
        leader = min(first_of_stride + stride - 1, last)
        return members[max(0, leader - window + 1) : position + 1]
    leader = min(first_of_stride + stride // 2, last)
    start = min(max(leader - window // 2, 0), len(members) - window)
    return members[start : start + window]


def per_axis(grid, window_size, stride=1, dilation=1, is_causal=False):
    """Each axis's length, window, stride, dilation and causality."""
    spread = (
        x if isinstance(x, (tuple, list)) else [x] * len(grid) for x in (window_size, stride, dilation, is_causal)
    )
    return [(n, n if window == -1 else window, *rest) for n, window, *rest in zip(grid, *spread, strict=True)]


def visibility(grid, *args, **kwargs):
    """bool [queries, keys], with the grid flattened. A key must be visible along every axis."""
    masks = []
    for axis in per_axis(grid, *args, **kwargs):
        masks.append(torch.zeros(axis[0], axis[0], dtype=torch.bool))
        for index in range(axis[0]):
            masks[-1][index, keys_of(index, *axis)] = True
    return functools.reduce(torch.kron, masks)


def attend_neighborhood(query, key, value, *args, scale=None, **kwargs):
    """`(out, lse)` in float64, for the arguments of `neighborhood_attention`."""
    grid = query.shape[1:-2]
    mask = visibility(grid, *args, **kwargs).to(query.device)
    results = attend_batch(*(x.flatten(1, -3) for x in (query, key, value)), mask=mask, scale=scale)
    return tuple(result.unflatten(1, grid) for result in results)
