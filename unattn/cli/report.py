"""The file that `--report` writes, for a bug report.

It takes only versions, names of our own and numbers. A message could hold a path or a host's name, so none goes in.
"""

import argparse
import json
import platform
from pathlib import Path
from typing import Any

import torch

from unattn.cli.info import toolkit
from unattn.cli.options import UsageError
from unattn.device import Device
from unattn.dispatch import registry
from unattn.version import __version__

_KIND = "unattn report"


def add_report_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--report", type=Path, metavar="FILE", help="also write a summary, with no paths or host names")


class Report:
    """`check` and `bench` each fill a section, and keep the other's if it is from the same machine."""

    def __init__(self, path: Path, device: Device) -> None:
        try:
            with path.open("a+", encoding="utf-8") as file:
                file.seek(0)
                saved = json.loads(file.read() or "null")
        except OSError as error:
            raise UsageError(f"--report must name a file that can be written: {error}") from error
        except ValueError:
            saved = {}
        if saved is not None and not (isinstance(saved, dict) and saved.get("kind") == _KIND):
            raise UsageError(f"--report would overwrite {path}, which is not a report")
        machine = _describe_machine(device)
        self._path = path
        self._contents = saved if saved and saved.get("machine") == machine else {"kind": _KIND, "machine": machine}

    def write(self, section: str, lines: list[str]) -> None:
        self._contents[section] = lines
        self._path.write_text(json.dumps(self._contents, indent=1) + "\n", encoding="utf-8")


def _describe_machine(device: Device) -> dict[str, Any]:
    usable = (backend for backend in registry.all_backends() if not registry.why_unusable(backend, device))
    return {
        "device": str(device),
        "multiprocessors": device.multiprocessors,
        "system": f"{platform.system()} {platform.machine()}",
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "toolkit": toolkit(),
        "unattn": __version__,
        "backends": {registry.label_of(backend): registry.version_of(backend) for backend in usable},
    }
