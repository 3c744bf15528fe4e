"""Checks that an optional library is installed and new enough."""

import importlib

from packaging.version import Version


def require(library: str, oldest: str) -> None:
    install = f"install it with `pip install 'unattn[{library}]'`"
    try:
        version = importlib.import_module(library).__version__
    except ImportError as error:
        raise ImportError(f"unattn.integrations.{library} needs {library}; {install}") from error
    if Version(version).release < Version(oldest).release:
        raise ImportError(f"unattn needs {library} {oldest} or newer, found {version}; {install}")
