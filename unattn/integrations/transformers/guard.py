"""Tells how far a model goes through transformers' AttentionInterface, and refuses one that would never call us.

transformers has no hook for that, so it is wrapped.
"""

import functools
import sys
import warnings
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from unattn.errors import UnsupportedError
from unattn.integrations.transformers.selection import keep_selections
from unattn.integrations.transformers.towers import pack_calls

NAME = "unattn"
NAMES = {NAME}  # and those registered for context parallelism


@functools.cache
def install() -> None:
    validate, switch = PreTrainedModel.get_correct_attn_implementation, PreTrainedModel.set_attn_implementation

    @functools.wraps(validate)
    def validate_name(self: Any, requested_attention: Any, *args: Any, **kwargs: Any) -> Any:
        if _is_ours(requested_attention):
            _check_uses_interface(type(self))
            for table in _layer_tables(type(self)):
                table.setdefault(requested_attention, functools.partial(_refuse, type(self), table["eager"].__name__))
        if requested_attention == NAME:
            for names in _files(type(self)):
                pack_calls(names, NAME)
                keep_selections(names, NAME)
        return validate(self, requested_attention, *args, **kwargs)

    @functools.wraps(switch)
    def switch_name(self: Any, attn_implementation: Any, *args: Any, **kwargs: Any) -> Any:
        parts = [module for module in self.modules() if isinstance(module, PreTrainedModel)]
        if _is_ours(attn_implementation):
            for part in parts:
                _check_uses_interface(type(part))
        before = self.config._attn_implementation
        result = switch(self, attn_implementation, *args, **kwargs)
        if (_is_ours(before) or _is_ours(attn_implementation)) and isinstance(attn_implementation, str):
            # T5's encoder and decoder each keep a copy of the config, which transformers 5.17 passes over.
            for part in parts:
                if type(part.config) is type(self.config):
                    part.config._attn_implementation_internal = self.config._attn_implementation
        for part in parts:
            if _is_ours(part.config._attn_implementation):
                _warn_of_fixed_layers(part)
        return result

    PreTrainedModel.get_correct_attn_implementation = validate_name  # type: ignore[method-assign]
    PreTrainedModel.set_attn_implementation = switch_name  # type: ignore[method-assign]


def _is_ours(name: Any) -> bool:
    return isinstance(name, str) and name in NAMES


@torch.compiler.assume_constant_result
def is_eager_only(file: str) -> bool:
    """Whether transformers runs the models of this file, or of this file of configs, only on eager attention."""
    return _is_eager_only(file)


@functools.cache
def _is_eager_only(file: str) -> bool:
    file = file.replace(".configuration_", ".modeling_")
    if not file.startswith("transformers.models.") or file not in sys.modules:
        return False
    models = [each for each in _own_classes(vars(sys.modules[file])) if issubclass(each, PreTrainedModel)]
    has_kernels = [each._supports_sdpa or each._supports_flash_attn or each._supports_flex_attn for each in models]
    return bool(models) and not any(has_kernels)


def _files(model: type) -> list[dict[str, Any]]:
    """The globals of the files that define a model and its parents."""
    parents = [each for each in model.__mro__ if issubclass(each, PreTrainedModel) and each is not PreTrainedModel]
    return [vars(sys.modules[each.__module__]) for each in parents if each.__module__ in sys.modules]


def _own_classes(names: dict[str, Any]) -> list[Any]:
    return [each for each in names.values() if isinstance(each, type) and each.__module__ == names["__name__"]]


def _check_uses_interface(model: type) -> None:
    """A model bypasses the interface if its files, or its parents', define attention layers and none imports it."""
    files = _files(model)
    if any("ALL_ATTENTION_FUNCTIONS" in names for names in files):
        return
    for names in files:
        for layer in _own_classes(names):
            if issubclass(layer, nn.Module) and "Attention" in layer.__name__:
                _refuse(model, layer.__name__)


def _layer_tables(model: type) -> list[dict[str, Any]]:
    """Some models look up a layer's class by the implementation's name, beside layers that use the interface."""
    tables = [x for names in _files(model) for x in names.values() if isinstance(x, dict)]
    return [table for table in tables if isinstance(table.get("eager"), type)]


def _warn_of_fixed_layers(part: nn.Module) -> None:
    fixed = {layer for table in _layer_tables(type(part)) for layer in table.values()}
    layers = list(part.children()) if fixed else []
    for layer in layers:
        if type(layer) in fixed:
            message = f"{type(layer).__name__} does not go through transformers' AttentionInterface"
            warnings.warn(f"{message}, so those layers of {type(part).__name__} do not use {NAME!r}", stacklevel=3)
            return
        if not isinstance(layer, PreTrainedModel):  # which has a setting of its own
            layers.extend(layer.children())


def _refuse(model: type, layer: str, *unused: Any, **also_unused: Any) -> None:
    raise UnsupportedError(
        f"{model.__name__} cannot use attn_implementation={NAME!r}: its {layer} does not go through transformers' "
        "AttentionInterface. Keep its default, or if it is one part of a larger model, give attn_implementation as a "
        f"dict that names the other parts, such as {{'text_config': {NAME!r}}}"
    )
