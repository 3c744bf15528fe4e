"""The engine in examples/serve.py gives transformers' greedy tokens. On a GPU it replays CUDA graphs."""

import random
import sys
from unittest import mock

import pytest
import torch
import transformers

import unattn
from examples import serve
from tests.harness.targets import DEVICE, ON_GPU


def greedy(model, prompt, count):
    ids = torch.tensor([prompt], device=model.device)
    tokens = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False)
    return tokens[0, len(prompt) :].tolist()


@pytest.mark.download
def test_a_pretrained_model(monkeypatch, capsys):
    tokenizer = transformers.AutoTokenizer.from_pretrained(serve.MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(serve.MODEL, dtype=torch.float32).to(DEVICE)
    prompts = [serve.chat_prompt(tokenizer, question) for question in serve.QUESTIONS[:3]]
    engine = serve.Engine(model, slots=2, budget=32)
    assert engine.generate(prompts, 8) == [greedy(model, prompt, 8) for prompt in prompts]
    assert engine.reused >= 2 * serve.PAGE

    monkeypatch.setattr(sys, "argv", ["serve.py", "--tokens=8", serve.QUESTIONS[0]])
    serve.main()
    assert "Paris" in capsys.readouterr().out


def tiny_llama():
    config = transformers.LlamaConfig(
        vocab_size=64, hidden_size=64, intermediate_size=64, num_hidden_layers=2, num_attention_heads=4,
        num_key_value_heads=2, head_dim=64, eos_token_id=None, initializer_range=0.15,
    )  # fmt: skip
    return transformers.LlamaForCausalLM(config).eval().to(DEVICE)


def serve_a_crowd(model):
    """Each request's prompt and answer. They arrive over time, and need more pages than there are."""
    draw = random.Random(0)
    system, other = (draw.choices(range(64), k=length) for length in (300, 48))
    starts = [system, system, system, system, [], other, other, system[:100], system, [], other, system]
    lengths = [5, 40, 1, 18, 1, 0, 0, 30, 2, 300, 9, 3]
    prompts = [start + draw.choices(range(64), k=length) for start, length in zip(starts, lengths, strict=True)]
    engine, requests = serve.Engine(model, slots=4, budget=48, pages=36, room=400), []
    engine.cache.fill_(torch.nan)
    with mock.patch.object(unattn, "attention", wraps=unattn.attention) as spy:
        for prompt in prompts:
            requests.append(engine.submit(prompt, draw.randint(4, 20)))
            engine.step()
        while engine.waiting or engine.running:
            engine.step()
    assert {0, 256} <= {call.kwargs["shared_prefix"] for call in spy.call_args_list}
    assert engine.reused > 3 * 256 and len(engine.pages.free) == 36 and bool(engine.graphs) == ON_GPU
    assert all(len(request.tokens) == request.limit for request in requests)
    return [(prompt, request.tokens[len(prompt) :]) for prompt, request in zip(prompts, requests, strict=True)]


def test_a_random_model_with_few_pages():
    model = tiny_llama()
    for prompt, answer in serve_a_crowd(model):
        assert answer == greedy(model, prompt, len(answer))


@torch.no_grad()
def test_a_random_model_in_float16():
    """Rounding may swap two nearly equal logits, so each token is judged by float32's logits for it."""
    model = tiny_llama().half()
    results = serve_a_crowd(model)
    model.float()
    for prompt, answer in results:
        ids = torch.tensor(prompt + answer, device=DEVICE)
        logits = model(ids[None, :-1]).logits[0, len(prompt) - 1 :]
        shortfall = logits.amax(-1) - logits.gather(-1, ids[len(prompt) :, None])[:, 0]
        assert shortfall.max() < 0.05 * logits.std()


@pytest.mark.parametrize(("length", "most_new"), [(0, 1), (1, 0), (30, 3)])
def test_a_request_that_could_never_finish_is_refused(length, most_new):
    with pytest.raises(ValueError, match="must fit in 32"):
        serve.Engine(tiny_llama(), pages=2).submit([1] * length, most_new)
