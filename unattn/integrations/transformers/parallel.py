"""Context parallelism for a whole model, as an attention implementation with a name of its own.

A model's `forward` is wrapped to read the batch once. The masks carry it to the layers, and so to their recomputation.
"""

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel, modeling_layers
from transformers.masking_utils import causal_mask_function

from unattn import _torch
from unattn.distributed.context import ContextParallel
from unattn.errors import UnsupportedError
from unattn.integrations.libraries import wrap_methods
from unattn.integrations.transformers import guard, unshardable
from unattn.integrations.transformers.forward import check_keywords
from unattn.integrations.transformers.lazy import LazyMask
from unattn.integrations.transformers.masks import band_options
from unattn.integrations.transformers.patterns import Pattern, recognise
from unattn.integrations.transformers.sharded import ShardedBatch
from unattn.problem import lse_dtype

_RESERVED = ("eager", "sdpa", "flash", "flex", "paged")  # transformers looks for these within a name
_groups: dict[str, ContextParallel] = {}


class _Thread(threading.local):
    """Holds an ordinary object, because torch.compile loses writes to a threading.local at a graph break."""

    def __init__(self) -> None:
        self.state = SimpleNamespace(batch=None)


_thread = _Thread()


def register(cp: ContextParallel, name: str) -> None:
    if not isinstance(cp, ContextParallel):
        raise TypeError(f"context_parallel must be an unattn.ContextParallel or None, got {cp!r}")
    if not isinstance(name, str):
        raise TypeError(f"name must be a string, got {name!r}")
    if not name.isidentifier() or any(word in name for word in _RESERVED):
        raise ValueError(f"name must be an identifier with none of {_RESERVED} in it, got {name!r}")
    if name not in _groups and name in AttentionInterface():
        raise ValueError(f"name must not be that of another attention implementation, got {name!r}")
    _install()
    _groups[name] = cp
    guard.NAMES.add(name)
    AttentionInterface.register(name, attention_forward)
    AttentionMaskInterface.register(name, make_mask)


@_torch.not_compiled
def make_mask(
    batch_size: int, q_length: int, kv_length: int, mask_function: Callable[..., Any] = causal_mask_function,
    use_vmap: bool = False, dtype: torch.dtype = torch.float32, device: torch.device | str = "cpu", **unused: Any,
) -> LazyMask:  # fmt: skip
    """The documents that transformers found in this rank's positions mean nothing, and are ignored."""
    batch = _thread.state.batch
    if batch is None or batch.shape != (batch_size, q_length) or q_length != kv_length:
        _refuse("this model", "it makes a mask for other tokens than those of the position_ids given to its forward")
    pattern = Pattern(right=0) if mask_function is causal_mask_function else recognise(mask_function)
    # A layer raises the refusal, because some models make masks that no layer uses.
    if use_vmap or pattern is None or pattern.right != 0 or pattern.chunks is not None:
        options = {"refusal": "its mask is neither causal nor a causal sliding window"}
    elif pattern.left is not None and batch.has_holes:
        options = {"refusal": "its sliding window would count the padding between tokens. Pad only at the ends"}
    else:
        options = band_options(pattern)
    build = functools.partial(_refuse, "this model", "it computes on its mask, which would cover only a shard")
    return LazyMask(
        (batch_size, 1, q_length, kv_length), dtype, torch.device(device), build, options | {"batch": batch}
    )


def attention_forward(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, dropout: float = 0.0,
    scaling: float | None = None, softcap: float | None = None, s_aux: Tensor | None = None, **kwargs: Any,
) -> tuple[Tensor, None]:  # fmt: skip
    """Takes [B, H, S, D] and returns [B, S, H, Dv]."""
    check_keywords(module, kwargs)
    for name in ("position_bias", "indices", "cu_seq_lens_q"):
        if kwargs.get(name) is not None:
            _refuse(type(module).__name__, f"its {name} would cover only a shard")
    if not isinstance(attention_mask, LazyMask) or "batch" not in attention_mask.options:
        _refuse(type(module).__name__, "it does not pass on a mask from transformers' masking_utils")
    options = dict(attention_mask.options)
    batch = options.pop("batch")
    if "refusal" in options:
        _refuse(type(module).__name__, options["refusal"])
    if any((x.shape[0], x.shape[2]) != batch.shape for x in (query, key)):
        _refuse(type(module).__name__, "it attends over other tokens than the model was given")
    out = batch.attend(
        *(x.transpose(1, 2) for x in (query, key, value)),
        scale=scaling,
        softcap=softcap,
        sinks=None if s_aux is None else s_aux.to(lse_dtype(query.dtype)),
        dropout_p=dropout,
        deterministic=kwargs.get("deterministic") or None,
        **options,
    )
    return out.contiguous(), None  # some models view it


@functools.cache
def _install() -> None:
    wrap_methods(PreTrainedModel, ("forward",), _wrap_forward)
    for name, head in vars(modeling_layers).items():  # these are no models, but lend many their forward
        if name.startswith("GenericFor"):
            head.forward = _wrap_forward(head.forward)


def _wrap_forward(forward: Callable[..., Any]) -> Callable[..., Any]:
    parameters = tuple(inspect.signature(forward).parameters)[1:]

    @functools.wraps(forward)
    def forward_on_shards(self: Any, *args: Any, **kwargs: Any) -> Any:
        config = getattr(self.config, "text_config", None) or self.config
        cp, state = _groups.get(getattr(config, "_attn_implementation", "")), _thread.state
        if cp is None or state.batch is not None:
            return forward(self, *args, **kwargs)
        arguments = dict(zip(parameters, args, strict=False)) | kwargs
        state.batch = _read_batch(cp, self, parameters, arguments)
        try:
            if arguments.get("labels") is None:
                return forward(self, *args, **kwargs)
            with _checking_loss(self):
                return forward(self, *args, **kwargs)
        finally:
            state.batch = None

    return forward_on_shards


@_torch.not_compiled
def _read_batch(
    cp: ContextParallel, model: Any, parameters: tuple[str, ...], arguments: dict[str, Any]
) -> ShardedBatch:
    if reason := unshardable.find_in_call(model, parameters, arguments):
        _refuse(type(model).__name__, reason)
    positions, padding, tokens = (arguments.get(name) for name in ("position_ids", "attention_mask", "input_ids"))
    tokens = arguments.get("inputs_embeds") if tokens is None else tokens
    if tokens is None:
        raise ValueError("context parallelism needs input_ids or inputs_embeds")
    shape = tuple(tokens.shape[:2])
    if not isinstance(positions, Tensor) or positions.shape not in (shape, (1, shape[1])):
        raise ValueError(f"context parallelism needs position_ids of shape {shape}: cp.shard those of the whole rows")
    if padding is not None and not (isinstance(padding, Tensor) and padding.shape == shape):
        raise ValueError(f"under context parallelism, attention_mask must be a padding mask's shard, of shape {shape}")
    batch = ShardedBatch(cp, positions.expand(shape), padding)
    if reason := unshardable.find_in_batch(model, batch):
        _refuse(type(model).__name__, reason)
    return batch


@contextlib.contextmanager
def _checking_loss(model: Any) -> Iterator[None]:
    """Some models accept shift_labels, and then shift labels all the same."""
    compute, is_own, are_shifted = model.loss_function, hasattr(model, "_loss_function"), []

    def note(*args: Any, **kwargs: Any) -> Any:
        are_shifted.append(kwargs.get("shift_labels") is not None)
        return compute(*args, **kwargs)

    vars(model)["_loss_function"] = note
    try:
        yield
    finally:
        del vars(model)["_loss_function"]
        if is_own and not hasattr(model, "_loss_function"):
            model.loss_function = compute
    if not any(are_shifted):
        _refuse(type(model).__name__, "its loss ignores shift_labels. Leave labels out, and compute it from the logits")


def _refuse(what: str, reason: str) -> NoReturn:
    raise UnsupportedError(f"unattn cannot run {what} under context parallelism: {reason}")
