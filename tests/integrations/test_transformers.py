"""Tiny transformers models against eager attention: masks, packing, caches, compilation and refusals."""

import pytest
import torch
import transformers

import unattn
from tests.harness.targets import DEVICE
from tests.integrations.language_models import (
    assert_close,
    each_alone,
    has_dense_mask,
    logits_and_gradients,
    offsets_of,
    padding,
    positions_of,
    tiny,
    tokens,
)
from tests.integrations.sweep import Positional

unattn.integrations.transformers.register()

DECODERS = ["mistral", "gemma2", "gemma3_text", "gpt_oss", "deepseek_v3"]
DOCUMENTS = [[5, 1, 6], [9, 3]]


@pytest.fixture
def calls(record):
    return record("transformers.forward")


def compare(kind, keep=None, **inputs):
    expected = logits_and_gradients(tiny(kind, "eager"), keep, **inputs)
    assert_close(logits_and_gradients(tiny(kind), keep, **inputs), expected)


@pytest.mark.parametrize("side", ["none", "right", "left", "holes"])
@pytest.mark.parametrize("kind", [*DECODERS, "modernbert"])
def test_padding_needs_no_dense_mask(kind, side, calls):
    compare(kind, padding(side), input_ids=tokens(3, 12), attention_mask=padding(side))
    assert not has_dense_mask(calls)
    assert {call["seqlens_KV"] is not None for call in calls} == {side == "right"}


@pytest.mark.parametrize("side", ["none", "right", "left"])
def test_position_bias_and_cross_attention(side, calls):
    compare("t5", input_ids=tokens(3, 12), attention_mask=padding(side), decoder_input_ids=tokens(3, 7))
    assert len(calls) == 6


def test_a_model_that_computes_on_the_mask_gets_a_dense_one(calls):
    compare("doge", padding("left"), input_ids=tokens(3, 12), attention_mask=padding("left"))
    assert has_dense_mask(calls)


def test_a_callers_own_mask_is_the_whole_truth():
    compare("mistral", input_ids=tokens(2, 12), attention_mask=torch.randn(2, 1, 12, 12, device=DEVICE))


@pytest.mark.parametrize("rows", [DOCUMENTS[:1], DOCUMENTS], ids=["one row", "two rows"])
@pytest.mark.parametrize("given", ["positions", "positions with a cache", "offsets"])
@pytest.mark.parametrize("kind", ["gemma2", "gpt_oss"])
def test_packed_documents_do_not_see_each_other(kind, given, rows, calls):
    ids, eager = tokens(len(rows), 12), tiny(kind, "eager")
    alone = [eager(part[None]).logits[0] for row, lens in zip(ids, rows, strict=True) for part in row.split(lens)]
    torch.cat(alone).sin().mean().backward()
    # Rotary embeddings depend only on distances, so offsets need no position_ids here.
    packing = offsets_of(rows) if given == "offsets" else dict(position_ids=positions_of(rows))
    logits, grads = logits_and_gradients(tiny(kind), input_ids=ids, use_cache=given != "positions", **packing)
    assert_close(logits.flatten(0, 1), torch.cat(alone))
    assert_close(grads, {name: x.grad for name, x in eager.named_parameters()})
    assert not has_dense_mask(calls)


@pytest.mark.parametrize("side", ["right", "left"])
def test_offsets_combine_with_padding(side, calls):
    ids, keep, rows = tokens(3, 12), padding(side), [*DOCUMENTS, [4, 8]]
    documents = (positions_of(rows) == 0).cumsum(1)
    visible = (documents[:, :, None] == documents[:, None, :]).tril() & keep[:, None, :].bool()
    expected = tiny("llama", "eager")(ids, attention_mask=torch.where(visible[:, None], 0.0, -1e30)).logits
    logits = tiny("llama")(ids, attention_mask=keep, **offsets_of(rows)).logits
    assert_close(logits[keep.bool()], expected[keep.bool()])
    assert not has_dense_mask(calls)


@pytest.mark.parametrize("side", ["none", "left"])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("kind", DECODERS)
def test_generation(kind, cache, side, calls):
    length = 3 if side == "none" else 7  # so that a window fills up while decoding, or before
    settings = dict(
        inputs=tokens(3, length), attention_mask=padding(side, length), cache_implementation=cache, max_new_tokens=5,
        do_sample=False, output_logits=True, return_dict_in_generate=True, disable_compile=True,
    )  # fmt: skip
    assert_close(tiny(kind).generate(**settings).logits, tiny(kind, "eager").generate(**settings).logits)
    assert not has_dense_mask(calls)


@pytest.mark.parametrize("is_static", [False, True])
@torch.no_grad()
def test_a_prompt_in_chunks(is_static, calls):
    model, ids = tiny("gemma2"), tokens(2, 12)
    cache = transformers.StaticCache(model.config, 16) if is_static else transformers.DynamicCache(config=model.config)
    logits = [model(chunk, past_key_values=cache).logits for chunk in ids.split([2, 3, 5, 2], dim=1)]
    assert_close(torch.cat(logits, 1), tiny("gemma2", "eager")(ids).logits)
    assert not has_dense_mask(calls)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing(use_reentrant):
    inputs = dict(input_ids=tokens(3, 12), attention_mask=padding("right"), decoder_input_ids=tokens(3, 7))
    model = tiny("t5")
    model.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
    assert_close(logits_and_gradients(model, **inputs), logits_and_gradients(tiny("t5", "eager"), **inputs))


@pytest.mark.parametrize("case", ["padded", "packed", "checkpointed"])
# The `kernels` package, which newer transformers use, sets a global in every attention layer.
@torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True)
def test_fullgraph_training(case):
    torch.compiler.reset()
    model, graphs = tiny("gemma2"), []
    if case == "checkpointed":
        model.gradient_checkpointing_enable()

    def keep_graph(graph, example_inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, example_inputs)

    model.compile(fullgraph=True, backend=keep_graph)
    for rows, side in (([*DOCUMENTS, [12]], "left"), ([[12], [2, 2, 8], [4, 4, 3, 1]], "right")):
        keep = padding(side) if case == "padded" else None
        positions = positions_of([[12]] * 3 if case == "padded" else rows)
        inputs = dict(input_ids=tokens(3, 12), attention_mask=keep, position_ids=positions, use_cache=False)
        expected = logits_and_gradients(tiny("gemma2", "eager"), keep, **inputs)
        assert_close(logits_and_gradients(model, keep, **inputs), expected)
    (graph,) = graphs
    nodes = [node for module in graph.modules() if hasattr(module, "graph") for node in module.graph.nodes]
    shapes = [str(list(getattr(node.meta.get("example_value"), "shape", ()))) for node in nodes]
    assert "[3, 12, 4, 8]" in shapes and "[3, 1, 12, 12]" not in shapes


@pytest.mark.parametrize("kind", ["llama", "mistral", "modernbert"])
@pytest.mark.parametrize("names", [(), ("attention_mask",), ("attention_mask", "position_ids")], ids=len)
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*jit.trace.*:DeprecationWarning")
@pytest.mark.torchscript
@torch.no_grad()
def test_a_traced_model_takes_other_lengths_padding_and_documents(kind, names):
    def inputs(rows, side):
        length = sum(rows[0])
        given = dict(attention_mask=padding(side, length), position_ids=positions_of(rows))
        return tokens(3, length), *(given[name] for name in names)

    traced = torch.jit.trace(Positional(tiny(kind), ["input_ids", *names]), inputs([[9]] * 3, "left"))
    rows = [*DOCUMENTS, [12]] if "position_ids" in names else [[12]] * 3
    ids, *rest = inputs(rows, "right")
    keep = rest[0] if rest else torch.ones_like(ids)
    assert_close(traced(ids, *rest)[keep.bool()], each_alone(tiny(kind, "eager"), ids, rows, keep))


def test_compiled_decoding_from_a_static_cache():
    torch.compiler.reset()
    compiling = transformers.CompileConfig(fullgraph=True, backend="aot_eager", mode=None)
    compiling._compile_all_devices = True
    settings = dict(inputs=tokens(3, 7), attention_mask=padding("left", 7), max_new_tokens=5, do_sample=False)
    torch._dynamo.utils.counters.clear()
    result = tiny("llama").generate(**settings, cache_implementation="static", compile_config=compiling)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1
    assert result.tolist() == tiny("llama", "eager").generate(**settings).tolist()


@pytest.mark.parametrize(("is_causal", "window"), [(None, None), (False, None), (True, 3), (False, 3)])
def test_without_a_mask_the_layers_settings_count(is_causal, window):
    layer, x = tiny("llama").model.layers[0].self_attn, torch.randn(2, 4, 9, 8, device=DEVICE)
    distance = torch.arange(9, device=DEVICE)[:, None] - torch.arange(9, device=DEVICE)
    visible = (distance.abs() < (window or 9)) & ((distance >= 0) | (is_causal is False))
    out, _ = transformers.AttentionInterface()["unattn"](layer, x, x, x, is_causal=is_causal, sliding_window=window)
    assert_close(out.transpose(1, 2), torch.nn.functional.scaled_dot_product_attention(x, x, x, visible))


def test_a_window_is_not_applied_again_over_a_cache_without_a_mask():
    """As in DiffusionGemma's decoder."""
    layer, x = tiny("llama").model.layers[0].self_attn, torch.randn(2, 4, 9, 8, device=DEVICE)
    out, _ = transformers.AttentionInterface()["unattn"](layer, x[:, :, 3:], x, x, is_causal=False, sliding_window=4)
    assert_close(out.transpose(1, 2), torch.nn.functional.scaled_dot_product_attention(x[:, :, 3:], x, x))


def test_indices_select_keys():
    """As in DeepSeek V3.2."""
    layer, x = tiny("llama").model.layers[0].self_attn, torch.randn(2, 4, 9, 8, device=DEVICE)
    own = torch.arange(9, device=DEVICE)
    indices = torch.stack([own - 2, own, own + 1], 1).expand(2, -1, -1)
    visible = (own[:, None] == own) | (own[:, None] - 2 == own)  # the layer is causal
    out, _ = transformers.AttentionInterface()["unattn"](layer, x, x, x, indices=indices)
    assert_close(out.transpose(1, 2), torch.nn.functional.scaled_dot_product_attention(x, x, x, visible))


def test_a_mask_moves_between_devices_and_stays_lazy():
    model = tiny("mistral")
    embeds = model.model.embed_tokens(tokens(3, 12))
    mask = transformers.masking_utils.create_causal_mask(model.config, embeds, padding("left"), None)
    moved = mask.to("meta", non_blocking=True)
    assert moved.options["attn_mask"].is_meta and moved.options["attn_mask"].shape == (3, 1, 1, 12)
    assert torch.cat([mask, mask]).shape == (6, 1, 12, 12) and mask.to(torch.float64).dtype == torch.float64


@pytest.mark.parametrize("name", ["indices", "block_indices", "sinks", "head_mask", "output_attentions"])
def test_keywords_that_change_the_meaning_are_refused(name):
    with pytest.raises(unattn.UnsupportedError, match=f"cannot honour {name}"):
        tiny("llama")(tokens(1, 4), **{name: True if name == "output_attentions" else torch.zeros(4)})


@pytest.mark.parametrize("kind", ["bloom", "gpt_neo"])
def test_a_model_that_bypasses_the_interface_is_refused(kind):
    with pytest.raises(unattn.UnsupportedError, match="does not go through"):
        tiny(kind)
    with pytest.raises(unattn.UnsupportedError, match="does not go through"):
        tiny(kind, "eager").set_attn_implementation("unattn")


def test_switching_reaches_every_layer(calls):
    unattn.integrations.transformers.register()  # again
    model = tiny("t5", "eager")
    model.set_attn_implementation("unattn")
    model(tokens(1, 4), decoder_input_ids=tokens(1, 3))
    assert len(calls) == 6
