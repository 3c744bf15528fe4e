"""Makes "unattn" an attention implementation of transformers."""

from unattn.integrations.libraries import require

__all__ = ["register"]


def register() -> None:
    """Make `attn_implementation="unattn"` valid. Calling it again does nothing."""
    require("transformers", "5.17")
    from transformers import AttentionInterface, AttentionMaskInterface

    from unattn.integrations.transformers import continuous, forward, guard, masks, packing

    packing.install()
    AttentionInterface.register(guard.NAME, forward.attention_forward)
    AttentionMaskInterface.register(guard.NAME, masks.make_mask)
    guard.install()
    continuous.install()
