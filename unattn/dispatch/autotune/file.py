"""Tuning results, in memory and on disk. docs/tuning.md has the format, which every later release must read."""

import functools
import importlib.metadata
import json
import os
import shutil
import threading
import uuid
import warnings
from pathlib import Path
from typing import Any

from filelock import FileLock

from unattn import env
from unattn.device import Device
from unattn.dispatch.registry import all_backends, label_of
from unattn.problem import UNBOUNDED, Problem, Side
from unattn.rounding import next_power_of_two

FORMAT = 1
_LIBRARIES = (
    "torch", "triton", "flash-attn", "flash-attn-3", "flash-attn-4", "natten", "nvidia-cudnn-frontend", "amd-aiter",
)  # fmt: skip
DISCARDED = 1e99  # the time of a kernel of ours that was tried, and failed or was wrong
_LOCK_SECONDS = 30

Timings = dict[str, dict[str, float]]  # "forward" or "backward" -> kernel -> microseconds


class TuningFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.fault: str | None = None  # why results cannot be saved in it
        self._found: dict[str, dict[str, Timings]] = {}  # by device, then by kind of call
        self._has_warned = False
        self._lock = threading.RLock()

    def forget(self) -> None:
        with self._lock:
            self._found, self.fault = {}, None

    def find(self, problem: Problem, device: Device, reread: bool = False) -> Timings | None:
        with self._lock:
            if reread or str(device) not in self._found:
                self._adopt(self._read(), device)
            known = self._found[str(device)]
            return known.get(kind_of(problem)) if known else None

    def add(self, problem: Problem, device: Device, timings: Timings) -> None:
        """If another process has timed the same kernels meanwhile, its result stands, so that ranks agree."""
        with self._lock:
            self._found.setdefault(str(device), {})[kind_of(problem)] = timings
            if not all(timings.values()):  # with every kernel discarded, the fault is likelier in the call's mask
                return
            try:
                target = _writable_target(self.path)
                with FileLock(f"{target}.lock", timeout=_LOCK_SECONDS):
                    if (document := self._read()) is not None:
                        calls = _section(document, device, create=True)
                        saved = calls.get(kind_of(problem), {})
                        if any(times.keys() - saved.get(name, {}).keys() for name, times in timings.items()):
                            calls[kind_of(problem)] = timings
                        _replace(target, document)
                        self._adopt(document, device)
            except OSError as error:
                self.fault = f"cannot be written ({error})"
                self._warn(f"{self.fault}, so new results last only as long as this process")

    def warn_of_outdated(self, problem: Problem, kernels: list[str]) -> None:
        self._warn(
            f"has no time for {' or '.join(kernels)}, which now takes {kind_of(problem)}, so the rules choose for "
            "such calls; tuning again renews it"
        )

    def _read(self) -> dict[str, Any] | None:
        """None if it must be left alone."""
        try:
            # A cache directory that cannot be entered must not warn someone who has never tuned.
            return _parse(self.path.read_bytes() if os.path.exists(self.path) else b"")
        except (OSError, ValueError) as error:
            self.fault = f"cannot be read ({error})"
            self._warn(f"{self.fault}, so it is neither used nor changed")
            return None

    def _adopt(self, document: dict[str, Any] | None, device: Device) -> None:
        saved = _section(document, device) if document else {}
        self._found.setdefault(str(device), {}).update(saved)
        if unknown := _unknown_names(saved):
            self._warn(unknown)
        others = [each["versions"] for each in (document or {}).get("machines", ()) if each["device"] == str(device)]
        if others and not saved and _versions() not in others:
            then, now = others[-1], _versions()
            changes = [
                f"{x} {then.get(x, 'absent')}, now {now.get(x, 'absent')}"
                for x in then | now
                if then.get(x) != now.get(x)
            ]
            self._warn(f"is stale for {device} ({'; '.join(changes)}), so it is not used; tuning again adds to it")

    def _warn(self, message: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(f"unattn's tuning file {self.path} {message}.", stacklevel=2)


@functools.cache
def file_at(path: Path) -> TuningFile:
    return TuningFile(path)


def default_path() -> Path:
    return resolve(env.tuning_file() or env.cache_directory() / "tuning.json")


def resolve(file: str | os.PathLike[str]) -> Path:
    return Path(os.path.abspath(os.path.expanduser(file)))


def kind_of(problem: Problem) -> str:
    """The calls that share a result. It is stored in users' files, so it must never change for a call that has one."""
    dtypes = dict.fromkeys(
        str(x).removeprefix("torch.") for x in (problem.dtype, problem.key_dtype, problem.value_dtype)
    )
    parts = [
        "/".join(dtypes),
        f"{next_power_of_two(problem.sequences)} x {_describe(problem.q)} over {_describe(problem.kv)}",
        f"{problem.heads}/{problem.heads_kv} heads of {problem.dim}/{problem.dim_v}",
        *sorted(problem.features - {"padded", "packed", "gapped", "paged", "gqa", "dim_v", "fp8"}),
    ]
    if "window" in problem.features:
        reaches = (x if x in (UNBOUNDED, 0) else next_power_of_two(x) for x in (problem.left, problem.right))
        parts.append("reach {}/{}".format(*reaches))
    if problem.mask:
        axes = "".join(axis for axis, size in zip("bhqk", problem.mask.shape, strict=True) if size > 1)
        parts.append(f"{str(problem.mask.dtype).removeprefix('torch.')} along {axes or 'nothing'}")
    if problem.key_indices:
        parts.append(f"{problem.key_indices.heads} lists of {next_power_of_two(problem.key_indices.size)}")
    parts += ["axis {} window {} stride {} dilation {} causal {}".format(*axis) for axis in problem.neighborhood]
    return ", ".join([*parts, "training" if problem.backward else "inference"])


def _describe(side: Side) -> str:
    extent = {
        "paged": f" by {side.tokens}",
        **dict.fromkeys(("packed", "gapped"), f" in {next_power_of_two(side.tokens)}"),
    }
    return f"{next_power_of_two(side.longest)} {side.form}{extent.get(side.form, '')}"


def _writable_target(path: Path) -> Path:
    target = path.resolve()  # links to a shared file must stay links, and share its lock
    if target.exists() and not (target.is_file() and target.stat().st_mode & 0o222):
        raise PermissionError("it is read-only, or no ordinary file")
    target.parent.mkdir(parents=True, exist_ok=True)
    return target


def _replace(target: Path, document: dict[str, Any]) -> None:
    draft = target.with_name(f".{target.name}.{uuid.uuid4().hex}")
    try:
        with draft.open("w", encoding="utf-8") as file:
            json.dump(document, file, indent=1)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def _parse(data: bytes) -> dict[str, Any]:
    document = json.loads(data) if data.strip() else {"format": FORMAT, "machines": []}
    match document:
        case {"format": int(version)} if version > FORMAT:
            raise ValueError(f"its format, {version}, is from a newer unattn; this one reads up to {FORMAT}")
        case {"format": 1, "machines": list(machines)} if all(map(_is_section, machines)):
            return document
    raise ValueError("it is JSON, but not a tuning file")


def _is_section(section: Any) -> bool:
    match section:
        case {"device": str(), "versions": dict(), "calls": dict(calls)}:
            return all(_holds_numbers(timings, depth=2) for timings in calls.values())
    return False


def _holds_numbers(value: Any, depth: int) -> bool:
    if depth == 0:
        return isinstance(value, int | float)
    return isinstance(value, dict) and all(_holds_numbers(each, depth - 1) for each in value.values())


def _unknown_names(calls: dict[str, Timings]) -> str | None:
    """As a file that was edited by hand may have."""
    kernels = [label_of(backend) for backend in all_backends()]
    named_passes = {name for timings in calls.values() for name in timings}
    named_kernels = {name for timings in calls.values() for times in timings.values() for name in times}
    if unknown := sorted(named_passes - {"forward", "backward"}):
        return f"names the passes {unknown}, which are ignored: they must be 'forward' or 'backward'"
    if unknown := sorted(named_kernels - set(kernels)):
        return f"names the kernels {unknown}, which are ignored: they must be among {kernels}"
    return None


def _section(document: dict[str, Any], device: Device, create: bool = False) -> dict[str, Timings]:
    """The calls that were timed on this device with these libraries."""
    for section in document["machines"]:
        if section["device"] == str(device) and section["versions"] == _versions():
            return section["calls"]
    if create:
        document["machines"].append({"device": str(device), "versions": _versions(), "calls": {}})
        return document["machines"][-1]["calls"]
    return {}


@functools.cache
def _versions() -> dict[str, str]:
    """From the packages' metadata, so that none is imported."""
    found = {name: next(iter(importlib.metadata.distributions(name=name)), None) for name in _LIBRARIES}
    return {name: distribution.version for name, distribution in found.items() if distribution}
