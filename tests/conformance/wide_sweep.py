"""Runs our kernels on every variant that `auto` trusts without a first-use check, against the float64 oracle.

That is head dim x value dim x dtype x sequence form x query count. It needs a GPU, and compiles over 1,000 kernels.
"""

import argparse
import itertools
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor

import torch

import unattn
from tests.harness.case import Case
from tests.harness.checker import check
from tests.harness.oracle import attend
from unattn.dispatch.checks import verified

QUERIES = (1, 3, 20, 300)
KEYS, HEADS, HEADS_KV, GAP = 368, 4, 2, 3
OPTIONS = ({"causal": True}, {}, {"window": (150, 20), "sinks": True})
FUNCTIONS = (
    {"mask_mod": "by_head"},
    {"score_mod": "relative", "capture_grad": True},
    {"mask_mod": "prefix", "score_mod": "capped"},
    {"block_size": (64, 64)},
    {"block_size": (128, 128)},
)
TOLERANCES = {torch.bfloat16: 2e-2, torch.float16: 4e-3, torch.float32: 1e-4, torch.float8_e4m3fn: 0.1}


def sweep(operands, backends):
    """The number of calls that ran, and a line for each that was wrong."""
    generator, errors = torch.Generator("cuda").manual_seed(0), {}
    is_trained = operands.key_dtype.itemsize > 1

    def normal(*shape):
        return torch.randn(shape, generator=generator, device="cuda")

    for (number, queries), is_ragged in itertools.product(enumerate(QUERIES), (False, True)):
        options = dict(OPTIONS[(number + is_ragged + operands.dim // 8) % len(OPTIONS)])
        # With fewer KV heads, the decode kernel of `hopper` would leave so small a batch to the forward kernel.
        heads, heads_kv = (2 * HEADS, 2 * HEADS_KV) if queries == 1 else (HEADS, HEADS_KV)
        options["sinks"] = normal(heads) if options.get("sinks") else None
        qkv = [
            (normal(3, queries, heads, operands.dim) * (3 if number % 2 else 1)).to(operands.dtype),  # peaked, or not
            normal(3, KEYS, heads_kv, operands.dim).to(operands.key_dtype),
            normal(3, KEYS, heads_kv, operands.dim_v).to(operands.value_dtype),
        ]
        grad_out = normal(3, queries, heads, operands.dim_v).bfloat16()
        lens = ([queries, 1, queries // 2], [77, KEYS, 200]) if is_ragged else ([queries] * 3, [KEYS] * 3)
        exact = exact_results(qkv, grad_out, lens, options, is_trained)
        forms = ["padded", "packed", "gapped", *["paged"] * verified.is_swept_with_pages(operands)]
        for backend, form in itertools.product(backends, forms if is_ragged else ["dense"]):
            try:
                results = run(backend, form, qkv, grad_out, lens, options, is_trained and form != "paged")
            except unattn.UnsupportedError as error:
                assert "could not prepare" not in str(error), error
                continue
            misses = [(x.double() - right).norm() / right.norm() for x, right in zip(results, exact, strict=False)]
            errors[f"{backend}, {operands}, {form}, {queries} queries"] = torch.stack(misses)
    limit = TOLERANCES[operands.dtype]
    faults = [f"{name}: off by {each.tolist()}" for name, each in errors.items() if not each.max() < limit]
    swept = [name for name in backends if verified.is_swept_with_functions(name, operands)]
    cases = list(itertools.product(swept, cases_with_functions(operands)))
    for backend, case in cases:
        try:
            check(case, backend, "cuda")
        except AssertionError as error:
            faults.append(str(error))
    return len(errors) + len(cases), faults


def cases_with_functions(operands):
    base = Case(heads=HEADS, heads_kv=HEADS_KV, dim=operands.dim, dtype=operands.dtype, data="peaked", align="top_left")
    for functions, queries in itertools.product(FUNCTIONS, (QUERIES[1], QUERIES[-1])):
        yield base.but(q_lens=(queries,) * 2, kv_lens=(2 * KEYS,) * 2, **functions)
        ragged = base.but(q_lens=(queries, 1, 2 * queries), kv_lens=(77, 2 * KEYS, 200), causal=True, **functions)
        yield ragged.but(q_form="packed", kv_form="packed")
        yield ragged.but(q_form="padded", kv_form="paged", page_size=verified.PAGE_SIZE)


def exact_results(qkv, grad_out, lens, options, is_trained):
    """The output and the gradients, with the sequences end to end."""
    parts = []
    for row, (queries, keys) in enumerate(zip(*lens, strict=True)):
        own = [x[row, :n].double().requires_grad_(is_trained) for x, n in zip(qkv, (queries, keys, keys), strict=True)]
        out = attend(*own, bottom_right=True, **options).out
        parts.append(
            (out.detach(), *(torch.autograd.grad(out, own, grad_out[row, :queries].double()) if is_trained else ()))
        )
    return [torch.cat(each) for each in zip(*parts, strict=True)]


def run(backend, form, qkv, grad_out, lens, options, is_trained):
    """As `exact_results`."""
    given = {"is_causal": options.get("causal", False), "window_size": options.get("window"), "sinks": options["sinks"]}
    places = []  # of each side's tokens, among its rows laid end to end
    for side, side_lens, room in zip(("Q", "KV"), lens, (qkv[0].shape[1], KEYS), strict=True):
        steps = {"packed": side_lens, "gapped": [n + GAP for n in side_lens]}.get(form, [room] * 3)
        starts = [0, *itertools.accumulate(steps)]
        tokens = [start + i for start, n in zip(starts, side_lens, strict=False) for i in range(n)]
        sources = [row * room + i for row, n in enumerate(side_lens) for i in range(n)]
        places.append((*torch.tensor([tokens, sources], device="cuda"), starts[-1]))
        given[f"cumulative_seqlen_{side}"] = starts if form in ("packed", "gapped") else None
        given[f"seqlens_{side}"] = None if form in ("dense", "packed") else side_lens

    def lay_out(tensor, tokens, sources, total):
        rows = tensor.new_zeros((total, *tensor.shape[2:]), dtype=torch.float32)
        rows[tokens] = tensor.flatten(0, 1).float()[sources]
        return rows.to(tensor.dtype).unflatten(0, (1 if form in ("packed", "gapped") else 3, -1))

    sides = (places[0], places[1], places[1])
    tensors = [lay_out(x, *side).requires_grad_(is_trained) for x, side in zip(qkv, sides, strict=True)]
    if form == "paged":
        tensors[1:] = [x.view(-1, verified.PAGE_SIZE, *x.shape[2:]) for x in tensors[1:]]
        given["page_table"] = torch.arange(len(tensors[1]), dtype=torch.int32).view(3, -1)
    out = unattn.attention(*tensors, causal_type="bottom_right", backend=backend, **given)
    grads = torch.autograd.grad(out, tensors, lay_out(grad_out, *places[0]).to(out.dtype)) if is_trained else ()
    return [x.detach().flatten(0, 1)[side[0]] for x, side in zip((out, *grads), (places[0], *sides), strict=False)]


def main():
    parser = argparse.ArgumentParser("python -m tests.conformance.wide_sweep", description=__doc__)
    parser.add_argument("--backends", nargs="+", default=sorted({name for _, name in verified.VERSIONS}))
    parser.add_argument("--processes", type=int, default=8)
    parser.add_argument("--one-in", type=int, default=1, help="run only every so many dtypes and head dims")
    arguments = parser.parse_args()
    chosen, calls, faults = sorted(verified.OPERANDS, key=str)[:: arguments.one_in], 0, []
    with ProcessPoolExecutor(arguments.processes, multiprocessing.get_context("spawn")) as pool:
        for operands, job in [(each, pool.submit(sweep, each, arguments.backends)) for each in chosen]:
            ran, wrong = (0, [f"{operands}: {job.exception()!r}"]) if job.exception() else job.result()
            calls, faults = calls + ran, faults + wrong
            print(*wrong, sep="\n", end="\n" * bool(wrong), flush=True)
    print(f"{len(faults)} faults in {calls} calls, over {len(chosen)} dtypes and head dims")
    sys.exit(bool(faults) or not calls)


if __name__ == "__main__":
    main()
