"""The rate of dropout, as all our kernels take it."""

DROPOUT_BITS = 24


def dropout_rate(p: float) -> tuple[int, float]:
    """How many of the 2 ** DROPOUT_BITS draws drop a probability, and the factor of those that are kept."""
    return round(p * 2**DROPOUT_BITS), 1 / (1 - p) if p < 1 else 0.0
