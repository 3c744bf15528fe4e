"""Makes "unattn" an attention backend of diffusers."""

from unattn.integrations.libraries import require

__all__ = ["register"]


def register() -> None:
    """Make `set_attention_backend("unattn")` and `attention_backend("unattn")` valid. Calling it again does nothing."""
    require("diffusers", "0.43")
    from unattn.integrations.diffusers import backend, private

    private.add_backend("unattn", backend.attention_forward)
