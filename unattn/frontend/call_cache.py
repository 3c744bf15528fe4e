"""Remembers eager calls by their metadata, so that a repeated one skips its checks and its planning."""

import collections
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from unattn import _torch, env
from unattn.arguments.table import SCALARS
from unattn.dispatch import registry
from unattn.dispatch.plan import Plan
from unattn.frontend.call import Call, read_call, result_dtype, run_call
from unattn.frontend.options import read_settings
from unattn.frontend.out import check_out, fill_out
from unattn.frontend.repeat import DirectLaunch, Repeat, Tensors, bind_directly, through_plan
from unattn.frontend.tensors import view_qkv
from unattn.ops.normalise import bounds_of
from unattn.ops.watchers import WATCHERS, tell_watchers
from unattn.problem import Inputs, Problem
from unattn.rounding import length_class

Key = tuple[Any, ...]
_Checks = list[tuple[int, Callable[[Any], bool]]]  # each for the tensor with that index

CAPACITY = 1024
_Q_LENGTHS, _KV_LENGTHS, _PAGE_TABLE = (6, 7), (8, 9), 10
_BOUNDS = [argument.name for argument in SCALARS].index("max_seqlen_Q")


class _Form:
    """All of a valid call's metadata but max_seqlen, and the sizes and strides of query, key and value."""

    def __init__(self, tensors: Tensors, call: Call) -> None:
        self.checks: _Checks = [
            (index, _torch.metadata_check(x, any_sizes=index < 3))
            for index, x in enumerate(tensors)
            if isinstance(x, Tensor)
        ]
        if tensors[-1]:
            checks = list(map(_torch.metadata_check, tensors[-1]))
            self.checks.append((-1, lambda captures: all([each(x) for each, x in zip(checks, captures, strict=True)])))
        self.layout, self.is_paged = call.layout, call.inputs.page_table is not None
        self.reaches = tuple(bound + 1 for bound in (call.options.left, call.options.right) if bound > 0)
        self.result_dtype, self.needs_gradient = result_dtype(call), call.options.backward
        self.options, self.can_resize = call.options, False


_Known = tuple[Repeat, Plan, _Form]
_forms: collections.OrderedDict[Key, _Form] = collections.OrderedDict()
_calls: collections.OrderedDict[Key, _Known] = collections.OrderedDict()
_launches_by_class: collections.OrderedDict[Key, tuple[DirectLaunch, Plan]] = collections.OrderedDict()
# Calls that have repeated, under a key that is quick to make but says less. Their checks see the rest.
_frequent: collections.OrderedDict[Key, tuple[_Checks, _Known]] = collections.OrderedDict()


def forget_calls() -> None:
    for cache in (_forms, _calls, _launches_by_class, _frequent):
        cache.clear()


def run_eagerly(tensors: Tensors, scalars: tuple[Any, ...], window_size: Any, out: Any = None) -> Any:
    """`scalars` are in the order of SCALARS, and hold `window_size` as a tuple."""
    settings, q, known, place = read_settings(), tensors[0], None, None
    try:
        context = (
            *map(type, tensors),
            *map(type, scalars),  # True == 1 == 1.0, though an argument may take only one of them
            window_size and tuple(map(type, window_size)),
            (tensors[6] is not None or tensors[7] is not None or tensors[8] is not None or tensors[9] is not None)
            and (tensors[6] is tensors[8], tensors[7] is tensors[9], env.checks_everything()),
            _torch.is_any_autocast_enabled() and _autocast_state(q),
            torch.is_grad_enabled(), settings, registry.generation(),
        )  # fmt: skip
        quick_key = (context, scalars, q.shape, tensors[1].shape, q.requires_grad)
        if frequent := _frequent.get(quick_key):
            checks, known = frequent
            for index, is_alike in checks:
                if not is_alike(tensors[index]):
                    known = None
                    break
        if known is None:
            known, place = _find_by_form(tensors, quick_key)
    except (AttributeError, RuntimeError, TypeError):  # unhashable or bad input: the full checks deal with both
        return _run_in_full(read_call(tensors, scalars, settings), tensors, out)
    if known:
        repeat, plan, form = known
        if out is not None:
            check_out(out, tensors, form.result_dtype, form.needs_gradient)
        if WATCHERS:
            tell_watchers(plan, form.options)
        if (results := repeat(tensors, out)) is not None:
            return results if out is None else fill_out(out, results)
    call = read_call(tensors, scalars, settings)
    return _run_in_full(call, tensors, out, place and functools.partial(_remember, *place, tensors, call))


def _find_by_form(tensors: Tensors, quick_key: Key) -> tuple[_Known | None, tuple[Key, _Form | None, Key]]:
    """Also returns where to remember the call: its form's key, the form if there is one, and its sizes."""
    (context, scalars, q_shape, k_shape, _), (q, k, v), gpu = quick_key, tensors[:3], _gpu_of(tensors[0])
    # A form's checks see the rest. Of that, this holds what commonly tells a program's calls apart.
    form_key = (
        q.dtype, k.dtype, gpu, q.requires_grad, k.requires_grad,
        *[x.shape if isinstance(x, Tensor) else _describe_values(x, gpu) for x in tensors[3:-1] if x is not None],
        tensors[-1] and tuple([(x.shape, x.requires_grad) for x in tensors[-1]]),
        context, scalars[:_BOUNDS], scalars[_BOUNDS + 2 :],
    )  # fmt: skip
    sizes = (q_shape, q.stride(), k_shape, k.stride(), v.shape, v.stride(), scalars[_BOUNDS : _BOUNDS + 2])
    form = _forms.get(form_key)
    if form is None:
        return None, (form_key, None, sizes)
    for index, is_alike in form.checks:
        if not is_alike(tensors[index]):
            return None, (form_key, None, sizes)
    known = _calls.get((form, sizes))
    if known and quick_key not in _frequent:
        _store(_frequent, quick_key, (_exact_checks(form, tensors), known))
    return known or _resize(form, sizes, tensors), (form_key, form, sizes)


def _exact_checks(form: _Form, tensors: Tensors) -> _Checks:
    checks = [*enumerate(map(_torch.metadata_check, tensors[:3])), *form.checks[3:]]
    values = [(index, x) for index, x in enumerate(tensors[:-1]) if not (x is None or isinstance(x, Tensor))]
    gpu = _gpu_of(tensors[0])
    return checks + [(index, functools.partial(_are_alike, _describe_values(x, gpu), gpu)) for index, x in values]


def _are_alike(described: Key, gpu: int, values: Any) -> bool:
    return _describe_values(values, gpu) == described


def _run_in_full(call: Call, tensors: Tensors, out: Any, remember: Any = None) -> Any:
    if out is not None:
        check_out(out, tensors, result_dtype(call), call.options.backward)
    results = run_call(call, is_eager=True, remember=remember)
    return results if out is None else fill_out(out, results)


def _gpu_of(tensor: Tensor) -> int:
    return tensor.get_device() if tensor.is_cuda else -1


def _describe_values(values: Any, gpu: int) -> Key:
    """For lengths in a list, or a descale that is a number. Their copy on a GPU serves only the stream that made it."""
    stream = gpu >= 0 and (_torch.current_stream(gpu), _torch.is_stream_capturing())
    described = (*values, frozenset(map(type, values))) if isinstance(values, (list, tuple)) else values
    return described, stream


def _autocast_state(query: Tensor) -> tuple[bool, torch.dtype]:
    kind = query.device.type
    return torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)


def _resize(form: _Form, sizes: Key, tensors: Tensors) -> _Known | None:
    """A packed batch or a growing cache has new lengths at every step, but seldom a new class of them."""
    if not form.can_resize:
        return None
    qkv = (
        tensors[:3]
        if form.layout == "bshd"
        else view_qkv(tensors[0], tensors[1], tensors[2], form.layout, form.is_paged)
    )
    known = _launches_by_class.get(_class_of(form, qkv, sizes[-1]))
    direct = known and known[0].resized(*qkv)
    if known is None or direct is None:
        return None
    _store(_calls, (form, sizes), resized := (direct.run, known[1], form))
    return resized


def _class_of(form: _Form, qkv: Tensors, bounds: Key) -> Key:
    """Calls that share it are all valid or all invalid, and differ in no feature and no choice of kernel."""
    (batch, queries, heads, dim), (kv_batch, keys, heads_kv, dim_k) = qkv[0].shape, qkv[1].shape
    v_batch, values, v_heads, dim_v = qkv[2].shape
    lengths = (queries, keys, int(bounds[0] or 0), int(bounds[1] or 0))
    # A window that hides nothing is dropped.
    is_beyond_reach = form.reaches and tuple([length > reach for reach in form.reaches for length in lengths])
    return (
        form, batch, heads, dim, kv_batch, heads_kv, dim_k, v_batch, v_heads, dim_v, queries == keys, keys == values,
        form.is_paged and keys, is_beyond_reach, *map(length_class, lengths),
    )  # fmt: skip


def _remember(
    form_key: Key,
    form: _Form | None,
    sizes: Key,
    tensors: Tensors,
    call: Call,
    plan: Plan,
    inputs: Inputs,
    results: Any,
) -> None:
    problem = plan.forward_chain.problem
    if plan.is_provisional or _reads_lengths(call, problem):
        return
    if form is None:
        form = _Form(tensors, call)
        _store(_forms, form_key, form)
    direct = bind_directly(tensors, call, plan, inputs, results)
    _store(_calls, (form, sizes), (direct.run if direct else through_plan(tensors, call, plan, inputs), plan, form))
    # Masks, key indices and a list of lengths are checked against the exact sizes.
    if (
        direct
        and plan.holds_for_kind
        and problem.mask is None
        and problem.key_indices is None
        and not call.options.tape
        and list not in map(type, call.inputs)
    ):
        form.can_resize = True
        _store(_launches_by_class, _class_of(form, inputs[:3], sizes[-1]), (direct, plan))


def _store(cache: collections.OrderedDict[Key, Any], key: Key, entry: Any) -> None:
    cache[key] = entry
    if len(cache) > CAPACITY:
        cache.popitem(last=False)


def _reads_lengths(call: Call, problem: Problem) -> bool:
    """Whether the call is validated and planned by what a tensor holds."""
    if problem.q.form == problem.kv.form == "dense":
        return False
    for indices, bound in zip((_Q_LENGTHS, (*_KV_LENGTHS, _PAGE_TABLE)), bounds_of(call.options), strict=True):
        for index in indices:
            if isinstance(tensor := call.inputs[index], Tensor) and (bound is None or tensor.is_cpu):
                return True
    return env.checks_everything()
