"""The mask function. Once per forward pass and kind of layer, it turns a pattern into keywords for `attention`."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.masking_utils import causal_mask_function, sdpa_mask
from transformers.utils.import_utils import is_tracing

from unattn.integrations.transformers.documents import Documents
from unattn.integrations.transformers.functions import Labels, as_mask_mod, within_labels
from unattn.integrations.transformers.guard import is_eager_only
from unattn.integrations.transformers.lazy import LazyMask
from unattn.integrations.transformers.packing import take_documents
from unattn.integrations.transformers.patterns import Pattern, recognise


def make_mask(
    config: Any = None, allow_is_bidirectional_skip: bool = False, **arguments: Any
) -> LazyMask | Tensor | None:
    mask = _describe_mask(**arguments)
    if not is_eager_only(type(config).__module__):
        return mask
    # Such a model may count on what eager attention gets: a real tensor, or None where nothing is hidden.
    is_skipped = allow_is_bidirectional_skip and mask.options == band_options(Pattern())
    return None if is_skipped else mask.additive()


def _describe_mask(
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
    documents = take_documents()
    if isinstance(attention_mask, LazyMask):  # `generate` makes a static cache's mask, and the model then asks again
        return attention_mask
    if isinstance(q_offset, Tensor):  # a static cache advances it in place
        q_offset = q_offset.clone()
    shape, device = (batch_size, 1, q_length, kv_length), torch.device(device)
    if mask_function is causal_mask_function:
        pattern: Pattern | None = Pattern(right=0)
    else:  # use_vmap marks a model's own overlay, whose groups of tokens need not be runs, as documents are
        pattern = None if use_vmap else recognise(mask_function)
    chunks = None if pattern is None else pattern.chunks
    if documents is not None and chunks is not None:  # each document has chunks of its own
        mask_function = causal_mask_function
    keys = None if attention_mask is None else _key_mask(attention_mask, kv_offset, kv_length)

    def find_labels() -> Labels:
        return [] if documents is None else _labels(documents.ids.to(device), chunks, q_offset, kv_offset, kv_length)

    def build() -> Tensor:
        visible = sdpa_mask(
            batch_size=batch_size, q_length=q_length, kv_length=kv_length, q_offset=q_offset, kv_offset=kv_offset,
            mask_function=mask_function, attention_mask=attention_mask, use_vmap=use_vmap, device=device,
            allow_is_causal_skip=False, allow_is_bidirectional_skip=False,
        )  # fmt: skip
        if documents is None:
            return visible
        b, q, kv = (torch.arange(size, device=device) for size in (batch_size, q_length, kv_length))
        return within_labels(visible, find_labels(), b[:, None, None, None], q[:, None], kv)

    if pattern is not None and (chunks is None or _is_first_chunk(q_offset + q_length, chunks[1])):
        used = q_offset + (q_length - kv_offset)  # the keys up to the last query's own
        is_static = isinstance(q_offset, Tensor)
        # The pattern has documents if the model made up positions itself, and transformers cut those.
        packed = documents if pattern.documents is None else Documents(pattern.documents)
        if packed is None:
            options = _options(pattern, shape, used, is_static, keys, device)
        elif not is_static and used == kv_length and q_length == kv_length:
            options = _packed_options(pattern, packed, keys)
        else:
            options = None
        if options is not None:
            return LazyMask(shape, dtype, device, build, options)
    # One query's dense mask is only a row of keys, which every backend takes.
    mask_mod = None if q_length == 1 else as_mask_mod(mask_function, q_offset, kv_offset, keys, find_labels(), device)
    if mask_mod is not None:
        return LazyMask(shape, dtype, device, build, {"mask_mod": mask_mod})
    visible = build()
    return LazyMask(shape, dtype, device, lambda: visible, {"attn_mask": visible})


def _is_first_chunk(tokens: int | Tensor, size: int) -> bool:
    """A recorded program may be run on more tokens."""
    return not is_tracing() and isinstance(tokens, int) and tokens <= size


def _labels(
    ids: Tensor, chunks: tuple[Tensor, int] | None, q_offset: int | Tensor, kv_offset: int, kv_length: int
) -> Labels:
    """Each query's and key's document, and its chunk of that."""
    queries = torch.arange(ids.shape[1], device=ids.device)
    keys = torch.arange(kv_length, device=ids.device) + kv_offset - q_offset  # cached ones are negative
    nearest = keys.clamp(min=0).minimum(queries[-1])
    if chunks is None:
        return [(ids, ids[:, nearest])]
    first, size = chunks
    starts = torch.where(ids == ids[:, :1], first[:, None] - q_offset, torch.searchsorted(ids, ids))
    return [(ids, ids[:, nearest]), ((queries - starts) // size, (keys - starts[:, nearest]) // size)]


def _key_mask(padding: Tensor, start: int, length: int) -> Tensor:
    """`padding` covers every token so far. A sliding cache has dropped some, and a static one has room for more."""
    keys = padding[:, start : start + length].bool()
    return keys if keys.shape[1] == length else F.pad(keys, (0, length - keys.shape[1]))


def _options(
    pattern: Pattern, shape: tuple[int, ...], used: Any, is_static: bool, keys: Tensor | None, device: torch.device
) -> dict[str, Any] | None:
    """None if it takes a function or a dense mask."""
    batch, _, q_length, kv_length = shape
    is_banded = pattern.left is not None or pattern.right is not None
    options = band_options(pattern)
    if is_banded and (is_static or used != kv_length):  # the cache's tail is unwritten
        # torch.jit.trace makes every size a tensor, which cannot be a bound.
        if pattern.right != 0 or torch.jit.is_tracing() or not (is_static or 0 <= used < kv_length):
            return None
        options |= _length_options(torch.zeros(batch, dtype=torch.int32, device=device) + used, kv_length)
    elif keys is not None and not is_tracing(keys):
        is_aligned = not is_banded or q_length == kv_length
        if keys.all():
            keys = None
        elif is_aligned and keys.shape[0] == batch and (keys[:, :-1] >= keys[:, 1:]).all():
            return options | {"causal_type": "top_left"} | _length_options(keys.sum(1), kv_length)
    return options if keys is None else options | {"attn_mask": keys[:, None, None, :]}


def band_options(pattern: Pattern) -> dict[str, Any]:
    is_causal = pattern.right == 0
    window = None if pattern.left is None else (pattern.left, pattern.right)
    return {"is_causal": is_causal, "window_size": window, "causal_type": "bottom_right"}


def _packed_options(pattern: Pattern, documents: Documents, keys: Tensor | None) -> dict[str, Any] | None:
    """For the rows joined as one. None if it takes a function or a dense mask."""
    ids, offsets, longest = documents
    is_compiling = torch.compiler.is_compiling()
    if keys is not None and not is_tracing(keys) and keys.all():
        keys = None
    if offsets is not None:
        bound = ids.numel() if longest is None else longest
        is_plain = keys is None and not torch.jit.is_tracing()
        return band_options(pattern) | {"cumulative_seqlen_Q": offsets, "max_seqlen_Q": bound} if is_plain else None
    if is_tracing(ids) and not is_compiling:  # a captured graph cannot count the documents, but a compiled one can
        return None
    starts = F.pad(ids.diff() != 0, (1, 0), value=True).flatten().nonzero()[:, 0]
    # The compiler must know that a mask's first axis is not 1, and so does not broadcast.
    empty_documents = 2 if is_compiling and keys is not None else 0
    offsets = torch.cat([starts, starts.new_full((1 + empty_documents,), ids.numel())]).int()
    longest = ids.shape[1] if is_compiling else int(offsets.diff().max())
    options = band_options(pattern) | {"cumulative_seqlen_Q": offsets, "max_seqlen_Q": longest}
    if keys is None:
        return options
    tokens = offsets[:-1, None] + torch.arange(longest, dtype=torch.int32, device=ids.device)
    return options | {"attn_mask": F.pad(keys.expand_as(ids).flatten(), (0, longest))[tokens][:, None, None]}


def _length_options(lengths: Tensor, bound: int) -> dict[str, Any]:
    return {"seqlens_KV": lengths.int(), "max_seqlen_KV": bound}
