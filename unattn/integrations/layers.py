"""Options for one attention layer of a library's model, which has no argument that would carry them."""

import threading
from typing import Any

import torch
from torch import Tensor, nn

from unattn.errors import UnsupportedError
from unattn.fp8.module import Fp8


class LayerOptions(nn.Module):
    """A child of the layer, so that an `Fp8`'s history follows the model's device, mode and `state_dict`."""

    def __init__(self) -> None:
        super().__init__()
        self.fp8: Fp8 | None = None
        self.max_logit: Tensor | None = None
        self._keeps_max_logit = False

    def _keywords(self) -> dict[str, Any]:
        return {"fp8": self.fp8, "return_max_logit": self._keeps_max_logit}

    def _keep(self, results: Any) -> Any:
        """Takes the max logit out of what `attention` returned."""
        if not self._keeps_max_logit:
            return results
        *results, latest = results
        earlier = self.max_logit
        self.max_logit = latest if earlier is None else torch.maximum(earlier.to(latest.device), latest)
        return results[0] if len(results) == 1 else tuple(results)

    def _enter(self, layer: nn.Module, args: Any) -> None:
        _thread.state.options, _thread.state.is_used = self, False

    def _check(self, layer: nn.Module, args: Any, output: Any) -> None:
        if not _thread.state.is_used and (self.fp8 is not None or self._keeps_max_logit):
            raise UnsupportedError(
                f"unattn cannot honour the options of {type(layer).__name__}, whose attention did not take them. They "
                "need 'unattn' as the implementation or backend, outside diffusers' context parallelism. "
                "configure(layer) clears them"
            )

    def _leave(self, layer: nn.Module, args: Any, output: Any) -> None:
        _thread.state.options = None


class _State:
    options: LayerOptions | None = None  # of the layer that is running
    is_used = False


class _Thread(threading.local):
    """Holds an ordinary object, because torch.compile loses writes to a threading.local at a graph break."""

    def __init__(self) -> None:
        self.state = _State()


_thread = _Thread()


def configure(layer: nn.Module, *, fp8: Fp8 | None = None, max_logit: bool = False) -> LayerOptions:
    """Sets the options of one attention layer of a transformers or diffusers model, in place of any earlier ones.

    Returns `layer.unattn`. With `max_logit`, its `max_logit` is each head's largest score since it was last None.
    """
    # Around a larger part, the options would be missing when checkpointing runs a layer again.
    if not isinstance(layer, nn.Module) or "Attention" not in type(layer).__name__:
        raise TypeError(f"layer must be one attention layer, with Attention in its name, got {type(layer).__name__}")
    if fp8 is not None and not isinstance(fp8, Fp8):
        raise TypeError(f"fp8 must be an unattn.Fp8 or None, got {fp8!r}")
    if fp8 is not None and fp8._rounds_output:
        raise UnsupportedError("fp8 must have output=False, because the layer would not scale a float8 output back")
    if not isinstance(max_logit, bool):
        raise TypeError(f"max_logit must be a bool, got {max_logit!r}")
    options = getattr(layer, "unattn", None)
    if not isinstance(options, LayerOptions):
        layer.add_module("unattn", options := LayerOptions())
        layer.register_forward_pre_hook(options._enter)
        layer.register_forward_hook(options._check)
        layer.register_forward_hook(options._leave, always_call=True)
    options.fp8, options.max_logit, options._keeps_max_logit = fp8, None, max_logit
    return options.train(layer.training)


def attend_with_options(attend: Any, *args: Any, **keywords: Any) -> Any:
    """Calls `attend` with the options of the layer that is running, if it has any."""
    state = _thread.state
    if (options := state.options) is None:
        return attend(*args, **keywords)
    state.is_used, own = True, options._keywords()
    if keywords.get("fp8") is not None:
        if own.pop("fp8") is not None:
            raise ValueError("fp8 must come from either attention_kwargs or configure, got both")
        if keywords["fp8"]._rounds_output and own["return_max_logit"]:
            raise UnsupportedError("a layer that keeps its max logit needs an fp8 with output=False")
    return options._keep(attend(*args, **keywords | own))
