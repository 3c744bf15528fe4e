"""Masks that no other option of `attention` can express: as a `mask_mod` where that runs well, or else dense."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from unattn import _torch
from unattn.dispatch import registry
from unattn.integrations.transformers.formulas import MaskMod, formula_of

Labels = list[tuple[Tensor, Tensor]]  # pairs of [B, Sq] and [B, Skv]; a query sees only keys with all its own labels


def as_mask_mod(
    mask_function: Callable[..., Any], q_offset: int | Tensor, kv_offset: int, keys: Tensor | None, labels: Labels,
    device: torch.device,
) -> MaskMod | None:  # fmt: skip
    """`keys` marks those that are not padding. None if a dense mask is needed."""
    if not _takes_functions(registry.default_backend(), device):
        return None
    q_start, kv_start = _as_capture(q_offset, device), _as_capture(kv_offset, device)

    def is_visible(b: Any, h: Any, q: Any, kv: Any) -> Any:
        visible = mask_function(b, h, q if q_start is None else q + q_start, kv if kv_start is None else kv + kv_start)
        return within_labels(visible if keys is None else visible & keys[b, kv], labels, b, q, kv)

    formula = formula_of(is_visible)
    return None if formula is None else MaskMod(formula, device)


def within_labels(visible: Any, labels: Labels, b: Any, q: Any, kv: Any) -> Any:
    for of_queries, of_keys in labels:
        visible = visible & (of_queries[b, q] == of_keys[b, kv])
    return visible


def _as_capture(offset: int | Tensor, device: torch.device) -> Tensor | None:
    """A Python number would compile a kernel for each length of the cache. Zero is left out, so that bands show."""
    if isinstance(offset, Tensor):
        return offset.reshape(())
    return None if offset == 0 else torch.full((), offset, device=device)


@_torch.constant_when_compiled
def _takes_functions(name: str, device: torch.device) -> bool:
    """On a GPU, any kernel with a dense mask is far faster than `math` with a function."""
    if name != "auto":
        names = [name]
    elif device.type == "cuda":
        names = [each for each in registry.supported_backends(device) if each != "math"]
    else:
        return True
    return any("mask_mod" in backend.features for each in names for backend in registry.backends_named(each))
