"""Benchmarks. Run `python -m benchmarks.gpu`, `benchmarks.host` or `benchmarks.cpu` from the repository's root."""
