"""Compiles a kernel for a variant, with the first tiles that fit the device.

Triton's own launcher would specialise on every length and stride, so the signatures are ours.
"""

import functools
import logging
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from unattn import _torch
from unattn.device import Device
from unattn.kernels.triton import neighborhood
from unattn.kernels.triton.arguments import Type, compaction_types, output_types, parameter_types
from unattn.kernels.triton.backward_keys import differentiate_keys
from unattn.kernels.triton.backward_mask import differentiate_mask
from unattn.kernels.triton.backward_query import differentiate_query
from unattn.kernels.triton.finder import find_tiles
from unattn.kernels.triton.forward import attend, merge_splits
from unattn.kernels.triton.higher.second_order import differentiate_keys_twice, differentiate_query_twice
from unattn.kernels.triton.higher.tangent import push_forward
from unattn.kernels.triton.indexed import backward as listed_backward
from unattn.kernels.triton.indexed.forward import attend_listed
from unattn.kernels.triton.lists import compact_lists
from unattn.kernels.triton.miscompilation import may_be_miscompiled
from unattn.kernels.triton.short.kernels import attend_short, differentiate_short
from unattn.kernels.triton.tiling import Tiles, candidates, shared_memory
from unattn.kernels.triton.variant import Variant

IS_INTERPRETED = not isinstance(attend, triton.JITFunction)
_TENSOR_MEMORY_COLUMNS = 512  # on data-centre Blackwell
_WGMMA_ROWS, _WGMMA_WARPS = 64, 4  # smaller tiles and programs use an older MMA, which has no descriptors
_log = logging.getLogger(__name__)

_FUNCTIONS = {
    "forward": attend,
    "decode": attend,
    "grad_query": differentiate_query,
    "grad_keys": differentiate_keys,
    "grad_mask": differentiate_mask,
}
_HIGHER_FUNCTIONS = {
    "forward": push_forward,
    "grad_query": differentiate_query_twice,
    "grad_keys": differentiate_keys_twice,
    "grad_mask": differentiate_mask,
}
_SHORT_FUNCTIONS = {"forward": attend_short, "backward": differentiate_short}
_NEIGHBORHOOD_FUNCTIONS = {
    "forward": neighborhood.attend_nearby,
    "grad_query": neighborhood.differentiate_query_nearby,
    "grad_keys": neighborhood.differentiate_keys_nearby,
}
_LISTED_FUNCTIONS = {
    "forward": attend_listed,
    "statistics": listed_backward.gather_statistics,
    "grad_products": listed_backward.differentiate_products,
    "grad_query": listed_backward.sum_query_gradient,
    "grad_keys": listed_backward.scatter_key_gradient,
}
_POINTERS = {
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
    torch.float32: "*fp32",
    torch.float64: "*fp64",
    torch.float8_e4m3fn: "*fp8e4nv",
    torch.float8_e5m2: "*fp8e5",
    torch.uint8: "*u8",
    torch.int8: "*i8",
    torch.int16: "*i16",
    torch.int32: "*i32",
    torch.int64: "*i64",
}


class Compiled(NamedTuple):
    runner: Any  # Triton's compiled kernel, or the function that it interprets
    types: tuple[Any, ...]  # of the run-time parameters
    constants: tuple[Any, ...]

    @property
    def tiles(self) -> Tiles:
        return self.constants[-1]

    def make_resident(self) -> None:
        """Loads it on the current GPU. That fails if Triton finds no C compiler for its launcher."""
        if not IS_INTERPRETED:
            self.runner[1, 1, 1]

    def launch(self, programs: int, depth: int, *arguments: Any) -> None:
        if IS_INTERPRETED:
            arguments = tuple(map(_as_declared, self.types, arguments))
        runner, hooks = self.runner, triton.knobs.runtime
        if IS_INTERPRETED or getattr(hooks.launch_enter_hook, "calls", hooks.launch_enter_hook):
            runner[programs, depth, 1](*arguments, *self.constants)
            return
        # As that does, but without describing the launch to profilers, which takes a third of its time.
        run, stream = runner.run, _torch.current_stream(_torch.current_gpu())
        kernel = runner.function, runner.packed_metadata
        run(programs, depth, 1, stream, *kernel, None, None, None, *arguments, *self.constants)


# Each GPU needs a copy of its own, hence `index`. Variants hold no lengths, so a process has few.
@functools.cache
def load(name: str, variant: Variant, device: Device, index: int | None = None) -> Compiled:
    limit, types = shared_memory(device), parameter_types(variant)
    function = _functions_for(variant)[name]
    start, has_wrong_descriptors = time.perf_counter(), False
    for tiles in candidates(name, variant, device):
        if has_wrong_descriptors and max(tiles.queries, tiles.keys) >= _WGMMA_ROWS and tiles.warps >= _WGMMA_WARPS:
            continue
        options = {"num_warps": tiles.warps, "num_stages": tiles.stages, "maxnreg": tiles.registers}
        kernel = _build(function, types, (variant, tiles), device, options)
        if IS_INTERPRETED:
            return kernel
        needs = kernel.runner.metadata
        fits = needs.shared <= limit and (getattr(needs, "tmem_size", 0) or 0) <= _TENSOR_MEMORY_COLUMNS
        if fits and not (device.vendor == "nvidia" and may_be_miscompiled(kernel.runner.asm["ptx"])):
            _log.info(
                "compiled or loaded %s in %.1f s, with %s and %s", name, time.perf_counter() - start, variant, tiles
            )
            return kernel
        has_wrong_descriptors |= fits
    raise MemoryError(
        f"the smallest {name} tiles need {needs.shared} bytes of shared memory; {device.arch} has {limit}"
    )


@functools.cache
def load_merge(dtype: torch.dtype, dim: int, device: Device, index: int | None = None) -> Compiled:
    return _build(merge_splits, output_types(dtype), (dim,), device, {"num_warps": 4})


@functools.cache
def load_finder(variant: Variant, tiles: Tiles, holds_keys: bool, device: Device, index: int | None = None) -> Compiled:
    return _build(find_tiles, parameter_types(variant), (holds_keys, variant, tiles), device, {"num_warps": 4})


@functools.cache
def load_compaction(device: Device, index: int | None = None) -> Compiled:
    return _build(compact_lists, compaction_types(), (), device, {"num_warps": 4})


def _functions_for(variant: Variant) -> Mapping[str, Any]:
    if variant.neighborhood:
        return _NEIGHBORHOOD_FUNCTIONS
    if variant.listed_heads:
        return _LISTED_FUNCTIONS
    if variant.short_tile:
        return _SHORT_FUNCTIONS
    return _HIGHER_FUNCTIONS if variant.higher else _FUNCTIONS


def _build(
    function: Any, types: dict[str, Any], constants: tuple[Any, ...], device: Device, options: dict[str, Any]
) -> Compiled:
    first_constant = len(function.arg_names) - len(constants)
    names, constant_names = function.arg_names[:first_constant], function.arg_names[first_constant:]
    declared = tuple(types[name] for name in names)
    if IS_INTERPRETED:
        return Compiled(function, declared, constants)
    _settle_cache_keys()
    signature = {name: _spell(types[name]) for name in names} | dict.fromkeys(constant_names, "constexpr")
    hints = {path: [["tt.divisibility", leaf.multiple_of]] for path, leaf in _leaves(declared) if leaf.multiple_of > 1}
    source = ASTSource(function, signature, dict(zip(constant_names, constants, strict=True)), hints)
    # Fusing a multiply into a later subtraction would undo the rounding that the softmax's maximum saw.
    compiled = triton.compile(source, _target(device), {**options, "enable_fp_fusion": False})
    return Compiled(compiled, declared, constants)


@functools.cache
def _settle_cache_keys() -> list[str]:
    """Triton's key for a function depends on those hashed before it. In a fixed order, all processes share a cache."""
    tables = (_FUNCTIONS, _LISTED_FUNCTIONS, _HIGHER_FUNCTIONS, _SHORT_FUNCTIONS, _NEIGHBORHOOD_FUNCTIONS)
    functions = [function for table in tables for function in table.values()]
    return [function.cache_key for function in (*functions, merge_splits, find_tiles, compact_lists)]


def _target(device: Device) -> GPUTarget:
    if device.vendor == "amd":
        return GPUTarget("hip", device.arch, 64 if device.arch.startswith("gfx9") else 32)
    return GPUTarget("cuda", device.capability, 32)


def _spell(declared: Any) -> Any:
    if isinstance(declared, Type):
        return declared.kind if isinstance(declared.kind, str) else _POINTERS[declared.kind]
    return _like(declared, map(_spell, declared))


def _like(declared: Any, values: Iterable[Any]) -> tuple[Any, ...]:
    return getattr(declared, "_make", tuple)(values)


def _leaves(tree: Any, path: tuple[int, ...] = ()) -> Iterator[tuple[tuple[int, ...], Any]]:
    if isinstance(tree, tuple):
        for index, branch in enumerate(tree):
            yield from _leaves(branch, (*path, index))
    else:
        yield path, tree


def _as_declared(declared: Any, given: Any) -> Any:
    """The interpreter ignores signatures, so this holds an argument to what a compiled kernel assumes."""
    if not isinstance(declared, Type):
        return _like(declared, (_as_declared(*pair) for pair in zip(declared, given, strict=True)))
    if isinstance(declared.kind, torch.dtype):
        if not isinstance(given, Tensor):
            return torch.empty(0, dtype=declared.kind, device="cpu")
        fits = given.itemsize == declared.kind.itemsize and given.data_ptr() % declared.multiple_of == 0
        fits &= given.dtype == declared.kind or declared.kind == torch.uint8
        given = given.view(declared.kind) if given.dtype != declared.kind else given
    elif declared.kind == "fp32":
        fits = type(given) is float
    else:
        bits = {"i32": 31, "i64": 63}[declared.kind]
        fits = type(given) is int and given.bit_length() <= bits and given % declared.multiple_of == 0
    assert fits, f"an argument is {given!r}, not {declared}"
    return given
