"""Makes vision and audio towers attend to all their images or windows in one packed call.

Their layers do that only for flash-attn, and otherwise loop. There is no hook, so their file's test for it is wrapped.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import nn

_TEST = "is_flash_attention_requested"


def pack_calls(names: dict[str, Any], implementation: str) -> None:
    """`names` are the globals of a model's file."""
    if not names["__name__"].startswith("transformers.models.") or _TEST not in names:
        return
    if not hasattr(names[_TEST], "_unattn") and any(map(_packs_for_flash, list(names.values()))):
        names[_TEST] = _admit(names[_TEST], implementation)


def _packs_for_flash(layer: Any) -> bool:
    if not (isinstance(layer, type) and issubclass(layer, nn.Module) and "Attention" in layer.__name__):
        return False
    code = getattr(inspect.unwrap(layer.forward), "__code__", None)
    return code is not None and _TEST in code.co_names and "cu_seqlens" in code.co_varnames


def _admit(test: Callable[..., bool], implementation: str) -> Callable[..., bool]:
    @functools.wraps(test)
    def takes_offsets(config: Any = None, *args: Any, **kwargs: Any) -> bool:
        # The same files ask about their other parts, for other reasons.
        is_ours = config is not None and config._attn_implementation == implementation
        is_tower = "Vision" in type(config).__name__ or "Audio" in type(config).__name__
        return (is_ours and is_tower) or test(config, *args, **kwargs)

    vars(takes_offsets)["_unattn"] = True
    return takes_offsets
