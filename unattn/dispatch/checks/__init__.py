"""Compares a kernel with float64: before `auto` first uses it, and for `unattn check`."""
