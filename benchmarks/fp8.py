"""The error of computed float8 against float64 and, on a GPU, the time of float8 beside bfloat16."""

import argparse
import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import torch
from einops import einsum
from torch import Tensor

import unattn
from unattn.bench.contenders import unattn_options
from unattn.bench.workloads import Case, load_workloads, make_case
from unattn.timing import Effort, time_calls

SCALINGS = ("current", "delayed", "mxfp8")
KEY_COUNTS = (127, 128, 1024, 8192, 65536)
WORKLOADS = ("video-32k", "llama-8k", "decode-batch")
_QUERIES, _HEADS, _DIM = 256, 2, 128
_WRONG = 0.15  # a timed result further than this from bfloat16's is a fault, and not rounding


class Sample(NamedTuple):
    """bfloat16, as [batch, tokens, heads, dim]."""

    query: Tensor
    key: Tensor
    value: Tensor
    grad_out: Tensor
    is_causal: bool = False
    scale: float | None = None


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.fp8", description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--keys", type=int, nargs="*", default=KEY_COUNTS, help="how many keys the normal inputs have")
    add("--models", nargs="*", default=["HuggingFaceTB/SmolLM2-135M-Instruct"], help="names or folders of causal LMs")
    add("--text", type=Path, help="what the models read, in place of Python's help on its execution model")
    add("--tokens", type=int, default=512, help="how much of it, at each of two steps")
    add("-w", "--workloads", nargs="*", default=WORKLOADS, help="what to time, if there is a GPU")
    arguments = parser.parse_args(argv)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    print(f"{torch.cuda.get_device_name() if device.type == 'cuda' else 'CPU'}, torch {torch.__version__}")

    print("\nError against float64, in % of the norm. Gradients: with a 16-bit backward, then with backward=True.")
    print(f"{'':32}{'recipe':10}", *(f"{name:>6}" for name in ("out", *["dq", "dk", "dv"] * 2)))
    for keys in arguments.keys:
        generator = torch.Generator(device).manual_seed(0)
        _print_errors(f"{keys} keys", errors_of(*(normal_sample(keys, generator) for _ in range(2))))
    for name in arguments.models:
        text = arguments.text.read_text() if arguments.text else topics["execmodel"]
        steps = model_samples(name, text, arguments.tokens, device)
        layers = [errors_of(*pair) for pair in zip(*steps, strict=True)]
        by_recipe = {recipe: torch.stack([layer[recipe] for layer in layers]) for recipe in layers[0]}
        print(f"{name}, {len(layers)} layers")
        _print_errors("  median layer", {recipe: x.quantile(0.5, 0) for recipe, x in by_recipe.items()})
        _print_errors("  worst layer", {recipe: x.amax(0) for recipe, x in by_recipe.items()})

    if device.type == "cuda" and arguments.workloads:
        print("\nForward time, and speed over bfloat16. Computed float8 includes quantising.")
        for workload in load_workloads(arguments.workloads):
            print(workload.name, *time_forward(make_case(workload)), sep="\n  ", flush=True)


def _print_errors(label: str, errors: dict[str, Tensor]) -> None:
    for recipe, row in errors.items():
        print(f"{label:32}{recipe:10}", *(f"{100 * error:6.1f}" for error in row.tolist()), flush=True)


def normal_sample(keys: int, generator: torch.Generator) -> Sample:
    shapes = [(1, tokens, _HEADS, _DIM) for tokens in (_QUERIES, keys, keys, _QUERIES)]
    return Sample(*(torch.randn(shape, generator=generator, device=generator.device).bfloat16() for shape in shapes))


def model_samples(name: str, text: str, tokens: int, device: torch.device) -> list[list[Sample]]:
    """For each of two stretches of the text, what every layer's attention sees in a step of next-token training."""
    import transformers

    seen: list[tuple[Any, ...]] = []

    def record(module: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, **options: Any) -> tuple[Tensor, None]:
        qkv = [x.transpose(1, 2) for x in (query, key, value)]
        out = unattn.attention(*qkv, is_causal=True, scale=options.get("scaling"))
        seen.append((qkv, out, options.get("scaling")))
        return out, None

    transformers.AttentionInterface.register("recorded", record)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, attn_implementation="recorded").to(device).float()
    ids = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids.to(device)
    if ids.shape[1] < 2 * tokens:
        raise ValueError(f"the text must have {2 * tokens} tokens, got {ids.shape[1]}")
    steps = []
    for part in ids.split(tokens, 1)[:2]:
        seen.clear()
        loss = model(part, labels=part, use_cache=False).loss
        grads = torch.autograd.grad(loss, [out for _, out, _ in seen])
        layers = zip(seen, grads, strict=True)
        steps.append(
            [Sample(*(x.detach().bfloat16() for x in (*qkv, grad)), True, scale) for (qkv, _, scale), grad in layers]
        )
    return steps


def errors_of(earlier: Sample, sample: Sample) -> dict[str, Tensor]:
    """For each recipe: of out, then of the gradients without and with `backward`. `earlier` fills the history."""
    right = _differentiate(functools.partial(_formula, sample), sample, torch.float64)

    def measure(fp8: unattn.Fp8 | None) -> list[float]:
        attend = functools.partial(unattn.attention, is_causal=sample.is_causal, scale=sample.scale, fp8=fp8)
        if fp8 is not None and fp8.state_dict():
            _differentiate(attend, earlier, torch.bfloat16)
        return [_error(*pair) for pair in zip(_differentiate(attend, sample, torch.bfloat16), right, strict=True)]

    errors = {"bfloat16": measure(None)}
    for scaling in SCALINGS:
        errors[scaling] = measure(unattn.Fp8(scaling)) + measure(unattn.Fp8(scaling, backward=True))[1:]
    return {recipe: torch.tensor(row) for recipe, row in errors.items()}


def _formula(sample: Sample, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    key, value = (x.repeat_interleave(query.shape[2] // x.shape[2], 2) for x in (key, value))
    scores = einsum(query * (sample.scale or query.shape[3] ** -0.5), key, "b i h d, b j h d -> b h i j")
    if sample.is_causal:
        scores = scores + torch.full_like(scores[0, 0], -torch.inf).triu(1)
    return einsum(scores.softmax(3), value, "b h i j, b j h d -> b i h d")


def _differentiate(attend: Callable[..., Tensor], sample: Sample, dtype: torch.dtype) -> list[Tensor]:
    qkv = [x.detach().to(dtype).requires_grad_() for x in (sample.query, sample.key, sample.value)]
    out = attend(*qkv)
    return [out.detach(), *torch.autograd.grad(out, qkv, sample.grad_out.to(dtype))]


def _error(result: Tensor, right: Tensor) -> float:
    return ((result.double() - right.double()).norm() / right.double().norm()).item()


def forward_calls(case: Case) -> dict[str, functools.partial[Tensor]]:
    qkv = [x.detach() for x in (case.query, case.key, case.value)]
    descales = [x.abs().amax().float() / torch.finfo(torch.float8_e4m3fn).max for x in qkv]
    stored = [(x.float() / descale).to(torch.float8_e4m3fn) for x, descale in zip(qkv, descales, strict=True)]
    call = functools.partial(functools.partial, unattn.attention, **unattn_options(case))
    return {
        "bfloat16": call(*qkv),
        "stored": call(*stored, descale=descales),
        "stored cache": call(qkv[0], *stored[1:], descale=(None, *descales[1:])),
        **{scaling: call(*qkv, fp8=unattn.Fp8(scaling)) for scaling in SCALINGS},
    }


def time_forward(case: Case) -> Iterator[str]:
    calls = forward_calls(case)
    right = calls["bfloat16"]()
    errors = {name: _error(call(), right) for name, call in calls.items()}
    timed_calls = {name: call for name, call in calls.items() if errors[name] <= _WRONG}
    times = time_calls(timed_calls, torch.device("cuda"), Effort(rounds=7, calls=2, spin_ms=3))
    for name, call in calls.items():
        choice = unattn.explain(*call.args, **call.keywords)
        timed = f"{times[name]:8.0f} us {times['bfloat16'] / times[name]:5.2f} x" if name in times else "WRONG"
        products = "float8" if choice.fp8_products else "16-bit"
        yield f"{name:14}{timed}  {100 * errors[name]:.1f}% from bfloat16, by {choice.backend} on {products} products"


if __name__ == "__main__":
    main()
