"""Benchmarks beyond `unattn bench`. Run each from the repository's root, as in `python -m benchmarks.host`."""
