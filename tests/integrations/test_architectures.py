"""A sample of the sweep over transformers' architectures, and the models that cannot run on unattn."""

import copy

import pytest
import torch

import unattn
from tests.integrations import architectures, sweep

unattn.integrations.transformers.register()

PACKING = [title for title in sweep.CHECKS if title.startswith("packed")]


@pytest.mark.parametrize("name", ["bert", "ctrl", "fuyu", "gpt_bigcode", "whisper"])
def test_every_check_is_right(name):
    results = sweep.sweep(name)
    assert {key: x for key, x in results.items() if x != ("right", "")} == {}
    assert {"plain", "switching", *PACKING} <= {title for _, title in results}


@pytest.mark.parametrize("name", ["bart", "mobilebert", "recurrent_gemma"])
def test_documents_that_depend_on_each_other_give_a_warning(name):
    results = sweep.sweep(name, {title: sweep.CHECKS[title] for title in PACKING})
    assert {outcome for outcome, _ in results.values()} == {"warned"}
    assert not any(details.startswith("right") for _, details in results.values())


@torch.no_grad()
def first_subject(name):
    return sweep.find_subjects(architectures.heads(name)[0], architectures.configs(name, is_decoder=False))[0]


@torch.no_grad()
def test_is_causal_is_ignored_where_only_eager_attention_runs():
    subject = first_subject("bridgetower")
    actual, expected = (model(**subject.inputs) for model in (subject.on("unattn"), subject.eager))
    torch.testing.assert_close(actual.image_features, expected.image_features, atol=1e-4, rtol=1e-4)


def test_a_model_that_needs_a_real_tensor_gets_one():
    """In transformers 5.17, DeepSeek V4 widens its mask only if that is a Tensor."""
    assert set(sweep.sweep("deepseek_v4", {"plain": sweep.plain}).values()) == {("right", "")}


@pytest.mark.parametrize("name", ["git", "deepseek_vl_hybrid"])
@torch.no_grad()
def test_layers_chosen_by_name_are_refused_with_advice(name, record):
    subject, calls = first_subject(name), record("transformers.forward")
    with pytest.raises(unattn.UnsupportedError, match=r"does not go through.*as a dict"):
        subject.on("unattn")
    part = "vision_config" if name == "git" else "text_config"
    expected = sweep.plain(subject, subject.eager)
    assert sweep.distance(sweep.plain(subject, subject.on({"": "eager", part: "unattn"})), expected) < 1e-5
    assert calls
    with pytest.warns(UserWarning, match="do not use 'unattn'"):
        copy.deepcopy(subject.eager).set_attn_implementation("unattn")
