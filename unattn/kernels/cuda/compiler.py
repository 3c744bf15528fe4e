"""Compiles the sources in csrc/ to cubins, which are cached on disk. Needs no GPU."""

import contextlib
import functools
import hashlib
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from cuda.bindings import nvrtc

from unattn.cache import cache_directory

_PACKAGE = Path(__file__).parents[2]
# A wheel has csrc/ inside the package; a checkout, and so an editable install, has it alongside.
SOURCE_DIRECTORY = _PACKAGE / "csrc" if (_PACKAGE / "csrc").is_dir() else _PACKAGE.parent / "csrc"
_FLAGS = ("--gpu-architecture=sm_90a", "--std=c++17", "--ptxas-options=-v")
_DIGEST_BYTES = hashlib.sha256().digest_size

Switches = Mapping[str, int | str]


class Compiled(NamedTuple):
    cubin: bytes
    log: str  # has ptxas's report of registers, spills and serialised products


@functools.cache
def nvrtc_version() -> tuple[int, int]:
    return _check(nvrtc.nvrtcVersion())


def compile_source(name: str, switches: Switches) -> Compiled:
    sources = _sources()
    texts, names = list(sources.values()), [path.encode() for path in sources]
    (program,) = _check(nvrtc.nvrtcCreateProgram(sources[name], f"main_{name}".encode(), len(names), texts, names))
    try:
        flags = [flag.encode() for flag in _flags(switches)]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), flags)
        log = _fetch(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).decode().rstrip("\0")
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise RuntimeError(f"NVRTC could not compile {name}: {log.strip() or status.name}")
        return Compiled(_fetch(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN), log)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def cached_cubin(name: str, switches: Switches) -> bytes:
    """A cache entry is a cubin after its SHA-256. One that is damaged, or cannot be written, costs a compilation."""
    key = hashlib.sha256(repr((name, _flags(switches), nvrtc_version(), _sources())).encode()).hexdigest()
    entry = cache_directory() / f"{key}.cubin"
    with contextlib.suppress(OSError):
        stored = entry.read_bytes()
        if hashlib.sha256(stored[_DIGEST_BYTES:]).digest() == stored[:_DIGEST_BYTES]:
            return stored[_DIGEST_BYTES:]
    cubin = compile_source(name, switches).cubin
    draft = entry.with_suffix(f".{uuid.uuid4().hex}")
    with contextlib.suppress(OSError):
        entry.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.write_bytes(hashlib.sha256(cubin).digest() + cubin)
            draft.replace(entry)  # atomic, so ranks may race
        finally:
            draft.unlink(missing_ok=True)
    return cubin


@functools.cache
def _sources() -> dict[str, bytes]:
    paths = sorted(SOURCE_DIRECTORY.rglob("*.cu*"))
    return {path.relative_to(SOURCE_DIRECTORY).as_posix(): path.read_bytes() for path in paths}


def _flags(switches: Switches) -> list[str]:
    return [*_FLAGS, *(f"-D{name}={value}" for name, value in switches.items())]


def _fetch(program: Any, get_size: Any, get_bytes: Any) -> bytes:
    buffer = bytearray(*_check(get_size(program)))
    _check(get_bytes(program, buffer))
    return bytes(buffer)


def _check(result: tuple[Any, ...]) -> Any:
    if result[0] != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise RuntimeError(f"NVRTC failed: {result[0].name}")
    return result[1:]
