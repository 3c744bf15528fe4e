"""Puts each stand-in in the place of its original, and the original back."""

from typing import Any

import torch.nn.functional as F
from torch.nn.attention import flex_attention
from torch.nn.attention.bias import CausalBias

from unattn import _torch, shadowing
from unattn.compat import flash_attn, flash_attn_interface
from unattn.compat.patching import replacements

_MODULES = {
    "flash_attn": flash_attn,
    "flash_attn.bert_padding": flash_attn.bert_padding,
    "flash_attn.flash_attn_interface": flash_attn.flash_attn_interface,
    "flash_attn_interface": flash_attn_interface,
}
_FUNCTIONS: dict[str, tuple[Any, Any]] = {
    "sdpa": (F, replacements.scaled_dot_product_attention),
    "flex": (flex_attention, replacements.flex_attention),
}
_BIAS_HANDLER = vars(CausalBias)["__torch_function__"]

_torch.script_as(replacements.scaled_dot_product_attention, "aten::scaled_dot_product_attention")


def switch_on(target: str) -> None:
    if target == "flash_attn":
        shadowing.shadow(_MODULES)
        return
    owner, ours = _FUNCTIONS[target]
    if (current := getattr(owner, ours.__name__)) is not ours:
        replacements.ORIGINALS[target] = current
    setattr(owner, ours.__name__, ours)
    if target == "sdpa":
        CausalBias.__torch_function__ = classmethod(_handle_bias)  # type: ignore[assignment,method-assign]


def switch_off(target: str) -> None:
    if target == "flash_attn":
        shadowing.unshadow()
        return
    owner, ours = _FUNCTIONS[target]
    setattr(owner, ours.__name__, replacements.ORIGINALS[target])
    if target == "sdpa":
        CausalBias.__torch_function__ = _BIAS_HANDLER  # type: ignore[method-assign]


def _handle_bias(cls: type, function: Any, *args: Any, **kwargs: Any) -> Any:
    """It knows SDPA only as the function now in `F`, so torch's own would take the bias for a mask of garbage."""
    function = F.scaled_dot_product_attention if function is _torch.sdpa else function
    return _BIAS_HANDLER.__func__(cls, function, *args, **kwargs)
