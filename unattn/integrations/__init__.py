"""Adapters for model libraries. Each imports its library only when its `register()` is called."""

from unattn.integrations import diffusers, transformers

__all__ = ["diffusers", "transformers"]
