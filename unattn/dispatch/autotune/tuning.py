"""`tune`, and the tuning file that is in force."""

import contextlib
import os
import threading
import warnings
from collections.abc import Callable, Iterator

from unattn import env
from unattn.device import Device
from unattn.dispatch import registry
from unattn.dispatch.autotune.file import Timings, TuningFile, default_path, file_at, resolve
from unattn.problem import Problem

_chosen_file: TuningFile | None = None
_open_blocks: list[TuningFile] = []
_lock = threading.Lock()


@contextlib.contextmanager
def tune(file: str | os.PathLike[str] | None = None) -> Iterator[None]:
    """Inside the block, time the backends on each new kind of `auto` call, and save the results in `file`.

    `auto` follows that file from then on. The default, which later processes follow too, is `UNATTN_TUNING_FILE`, or
    else tuning.json in the cache directory. The block holds for every thread of the process.
    """
    global _chosen_file
    if file is not None and not isinstance(file, str | os.PathLike):
        raise TypeError(f"file must be a path or None, got {file!r}")
    path = default_path() if file is None else resolve(file)
    if path.is_dir():
        raise ValueError(f"file must name a JSON file, got the directory {path}")
    with _lock:
        _chosen_file = own = file_at(path)
        own.forget()  # it may have been edited or deleted
        _open_blocks.append(own)
        registry.forget_choices()
    try:
        yield
    finally:
        with _lock:
            _open_blocks.remove(own)
            if _open_blocks and _open_blocks[-1] is not _chosen_file:
                _chosen_file = _open_blocks[-1]
                registry.forget_choices()


def current_file() -> TuningFile:
    global _chosen_file
    if _chosen_file is None:
        _chosen_file = file_at(path := default_path())
        if env.tuning_file() and not os.path.exists(path):
            warnings.warn(f"UNATTN_TUNING_FILE is {path}, which does not exist, so nothing is tuned.", stacklevel=2)
    return _chosen_file


def timings_for(problem: Problem, device: Device) -> Timings | None:
    return current_file().find(problem, device) if _can_be_tuned(problem) else None


def is_due(problem: Problem, device: Device, is_outdated: Callable[[Timings], object]) -> bool:
    """Whether this call is to be timed. The file is read again, since another rank may have done it."""
    if not (_open_blocks and _can_be_tuned(problem)):
        return False
    timings = current_file().find(problem, device, reread=True)
    return not timings or bool(is_outdated(timings))


def _can_be_tuned(problem: Problem) -> bool:
    # With dropout, a new choice between a call's two passes would give its backward another mask. The time of a
    # call with functions depends on what they hide, which its kind does not say.
    is_excluded = problem.is_empty or problem.dropout_p or problem.mods or problem.batch_invariant
    return problem.device.type in ("cpu", "cuda") and not is_excluded
