"""Where pickles look for `CausalType`."""

from unattn.arguments.scalars import CausalType

__all__ = ["CausalType"]
