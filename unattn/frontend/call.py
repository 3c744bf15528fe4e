"""The path of a call that is not in the call cache: read it, validate it, run it, and assemble its results."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from unattn.arguments.table import ARGUMENTS, SCALARS, Options
from unattn.dispatch.plan import Plan, plan_for
from unattn.fp8.call import check_fp8, quantise_output, run_in_fp8
from unattn.frontend.functions import read_functions
from unattn.frontend.options import Settings, read_options, read_settings, refuse_invariance
from unattn.frontend.tensors import read_inputs, split_descale
from unattn.layouts import from_bshd, lse_from_bhs
from unattn.mods.trace import trace
from unattn.ops.autograd import run_passes
from unattn.ops.flops import tell_flop_counters
from unattn.ops.library import OpPasses, are_plain
from unattn.ops.normalise import normalise
from unattn.ops.traced import run_op
from unattn.ops.validate import validate, with_gradient_needs
from unattn.ops.watchers import tell_watchers
from unattn.problem import Inputs, out_dtype

_ARGUMENT_OF = {field.name: each.name for each in ARGUMENTS for field in each.fields if not each.read}


class Call(NamedTuple):
    inputs: Inputs  # viewed as [batch, tokens, heads, dim], but otherwise as the caller gave them
    options: Options
    layout: str


def read_call(tensors: Sequence[Any], scalars: Sequence[Any], settings: Settings, fp8: Any = None) -> Call:
    """`tensors` are in the order of Inputs, and `scalars` in that of SCALARS."""
    options, layout = read_options(scalars, settings)
    inputs = read_inputs(tensors, layout)
    q_offsets, q_lens, kv_offsets, kv_lens = inputs[6:10]
    if q_lens is kv_lens and (q_lens is not None or (q_offsets is not None and q_offsets is kv_offsets)):
        options = options._replace(alignment="equal")
    validate(inputs, options, layout)
    options = with_gradient_needs(inputs, options)
    if fp8 is not None:
        check_fp8(fp8, inputs, options.backward)
        refuse_invariance(options.batch_invariant, "fp8=, whose scales follow the other tokens")
    return Call(inputs, options, layout)


def read_named_call(arguments: Mapping[str, Any]) -> Call:
    """From every argument of `attention`, by name."""
    descales = [None] * 3 if arguments["descale"] is None else split_descale(arguments["descale"])
    given = {field: arguments[name] for field, name in _ARGUMENT_OF.items()}
    given |= {"q_descale": descales[0], "k_descale": descales[1], "v_descale": descales[2], "seed": None}
    own = [arguments[name] for name in ("score_mod", "mask_mod", "block_mask", "block_size")]
    tape: Any = ""
    given["captures"] = None
    functions, block_shape = read_functions(arguments["query"], *own)
    if functions.score_mod is not None or functions.mask_mod is not None:
        is_left_to_op = torch.compiler.is_dynamo_compiling()
        tape, given["captures"] = (functions, None) if is_left_to_op else trace(arguments["query"], functions)
    arguments = {**arguments, "score_mod": tape, "block_size": block_shape}
    tensors, scalars = [given[field] for field in Inputs._fields], [arguments[each.name] for each in SCALARS]
    return read_call(tensors, scalars, read_settings(), arguments["fp8"])


def run_call(
    call: Call, is_eager: bool, fp8: Any = None, remember: Callable[[Plan, Inputs, Any], None] | None = None
) -> Any:
    """What `attention` returns. A call that can go past the op does, and gives `remember` what it used and gave."""
    inputs, options, layout = call
    inputs, is_direct = with_seed(inputs, options), is_eager and are_plain(inputs)
    if not is_direct:
        # The op looks for itself, each time it runs. Dynamo 2.11 would lose the result of _replace at a graph break.
        options = Options(**{**options._asdict(), "backward": False, "mask_grad": False, "capture_grads": 0})
        if not torch.compiler.is_dynamo_compiling():
            tell_flop_counters()  # inference mode skips the autograd kernels, which tell them too
    if fp8 is not None:
        outputs = run_in_fp8(fp8, inputs, options, is_direct)
        if fp8._rounds_output:
            out, descale = quantise_output(outputs[0])
            results = assemble((out, *outputs[1:]), options, layout)
            return (*results, descale) if isinstance(results, tuple) else (results, descale)
    elif is_direct:
        problem, inputs = normalise(inputs, options)
        plan = plan_for(problem, options.backend, options.switched_off)
        tell_watchers(plan, options)
        as_ops = functools.partial(OpPasses.like, plan, options)
        results = assemble(run_passes(plan, inputs, options.backward, None, as_ops), options, layout)
        if remember is not None:
            remember(plan, inputs, results)
        return results
    else:
        outputs = run_op(inputs, options)
    return assemble(outputs, options, layout)


def result_dtype(call: Call, fp8: Any = None) -> torch.dtype:
    return torch.float8_e4m3fn if fp8 is not None and fp8._rounds_output else out_dtype(call.inputs.query.dtype)


def with_seed(inputs: Inputs, options: Options) -> Inputs:
    """It is drawn outside the op, so that compilation keeps two calls apart and checkpointing replays the draw."""
    if not options.dropout_p:
        return inputs
    return inputs._replace(seed=torch.randint(2**62, (1,), dtype=torch.int64, device=inputs.query.device))


def assemble(outputs: Sequence[Any], options: Options, layout: str) -> Tensor | tuple[Tensor, ...]:
    """The fields of Outputs -> what the caller asked for, in the caller's layout."""
    out = from_bshd(outputs[0], layout)
    if not (options.return_lse or options.return_max_logit):
        return out
    results = (out, lse_from_bhs(outputs[1], layout)) if options.return_lse else (out,)
    return (*results, outputs[2]) if options.return_max_logit else results
