"""All that we use of diffusers' private API. It has no public way to add a backend."""

import inspect
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import diffusers
from diffusers.models import attention_dispatch
from packaging.version import Version

_NEWEST_TESTED = (0, 43)
_PARALLEL_ARGUMENTS = [
    *("query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale", "enable_gqa", "return_lse"),
    *("forward_op", "backward_op", "_parallel_config"),
]

try:
    _names: Any = attention_dispatch.AttentionBackendName
    _registry = attention_dispatch._AttentionBackendRegistry
    _register, _keywords, _active = _registry.register, _registry._supported_arg_names, _registry.get_active_backend
    _functions = _registry._backends
    run_in_parallel = attention_dispatch._templated_context_parallel_attention
    _arguments = list(inspect.signature(run_in_parallel).parameters)
except AttributeError:
    _arguments = []
if _arguments != _PARALLEL_ARGUMENTS:
    raise ImportError(
        f"diffusers {diffusers.__version__} has changed the private API that unattn registers through; "
        "upgrade unattn, or install diffusers {}.{}".format(*_NEWEST_TESTED)
    )


class _EveryName:
    """Stands for a backend's keywords. The dispatcher drops the others, which we would rather refuse."""

    def __init__(self, names: set[str]) -> None:
        self.names = names

    def __contains__(self, name: str) -> bool:
        return True

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)


def active_backend() -> str:
    return _active()[0]


def wrap_flex(wrap: Callable[[Any], Any]) -> None:
    _functions[_names.FLEX] = wrap(_functions[_names.FLEX])


def add_backend(name: str, function: Callable[..., Any]) -> None:
    if name in _names._value2member_map_:
        return
    if Version(diffusers.__version__).release[:2] > _NEWEST_TESTED:
        warnings.warn(
            f"unattn uses a private API of diffusers, and is tested up to {'.'.join(map(str, _NEWEST_TESTED))}, "
            f"not {diffusers.__version__}; compare an output with the native backend's",
            stacklevel=3,
        )
    # Names are checked against a closed enum, so it has to gain a member.
    member = str.__new__(_names, name)
    member._name_, member._value_ = name.upper(), name
    setattr(_names, member._name_, member)
    _names._member_map_[member._name_] = _names._value2member_map_[name] = member
    _names._member_names_.append(member._name_)
    _register(member, supports_context_parallel=True)(function)
    _keywords[member] = _EveryName(_keywords[member])
