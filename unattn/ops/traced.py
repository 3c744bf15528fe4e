"""The path of a call that cannot go straight to a plan. Importing this completes the ops."""

from typing import Any

from unattn.arguments.table import Options
from unattn.ops import derivatives, vmap  # noqa: F401 (they register kernels)
from unattn.ops.schema import call_op
from unattn.problem import Inputs


def run_op(inputs: Inputs, options: Options) -> tuple[Any, ...]:
    """The fields of Outputs."""
    return call_op("attention", (), inputs, options)
