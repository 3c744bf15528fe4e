"""Whether views of one buffer share a byte. Those that only interleave, as in a fused projection, share none."""

import collections

from torch import Tensor

_Term = tuple[int, int, int]  # a stride in bytes, with the lowest and the highest number that may multiply it


def overlap(first: Tensor, second: Tensor) -> bool:
    if not (first.numel() and second.numel()):
        return False
    lowest: collections.Counter[int] = collections.Counter({1: 1 - second.itemsize})
    highest: collections.Counter[int] = collections.Counter({1: first.itemsize - 1})
    for size, stride in zip(first.shape, first.stride(), strict=True):
        highest[stride * first.itemsize] += size - 1
    for size, stride in zip(second.shape, second.stride(), strict=True):
        lowest[stride * second.itemsize] -= size - 1
    terms = [(stride, lowest[stride], highest[stride]) for stride in sorted({*lowest, *highest} - {0}, reverse=True)]
    return _can_sum_to(second.data_ptr() - first.data_ptr(), terms)


def overlaps_itself(tensor: Tensor) -> bool:
    axes = sorted(((x, size) for size, x in zip(tensor.shape, tensor.stride(), strict=True) if size > 1), reverse=True)
    terms = [(stride, 1 - size, size - 1) for stride, size in axes]
    if not tensor.numel() or not terms:
        return False
    # Two elements differ first along some axis.
    return terms[-1][0] == 0 or any(
        _can_sum_to(0, [(stride, 1, last), *terms[axis + 1 :]]) for axis, (stride, _, last) in enumerate(terms)
    )


def _can_sum_to(target: int, terms: list[_Term]) -> bool:
    """The largest stride comes first, so that the later ones leave it only a multiple or two to try."""
    if not terms:
        return target == 0
    (stride, lowest, highest), rest = terms[0], terms[1:]
    least, most = sum([x * low for x, low, _ in rest]), sum([x * high for x, _, high in rest])
    multiples = range(max(lowest, -((most - target) // stride)), min(highest, (target - least) // stride) + 1)
    return any(_can_sum_to(target - stride * multiple, rest) for multiple in multiples)
