"""Compiles the sources in csrc/ to cubins, which are cached on disk. Needs no GPU."""

import functools
import hashlib
import logging
import re
import time
from typing import Any, NamedTuple

from cuda.bindings import nvrtc

from unattn.files import SOURCES, read_cached, write_cached
from unattn.kernels.cuda.source import Source

_FLAGS = ("--std=c++17", "--ptxas-options=-v")
_INCLUDE = re.compile(rb'^#include "(.+)"', re.MULTILINE)
_log = logging.getLogger(__name__)


class Compiled(NamedTuple):
    cubin: bytes
    log: str  # has ptxas's report of registers, spills and serialised MMAs


@functools.cache
def nvrtc_version() -> tuple[int, int]:
    return _check(nvrtc.nvrtcVersion())


def compile_source(source: Source) -> Compiled:
    files = _files(source)
    main = files.pop(source.name)
    names = [name.encode() for name in files]
    (program,) = _check(nvrtc.nvrtcCreateProgram(main, b"main.cu", len(names), list(files.values()), names))
    try:
        flags = [flag.encode() for flag in _flags(source)]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), flags)
        log = _fetch(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).decode().rstrip("\0")
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise RuntimeError(f"NVRTC could not compile {source.name}: {log.strip() or status.name}")
        return Compiled(_fetch(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN), log)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def cached_cubin(source: Source) -> bytes:
    key = hashlib.sha256(repr((_flags(source), nvrtc_version(), _files(source))).encode()).hexdigest()
    if (cubin := read_cached(f"{key}.cubin")) is None:
        start = time.perf_counter()
        cubin = compile_source(source).cubin
        _log.info("compiled %s in %.1f s, with %s", source.name, time.perf_counter() - start, dict(source.switches))
        write_cached(f"{key}.cubin", cubin)
    return cubin


def _files(source: Source) -> dict[str, bytes]:
    """The source and all that it includes, directly or not."""
    generated, files, pending = dict(source.headers), {}, [source.name]
    while pending:
        name = pending.pop()
        if name not in files:
            files[name] = generated[name].encode() if name in generated else _read(name)
            pending += map(bytes.decode, _INCLUDE.findall(files[name]))
    return files


@functools.cache
def _read(name: str) -> bytes:
    return (SOURCES / name).read_bytes()


def _flags(source: Source) -> list[str]:
    own = [f"--gpu-architecture={source.architecture}", f"--fmad={str(source.fuses_multiply_add).lower()}"]
    return [*own, *_FLAGS, *(f"-D{name}={value}" for name, value in source.switches)]


def _fetch(program: Any, get_size: Any, get_bytes: Any) -> bytes:
    buffer = bytearray(*_check(get_size(program)))
    _check(get_bytes(program, buffer))
    return bytes(buffer)


def _check(result: tuple[Any, ...]) -> Any:
    if result[0] != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise RuntimeError(f"NVRTC failed: {result[0].name}")
    return result[1:]
