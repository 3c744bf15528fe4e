"""diffusers models and its dispatcher, against its native backend."""

import importlib
import sys
import warnings

import pytest
import torch

import unattn
from tests.harness.targets import DEVICE, ON_GPU, problem_of
from tests.integrations.libraries import import_diffusers

diffusers = import_diffusers()
unattn.integrations.diffusers.register()

from diffusers.models.attention_dispatch import dispatch_attention_fn  # noqa: E402

from tests.integrations.diffusion_models import assert_close, cosmos, dit, flux, output_and_gradients, unet, vae, wan  # noqa: E402


@pytest.mark.parametrize("build", [flux, wan])
@pytest.mark.filterwarnings("error:.*unattn")
def test_both_ways_to_choose_it(build, record):
    calls, (model, inputs) = record("diffusers.backend"), build(DEVICE)
    expected = output_and_gradients(model, inputs)
    assert not calls
    with diffusers.attention_backend("unattn"):
        assert_close(output_and_gradients(model, inputs), expected)
    unattn.integrations.diffusers.register()  # again
    model.set_attention_backend("unattn")
    assert_close(output_and_gradients(model, inputs), expected)
    assert len(calls) == 4


@pytest.mark.parametrize("build", [flux, wan])
def test_fullgraph_without_recompiling(build):
    torch.compiler.reset()
    (model, inputs), (native, _), graphs = build(DEVICE), build(DEVICE), []

    def keep_graph(graph, example_inputs):
        graphs.append(graph.code)
        return torch._dynamo.lookup_backend("aot_eager")(graph, example_inputs)

    model.set_attention_backend("unattn")
    model.compile(fullgraph=True, backend=keep_graph)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for _ in range(2):
            inputs["hidden_states"] = torch.randn_like(inputs["hidden_states"])
            assert_close(output_and_gradients(model, inputs), output_and_gradients(native, inputs))
    assert graphs[0].count("torch.ops.unattn.attention") == 2


@torch.no_grad()
def test_flux_in_bfloat16(target, backend):
    """At FLUX.1's width and under Inductor on a GPU."""
    query = torch.empty((2, 1152, 24, 128) if ON_GPU else (2, 24, 2, 16), dtype=torch.bfloat16, device=DEVICE)
    if reasons := target.refusals(problem_of(query, query, query)):
        pytest.skip(f"{target} {reasons[0]}")
    torch.compiler.reset()
    model, inputs = flux(DEVICE, heads=24, dim=128, side=32, text=128) if ON_GPU else flux(DEVICE)
    model.bfloat16()
    inputs = {key: x.bfloat16() for key, x in inputs.items()}
    query_gains = [weight for key, weight in model.named_parameters() if key.endswith("_q.weight") and weight.ndim == 1]
    for gain in query_gains:
        gain *= 4  # or attention is so flat that the output hardly depends on it
    expected = model(**inputs).sample.double().flatten()

    def distance(run):
        return 1 - torch.cosine_similarity(run(**inputs).sample.double().flatten(), expected, dim=0).item()

    model.set_attention_backend("unattn")
    with unattn.use_backend(backend):
        eager = distance(model)
        compiled = distance(torch.compile(model, fullgraph=True, backend="inductor" if ON_GPU else "aot_eager"))
    for gain in query_gains:
        gain.neg_()
    wrong = distance(model)
    print(f"cosine distance on {target}: {eager:.1e} eager, {compiled:.1e} compiled, {wrong:.1e} with wrong queries")
    assert max(eager, compiled) < (5e-4 if backend == "cudnn" else 1e-4) and wrong > 1e-4


@pytest.mark.parametrize("is_bool", [False, True])
@pytest.mark.parametrize("shape", [(2, 7), (5, 7), (4, 5, 7), (2, 1, 1, 7), (2, 4, 5, 7)], ids=str)
def test_masks(shape, is_bool):
    query, (key, value) = torch.randn(2, 5, 4, 8, device=DEVICE), torch.randn(2, 2, 7, 4, 8, device=DEVICE)
    mask = torch.randn(shape, device=DEVICE)
    call = dict(query=query, key=key, value=value, attn_mask=mask > -1 if is_bool else mask)
    assert_close(dispatch_attention_fn(**call, backend="unattn"), dispatch_attention_fn(**call, backend="native"))


def test_causal_grouped_and_broadcast():
    query, (key, value) = torch.randn(2, 5, 4, 8, device=DEVICE), torch.randn(2, 1, 7, 2, 8, device=DEVICE)
    call = dict(query=query, key=key, value=value, is_causal=True, enable_gqa=True, scale=0.2)
    assert_close(dispatch_attention_fn(**call, backend="unattn"), dispatch_attention_fn(**call, backend="native"))


def test_the_lse_and_the_keywords_of_other_backends():
    x, keywords = torch.randn(2, 9, 4, 8, device=DEVICE), dict(return_lse=True, window_size=(2, 1), softcap=2.0)
    out, lse = unattn.attention(x, x, x, **keywords)
    assert_close(dispatch_attention_fn(x, x, x, attention_kwargs=keywords, backend="unattn"), (out, lse[..., 0]))


def test_fp8_is_honoured():
    x = torch.randn(2, 16, 4, 64, device=DEVICE, dtype=torch.bfloat16)
    out = dispatch_attention_fn(x, x, x, attention_kwargs={"fp8": unattn.Fp8()}, backend="unattn")
    assert torch.equal(out, unattn.attention(x, x, x, fp8=unattn.Fp8()))
    assert not torch.equal(out, unattn.attention(x, x, x))


@pytest.mark.parametrize("name", ["sinks", "alibi_slopes", "misspelt"])
def test_other_keywords_are_refused(name):
    x = torch.randn(2, 9, 4, 8, device=DEVICE)
    with pytest.raises(unattn.UnsupportedError, match=f"cannot honour {name}"):
        dispatch_attention_fn(x, x, x, attention_kwargs={name: torch.ones(4, device=DEVICE)}, backend="unattn")


@pytest.mark.parametrize(("build", "argument"), [(wan, "attention_kwargs"), (flux, "joint_attention_kwargs")])
def test_options_that_a_model_would_drop_are_refused(build, argument):
    model, inputs = build(DEVICE)
    expected = model(**inputs, **{argument: {"fp8": unattn.Fp8()}}).sample  # not our affair on another backend
    model.set_attention_backend("unattn")
    assert_close(model(**inputs, **{argument: {"scale": 1.0}}).sample, expected)  # LoRA's
    with pytest.raises(unattn.UnsupportedError, match=f"cannot honour fp8 in {argument}"):
        model(**inputs, **{argument: {"fp8": unattn.Fp8()}})


@pytest.mark.parametrize("build", [cosmos, dit, unet, vae])
def test_a_switch_without_effect_says_so(build, record):
    calls, (model, inputs) = record("diffusers.backend"), build()
    advice = "inside `with diffusers.attention_backend" if build is cosmos else "inside `with unattn.patch"
    with pytest.warns(UserWarning, match=f"no effect on {type(model).__name__}.*{advice}"):
        model.set_attention_backend("unattn")
    expected = model(**inputs, return_dict=False)
    assert not calls
    with warnings.catch_warnings(record=True) as caught, diffusers.attention_backend("unattn"):
        warnings.simplefilter("always")
        for _ in range(2):
            assert_close(model(**inputs, return_dict=False), expected)
    assert bool(calls) == (build is cosmos)
    assert sum("has no effect" in str(each.message) for each in caught) == (build is not cosmos)


def test_decoding_in_a_block_says_so():
    with pytest.warns(UserWarning, match="no effect on AutoencoderKL"), diffusers.attention_backend("unattn"):
        vae()[0].decode(torch.randn(1, 4, 4, 4))


def test_a_switch_that_misses_some_layers_says_so():
    model, _ = wan()
    model.blocks[0].attn2.set_processor(diffusers.models.attention_processor.AttnProcessor2_0())
    with pytest.warns(UserWarning, match="only 1 of 2 attention layers .* AttnProcessor2_0"):
        model.set_attention_backend("unattn")
    with pytest.warns(UserWarning, match="no effect on WanAttention"):
        model.blocks[0].attn2.set_attention_backend("unattn")


def test_an_old_or_missing_library_is_refused(monkeypatch):
    monkeypatch.setattr(diffusers, "__version__", "0.35.0")
    with pytest.raises(ImportError, match=r"or newer, found 0\.35\.0"):
        unattn.integrations.diffusers.register()
    monkeypatch.setitem(sys.modules, "diffusers", None)
    with pytest.raises(ImportError, match=r"pip install 'unattn\[diffusers\]'"):
        unattn.integrations.diffusers.register()


def test_a_changed_private_api_is_refused(monkeypatch):
    monkeypatch.delattr(diffusers.models.attention_dispatch, "_templated_context_parallel_attention")
    monkeypatch.delitem(sys.modules, "unattn.integrations.diffusers.private")
    with pytest.raises(ImportError, match="has changed the private API"):
        importlib.import_module("unattn.integrations.diffusers.private")
