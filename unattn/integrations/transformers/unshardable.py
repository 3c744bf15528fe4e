"""Why a call of a model on shards would differ from one on the whole, although attention is right."""

import re
from typing import Any

from torch import Tensor

from unattn.integrations.transformers.caveats import find_caveat
from unattn.integrations.transformers.sharded import ShardedBatch

_TENSORS = (
    "input_ids", "inputs_embeds", "attention_mask", "position_ids", "token_type_ids", "labels", "shift_labels",
    "num_items_in_batch",
)  # fmt: skip
_HEADS = ("CausalLM", "ConditionalGeneration", "TokenClassification")


def find_in_call(model: Any, parameters: tuple[str, ...], arguments: dict[str, Any]) -> str:
    """Empty if there is no reason."""
    config = model.config.get_text_config()
    if model.config.is_encoder_decoder:
        return "it has an encoder and a decoder"
    if "position_ids" not in parameters:
        return "it takes no position_ids, so it would count each shard's tokens from 0"
    for name in [each.__name__ for each in type(model).__mro__ if each.__module__.startswith("transformers.")]:
        if re.search("DoubleHeads|For[A-Z]", name) and not name.endswith(_HEADS):
            return "its head reads the whole row. Run the base model, and cp.unshard its hidden states"
    if arguments.get("past_key_values") is not None or arguments.get("cache") is not None:
        return "a cache would hold only a shard. To generate, switch to attn_implementation='unattn'"
    for name, given in arguments.items():
        if isinstance(given, Tensor) and name not in _TENSORS:
            return f"{name} has no sharded form. It takes {', '.join(_TENSORS)}"
    if arguments.get("logits_to_keep"):
        return "logits_to_keep would count from the end of each shard"
    wants_router = arguments.get("output_router_logits")
    if getattr(config, "output_router_logits", False) if wants_router is None else wants_router:
        return "the loss that balances its experts would see only a shard. Pass output_router_logits=False"
    if arguments.get("labels") is not None and arguments.get("shift_labels") is None:
        return (
            "it would shift labels within each shard. Shift them first, shard them with fill=-100, and pass the "
            "result as both labels and shift_labels; or compute the loss from the logits"
        )
    return ""


def find_in_batch(model: Any, batch: ShardedBatch) -> str:
    config = model.config.get_text_config()
    ropes = getattr(config, "rope_parameters", None) or {}
    for rope in [ropes, *(each for each in ropes.values() if isinstance(each, dict))]:
        kind = rope.get("rope_type")
        if kind in ("dynamic", "longrope"):
            own = rope.get("original_max_position_embeddings") if kind == "longrope" else None
            if batch.highest >= (limit := own or config.max_position_embeddings):
                return f"past {limit} tokens, its {kind} rotary embedding would scale each shard by its own positions"
    return find_caveat(model, config, batch.tokens)
