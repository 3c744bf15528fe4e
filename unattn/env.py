"""Every environment variable that unattn reads. Each is read when it is needed, so a program may set it late."""

import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

_TRUE, _FALSE = ("1", "true", "yes", "y", "on"), ("", "0", "false", "no", "n", "off")
# os.environ takes a microsecond to say that a name is not set, and every call asks for these two. Its dict is quick.
_encoded: Mapping[Any, Any] = os.environ._data  # type: ignore[attr-defined]
_CHECK, _BATCH_INVARIANT = map(os.environ.encodekey, ("UNATTN_CHECK", "UNATTN_BATCH_INVARIANT"))


def backend() -> str:
    """What "auto" means at start-up."""
    return os.environ.get("UNATTN_BACKEND", "").strip() or "auto"


def checks_everything() -> bool:
    """Whether to validate what costs a synchronisation: lengths on a GPU, and that ranks make the same call."""
    return _CHECK in _encoded and _flag("UNATTN_CHECK")


def is_batch_invariant() -> bool:
    """The default of `batch_invariant`."""
    return _BATCH_INVARIANT in _encoded and _flag("UNATTN_BATCH_INVARIANT")


def cache_directory() -> Path:
    """Where compiled kernels, first-use verdicts and tuning results are kept."""
    return _path("UNATTN_CACHE_DIR") or (_path("XDG_CACHE_HOME") or Path(os.path.expanduser("~/.cache"))) / "unattn"


def tuning_file() -> Path | None:
    return _path("UNATTN_TUNING_FILE")


def rank() -> str:
    """As torchrun sets it, or empty."""
    return os.environ.get("RANK", "")


def interprets_triton() -> bool:
    return _flag("TRITON_INTERPRET")


def aiter_lacks_ck() -> bool:
    return os.environ.get("ENABLE_CK") == "0"


def _flag(name: str) -> bool:
    value = os.environ.get(name)
    if value is None:
        return False
    value = value.strip().lower()
    if value not in _FALSE and value not in _TRUE:
        warnings.warn(f"unattn takes {name}={value!r} as off; set it to 1 or 0.", stacklevel=2)
    return value in _TRUE


def _path(name: str) -> Path | None:
    """A Dockerfile or a service file passes `~` and `$HOME` on unexpanded."""
    value = os.environ.get(name)
    return Path(os.path.expanduser(os.path.expandvars(value))) if value else None
