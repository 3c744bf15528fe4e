"""Rounding sizes up: to whole tiles, or so that many lengths share one choice."""

import functools

FEW_TOKENS = 16
_LEAST_STEP = 64


def ceil_div(size: int, step: int) -> int:
    return -(-size // step)


def round_up(size: int, multiple: int) -> int:
    return ceil_div(size, multiple) * multiple


def next_power_of_two(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()


@functools.lru_cache(maxsize=1024)
def rounded_length(size: int, least_step: int = _LEAST_STEP) -> int:
    """Up, by at most a sixteenth or the least step."""
    return size if size <= FEW_TOKENS else round_up(size, max(least_step, 1 << size.bit_length() - 5))


@functools.lru_cache(maxsize=1024)
def length_class(size: int) -> int:
    """Selection treats the lengths of one class alike, if they are those of packed tokens or of a cache."""
    if size <= _LEAST_STEP or not size & (size - 1):
        return size
    return (size - 1) | (max(_LEAST_STEP, 1 << size.bit_length() - 5) - 1)
