"""The `unattn` command. Each subcommand is a module with `add_arguments` and `run`, and its docstring is its help."""

import argparse
from collections.abc import Sequence

from unattn.cli import bench, check, conformance, info, run, tune
from unattn.cli.options import UsageError
from unattn.errors import is_out_of_memory

_COMMANDS = {"run": run, "info": info, "check": check, "bench": bench, "tune": tune, "conformance": conformance}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("unattn", description="One attention call for PyTorch.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        if module not in (run, conformance):
            command.add_argument("--device", help="such as cpu or cuda:1 (default: the current GPU, else the CPU)")
        module.add_arguments(command)
    arguments = parser.parse_args(argv)
    try:
        has_succeeded = _COMMANDS[arguments.command].run(arguments)
    except UsageError as error:
        commands.choices[arguments.command].error(str(error))
    except (RuntimeError, TypeError, MemoryError) as error:
        is_too_large = isinstance(error, MemoryError) or is_out_of_memory(error) or "overflow" in str(error).lower()
        if arguments.command == "run" or not is_too_large:  # a script's errors are its own
            raise
        cause = str(error).partition("\n")[0]
        commands.choices[arguments.command].error(f"the shape is too large for this device's memory: {cause}")
    if not has_succeeded:
        raise SystemExit(1)
