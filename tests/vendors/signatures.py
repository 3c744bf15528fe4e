"""The parameters of the real packages' functions, to which the doubles bind every call.

To add a release, unpack it and run `python -m tests.vendors.signatures LABEL FILE`, where FILE holds its functions.
"""

import argparse
import ast
import functools
import inspect
import json
import pathlib
import re
import types

RECORD = pathlib.Path(__file__).with_name("signatures.json")
_WANTED = re.compile(r"_flash_attn_(varlen_)?(forward|backward|fwd|bwd)|flash_attn_with_kvcache")


def bound_to(label, name, implementation):
    """A function with the recorded signature, which hands `implementation` its arguments as attributes."""
    signature = _signature(label, name)

    def function(*args, **kwargs):
        call = signature.bind(*args, **kwargs)
        call.apply_defaults()
        return implementation(types.SimpleNamespace(**call.arguments))

    function.__name__, function.__signature__ = name, signature
    return function


@functools.cache
def _signature(label, name):
    return inspect.signature(eval(f"lambda {json.loads(RECORD.read_text())[label][name]}: None"))


def _read(path):
    functions = [node for node in ast.parse(path.read_text()).body if isinstance(node, ast.FunctionDef)]
    for argument in (node for function in functions for node in ast.walk(function) if isinstance(node, ast.arg)):
        argument.annotation = None
    return {function.name: ast.unparse(function.args) for function in functions if _WANTED.fullmatch(function.name)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("label")
    parser.add_argument("file", type=pathlib.Path)
    arguments = parser.parse_args()
    record = json.loads(RECORD.read_text()) | {arguments.label: _read(arguments.file)}
    RECORD.write_text(json.dumps(record, indent=1, sort_keys=True) + "\n")
