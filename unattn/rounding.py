"""Rounding sizes up to whole tiles."""


def ceil_div(size: int, step: int) -> int:
    return -(-size // step)


def round_up(size: int, multiple: int) -> int:
    return ceil_div(size, multiple) * multiple
