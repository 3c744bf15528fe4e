"""Which backends exist, which are usable on a device, and what "auto" means."""

import contextlib
import functools
import importlib.metadata
import os
import warnings
from collections.abc import Iterator

import torch

from unattn.backends import BUILT_IN, Backend
from unattn.device import Device, DeviceLike, describe_device
from unattn.dispatch.order import in_order
from unattn.problem import FEATURES

_third_party: list[Backend] = []
_generation = 0
# A module global, because torch.compile guards on those and cannot trace a ContextVar.
default_backend = os.environ.get("UNATTN_BACKEND") or "auto"


def register_backend(backend: Backend) -> None:
    """Add a third party's backend. Unless it is approximate, `auto` tries it before the built-in ones."""
    if not isinstance(backend, Backend):
        raise TypeError(f"backend must be an instance of a subclass of unattn.Backend, got {backend!r}")
    name = getattr(backend, "name", None)
    taken = ["auto", *dict.fromkeys(known.name for known in (*_third_party, *BUILT_IN))]
    if not isinstance(name, str) or not name or name in taken:
        raise ValueError(f"backend.name must be a non-empty string other than {taken}, got {name!r}")
    if unknown := sorted({*backend.features, *backend.forward_only_features} - set(FEATURES)):
        raise ValueError(f"backend.features must be among {list(FEATURES)}, got {unknown}")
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
    source = "UNATTN_BACKEND" if name == os.environ.get("UNATTN_BACKEND") else "backend"
    raise ValueError(f"{source} must be one of {names}, got {name!r}")


@functools.cache
def why_unusable(backend: Backend, device: Device) -> str | None:
    """Why `backend` can run nothing on `device`, and how to install it; or None."""
    if unfit := _why_unfit(backend, device):
        return unfit
    try:
        reason = backend.probe(device)
    except (Exception, SystemExit) as error:  # a broken install can raise anything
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


def label_of(backend: Backend) -> str:
    return f"{backend.name} ({backend.kernel})" if backend.kernel else backend.name


def supported_backends(device: DeviceLike = None) -> list[str]:
    """The names of the backends usable on `device` (default: the current GPU, else the CPU), best first."""
    described = describe_device(device)
    usable = [backend for backend in in_order(all_backends(), described) if not why_unusable(backend, described)]
    return list(dict.fromkeys(backend.name for backend in sorted(usable, key=lambda backend: backend.approximate)))


@contextlib.contextmanager
def use_backend(name: str | None) -> Iterator[None]:
    """Make `backend="auto"` mean `name` inside the block, in every thread of the process."""
    global default_backend
    # The search for entry points cannot be traced, so there a wrong name shows when the call runs.
    if name is not None and name != "auto" and not torch.compiler.is_compiling():
        backends_named(name)
    previous, default_backend = default_backend, name or "auto"
    try:
        yield
    finally:
        default_backend = previous
