"""Rounding sizes up to whole tiles."""


def ceil_div(size: int, step: int) -> int:
    return -(-size // step)


def round_up(size: int, multiple: int) -> int:
    return ceil_div(size, multiple) * multiple


def next_power_of_two(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()
