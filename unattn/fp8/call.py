"""Checks, runs and explains a call with `fp8=`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from unattn.arguments.table import Options
from unattn.dispatch.explanation import Explanation, explain_problem
from unattn.dispatch.selection import Request
from unattn.fp8 import library
from unattn.fp8.module import Fp8
from unattn.fp8.quantise import E4M3, descale_of, exponent_for, largest, quantise, token_amax
from unattn.fp8.step import run_directly
from unattn.problem import FLOAT8, Inputs, Problem


def check_fp8(fp8: Any, inputs: Inputs, backward: bool) -> None:
    if not isinstance(fp8, Fp8):
        raise TypeError(f"fp8 must be an unattn.Fp8 or None, got {fp8!r}")
    query, is_stored = inputs.query, inputs.key.dtype in FLOAT8
    if query.dtype not in (torch.float16, torch.bfloat16, *FLOAT8):
        raise TypeError(f"fp8 quantises float16 or bfloat16 inputs, got {query.dtype}; cast them, or use autocast")
    if inputs.page_table is not None and not is_stored:
        raise ValueError(
            f"fp8 with page_table needs a cache that is stored in float8, got {inputs.key.dtype}: "
            "every call would quantise all the pages"
        )
    if is_stored and fp8._scaling == "mxfp8":
        raise ValueError(f"fp8 with scaling='mxfp8' needs 16-bit keys and values to scale, got {inputs.key.dtype}")
    if inputs.q_descale is not None and query.dtype not in FLOAT8:
        raise ValueError(f"descale[0] must be None, because fp8 chooses it for a query of {query.dtype}")
    if fp8._rounds_output and backward:
        raise ValueError(
            "fp8 with output=True is for inference, but an input requires a gradient, which autograd would round to "
            "float8 without a scale; call attention under torch.no_grad(), or detach the inputs"
        )


def run_in_fp8(fp8: Fp8, inputs: Inputs, options: Options, is_direct: bool) -> tuple[Any, ...]:
    """The fields of Outputs, with the scales that `fp8` chooses."""
    fp8._move_state(inputs.query.device, can_move=is_direct)
    run = run_directly if is_direct else library.run_ops
    return run(fp8._recipe(), inputs, options, fp8._choose_descales, fp8._gradient_history())


def quantise_output(out: Tensor, agree: Callable[[Tensor], Tensor] | None = None) -> tuple[Tensor, Tensor]:
    amax = largest(token_amax(out))[None]
    descale = descale_of(exponent_for(amax if agree is None else agree(amax), E4M3))[0]
    return quantise(out, descale, E4M3), descale


def explain_fp8(fp8: Fp8, problem: Problem, request: Request) -> Explanation:
    notes = []
    if problem.dtype not in FLOAT8:
        rounded = "the query" if problem.key_dtype in FLOAT8 else "query, key and value"
        notes.append(f"rounds {rounded} to e4m3, with {fp8._scaling} scaling")
    if fp8._rounds_gradient and problem.backward:
        notes.append("rounds the output's gradient to e5m2")
    if fp8._rounds_output:
        notes.append("rounds the output to e4m3")
    return explain_problem(problem, request, fp8._recipe().stored_problem(problem), notes)
