"""Computed float8: the `Fp8` module, and the quantising that it wraps around the usual plans."""
