"""Runs a case in a worker, and measures that rank's results against the oracle's."""

import collections
import functools
import itertools
import math

import torch
import torch.distributed as dist

import unattn
from tests.distributed.pool import groups
from tests.harness.oracle import attend

LEAVES = ("query", "key", "value", "mask", "sinks")


def context_of(case):
    return unattn.ContextParallel(groups[case.ranks], case.comm, case.a2a_size if case.comm == "a2a+p2p" else None)


def draw(case):
    """The whole inputs and the results' gradients, in bshd and equal on all ranks."""
    generator = torch.Generator(case.device).manual_seed(0)

    def normal(*shape, dtype=case.dtype):
        return torch.randn(shape, generator=generator, dtype=dtype, device=case.device)

    rows, tokens, wide = case.rows, sum(case.lengths), torch.promote_types(case.dtype, torch.float32)
    given = {
        "query": normal(rows, tokens, case.heads, case.dim),
        "key": normal(rows, tokens, case.heads_kv, case.dim),
        "value": normal(rows, tokens, case.heads_kv, case.dim_v),
        "grad_out": normal(rows, tokens, case.heads, case.dim_v),
    }
    if case.lse:
        given["grad_lse"] = normal(rows, tokens, case.heads, 1, dtype=wide)
    if case.mask:
        sizes = {"1": 1, "b": rows, "h": case.heads, "q": tokens, "k": max(case.lengths, default=0)}
        mask = normal(*(sizes[axis] for axis in case.mask))
        given["mask"] = mask > 0.3 if case.bool_mask else mask
    if case.sinks:
        given["sinks"] = normal(case.heads, dtype=wide) * (case.sinks == "learned")
    if case.alibi:
        given["slopes"] = normal(rows * len(case.lengths), case.heads, dtype=wide).abs() / 2
    return given


def expected(case, given, dtype):
    """By the oracle, one KV head of one sequence at a time, so that full sizes fit in memory."""
    group = case.heads // case.heads_kv
    results = {name: torch.zeros_like(given[name], dtype=dtype) for name in _learned(given)}
    results["out"] = torch.zeros_like(given["grad_out"], dtype=dtype)
    results["lse"] = torch.zeros_like(results["out"][..., :1])
    results["max_logit"] = results["out"].new_full((case.heads,), -math.inf)
    spans = itertools.pairwise([0, *itertools.accumulate(case.lengths)])
    for sequence, (row, (start, stop)) in enumerate(itertools.product(range(case.rows), spans)):
        for head in range(case.heads_kv if stop > start else 0):
            tokens, heads = slice(start, stop), slice(head * group, (head + 1) * group)
            at_q, at_kv = (row, tokens, heads), (row, tokens, slice(head, head + 1))
            in_mask = zip(case.mask, (row, heads, tokens, slice(stop - start)), (0, *[slice(1)] * 3), strict=False)
            at_mask = tuple(broadcast if axis == "1" else part for axis, part, broadcast in in_mask)
            places = {"query": at_q, "key": at_kv, "value": at_kv, "mask": at_mask, "sinks": heads}
            leaves = {name: given[name][places[name]].to(dtype).requires_grad_() for name in _learned(given)}
            fixed = {"mask": given["mask"][at_mask]} if case.bool_mask else {}
            slopes = given["slopes"][sequence, heads] if case.alibi else None
            out, lse, max_logit, _ = attend(
                **leaves, **fixed, causal=case.causal, window=case.window, softcap=case.softcap, scale=case.scale,
                slopes=slopes,
            )  # fmt: skip
            sources = [given[name][at_q].to(dtype) for name in ("grad_out", "grad_lse") if name in given]
            grads = torch.autograd.grad((out, lse)[: len(sources)], list(leaves.values()), sources)
            for name, grad in zip(leaves, grads, strict=True):
                results[name][places[name]] += grad
            results["out"][at_q], results["lse"][at_q] = out.detach(), lse.detach()
            results["max_logit"][heads] = torch.maximum(results["max_logit"][heads], max_logit)
    return results


def _learned(given):
    return [name for name in LEAVES if name in given and given[name].is_floating_point()]


def differentiate(case, given, attention):
    """The results of `attention` and, under its inputs' names, their gradients; all in bshd."""

    def swap(x):
        return x.transpose(0, 1) if case.layout == "sbhd" else x.transpose(1, 2) if case.layout == "bhsd" else x

    leaves = {name: given[name].detach().requires_grad_() for name in _learned(given)}
    tensors = given | leaves
    qkv = [tensors[name][0] if case.layout == "thd" else swap(tensors[name]).contiguous() for name in LEAVES[:3]]
    returned = attention(
        *qkv, is_causal=case.causal, window_size=case.window, layout=case.layout, attn_mask=tensors.get("mask"),
        sinks=tensors.get("sinks"), alibi_slopes=given.get("slopes"), softcap=case.softcap, scale=case.scale,
        return_lse=case.lse, return_max_logit=case.max_logit, backend=case.backend,
    )  # fmt: skip
    names = ["out", *["lse"] * case.lse, *["max_logit"] * case.max_logit]
    results = dict(zip(names, returned if len(names) > 1 else [returned], strict=True))
    differentiable = names[: 1 + case.lse]
    results |= {name: results[name][None] if case.layout == "thd" else swap(results[name]) for name in differentiable}
    sources = [given[f"grad_{name}"] for name in differentiable]
    grads = torch.autograd.grad([results[name] for name in differentiable], list(leaves.values()), sources)
    return {name: x.detach() for name, x in results.items()} | dict(zip(leaves, grads, strict=True))


def on_one_device(case, given, fp8=None):
    if len(case.lengths) == 1:
        return differentiate(case, given, functools.partial(unattn.attention, fp8=fp8))

    def packed(*qkv, attn_mask, **options):
        if attn_mask is not None and attn_mask.shape[2] > 1:  # there, each sequence has its own rows
            pad, longest = torch.nn.functional.pad, max(case.lengths)
            rows = attn_mask.split(list(case.lengths), 2)
            attn_mask = torch.cat([pad(part, (0, 0, 0, longest - part.shape[2])) for part in rows])
        return unattn.attention(*qkv, seqlens_Q=case.lengths, attn_mask=attn_mask, fp8=fp8, **options)

    return differentiate(case, given, packed)


def shard_all(case, cp, tensors, padding):
    """`padding` maps each name to what fills its padding."""
    is_real = cp.shard(torch.ones(sum(case.lengths), dtype=torch.bool, device=case.device), 0, case.lengths)
    shards = dict(tensors)
    for name, tensor in tensors.items():
        if not _is_replicated(case, name):
            dim = 2 if name == "mask" else 1
            shards[name] = cp.shard(tensor, dim, case.lengths)
            shards[name].movedim(dim, -1).masked_fill_(~is_real, padding[name])
    return shards


def _is_replicated(case, name):
    return name in ("sinks", "slopes", "max_logit") or (name == "mask" and "q" not in case.mask)


def on_shards(case, cp, given, fp8=None):
    """With NaN in all the padding. Gradients of replicated inputs come summed over the ranks."""
    shards = shard_all(case, cp, given, collections.defaultdict(lambda: math.nan))
    results = differentiate(case, shards, functools.partial(cp.attention, seqlens=case.lengths, fp8=fp8))
    for name in _learned(given):
        if _is_replicated(case, name):
            total = results[name].cpu().contiguous()
            dist.all_reduce(total, group=groups[case.ranks])
            results[name] = total.to(case.device)
    return results


def _shard_results(case, cp, results):
    return shard_all(case, cp, results, collections.defaultdict(float, lse=-math.inf))


def assert_exact(case):
    cp, given = context_of(case), draw(case)
    actual, wanted = on_shards(case, cp, given), _shard_results(case, cp, expected(case, given, torch.float64))
    for name, result in actual.items():
        is_float32 = name == "max_logit"
        torch.testing.assert_close(
            result,
            wanted[name].float() if is_float32 else wanted[name],
            atol=1e-10,
            rtol=2**-23 if is_float32 else 0,
            msg=lambda text, name=name: f"{name} of {case!r}: {text}",
        )


def relative_errors(case, make_fp8=lambda: None):
    """For each result, the error's norm over the right answer's, on this rank's rows: (sharded, on one device)."""
    cp, given = context_of(case), draw(case)
    actual = on_shards(case, cp, given, make_fp8())
    alone = _shard_results(case, cp, on_one_device(case, given, make_fp8()))
    wanted = _shard_results(case, cp, expected(case, given, torch.float32))
    for results in (actual, alone, wanted):
        if "lse" in results:  # the padding's
            results["lse"] = results["lse"].nan_to_num(math.nan, math.inf, 0)
    return {
        name: tuple(((x[name] - wanted[name]).norm() / wanted[name].norm()).item() for x in (actual, alone))
        for name in actual
    }
