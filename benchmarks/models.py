"""Whole steps of transformers and diffusers models with random weights, under unattn and their default attention.

On a GPU the models have their real widths. Without one they are tiny, which only shows that this runs.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import diffusers
import torch
import transformers

import unattn

ON_GPU = torch.cuda.is_available()
DEVICE, DTYPE = ("cuda", torch.bfloat16) if ON_GPU else ("cpu", torch.float32)
_TINY = dict(hidden_size=64, intermediate_size=64, num_attention_heads=4, num_key_value_heads=2, head_dim=16)
_LLAMA_3_8B = dict(hidden_size=4096, intermediate_size=14336, num_attention_heads=32, num_key_value_heads=8)
_DOCUMENTS = (4096, 311, 2048, 1500, 97, 3000, 820, 1024, 640, 2300, 548)  # 16384 tokens
_DECODED = 8  # tokens in one timed run


class Workload(NamedTuple):
    name: str
    default: str
    choose: Callable[[str], object]  # sets the attention
    run: Callable[[], object]
    steps: int = 1  # in one run


def main() -> None:
    models = {"llama": llama_training, "gpt-oss": gpt_oss_training, "flux": flux_denoising, "decode": llama_decoding}
    parser = argparse.ArgumentParser("python -m benchmarks.models", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=models, default=list(models))
    parser.add_argument("--rounds", type=int, default=5, help="timed runs of each attention, in turns")
    arguments = parser.parse_args()
    unattn.integrations.transformers.register()
    unattn.integrations.diffusers.register()
    print(f"{torch.cuda.get_device_name() if ON_GPU else 'CPU, tiny models'}, {DTYPE}; median wall time of a step")
    for name in arguments.only:
        torch.manual_seed(0)
        for workload in models[name]():
            default, ours = _milliseconds(workload, arguments.rounds)
            print(
                f"{workload.name:42} {workload.default:6} {default:7.2f} ms   unattn {ours:7.2f} ms"
                f"   {default / ours:5.2f} times as fast",
                flush=True,
            )


def _milliseconds(workload: Workload, rounds: int) -> list[float]:
    times: dict[str, list[float]] = {workload.default: [], "unattn": []}
    for _ in range(1 + rounds):  # the first compiles kernels
        for name, taken in times.items():
            workload.choose(name)
            start = _now()
            workload.run()
            taken.append(1000 * (_now() - start) / workload.steps)
    return [statistics.median(taken[1:]) for taken in times.values()]


def _now() -> float:
    if ON_GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


def _language_model(kind: str, **settings: Any) -> Any:
    small = {} if ON_GPU else _TINY | dict(vocab_size=128, num_hidden_layers=2)
    config = transformers.AutoConfig.for_model(kind, **(settings | small))
    with torch.device(DEVICE):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=DTYPE)


def _training(name: str, model: Any, tokens: int, **inputs: Any) -> Workload:
    ids = torch.randint(model.config.vocab_size, (1, tokens), device=DEVICE)

    def run() -> None:
        model.zero_grad()
        model(ids, labels=ids, use_cache=False, **inputs).loss.backward()

    return Workload(name, model.config._attn_implementation, model.set_attn_implementation, run)


def llama_training() -> Iterator[Workload]:
    # The vocabulary shrinks with the depth, so that the output layer keeps its share of the step.
    model = _language_model("llama", **_LLAMA_3_8B, num_hidden_layers=2, vocab_size=128256 * 2 // 32)
    positions = torch.cat([torch.arange(length if ON_GPU else length // 64) for length in _DOCUMENTS]).to(DEVICE)
    yield _training(
        f"Llama training, {len(positions)} packed tokens", model, len(positions), position_ids=positions[None]
    )


def gpt_oss_training() -> Iterator[Workload]:
    # The config's defaults have gpt-oss-20b's widths. That has 24 layers, alternately windowed, and 201088 words.
    model = _language_model("gpt_oss", num_local_experts=32, num_hidden_layers=2, vocab_size=16768)
    tokens = 4096 if ON_GPU else 256
    yield _training(f"gpt-oss training, {tokens} tokens", model, tokens)


def llama_decoding() -> Iterator[Workload]:
    # Every layer, because work that is done once a step would otherwise count for too much.
    model = (
        _language_model("llama", **_LLAMA_3_8B, num_hidden_layers=32, vocab_size=128256).eval().requires_grad_(False)
    )
    default, prompt = model.config._attn_implementation, 1024 if ON_GPU else 32
    ids = torch.randint(model.config.vocab_size, (8, prompt), device=DEVICE)
    cache = transformers.DynamicCache(config=model.config)

    @torch.no_grad()
    def decode() -> None:
        token = ids[:, -1:]
        for _ in range(_DECODED):
            token = model(token, past_key_values=cache).logits.argmax(-1)

    def decode_and_rewind() -> None:
        decode()
        cache.crop(-_DECODED)

    model(ids, past_key_values=cache, logits_to_keep=1)
    # Both attentions plan for a length the first time that they meet it.
    for lengths, run in (("repeated", decode_and_rewind), ("new", decode)):
        name = f"Llama decoding, 8 x {prompt}, {lengths} lengths"
        yield Workload(name, default, model.set_attn_implementation, run, _DECODED)


def flux_denoising() -> Iterator[Workload]:
    diffusers.utils.logging.set_verbosity_error()  # it warns at every change of backend
    heads, image, text = (24, 4096, 512) if ON_GPU else (1, 64, 16)
    with torch.device(DEVICE):
        # FLUX.1 has 19 and 38 of these blocks.
        model = diffusers.FluxTransformer2DModel(num_layers=2, num_single_layers=4, num_attention_heads=heads).to(DTYPE)
    shapes = dict(
        hidden_states=(1, image, 64), encoder_hidden_states=(1, text, 4096), pooled_projections=(1, 768),
        timestep=(1,), img_ids=(image, 3), txt_ids=(text, 3),
    )  # fmt: skip
    inputs = {name: torch.randn(shape, dtype=DTYPE, device=DEVICE) for name, shape in shapes.items()}
    steps = 4

    @torch.no_grad()
    def run() -> None:
        for _ in range(steps):
            model(**inputs)

    yield Workload(f"Flux denoising, {image} + {text} tokens", "native", model.set_attention_backend, run, steps)


if __name__ == "__main__":
    main()
