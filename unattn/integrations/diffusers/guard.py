"""Says so where choosing our backend, or giving it options, has no effect. diffusers has no hook, so it is wrapped."""

import collections
import functools
import inspect
import warnings
import weakref
from typing import Any

import torch
from diffusers import ModelMixin
from diffusers.models.attention import AttentionModuleMixin
from torch import nn

from unattn.errors import UnsupportedError
from unattn.integrations.diffusers.backend import NAME, OPTIONS
from unattn.integrations.diffusers.private import active_backend
from unattn.integrations.diffusers.sparse import admit
from unattn.integrations.libraries import wrap_methods

_TORCH_ATTENTION = {"scaled_dot_product_attention", "multi_head_attention_forward"}
_checked: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()  # models that have run in an attention_backend block


@functools.cache
def install() -> None:
    for owner in (ModelMixin, AttentionModuleMixin):
        owner.set_attention_backend = _checked_switch(owner.set_attention_backend)
    wrap_methods(ModelMixin, ("forward", "encode", "decode"), _checked_method)


def _checked_method(method: Any) -> Any:
    @functools.wraps(method)
    def run(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and active_backend() == NAME and self not in _checked:
            _checked.update(self.modules())
            _warn_of_missed_layers(self, is_block=True)
        for name, options in kwargs.items():
            if name.endswith("attention_kwargs") and isinstance(options, dict):
                _refuse_dropped_options(self, name, options)
        return method(self, *args, **kwargs)

    return run


def _checked_switch(switch: Any) -> Any:
    @functools.wraps(switch)
    def set_attention_backend(self: Any, backend: str) -> None:
        switch(self, backend)
        if backend.lower() == NAME:
            admit(self)
            _warn_of_missed_layers(self, is_block=False)

    return set_attention_backend


def _warn_of_missed_layers(model: nn.Module, is_block: bool) -> None:
    reached, missed, needs_block = 0, collections.Counter[str](), False
    for module in model.modules():
        processor = getattr(module, "processor", None)
        layer: Any = type(module if processor is None else processor)
        names = _names_used(layer)
        dispatches = "dispatch_attention_fn" in names
        reads_switch = processor is not None and "_attention_backend" in names
        is_switched = reads_switch and getattr(processor, "_attention_backend", None) is not None
        is_switched = is_switched and "FLEX" not in names  # or it names that backend for its sparse calls
        if is_switched or (is_block and (dispatches or reads_switch)):
            reached += 1
        elif processor is not None or dispatches or names & _TORCH_ATTENTION:
            missed[layer.__name__] += 1
            needs_block = needs_block or dispatches
    if reached and not missed:
        return
    layers = reached + missed.total()
    effect = f"reaches only {reached} of {layers} attention layers of" if reached else "has no effect on"
    reason = f"{', '.join(missed)} will not use it" if missed else "none of its layers takes a backend"
    if needs_block:
        advice = f"Run the model inside `with diffusers.attention_backend({NAME!r}):`"
    else:
        advice = "To use unattn there, run the model inside `with unattn.patch():`"
    warnings.warn(f"The attention backend {NAME!r} {effect} {type(model).__name__}: {reason}. {advice}", stacklevel=3)


@functools.cache
def _names_used(layer: type) -> frozenset[str]:
    """The globals and attributes that a class's methods refer to. The string "flex" counts as the enum's member."""
    methods = [inspect.unwrap(x) for parent in layer.__mro__ for x in vars(parent).values() if inspect.isfunction(x)]
    codes = [method.__code__ for method in methods if inspect.isfunction(method)]
    for code in codes:
        codes.extend(filter(inspect.iscode, code.co_consts))
    names = [name for code in codes for name in code.co_names]
    return frozenset(names + ["FLEX" for code in codes if "flex" in code.co_consts])


def _refuse_dropped_options(model: nn.Module, argument: str, options: dict[str, Any]) -> None:
    names = [name for name in OPTIONS if options.get(name) is not None]
    if not names:
        return
    processors = [module.processor for module in model.modules() if hasattr(module, "processor")]
    if not all(type(each).__module__.startswith("diffusers.") for each in processors):
        return  # the user's own may pass them on
    if active_backend() == NAME or any(getattr(each, "_attention_backend", None) == NAME for each in processors):
        raise UnsupportedError(
            f"unattn cannot honour {', '.join(names)} in {argument}: the processors of {type(model).__name__} do not "
            "pass that on to a backend. Write a processor that gives it to dispatch_attention_fn as attention_kwargs"
        )
