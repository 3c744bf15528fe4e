"""Pretrained models give eager attention's answers on padded batches."""

import pytest
import torch
import transformers

import unattn
from tests.harness.targets import DEVICE

unattn.integrations.transformers.register()
pytestmark = pytest.mark.download

PROMPTS = [
    "translate English to German: The ferry leaves at six, unless the wind turns.",
    "The capital of France is",
    "She kept the letters in a tin under the stairs, and",
]
MODELS = [
    ("HuggingFaceTB/SmolLM2-135M-Instruct", "AutoModelForCausalLM"),
    ("openai-community/gpt2", "AutoModelForCausalLM"),
    ("google-bert/bert-base-uncased", "AutoModelForMaskedLM"),
    ("google-t5/t5-small", "AutoModelForSeq2SeqLM"),
]


@pytest.mark.parametrize(("name", "kind"), MODELS)
@torch.no_grad()
def test_logits_and_greedy_tokens(name, kind, record):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = getattr(transformers, kind).from_pretrained(name, attn_implementation="unattn", dtype=torch.float32)
    model.to(DEVICE)
    batches = [
        tokenizer(PROMPTS, padding=True, padding_side=side, return_tensors="pt").to(DEVICE)
        for side in ("right", "left")
    ]

    def run():
        logits = []
        for batch in batches:
            targets = {"decoder_input_ids": batch.input_ids} if model.config.is_encoder_decoder else {}
            logits.append(model(**batch, **targets).logits[batch.attention_mask.bool()])
        greedy = dict(max_new_tokens=6, do_sample=False, pad_token_id=tokenizer.pad_token_id)
        return logits, None if "Masked" in kind else model.generate(**batches[1], **greedy).tolist()

    calls = record("transformers.forward")
    logits, tokens = run()
    assert len(calls) >= 2 * model.config.num_hidden_layers
    calls.clear()
    model.set_attn_implementation("eager")
    expected_logits, expected_tokens = run()
    assert not calls
    torch.testing.assert_close(logits, expected_logits, atol=1e-3, rtol=1e-4)
    assert tokens == expected_tokens
