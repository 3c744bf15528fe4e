"""The op that finds each query's largest score. It is one so that a compiled graph holds no loop over tiles."""

from typing import Any

from torch import Tensor

from unattn.arguments.table import Options
from unattn.backends.math import Math
from unattn.ops.library import define, fake_forward, read_arguments
from unattn.ops.schema import CALL_SCHEMA, call_op
from unattn.problem import Inputs


def run_op(inputs: Inputs, options: Options) -> Tensor:
    """With the shape and dtype of Outputs.lse."""
    return call_op("max_scores", (), inputs, options)


def _max_scores(*call: Any) -> Tensor:
    problem, inputs, _ = read_arguments(call)
    return Math().max_scores(problem, inputs)


define("max_scores", f"({CALL_SCHEMA}) -> Tensor", _max_scores, lambda *call: fake_forward(*call)[1])
