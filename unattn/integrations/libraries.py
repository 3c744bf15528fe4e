"""Attaches to an optional library: checks that it is new enough, and wraps its models where it has no hook."""

import importlib
import inspect
from collections.abc import Callable
from typing import Any

from packaging.version import Version


def require(library: str, oldest: str) -> None:
    install = f"install it with `pip install 'unattn[{library}]'`"
    try:
        version = importlib.import_module(library).__version__
    except ImportError as error:
        raise ImportError(f"unattn.integrations.{library} needs {library}; {install}") from error
    if Version(version).release < Version(oldest).release:
        raise ImportError(f"unattn needs {library} {oldest} or newer, found {version}; {install}")


def wrap_methods(base: Any, names: tuple[str, ...], wrap: Callable[[Any], Any]) -> None:
    """Replaces those methods by `wrap(method)` in each subclass that defines them, now or later.

    `forward` is the one to wrap, and not `__call__`, because PEFT and `torch.compile(model.forward)` go straight to it.
    """

    def wrap_class(model: type) -> None:
        for name in names:
            if inspect.isfunction(method := vars(model).get(name)) and (wrapper := wrap(method)) is not method:
                # torch.compile counts recompilations by code object, so models must not share one.
                wrapper.__code__ = wrapper.__code__.replace(co_name=f"{model.__name__}_{name}")
                setattr(model, name, wrapper)

    own = vars(base).get("__init_subclass__")

    def init_subclass(model: Any, **kwargs: Any) -> None:
        (super(base, model).__init_subclass__ if own is None else own.__get__(None, model))(**kwargs)
        wrap_class(model)

    base.__init_subclass__ = classmethod(init_subclass)
    models = base.__subclasses__()
    for model in models:
        models.extend(model.__subclasses__())
    for model in set(models):
        wrap_class(model)
