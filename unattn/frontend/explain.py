"""`explain`."""

import inspect
from typing import Any

from unattn.dispatch.explanation import Explanation, explain_problem, with_masks
from unattn.dispatch.selection import Request
from unattn.fp8.call import explain_fp8
from unattn.frontend.attention import attention
from unattn.frontend.call import read_named_call, result_dtype
from unattn.frontend.neighborhood import neighborhood_attention, read_neighborhood_call
from unattn.frontend.out import check_out
from unattn.ops.normalise import describe


def explain(*args: Any, **kwargs: Any) -> Explanation:
    """Say which backends `attention` would use for these arguments, and why not the others. Does not run it.

    To explain a call of `neighborhood_attention`, give that function first, and then its arguments.

    The result also has `skipped_share`, of the tiles in which no key is visible, and `mask(sequence, head)`, a picture.
    """
    is_on_grid = bool(args) and args[0] is neighborhood_attention
    bound = inspect.signature(neighborhood_attention if is_on_grid else attention).bind(*args[is_on_grid:], **kwargs)
    bound.apply_defaults()
    given = bound.arguments
    inputs, options, _ = call = read_neighborhood_call(**given) if is_on_grid else read_named_call(given)
    problem, fp8 = describe(inputs, options), given.get("fp8")
    if given.get("out") is not None:
        tensors = (given["query"], given["key"], given["value"], *inputs[3:])
        check_out(given["out"], tensors, result_dtype(call, fp8), options.backward)
    request = Request(options.backend, options.switched_off)
    choice = explain_problem(problem, request) if fp8 is None else explain_fp8(fp8, problem, request)
    return with_masks(choice, problem, inputs, options)
