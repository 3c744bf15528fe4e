"""Loads cubins, launches their kernels, and describes tensors to TMA."""

import contextlib
import ctypes
import functools
from collections.abc import Iterator
from typing import Any

from cuda.bindings import driver

from unattn import _torch
from unattn.kernels.cuda.source import Words

ALIGNMENT = 16  # in bytes, of the addresses and strides that TMA takes
PER_THREAD_STREAM = 2  # the handle of each thread's own default stream
_DEFAULT_SHARED_LIMIT = 48 * 1024
_TENSOR_MAP_BYTES = 128
_ANY_ADDRESS = 0x7ABC_DEF0_1230
_uint32, _uint64 = map(functools.lru_cache(maxsize=256), (driver.cuuint32_t, driver.cuuint64_t))
_TYPES_BY_SIZE = {
    1: driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT8,
    2: driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
    4: driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT32,
}


class Module:
    """A cubin on one GPU."""

    def __init__(self, cubin: bytes, device: int) -> None:
        self.device = device
        with _current(device):
            self.handle = _check(driver.cuModuleLoadData(cubin))

    def address_of(self, variable: str) -> int:
        with _current(self.device):
            return int(_check(driver.cuModuleGetGlobal(self.handle, variable.encode())))


class Function:
    """A kernel that takes one struct."""

    def __init__(self, module: Module, name: str, threads: int, shared_bytes: int = 0) -> None:
        self._device, self._threads, self._shared_bytes = module.device, threads, shared_bytes
        with _current(module.device):
            self._function = _check(driver.cuModuleGetFunction(module.handle, name.encode()))
            if shared_bytes > _DEFAULT_SHARED_LIMIT:
                limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                _check(driver.cuFuncSetAttribute(self._function, limit, shared_bytes))

    def launch(self, blocks: int, params: Words, stream: int, early: bool = False) -> None:
        """`params` ends in a spare word. If `early`, it may start before the last kernel ends, and must wait for it."""
        address, words = params.buffer_info()
        params[-1] = address  # the driver takes a list of pointers to arguments
        config = _config(blocks, self._threads, self._shared_bytes, stream, early)
        call = (config, self._function, address + 8 * words - 8, 0)
        # Another GPU may be current, and a new thread has no context yet.
        if _torch.current_gpu() != self._device or driver.cuLaunchKernelEx(*call)[0]:
            with _current(self._device):
                _check(driver.cuLaunchKernelEx(*call))


@functools.lru_cache(maxsize=256)
def map_layout(
    device: int, itemsize: int, sizes: tuple[int, ...], strides: tuple[int, ...], box: tuple[int, ...],
    dilations: tuple[int, ...] | None = None,
) -> bytes:  # fmt: skip
    """A tensor map but for its address, its first 8 bytes: encoding one for each call would double the host's time.

    Axes are fastest first. `strides` are in bytes, and leave out the first. Boxes get the 128-byte swizzle.
    """
    layout = (
        list(map(_uint64, sizes)),
        list(map(_uint64, strides)),
        list(map(_uint32, box)),
        list(map(_uint32, dilations or [1] * len(box))),
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    with _current(device):
        encoded = _check(driver.cuTensorMapEncodeTiled(_TYPES_BY_SIZE[itemsize], len(sizes), _ANY_ADDRESS, *layout))
    whole = ctypes.string_at(encoded.getPtr(), _TENSOR_MAP_BYTES)
    if not whole.startswith(_ANY_ADDRESS.to_bytes(8, "little")):
        raise RuntimeError("this CUDA driver's tensor maps do not begin with their address")
    return bytes(8) + whole[8:]


@functools.lru_cache(maxsize=1024)
def _config(blocks: int, threads: int, shared_bytes: int, stream: int, early: bool) -> Any:
    config = driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = blocks, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
    config.sharedMemBytes, config.hStream = shared_bytes, driver.CUstream(stream)
    if early:
        attribute = driver.CUlaunchAttribute()
        attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attribute.value.programmaticStreamSerializationAllowed = 1
        config.attrs, config.numAttrs = [attribute], 1
    return config


@functools.cache
def _primary_context(device: int) -> Any:
    """The context that torch uses too."""
    _check(driver.cuInit(0))
    return _check(driver.cuDevicePrimaryCtxRetain(_check(driver.cuDeviceGet(device))))


@contextlib.contextmanager
def _current(device: int) -> Iterator[None]:
    _check(driver.cuCtxPushCurrent(_primary_context(device)))
    try:
        yield
    finally:
        driver.cuCtxPopCurrent()


def _check(result: tuple[Any, ...]) -> Any:
    if result[0] != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"the CUDA driver failed: {result[0].name}")
    return result[1] if len(result) > 1 else None
