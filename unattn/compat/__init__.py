"""Stand-ins for the attention functions of other libraries. They only translate arguments."""

import importlib
from types import ModuleType

__all__ = ["cosmos", "flash_attn", "flash_attn_interface"]


def __getattr__(name: str) -> ModuleType:
    """Each loads on first use, so that `import unattn` does not pay for it."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")
