"""Makes "unattn" an attention backend of diffusers."""

from unattn.integrations.libraries import require

__all__ = ["register"]


def register() -> None:
    """Make `set_attention_backend("unattn")` and `attention_backend("unattn")` valid. Calling it again does nothing."""
    require("diffusers", "0.43")
    from unattn.integrations.diffusers import backend, guard, private, sparse

    private.add_backend(backend.NAME, backend.attention_forward)
    guard.install()
    sparse.install()
