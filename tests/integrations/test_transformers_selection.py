"""Models that select keys for each query, against eager attention."""

import contextlib

import pytest
import torch
import transformers
from huggingface_hub.errors import StrictDataclassError

import unattn
from tests.integrations import architectures, sweep
from unattn.integrations.transformers import selection

unattn.integrations.transformers.register()

MODELS = (
    *("axk2", "deepseek_v32", "dots3_note", "glm5_next", "glm_moe_dsa", "hy_v4", "hy_v4_vl", "mistral_large4"),
    *("qwen4", "qwen4_exp", "qwen4_moe"),
)
pytestmark = pytest.mark.skipif(
    not hasattr(transformers.masking_utils, "build_attention_mask_from_topk"), reason="needs a newer transformers"
)


def subject_of(name):
    """On text alone."""
    for config in architectures.configs(name, is_decoder=False):
        with contextlib.suppress(StrictDataclassError):
            model = architectures.build(architectures.heads(name)[0], config(), "eager")
            break
    return sweep.Subject(model, {"input_ids": architectures.words(sweep.BATCH, sweep.LENGTH)})


def logits_and_gradients(subject, model):
    model.zero_grad()
    logits = sweep.run(model, *subject.padded("left"))
    logits.sin().mean().backward()
    return logits.detach(), torch.cat([x.grad.flatten() for x in model.parameters() if x.grad is not None])


def compare(name):
    subject = subject_of(name)
    results = (logits_and_gradients(subject, model) for model in (subject.on("unattn"), subject.eager))
    for actual, expected in zip(*results, strict=True):
        assert sweep.distance(actual, expected) < 2e-4


@pytest.mark.parametrize("name", MODELS)
def test_a_model_trains_through_key_indices(name, record):
    calls = record("transformers.forward")
    compare(name)
    listed = [call for call in calls if call["key_indices"] is not None]
    assert listed and all(call["attn_mask"] is None for call in listed)
    assert any((call["key_indices"] >= 0).sum(3).max() < sweep.LENGTH for call in listed), "no key was left out"


def test_a_prefill_that_would_gather_too_much_gets_a_mask_and_decoding_does_not(record, monkeypatch):
    monkeypatch.setattr(selection, "_FEW_KEYS", 0)
    calls, subject = record("transformers.forward"), subject_of("deepseek_v32")
    compare("deepseek_v32")
    with torch.no_grad():
        generated = (sweep.generate(None)(subject, model) for model in (subject.on("unattn"), subject.eager))
        assert sweep.distance(*generated) < 2e-4
    ways = {(call["query"].shape[2], call["key_indices"] is not None, call["attn_mask"] is not None) for call in calls}
    assert ways == {(sweep.LENGTH, False, True), (1, True, False)}


def test_a_selection_that_is_not_passed_on_is_still_a_mask():
    x, indices = torch.randn(1, 2, 3, 8), torch.tensor([[[2, -1], [0, 1], [1, 7]]])
    mask = selection.SelectionMask(indices, 3, x.dtype)
    out, _ = transformers.AttentionInterface()["unattn"](torch.nn.Module(), x, x, x, mask)
    visible = torch.tensor([[0, 0, 1], [1, 1, 0], [0, 1, 0]]).bool()
    torch.testing.assert_close(out.transpose(1, 2), torch.nn.functional.scaled_dot_product_attention(x, x, x, visible))
