"""The path of a call that cannot go straight to a plan. Importing this completes the ops."""

from typing import Any

from unattn.arguments.table import Options
from unattn.ops import derivatives, vmap  # noqa: F401 (they register kernels)
from unattn.ops.onnx import decompose, is_exporting_to_onnx
from unattn.ops.schema import call_op
from unattn.ops.sharded import has_dtensors, run_sharded
from unattn.problem import Inputs


def run_op(inputs: Inputs, options: Options) -> tuple[Any, ...]:
    """The fields of Outputs."""
    if has_dtensors(inputs):
        return run_sharded(inputs, options)
    if is_exporting_to_onnx():
        return decompose(inputs, options)
    return call_op("attention", (), inputs, options)
