"""`generate_batch` gives `generate`'s tokens."""

import inspect

import pytest
import torch
import transformers
from transformers.generation.continuous_batching import PagedAttentionCache, model_runner

import unattn
from tests.harness.targets import DEVICE
from tests.integrations.language_models import tiny, tokens

unattn.integrations.transformers.register()

IS_KNOWN = "kwargs" in inspect.signature(PagedAttentionCache.update).parameters
pytestmark = [
    pytest.mark.skipif(not IS_KNOWN, reason="needs the continuous batching of transformers 5.27"),
    pytest.mark.filterwarnings("error:.*unattn"),
]


def check(model, prompts, record, **settings):
    """Small pages and batches, so that prompts are cut up and share their batches with decoding."""
    greedy = transformers.GenerationConfig(max_new_tokens=6, do_sample=False, eos_token_id=-1, pad_token_id=0)
    batching = transformers.ContinuousBatchingConfig(page_size=4, num_blocks=64, max_batch_tokens=8, **settings)
    calls = record("transformers.forward")
    results = model.generate_batch(prompts, greedy, batching)
    assert [result.error for result in results.values()] == [None] * len(prompts)
    assert model.config._attn_implementation == "unattn"
    model.set_attn_implementation("eager")
    for prompt, result in zip(prompts, results.values(), strict=True):
        expected = model.generate(torch.tensor([prompt], device=DEVICE), greedy)
        assert result.generated_tokens == expected[0, len(prompt) :].tolist()
    assert all(call["attn_mask"] is None for call in calls)
    return {"paged" if call["page_table"] is not None else "packed" for call in calls if call["max_seqlen_KV"]}


def prompts():
    return [tokens(length).tolist() for length in (11, 3, 6)]


@pytest.mark.parametrize("kind", ["mistral", "gemma2", "gpt_oss", "deepseek_v3"])
def test_windows_softcap_sinks_and_latents(kind, record):
    assert check(tiny(kind), prompts(), record) == {"packed"}


@pytest.mark.parametrize("is_padded", [False, True])
@pytest.mark.parametrize("blocks, forms", [(None, {"packed", "paged"}), (0, {"packed"})])
def test_decoding_reads_pages_and_batches_may_be_padded(blocks, forms, is_padded, record, monkeypatch):
    if is_padded:  # as for CUDA graphs
        monkeypatch.setattr(model_runner.ModelRunner, "pad_inputs", property(lambda _: True, lambda *_: None), False)
    assert check(tiny("llama"), prompts(), record, max_blocks_per_request=blocks) == forms


@pytest.mark.gpu
def test_cuda_graphs(record):
    assert check(tiny("llama"), prompts(), record, use_cuda_graph=True) == {"packed", "paged"}


@pytest.mark.download
def test_a_pretrained_model(record):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, attn_implementation="unattn", dtype=torch.float32)
    texts = ["The capital of France is", "She kept the letters in a tin under the stairs, and"]
    encoded = transformers.AutoTokenizer.from_pretrained(name)(texts).input_ids
    assert check(model.to(DEVICE), encoded, record) == {"packed", "paged"}
