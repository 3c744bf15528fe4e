"""Stands in for `flash_attn.layers` where flash-attn is not installed."""
