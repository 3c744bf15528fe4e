"""Which backends exist, which are usable on a device, and what "auto" means."""

import contextlib
import functools
import importlib.metadata
import threading
import warnings
from collections.abc import Iterator

import torch

from unattn import env
from unattn.arguments.table import ALL_FEATURES
from unattn.backends import BUILT_IN, Backend
from unattn.device import Device, DeviceLike, describe_device
from unattn.dispatch.order import in_order
from unattn.errors import is_out_of_memory

_third_party: list[Backend] = []
_generation = 0
_initial_backend = env.backend()
_open_blocks: dict[object, str] = {}  # of use_backend, oldest first
_lock = threading.Lock()
# Module globals, because torch.compile guards on those and cannot trace a ContextVar or a lock.
_default_backend = _initial_backend
_traced_backend = ""  # of a block inside compiled code


def register_backend(backend: Backend) -> None:
    """Add a third party's backend. Unless it is approximate, `auto` tries it before the built-in ones."""
    if not isinstance(backend, Backend):
        raise TypeError(f"backend must be an instance of a subclass of unattn.Backend, got {backend!r}")
    name = getattr(backend, "name", None)
    taken = ["auto", *dict.fromkeys(known.name for known in (*_third_party, *BUILT_IN))]
    if not isinstance(name, str) or not name or name in taken:
        raise ValueError(f"backend.name must be a non-empty string other than {taken}, got {name!r}")
    if unknown := sorted({*backend.features, *backend.forward_only_features} - set(ALL_FEATURES)):
        raise ValueError(f"backend.features must be among {list(ALL_FEATURES)}, got {unknown}")
    _third_party.append(backend)
    forget_choices()


@functools.cache
def _register_entry_points() -> None:
    for entry in importlib.metadata.entry_points(group="unattn.backends"):
        try:
            loaded = entry.load()
            register_backend(loaded() if isinstance(loaded, type) else loaded)
        except (Exception, SystemExit) as error:
            warnings.warn(f"unattn skipped the backend {entry.name!r} ({entry.value}): {error!r}", stacklevel=2)


def generation() -> int:
    """Part of every key under which a choice is cached."""
    return _generation


def forget_choices() -> None:
    global _generation
    _generation += 1


def all_backends() -> list[Backend]:
    """Every backend, usable or not: registered ones first."""
    _register_entry_points()
    return [*_third_party, *BUILT_IN]


def backends_named(name: str) -> list[Backend]:
    if named := [backend for backend in all_backends() if backend.name == name]:
        return named
    names = ["auto", *dict.fromkeys(backend.name for backend in all_backends())]
    source = "UNATTN_BACKEND" if name == env.backend() else "backend"
    raise ValueError(f"{source} must be one of {names}, got {name!r}")


@functools.cache
def why_unusable(backend: Backend, device: Device) -> str | None:
    """Why `backend` can run nothing on `device`, and how to install it; or None."""
    if unfit := _why_unfit(backend, device):
        return unfit
    try:
        reason = backend.probe(device)
    except (Exception, SystemExit) as error:  # a broken install can raise anything
        if is_out_of_memory(error):
            raise
        reason = f"failed to load: {error!r}"
    return f"{reason}; install it with `{backend.install}`" if reason and backend.install else reason


def _why_unfit(backend: Backend, device: Device) -> str | None:
    if backend.device_types is not None and device.type not in backend.device_types:
        return f"runs on {' or '.join(backend.device_types)} devices, not {device.type}"
    if backend.architectures is not None and device.arch not in backend.architectures:
        return f"does not run on {device.arch or device.type}"
    return None


def relevant_kernels(name: str, device: Device) -> list[Backend]:
    """The kernels of that name that are meant for `device`; or, if none is, the one that comes nearest."""
    kernels = backends_named(name)
    nearest = [kernel for kernel in kernels if device.type in (kernel.device_types or [device.type])] or kernels
    return [kernel for kernel in kernels if not _why_unfit(kernel, device)] or nearest[:1]


def version_of(backend: Backend) -> str | None:
    """None if it cannot be told: a package may lack its metadata, and a broken one can raise anything."""
    try:
        return backend.version()
    except (Exception, SystemExit):
        return None


def label_of(backend: Backend) -> str:
    return f"{backend.name} ({backend.kernel})" if backend.kernel else backend.name


def supported_backends(device: DeviceLike = None) -> list[str]:
    """The names of the backends usable on `device` (default: the current GPU, else the CPU), best first."""
    described = describe_device(device)
    usable = [backend for backend in in_order(all_backends(), described) if not why_unusable(backend, described)]
    usable.sort(key=lambda backend: backend.approximate or bool(backend._why_only_when_named()))
    return list(dict.fromkeys(backend.name for backend in usable))


def default_backend() -> str:
    """What "auto" means now."""
    return _traced_backend or _default_backend


@contextlib.contextmanager
def use_backend(name: str | None) -> Iterator[None]:
    """Make `backend="auto"` mean `name` inside the block, in every thread. The latest block still open holds."""
    global _traced_backend
    name = "auto" if name is None else name
    if torch.compiler.is_compiling():  # the search for entry points cannot be traced, so a wrong name shows later
        previous, _traced_backend = _traced_backend, name
        try:
            yield
        finally:
            _traced_backend = previous
        return
    if name != "auto":
        backends_named(name)
    block = object()
    _set_block(block, name)
    try:
        yield
    finally:
        _set_block(block, None)


def _set_block(block: object, name: str | None) -> None:
    """Blocks in different threads or tasks may close in any order."""
    global _default_backend
    with _lock:
        if name is None:
            del _open_blocks[block]
        else:
            _open_blocks[block] = name
        _default_backend = next(reversed(_open_blocks.values()), _initial_backend)
