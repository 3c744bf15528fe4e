"""Puts stand-ins under the names of other packages' modules, and lets our adapters reach the real ones."""

import contextlib
import importlib.util
import sys
import threading
from collections.abc import Iterator, Mapping
from types import ModuleType

_stand_ins: dict[str, ModuleType] = {}
_real: dict[str, ModuleType] = {}  # those of the same names that have been imported
_lock = threading.RLock()


def shadow(stand_ins: Mapping[str, ModuleType]) -> None:
    """Any other submodule comes from the real package, if that is installed and has it."""
    with _lock:
        for name, module in stand_ins.items():
            if hasattr(module, "__path__"):
                module.__path__ = [*_folders_of(name), module.__path__[-1]]
            if name in sys.modules:
                _real[name] = sys.modules[name]
            sys.modules[name] = _stand_ins[name] = module
        _bind_submodules(stand_ins)


def unshadow() -> dict[str, ModuleType]:
    """Returns the stand-ins that were in place."""
    with _lock:
        stand_ins = _stand_ins.copy()
        for name, module in stand_ins.items():
            sys.modules.pop(name, None)
            if hasattr(module, "__path__"):
                module.__path__ = [module.__path__[-1]]
        sys.modules.update(_real)
        _bind_submodules(_real)
        _stand_ins.clear()
        _real.clear()
        return stand_ins


@contextlib.contextmanager
def real_modules() -> Iterator[None]:
    with _lock:
        stand_ins = unshadow()
        try:
            yield
        finally:
            shadow(stand_ins)


def _folders_of(package: str) -> list[str]:
    if package in sys.modules:  # where find_spec raises for a module that was made by hand
        return list(getattr(sys.modules[package], "__path__", ()))
    spec = importlib.util.find_spec(package)
    return list(spec.submodule_search_locations or ()) if spec else []


def _bind_submodules(packages: Mapping[str, ModuleType]) -> None:
    """Python makes a submodule an attribute of its package only when it first imports it."""
    for name, module in list(sys.modules.items()) if packages else ():
        parent, _, child = name.rpartition(".")
        if packages.get(parent) is not None and module is not None:
            vars(packages[parent]).setdefault(child, module)
