"""`configure` gives a model's layer float8 and its max logit."""

import copy
import pickle

import pytest
import torch

import unattn
from tests.harness.targets import DEVICE
from tests.integrations.language_models import assert_close, logits_and_gradients, tiny, tokens
from tests.integrations.libraries import import_diffusers
from unattn.integrations import configure

unattn.integrations.transformers.register()


def largest_score(call):
    query, key = (call[name].float() for name in ("query", "key"))
    query, key = (query, key) if call["layout"] == "bhsd" else (query.transpose(1, 2), key.transpose(1, 2))
    scores = query @ key.repeat_interleave(query.shape[1] // key.shape[1], 1).mT * query.shape[3] ** -0.5
    if call["is_causal"]:
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf)
    return scores.amax((0, 2, 3))


def test_the_max_logit_covers_the_calls_of_its_own_layer(record):
    model, calls = tiny("llama"), record("transformers.forward")
    options = configure(model.model.layers[0].self_attn, max_logit=True)
    first, second = tokens(2, 9), tokens(1, 12)
    assert_close(model(first).logits, tiny("llama", "eager")(first).logits)
    model(second)
    assert [call["return_max_logit"] for call in calls] == [True, False] * 2
    assert_close(options.max_logit, torch.maximum(largest_score(calls[0]), largest_score(calls[2])))
    options.max_logit = None
    model(second)
    assert_close(options.max_logit, largest_score(calls[2]))


def test_fp8_with_checkpointing_copies_and_the_state_dict():
    model, ids = tiny("llama").bfloat16(), tokens(2, 12)
    plain = model(ids).logits
    for block in model.model.layers:
        configure(block.self_attn, fp8=unattn.Fp8("delayed"), max_logit=True)
    assert any("self_attn.unattn.fp8" in name for name in model.state_dict())
    checkpointed, loaded = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    checkpointed.gradient_checkpointing_enable()
    expected = logits_and_gradients(model, input_ids=ids)
    assert 0 < (expected[0] - plain).norm() < 0.2 * plain.norm()
    for other in (checkpointed, loaded):
        assert other.model.layers[0].self_attn.unattn.max_logit is None
        torch.testing.assert_close(logits_and_gradients(other, input_ids=ids), expected)


@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_compiled(is_checkpointed):
    model, ids = tiny("llama", num_hidden_layers=1).bfloat16(), tokens(2, 12)
    options = configure(model.model.layers[0].self_attn, fp8=unattn.Fp8(), max_logit=True)
    if is_checkpointed:
        model.gradient_checkpointing_enable()
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "use_cache": False}
    expected = logits_and_gradients(model, **inputs), options.max_logit
    options.max_logit = None
    model.compile(backend="eager", fullgraph=not is_checkpointed)
    torch.testing.assert_close((logits_and_gradients(model, **inputs), options.max_logit), expected)


def test_diffusers(record):
    diffusers = import_diffusers()
    unattn.integrations.diffusers.register()
    torch.manual_seed(0)
    model = diffusers.WanTransformer3DModel(num_layers=1, num_attention_heads=2, text_dim=16, ffn_dim=32)
    model, calls, fp8 = model.to(DEVICE, torch.bfloat16), record("diffusers.backend"), unattn.Fp8()
    inputs = [torch.randn(shape).to(DEVICE, torch.bfloat16) for shape in ((1, 16, 2, 8, 8), (1,), (1, 6, 16))]
    options = configure(model.blocks[0].attn1, fp8=fp8, max_logit=True)
    with diffusers.attention_backend("unattn"):
        out = model(*inputs).sample
    assert [call["fp8"] for call in calls] == [fp8, None]
    torch.testing.assert_close(options.max_logit, largest_score(calls[0]), rtol=0.1, atol=0)
    with diffusers.attention_backend("native"):
        with pytest.raises(unattn.UnsupportedError, match="did not take them"):
            model(*inputs)
        configure(model.blocks[0].attn1)
        native = model(*inputs).sample
    assert (out - native).norm() < 0.05 * native.norm()


def test_refusals():
    model = tiny("llama", "eager")
    layer = model.model.layers[0].self_attn
    for target, keywords in ((model, {}), (layer, {"fp8": True}), (layer, {"max_logit": 1})):
        with pytest.raises(TypeError, match="must be"):
            configure(target, **keywords)
    with pytest.raises(unattn.UnsupportedError, match="output=False"):
        configure(layer, fp8=unattn.Fp8(output=True))
    options = configure(layer, max_logit=True)
    with pytest.raises(unattn.UnsupportedError, match="did not take them"):
        model(tokens(1, 4))
    tiny("llama")(tokens(1, 4))
    assert options.max_logit is None  # the failed call left nothing behind
