"""run a script or module unchanged under unattn.patch(), and report what ran where"""

import argparse
import atexit
import builtins
import importlib.machinery
import multiprocessing
import multiprocessing.spawn
import os
import pkgutil
import runpy
import sys
import types
from typing import Any

from unattn.cli.options import UsageError
from unattn.compat.patching.patch import patch


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "unattn run [-h] (SCRIPT | -m MODULE) [ARGUMENT ...]"
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module, as python -m does")
    parser.add_argument("program", nargs=argparse.REMAINDER, help="the script or module, then its own arguments")


def run(arguments: argparse.Namespace) -> bool:
    program = arguments.program[1:] if arguments.program[:1] == ["--"] else arguments.program
    if not program:
        raise UsageError("name a script, or a module after -m")
    if not (arguments.is_module or os.path.exists(program[0])):
        raise UsageError(f"cannot open {program[0]!r}: no such file")
    _patch_until_exit()
    try:
        _run_as_main(program, arguments.is_module)
    except SystemExit:
        raise
    except BaseException:
        _hide_our_frames()
        raise  # so that Python chooses the exit status, which for Ctrl-C is a signal
    return True


def _run_as_main(program: list[str], is_module: bool) -> None:
    """runpy's public functions would change argv[0] or `__file__`, and drop `__main__` while threads still run."""
    main: Any = types.ModuleType("__main__")
    main.__builtins__, path = builtins, os.path.join(os.getcwd(), program[0])
    is_archive = not is_module and pkgutil.get_importer(path) is not None  # a folder or a zip file
    sys.argv[:], sys.modules["__main__"] = program, main
    if not getattr(sys.flags, "safe_path", False):
        del sys.path[0]
        sys.path.insert(
            0, os.getcwd() if is_module else path if is_archive else os.path.dirname(os.path.realpath(path))
        )
    if is_module or is_archive:
        runpy._run_module_as_main(program[0] if is_module else "__main__", is_module)  # type: ignore[attr-defined]
        return
    main.__file__, main.__loader__ = path, importlib.machinery.SourceFileLoader("__main__", path)
    exec(compile(main.__loader__.get_data(path), path, "exec", dont_inherit=True), vars(main))


def _hide_our_frames() -> None:
    from unattn.compat.patching import replacements

    show = sys.excepthook

    def show_the_rest(kind: Any, error: BaseException, frames: Any) -> None:
        entries, rest = [], None
        while frames is not None:
            entries.append(frames)
            frames = frames.tb_next
        for entry in reversed(entries):
            if entry.tb_frame.f_code is _run_as_main.__code__:
                break
            if entry.tb_frame.f_globals is not vars(replacements):
                rest = types.TracebackType(rest, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
        show(kind, error.with_traceback(rest), rest)

    sys.excepthook = show_the_rest


def _patch_until_exit(is_child: bool = False) -> None:
    from unattn.compat.patching.report import describe_calls

    tally, process, prepare = patch()._tally, os.getpid(), multiprocessing.spawn.get_preparation_data

    @atexit.register
    def report() -> None:
        if os.getpid() == process and (tally.by_kind or not is_child) and sys.__stderr__ and not sys.__stderr__.closed:
            sys.__stderr__.write(describe_calls(tally, multiprocessing.current_process().name if is_child else ""))

    # A spawned process unpickles this before it imports the script again, which may import flash_attn.
    multiprocessing.spawn.get_preparation_data = lambda name: prepare(name) | {"unattn": _PatchWhenUnpickled()}


class _PatchWhenUnpickled:
    def __reduce__(self) -> tuple[Any, ...]:
        return _patch_until_exit, (True,)
