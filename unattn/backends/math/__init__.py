"""Attention in plain torch: every option, on any device, in memory linear in the length."""

from unattn.backends.math.backend import Math

__all__ = ["Math"]
