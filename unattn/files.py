"""Where unattn's own sources are, and entries in the cache directory."""

import contextlib
import hashlib
import uuid
from pathlib import Path

from unattn import env

PACKAGE = Path(__file__).parent
# A wheel has csrc/ inside the package; a checkout, and so an editable install, has it alongside.
SOURCES = PACKAGE / "csrc" if (PACKAGE / "csrc").is_dir() else PACKAGE.parent / "csrc"
_DIGEST_BYTES = hashlib.sha256().digest_size


def read_cached(name: str) -> bytes | None:
    """An entry is its contents after their SHA-256. One that is missing or damaged gives None."""
    with contextlib.suppress(OSError):
        stored = (env.cache_directory() / name).read_bytes()
        if hashlib.sha256(stored[_DIGEST_BYTES:]).digest() == stored[:_DIGEST_BYTES]:
            return stored[_DIGEST_BYTES:]
    return None


def write_cached(name: str, contents: bytes) -> None:
    """A cache that cannot be written only costs the work again."""
    entry = env.cache_directory() / name
    draft = entry.with_suffix(f".{uuid.uuid4().hex}")
    with contextlib.suppress(OSError):
        entry.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.write_bytes(hashlib.sha256(contents).digest() + contents)
            draft.replace(entry)  # atomic, so ranks may race
        finally:
            draft.unlink(missing_ok=True)
