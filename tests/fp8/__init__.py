"""Computed float8."""
