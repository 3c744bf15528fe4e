"""Why a model's packed documents may depend on each other, although attention keeps them apart."""

from typing import Any

from torch import nn

_ATTENTION_LAYERS = ("full_attention", "sliding_attention", "chunked_attention")
_NGRAM_SETTINGS = ("trigram_input", "encoder_hash_byte_group_size")


def find_caveat(model: nn.Module, config: Any, length: int) -> str:
    """About the part of `model` that has this kind of config, on rows of `length` tokens. Empty if there is none."""
    for kind in getattr(config, "layer_types", None) or ():
        if kind not in _ATTENTION_LAYERS:
            return f"its {kind} layers mix tokens outside attention"
    if any(getattr(model.config, name, None) for name in _NGRAM_SETTINGS):
        return "its embeddings mix neighbouring tokens"
    if getattr(config, "attn_temperature_tuning", False) and length >= config.floor_scale:
        return "its attn_temperature_tuning counts tokens from the start of the row"
    return _find_convolution(model, config, is_inside=False)


def _find_convolution(module: nn.Module, config: Any, is_inside: bool) -> str:
    """An audio tower's convolutions do not count, and it has a config of its own."""
    is_inside = type(module.config) is type(config) if hasattr(module, "config") else is_inside
    for child in module.children():
        if is_inside and isinstance(child, nn.Conv1d) and child.kernel_size != (1,):
            return f"its {type(module).__name__} mixes tokens outside attention"
        if reason := _find_convolution(child, config, is_inside):
            return reason
    return ""
