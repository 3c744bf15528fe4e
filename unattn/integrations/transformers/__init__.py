"""Makes "unattn" an attention implementation of transformers."""

from unattn.distributed.context import ContextParallel
from unattn.integrations.libraries import require

__all__ = ["register"]


def register(*, context_parallel: ContextParallel | None = None, name: str | None = None) -> None:
    """Make `attn_implementation="unattn"` valid. Calling it again does nothing.

    With `context_parallel`, `name` becomes valid too, by default "unattn_cp". A model with that name takes inputs and
    `position_ids` from `context_parallel.shard`. Registering a name again gives it the new group.
    """
    if context_parallel is None and name not in (None, "unattn"):
        raise ValueError(f"name is for context parallelism, got {name!r} without context_parallel")
    require("transformers", "5.17")
    from transformers import AttentionInterface, AttentionMaskInterface

    from unattn.integrations.transformers import continuous, forward, guard, masks, packing, parallel

    packing.install()
    AttentionInterface.register(guard.NAME, forward.attention_forward)
    AttentionMaskInterface.register(guard.NAME, masks.make_mask)
    guard.install()
    continuous.install()
    if context_parallel is not None:
        parallel.register(context_parallel, "unattn_cp" if name is None else name)
