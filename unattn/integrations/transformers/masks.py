"""The mask function. Once per forward pass and kind of layer, it turns a pattern into keywords for `attention`."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.masking_utils import causal_mask_function, sdpa_mask
from transformers.utils.import_utils import is_tracing

from unattn.integrations.transformers.lazy import LazyMask
from unattn.integrations.transformers.patterns import Pattern, recognise


def describe_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = causal_mask_function,
    attention_mask: Any = None,
    use_vmap: bool = False,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    **unused: Any,
) -> LazyMask:
    if isinstance(attention_mask, LazyMask):  # `generate` makes a static cache's mask, and the model then asks again
        return attention_mask
    if isinstance(q_offset, Tensor):  # a static cache advances it in place
        q_offset = q_offset.clone()

    def build() -> Tensor:
        return sdpa_mask(
            batch_size=batch_size, q_length=q_length, kv_length=kv_length, q_offset=q_offset, kv_offset=kv_offset,
            mask_function=mask_function, attention_mask=attention_mask, use_vmap=use_vmap, device=device,
            allow_is_causal_skip=False, allow_is_bidirectional_skip=False,
        )  # fmt: skip

    shape, device = (batch_size, 1, q_length, kv_length), torch.device(device)
    # use_vmap marks a model's own overlay, which may be any code.
    if mask_function is causal_mask_function:
        pattern: Pattern | None = Pattern(right=0)
    else:
        pattern = None if use_vmap else recognise(mask_function)
    if pattern is not None:
        used = q_offset + (q_length - kv_offset)  # the keys up to the last query's own
        keys = None if attention_mask is None else _key_mask(attention_mask, kv_offset, kv_length)
        if (options := _options(pattern, shape, used, keys, device)) is not None:
            is_plain = keys is None and not isinstance(used, Tensor) and used == q_length == kv_length
            return LazyMask(shape, dtype, device, build, options, pattern if is_plain else None)
    visible = build()
    return LazyMask(shape, dtype, device, lambda: visible, {"attn_mask": visible})


def _key_mask(padding: Tensor, start: int, length: int) -> Tensor:
    """`padding` covers every token so far. A sliding cache has dropped some, and a static one has room for more."""
    keys = padding[:, start : start + length].bool()
    return keys if keys.shape[1] == length else F.pad(keys, (0, length - keys.shape[1]))


def _options(
    pattern: Pattern, shape: tuple[int, ...], used: int | Tensor, keys: Tensor | None, device: torch.device
) -> dict[str, Any] | None:
    """None if only a dense mask will do."""
    batch, _, q_length, kv_length = shape
    is_banded = pattern.left is not None or pattern.right is not None
    is_full = not isinstance(used, Tensor) and used == kv_length
    is_square = is_full and q_length == kv_length
    options = band_options(pattern)
    if pattern.documents is not None:
        # A captured graph cannot count the documents. A compiled one can.
        can_count = torch.compiler.is_compiling() or not is_tracing(pattern.documents)
        if not (is_square and keys is None and can_count):
            return None
        return options | packing_options(F.pad(pattern.documents.diff() != 0, (1, 0), value=True))

    if is_banded and not is_full:  # a static cache, whose tail is unwritten
        if pattern.right != 0 or not (isinstance(used, Tensor) or 0 <= used < kv_length):
            return None
        options |= _length_options(torch.zeros(batch, dtype=torch.int32, device=device) + used, kv_length)
    elif keys is not None and not is_tracing(keys):
        if keys.all():
            keys = None
        elif (is_square or not is_banded) and keys.shape[0] == batch and (keys[:, :-1] >= keys[:, 1:]).all():
            return options | {"causal_type": "top_left"} | _length_options(keys.sum(1), kv_length)
    return options if keys is None else options | {"attn_mask": keys[:, None, None, :]}


def band_options(pattern: Pattern) -> dict[str, Any]:
    is_causal = pattern.right == 0
    window = None if pattern.left is None else (pattern.left, pattern.right)
    return {"is_causal": is_causal, "window_size": window, "causal_type": "bottom_right"}


def packing_options(is_first: Tensor) -> dict[str, Any]:
    """`is_first` is [batch, tokens], and marks where each document starts. The offsets run through all the rows."""
    offsets = F.pad(is_first.flatten().nonzero()[:, 0], (0, 1), value=is_first.numel()).int()
    longest = is_first.shape[1] if torch.compiler.is_compiling() else int(offsets.diff().max())
    return {"cumulative_seqlen_Q": offsets, "max_seqlen_Q": longest}


def _length_options(lengths: Tensor, bound: int) -> dict[str, Any]:
    return {"seqlens_KV": lengths.int(), "max_seqlen_KV": bound}
