"""Runs a Case on a backend and holds every result against the oracle."""

import contextlib
import math
import re

import pytest
import torch
import torch.nn.functional as F

import unattn
from tests.harness import targets
from tests.harness.call import Call, inside, to_bshd
from tests.harness.reference import reference
from unattn.dispatch.registry import relevant_kernels
from unattn.dispatch.selection import Request, select

# Added to twice the plain formula's error, as a share of the largest right value: one step of a 16-bit dtype.
EPSILON = {torch.bfloat16: 2**-7, torch.float16: 2**-10, torch.float32: 2e-5, torch.float64: 1e-11}


def check(case, backend, device):
    """Raises a one-line AssertionError if `backend` is wrong on `case`, or UnsupportedError if it refuses."""
    __tracebackhide__ = True
    kernels = [] if backend == "auto" else relevant_kernels(backend, targets.describe_device(device))
    call = Call(case, device, wild_padding=not any(kernel.reads_padding for kernel in kernels))
    with skipping_what_the_build_lacks():
        got, grad_out, grad_lse = _run(call, backend)
    keeps = recover_dropout(call, backend) if case.dropout else None
    right, visible = reference(call, torch.float64, grad_out, grad_lse, keeps)
    plain, _ = reference(call, case.out_dtype, grad_out, grad_lse, keeps)
    if case.capture_grad and grad_out is not None:
        plain |= _excuse_rounded_output(call, right, plain, grad_out, grad_lse, keeps)
    if case.fp8 == "qkv" and _multiplies_in_float8(call, backend):
        plain["out"] = right["out"] + _peak(right["out"]) * torch.finfo(case.fp8_dtype).eps / 2
    faults = _wrong_types(call, got, right) or _wrong_values(call, got, right, plain, visible, grad_out)
    if keeps is not None:
        faults += _wrong_dropout_rate(case.dropout, keeps, visible)
    if faults:
        raise AssertionError(f"{backend}: {'; '.join(faults)} in {case}")


@contextlib.contextmanager
def skipping_what_the_build_lacks():
    """Vendors take hours to build, so they are often built with kernels left out."""
    try:
        yield
    except unattn.UnsupportedError as error:
        if lacking := re.search(r"(This flash attention build|dispatch failed! It) does not support [^.]*", str(error)):
            pytest.skip(lacking[0])
        raise


def assert_close(got, right, what="result", dtype=None):
    """For tests outside the catalogue: within four EPSILONs of `right`, for `dtype` or else that of `got`."""
    __tracebackhide__ = True
    if got.shape != right.shape:
        raise AssertionError(f"{what} has shape {tuple(got.shape)}, not {tuple(right.shape)}")
    if got.numel():
        errors = _errors(got.detach(), right.detach().double())
        error, limit = errors.max().item(), 4 * EPSILON[dtype or got.dtype] * _peak(right.detach()).item()
        if error > limit:
            raise AssertionError(_describe(what, got, right, errors, limit))


@contextlib.contextmanager
def poisoned_memory(like):
    """Makes new, unwritten tensors about the size of those in `like` hold NaN."""
    if like[0].is_cuda:
        # The caching allocator hands a freed block to the next request of its size.
        sizes = [size for x in like for size in (x.numel() * x.itemsize,) * 2 + (x.numel() * 4,)]
        sizes += [x.numel() // max(x.shape[-1], 1) * 4 for x in like]
        blocks = [torch.full((size,), 255, dtype=torch.uint8, device=like[0].device) for size in sizes]
        del blocks
        yield
        return
    # In deterministic mode, torch.empty fills with NaN. The public setter would import the compiler.
    before = torch.are_deterministic_algorithms_enabled()
    torch._C._set_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(before)


def _excuse_rounded_output(call, right, plain, grad_out, grad_lse, keeps):
    """A fused backward pass reads the rounded output, so a row's gradients no longer cancel exactly.

    That shows in an entry of a captured tensor that many rows read at nearly all their keys.
    """
    error = ((right["out"].to(call.case.out_dtype) - right["out"]) * grad_out.nan_to_num(0, 0, 0)).sum(-1, keepdim=True)
    fused, _ = reference(call, torch.float64, grad_out, -error if grad_lse is None else grad_lse - error, keeps)
    names = [f"d{name}" for name, tensor in call.captures.items() if tensor.requires_grad]
    return {name: max(plain[name], fused[name], key=lambda x: _peak(x - right[name])) for name in names}


def _multiplies_in_float8(call, backend):
    """Such a kernel rounds the probabilities to 8 bits, which the plain formula does not."""
    problem, device = targets.problem_of(*call.args, **call.kwargs), targets.describe_device(call.device)
    return select(problem, device, Request(backend)).forward.backend.fp8_products


def _forward(call, backend, value=None, query=None):
    query, value = call.query if query is None else query, call.value if value is None else value
    torch.manual_seed(call.case.seed)
    results = unattn.attention(query, call.key, value, backend=backend, **call.kwargs)
    names = ["out", *["lse"] * call.kwargs["return_lse"], *["max_logit"] * call.case.max_logit]
    return dict(zip(names, results if len(names) > 1 else [results], strict=True))


def _run(call, backend):
    case, leaves = call.case, call.leaves()
    like = [call.query.new_empty((*call.query.shape[:-1], call.dim_v), dtype=case.out_dtype), *call.args]
    with poisoned_memory(like):
        got = _forward(call, backend)
    gradients = {}
    if leaves:
        gradients = {name: call.make_gradient(got[name]) for name in ("out", "lse")[: 1 + case.lse_grad]}
        with poisoned_memory(like):
            grads = torch.autograd.grad([got[name] for name in gradients], [*leaves.values()], [*gradients.values()])
        got |= dict(zip(leaves, grads, strict=True))
    layouts = {"out": case.layout, "lse": case.layout, "dq": case.layout, "dk": call.kv_layout, "dv": call.kv_layout}
    got = {name: to_bshd(x.detach(), layouts[name]) if name in layouts else x for name, x in got.items()}
    return got, *(to_bshd(gradients[name], case.layout) if name in gradients else None for name in ("out", "lse"))


def recover_dropout(call, backend):
    """Each sequence's [H, Sq, Skv] of what was kept. Under the same seed, one-hot values show it in the output."""
    case, device, width = call.case, call.device, call.dim_v
    position = torch.zeros(call.kv.batch, call.kv.tokens, dtype=torch.int64)
    for span, length in zip(call.kv.spans, call.kv_lens, strict=True):
        position[span] = torch.arange(length)
    query = torch.zeros(call.query.shape, device=device).to(call.query.dtype)
    parts = []
    for start in range(0, max((*call.kv_lens, 1)), width):
        value = torch.empty(call.value.shape, device=device)
        to_bshd(value, call.kv_layout).copy_(position[:, :, None, None] == torch.arange(start, start + width))
        with torch.no_grad():
            parts.append(_forward(call, backend, value.to(call.value.dtype), query)["out"] != 0)
    kept = to_bshd(torch.cat(parts, -1), case.layout)
    return [kept[span][..., :length].transpose(0, 1) for span, length in zip(call.q.spans, call.kv_lens, strict=True)]


def _wrong_dropout_rate(p, keeps, visible):
    total = int(sum(seen.sum() for seen in visible))
    dropped = int(sum((seen & ~keep).sum() for keep, seen in zip(keeps, visible, strict=True)))
    # Some kernels round p to 8 bits, and a tiny probability can underflow.
    if abs(dropped - p * total) > 6 * math.sqrt(total * p * (1 - p)) + 0.01 * total:
        return [f"dropout dropped {dropped} of {total}"]
    return []


def _wrong_types(call, got, right):
    case = call.case
    dtypes = {name: leaf.dtype for name, leaf in call.leaves().items()}
    dtypes |= {"out": case.out_dtype, "lse": torch.promote_types(case.out_dtype, torch.float32)}
    dtypes["max_logit"] = torch.float32
    faults = [
        f"{name} is {x.dtype} {tuple(x.shape)}, not {dtypes[name]} {tuple(right[name].shape)}"
        for name, x in got.items()
        if (x.dtype, x.shape) != (dtypes[name], right[name].shape)
    ]
    return faults + ["max_logit has a gradient"] * (case.max_logit and got["max_logit"].requires_grad)


def _wrong_values(call, got, right, plain, visible, grad_out):
    sees_a_key = torch.zeros_like(right["lse"], dtype=torch.bool)
    for span, seen in zip(call.q.spans, visible, strict=True):
        sees_a_key[span] = seen.any(2).T[..., None]
    is_key = inside(call.kv).to(call.device)[..., None, None]
    may_be_nonzero = {"out": sees_a_key, "dq": sees_a_key, "dk": is_key, "dv": is_key}

    errors, figures = {}, []
    for name in (name for name in got if got[name].numel()):
        errors[name] = _errors(got[name], right[name])
        if name in may_be_nonzero:
            errors[name].masked_fill_(~may_be_nonzero[name] & (got[name] != 0), math.inf)
        peak = size = _peak(right[name])
        if name == "dsinks":  # a sum that may cancel by chance, so its terms set the size of its error
            share = torch.exp(call.sinks.detach()[:, None] - right["lse"]).nan_to_num(0, 0, 0)
            size = torch.maximum(peak, 2 * (share * grad_out * right["out"]).square().sum((0, 1, 3)).sqrt().max())
        excused = _errors(plain[name], right[name]).nan_to_num(0, 0).max()
        figures.append(torch.stack([errors[name].max(), excused, peak, size]))

    faults = []
    for name, (error, *rest) in zip(errors, torch.stack(figures).tolist() if figures else [], strict=True):
        limit = _limit(call.case, name, got[name].dtype, *rest)
        if error > limit:
            faults.append(_describe(name, got[name], right[name], errors[name], limit))
    return faults


def _limit(case, name, dtype, excused, peak, size):
    epsilon = max(EPSILON[case.out_dtype], EPSILON[dtype])
    if name in ("lse", "max_logit"):
        limit = 2 * excused + epsilon * max(peak, 1)
        # These stay in float32, so where no rewrite or approximation touches the scores, 16 bits excuse little.
        is_plain = not (case.fp8 or case.softcap or case.score_mod or case.alibi or case.mask == "float32")
        return min(limit, 2e-3 * max(peak / 4, 1)) if is_plain else limit
    if peak < 1e-9:  # zero by cancellation, as dq is when each query sees one key
        return 2 * excused + 16 * epsilon
    limit = 2 * excused + epsilon * size
    return limit if name == "dsinks" and size > 16 * peak else min(limit, peak / 2)


def _errors(got, right):
    got = got.double()
    return torch.where(got == right, 0, (got - right).abs()).nan_to_num(math.inf, math.inf)


def _peak(tensor):
    return F.pad(tensor.double().nan_to_num(0, 0, 0).abs().flatten(), (0, 1)).max()


def _describe(name, got, right, errors, limit):
    flat, index = int(errors.argmax()), []
    for size in reversed(errors.shape):
        flat, position = divmod(flat, size)
        index.insert(0, position)
    at = tuple(index)
    return (
        f"{name}{index} is {got[at].item():.4g}, not {right[at].item():.4g} "
        f"(error {errors[at].item():.2g} > {limit:.2g} in {int((errors > limit).sum())}/{errors.numel()})"
    )
