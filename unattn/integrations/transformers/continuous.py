"""transformers' continuous batching, as in `generate_batch`.

It admits only its own implementations, and gives pages only to flash-attn. It has no hook, so both checks are wrapped.
"""

import functools
import inspect
from typing import Any

import transformers
from torch import Tensor, nn
from transformers.generation.continuous_batching import ContinuousBatchingManager, PagedAttentionCache, initialization

from unattn.errors import UnsupportedError
from unattn.frontend.append import append_kv
from unattn.integrations.transformers.guard import NAME

_SLIDING = "sliding_attention"


@functools.cache
def install() -> None:
    switch = getattr(ContinuousBatchingManager, "switch_to_cb_friendly_attn", None)
    check_pages: Any = getattr(initialization, "ensure_block_table_is_available", None)
    is_known = check_pages is not None and "kwargs" in inspect.signature(PagedAttentionCache.update).parameters
    if switch is None:  # then transformers refuses our name itself
        return

    @functools.wraps(switch)
    def keep_unattn(self: Any, model: Any, *args: Any, **kwargs: Any) -> None:
        if model.config._attn_implementation != NAME:
            switch(self, model, *args, **kwargs)
        elif not is_known:
            raise UnsupportedError(
                f"unattn does not know the continuous batching of transformers {transformers.__version__}; "
                "install transformers 5.27"
            )

    def keep_pages(config: Any, *args: Any, **kwargs: Any) -> None:
        if config._attn_implementation != NAME or _SLIDING in initialization.group_layers_by_attn_type(config):
            check_pages(config, *args, **kwargs)

    ContinuousBatchingManager.switch_to_cb_friendly_attn = keep_unattn
    if is_known:
        initialization.ensure_block_table_is_available = keep_pages


def is_continuous(kwargs: dict[str, Any]) -> bool:
    return "write_index" in kwargs and "cu_seq_lens_q" in kwargs


def read_batch(module: nn.Module, key: Tensor, value: Tensor, kwargs: dict[str, Any]) -> tuple[Tensor, Tensor, Any]:
    """The key, value and keywords for `attention`. Where the batch has pages, it writes the new tokens into them."""
    config: Any = module.config
    q_offsets, kv_offsets, longest = kwargs["cu_seq_lens_q"], kwargs["cu_seq_lens_k"], kwargs["max_length_k"]
    if not isinstance(kv_offsets, Tensor):  # the cache picks them out for each layer that calls it
        raise UnsupportedError(f"{type(module).__name__} does not use the cache of transformers' continuous batching")
    options = {
        "is_causal": True,
        "causal_type": "bottom_right",
        "window_size": (config.sliding_window - 1, 0) if _is_sliding(config, module.layer_idx) else None,
        "cumulative_seqlen_Q": q_offsets,
        "max_seqlen_Q": kwargs["max_length_q"],
    }
    if (table := kwargs.get("block_table")) is None:
        return key, value, options | {"cumulative_seqlen_KV": kv_offsets, "max_seqlen_KV": longest}
    keys, values, lens = kwargs["k_cache"], kwargs["v_cache"], kv_offsets.diff()  # which counts the new tokens
    new = key[0].transpose(0, 1), value[0].transpose(0, 1)
    append_kv(keys, values, *new, lens - q_offsets.diff(), page_table=table, cumulative_seqlen_Q=q_offsets)
    room = table.shape[1] * keys.shape[1]
    return keys, values, options | {"page_table": table, "seqlens_KV": lens, "max_seqlen_KV": room}


def _is_sliding(config: Any, index: Any) -> bool:
    """As the cache has it. Some models put a window only in their masks, and this batch has none."""
    if (kinds := getattr(config, "layer_types", None)) is not None:
        return kinds[index] == _SLIDING
    return getattr(config, "sliding_window", None) is not None
