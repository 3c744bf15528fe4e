"""Where compiled kernels and tuning results are kept."""

import os
from pathlib import Path


def cache_directory() -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("UNATTN_CACHE_DIR") or Path(caches, "unattn"))
