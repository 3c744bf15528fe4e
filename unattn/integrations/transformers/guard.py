"""Refuses models that would accept our name and never call us. transformers has no hook for that, so it is wrapped."""

import functools
import sys
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from unattn.errors import UnsupportedError

NAME = "unattn"


@functools.cache
def install() -> None:
    validate, switch = PreTrainedModel.get_correct_attn_implementation, PreTrainedModel.set_attn_implementation

    @functools.wraps(validate)
    def validate_name(self: Any, requested_attention: Any, *args: Any, **kwargs: Any) -> Any:
        if requested_attention == NAME:
            _check_uses_interface(type(self))
        return validate(self, requested_attention, *args, **kwargs)

    @functools.wraps(switch)
    def switch_name(self: Any, attn_implementation: Any, *args: Any, **kwargs: Any) -> Any:
        parts = [module for module in self.modules() if isinstance(module, PreTrainedModel)]
        if attn_implementation == NAME:
            for part in parts:
                _check_uses_interface(type(part))
        before = self.config._attn_implementation
        result = switch(self, attn_implementation, *args, **kwargs)
        if NAME in (before, attn_implementation) and isinstance(attn_implementation, str):
            # T5's encoder and decoder each keep a copy of the config, which transformers 5.17 passes over.
            for part in parts:
                if type(part.config) is type(self.config):
                    part.config._attn_implementation_internal = self.config._attn_implementation
        return result

    PreTrainedModel.get_correct_attn_implementation = validate_name  # type: ignore[method-assign]
    PreTrainedModel.set_attn_implementation = switch_name  # type: ignore[method-assign]


def _check_uses_interface(model: type) -> None:
    """A model bypasses the interface if its files, or its parents', define attention layers and none imports it."""
    parents = [each for each in model.__mro__ if issubclass(each, PreTrainedModel) and each is not PreTrainedModel]
    files = [vars(sys.modules[each.__module__]) for each in parents if each.__module__ in sys.modules]
    if any("ALL_ATTENTION_FUNCTIONS" in names for names in files):
        return
    for names in files:
        for name, layer in names.items():
            is_own_layer = isinstance(layer, type) and layer.__module__ == names["__name__"]
            if is_own_layer and issubclass(layer, nn.Module) and "Attention" in name:
                raise UnsupportedError(
                    f"{model.__name__} cannot use attn_implementation={NAME!r}: its {name} does not go through "
                    "transformers' AttentionInterface. Keep its default, or if it is one part of a larger model, "
                    "give attn_implementation as a dict that names the other parts"
                )
