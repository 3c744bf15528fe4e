"""Reaches the models that send a BlockMask, most of which insist on the flex backend as the only one to read it."""

import functools
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.nn.attention.flex_attention import BlockMask

from unattn.integrations.diffusers.backend import NAME, attention_forward
from unattn.integrations.diffusers.private import active_backend, wrap_flex


@functools.cache
def install() -> None:
    wrap_flex(_yielding)


def _yielding(flex: Callable[..., Any]) -> Callable[..., Any]:
    """For processors that name flex in the call itself, where no switch of theirs can change it."""

    @functools.wraps(flex)
    def attend(**arguments: Any) -> Any:
        if active_backend() == NAME and isinstance(arguments.get("attn_mask"), BlockMask):
            arguments["is_causal"] = False  # flex ignores it beside a BlockMask
            return attention_forward(**arguments)
        return flex(**arguments)

    return attend


def admit(model: nn.Module) -> None:
    """For processors that check their backend against a list of those that take a BlockMask."""
    for module in model.modules():
        processor: Any = getattr(module, "processor", None)
        names = getattr(processor, "_SUPPORTED_BACKENDS", ())
        if "flex" in names and NAME not in names:
            processor._SUPPORTED_BACKENDS = (*names, NAME)
