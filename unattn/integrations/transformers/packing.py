"""Carries the documents of a packed row from a model's arguments to its masks.

transformers has no hook for that: it tells a mask function of documents only without a cache or an attention_mask, and
many models keep position_ids from their masks or their layers. So each model's `forward` is wrapped, and so is the
private function that all masks start from.
"""

import functools
import inspect
import threading
import warnings
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import PreTrainedModel, masking_utils
from transformers.utils.import_utils import is_tracing

from unattn import _torch
from unattn.integrations.libraries import wrap_methods
from unattn.integrations.transformers.caveats import find_caveat
from unattn.integrations.transformers.documents import Documents, from_offsets, from_positions
from unattn.integrations.transformers.guard import NAME
from unattn.integrations.transformers.lazy import LazyMask

_MASK_ARGUMENTS = ["config", "inputs_embeds", "attention_mask", "position_ids", "layer_idx", "encoder_hidden_states"]


class _Call:
    """One run of a model's `forward`."""

    def __init__(self, model: Any, parameters: tuple[str, ...], arguments: dict[str, Any], outer: "_Call | None"):
        self.model, self.parameters, self.arguments, self.outer = model, parameters, arguments, outer
        self.positions, self.offsets = arguments.get("position_ids"), arguments.get("cu_seq_lens_q")
        self.has_mask = False

    def applies_to(self, config: Any, positions: Tensor | None) -> bool:
        """Whether the caller may have marked documents for a mask that is made with these, and not for a tower's."""
        if self.positions is None and self.offsets is None:
            return False
        own = self.model.config
        is_passed_on = positions is not None and positions is self.positions
        return is_passed_on or type(config) in (type(own), type(getattr(own, "text_config", own)))

    def note_mask(self) -> None:
        self.has_mask = True
        if self.outer is not None:
            self.outer.note_mask()

    def caveat(self, config: Any, length: int) -> str:
        for call in (self, self.outer):
            if call is not None and "decoder_input_ids" in call.parameters and call.positions is not None:
                return _advise(call.model, "its decoder sees all that its encoder was given")
        if "position_ids" not in self.parameters:
            return _advise(self.model, "it takes no position_ids, so its own positions do not restart")
        reason = find_caveat(self.model, config, length)
        return reason and _advise(self.model, reason)


class _State:
    def __init__(self) -> None:
        self.call: _Call | None = None
        self.documents: Documents | None = None  # for the mask that is being made


class _Thread(threading.local):
    """Holds an ordinary object, because torch.compile loses writes to a threading.local at a graph break."""

    def __init__(self) -> None:
        self.state = _State()


_thread = _Thread()


def take_documents() -> Documents | None:
    state = _thread.state
    documents, state.documents = state.documents, None
    return documents


@functools.cache
def install() -> None:
    prepare: Any = getattr(masking_utils, "_preprocess_mask_arguments", None)
    names = [] if prepare is None else list(inspect.signature(prepare).parameters)
    if names[:3] + names[4:] != _MASK_ARGUMENTS:  # the fourth is the cache, under either of two names
        raise ImportError(
            f"transformers {transformers.__version__} has changed the private API that unattn finds packed documents "
            "through; upgrade unattn, or install transformers 5.27"
        )

    @functools.wraps(prepare)
    def prepare_with_documents(config: Any, *args: Any, **kwargs: Any) -> Any:
        if config._attn_implementation != NAME or kwargs:  # only models use keywords, and only to learn the sizes
            return prepare(config, *args, **kwargs)
        return _prepare_mask(prepare, config, *args)

    masking_utils._preprocess_mask_arguments = prepare_with_documents
    wrap_methods(PreTrainedModel, ("forward",), _wrap_forward)


def _wrap_forward(forward: Callable[..., Any]) -> Callable[..., Any]:
    parameters = tuple(inspect.signature(forward).parameters)[1:]
    if "input_ids" not in parameters and ("position_ids" not in parameters or "pixel_values" in parameters):
        return forward  # the positions of image patches start no documents

    @functools.wraps(forward)
    def forward_with_documents(self: Any, *args: Any, **kwargs: Any) -> Any:
        state = _thread.state
        outer = state.call
        if outer is None and not _uses_unattn(self.config):
            return forward(self, *args, **kwargs)
        call = state.call = _Call(self, parameters, dict(zip(parameters, args, strict=False)) | kwargs, outer)
        try:
            result = forward(self, *args, **kwargs)
        finally:
            state.call = outer
        if not call.has_mask:
            _warn_if_packed(call)
        return result

    return forward_with_documents


def _uses_unattn(config: Any) -> bool:
    return config._attn_implementation == NAME or (
        getattr(getattr(config, "text_config", None), "_attn_implementation", None) == NAME
    )


def _prepare_mask(
    prepare: Callable[..., Any], config: Any, embeds: Tensor, padding: Any, cache: Any, positions: Tensor | None,
    layer: int | None, encoded: Tensor | None = None,
) -> Any:  # fmt: skip
    state = _thread.state
    call, state.documents = state.call, None
    is_given = positions is not None if call is None else call.applies_to(config, positions)
    # Positions that the model made up are left to transformers. The caller's are not, as it cuts by another rule.
    prepared = prepare(config, embeds, padding, cache, None if is_given else positions, layer, encoded)
    is_done, padding, _, q_length, kv_length, cached, _ = prepared
    is_cross_attention = encoded is not None or (cache is None and q_length != kv_length)
    if is_done or is_cross_attention or isinstance(padding, LazyMask):
        return prepared
    _warn_if_continued(cache, cached)
    if is_given and q_length == 1 and call is not None:
        call.note_mask()
    elif is_given and q_length > 1:
        state.documents = _find_documents(call, config, embeds, positions, padding, cached, kv_length)
        if state.documents is not None and cache is not None and not is_tracing(embeds):
            cache._unattn_packed_length = int(cached) + q_length
    return prepared


def _find_documents(
    call: _Call | None, config: Any, embeds: Tensor, positions: Any, padding: Tensor | None, cached: int | Tensor,
    kv_length: int,
) -> Documents | None:  # fmt: skip
    batch, length = embeds.shape[:2]
    caveat = "" if call is None else call.caveat(config, length)
    if call is not None and call.offsets is not None:
        return _read_offsets(call.arguments, batch, length, caveat) if length == kv_length else None
    if call is not None and not _fits(positions, batch, length):
        positions = call.positions
    if not _fits(positions, batch, length):
        return None
    if call is not None:
        call.note_mask()
    return from_positions(positions.to(embeds.device).expand(batch, -1), padding, cached, caveat)


def _read_offsets(arguments: dict[str, Any], batch: int, length: int, caveat: str) -> Documents | None:
    """None leaves them to the layers, which get them too in most models."""
    offsets, kv_offsets = arguments["cu_seq_lens_q"], arguments.get("cu_seq_lens_k")
    longest, ids = arguments.get("max_length_q"), arguments.get("input_ids")
    if not isinstance(offsets, Tensor) or not isinstance(kv_offsets, Tensor) or offsets.shape != kv_offsets.shape:
        return None
    if ids is not None and ids.shape[1] != length:  # the mask is for other tokens, such as an image's
        return None
    if not is_tracing(offsets):
        if len(offsets) <= batch + 1:
            return None
        if caveat:
            warnings.warn(caveat, stacklevel=2)
    return from_offsets(offsets, longest if isinstance(longest, int) else None, batch, length)


def _fits(positions: Any, batch: int, length: int) -> bool:
    """False for positions with several axes."""
    if not isinstance(positions, Tensor) or positions.ndim not in (1, 2) or positions.shape[-1] != length:
        return False
    return positions.ndim == 1 or positions.shape[0] == batch or positions.shape[0] == 1


def _warn_if_continued(cache: Any, cached: int | Tensor) -> None:
    if torch.compiler.is_compiling() or not hasattr(cache, "_unattn_packed_length") or is_tracing():
        return
    if cached >= vars(cache).pop("_unattn_packed_length"):  # or else it has been reset
        warnings.warn(
            "This cache holds packed documents, and unattn lets later tokens see all of them. To continue a document, "
            "give it a row of its own",
            stacklevel=2,
        )


def _warn_if_packed(call: _Call) -> None:
    """For a model that made no mask for its tokens."""
    prefix = "decoder_" if call.positions is None else ""
    positions, padding = call.arguments.get(prefix + "position_ids"), call.arguments.get(prefix + "attention_mask")
    if not isinstance(positions, Tensor) or positions.ndim != 2 or positions.shape[1] == 1:
        return
    if padding is not None and not (isinstance(padding, Tensor) and padding.shape == positions.shape):
        return  # the caller's own mask
    call.note_mask()
    config = call.model.config
    if config._attn_implementation != NAME:
        return
    if call.offsets is None:
        caveat = _advise(call.model, "it makes its mask in a way of its own")
    else:  # those reach the attention layers without a mask
        caveat = call.caveat(config, positions.shape[1])
    if caveat:
        padding = None if padding is None else padding.to(positions.device, torch.bool)
        documents = from_positions(positions, padding, 0, caveat)
        if documents is not None and torch.compiler.is_dynamo_compiling():
            _torch.assert_on_device(documents.ids.amin() == 0, "always true; this keeps the op that warns in the graph")


def _advise(model: Any, reason: str) -> str:
    return (
        f"unattn cannot make each packed document of {type(model).__name__} equal itself run alone: {reason}. Give "
        "each document a row of its own"
    )
