"""Adapters for model libraries. Each imports its library only when its `register()` is called."""

from unattn.integrations import diffusers, transformers
from unattn.integrations.layers import configure

__all__ = ["configure", "diffusers", "transformers"]
