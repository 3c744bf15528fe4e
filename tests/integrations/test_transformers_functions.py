"""Chunks, image blocks and other overlays run as a mask_mod, and give eager attention's results."""

import importlib

import pytest
import torch
import transformers
from transformers.masking_utils import create_causal_mask

import unattn
from tests.harness.targets import DEVICE, problem_of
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

IMAGE, ONE_LAYER = 2, dict(num_hidden_layers=1, no_rope_layers=[1])


@pytest.fixture
def calls(record):
    return record("transformers.forward")


@pytest.fixture
def no_dense_mask(monkeypatch):
    """transformers' function, which all our dense masks start from, may make only one query's."""
    masks = importlib.import_module("unattn.integrations.transformers.masks")
    build = masks.sdpa_mask

    def build_one_row(**arguments):
        assert arguments["q_length"] == 1
        return build(**arguments)

    monkeypatch.setattr(masks, "sdpa_mask", build_one_row)


def tapes_of(calls):
    """What a kernel would be compiled for, at each call with a function."""
    found = [problem_of(**call).mods for call in calls if call["mask_mod"] is not None]
    assert found and not has_dense_mask(calls)
    assert [mods.mask.unsupported for mods in found if mods.mask and mods.mask.graph is None] == []
    return [mods.tape for mods in found]


def gemma3(implementation):
    vision = dict(
        hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2, image_size=12, patch_size=4
    )
    text = tiny("gemma3_text", "eager").config.to_dict()
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision, mm_tokens_per_image=9, image_token_index=IMAGE
    )
    torch.manual_seed(1)
    model = transformers.AutoModelForImageTextToText.from_config(config, attn_implementation=implementation)
    torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight)  # it starts at zero
    return model.to(DEVICE)


def with_images(starts, length=16):
    """An image in each row, longer than the window."""
    places = torch.arange(length, device=DEVICE) - torch.tensor(starts, device=DEVICE)[:, None]
    is_image = (places >= 0) & (places < 9)
    return dict(
        input_ids=tokens(len(starts), length).masked_fill(is_image, IMAGE),
        token_type_ids=is_image.long(),
        pixel_values=torch.randn(len(starts), 3, 12, 12, device=DEVICE),
    )


@pytest.mark.parametrize("side", ["none", "right", "left", "holes"])
def test_chunks(side, calls, no_dense_mask):
    inputs = dict(input_ids=tokens(3, 12), attention_mask=padding(side))
    expected = logits_and_gradients(tiny("llama4_text", "eager"), padding(side), **inputs)
    assert_close(logits_and_gradients(tiny("llama4_text"), padding(side), **inputs), expected)
    assert len(tapes_of(calls)) == 1 and calls[1]["is_causal"]


@pytest.mark.parametrize("length", [11, 12])
@pytest.mark.parametrize("side", ["none", "left"])
def test_tokens_that_fit_one_chunk_are_plainly_causal(side, length, calls):
    inputs = dict(input_ids=tokens(3, length), attention_mask=padding(side, length), keep=padding(side, length))
    actual, expected = (
        logits_and_gradients(tiny("llama4_text", name, attention_chunk_size=11), **inputs)
        for name in ("unattn", "eager")
    )
    assert_close(actual, expected)
    assert (calls[0]["mask_mod"] is None) == (length == 11)


@pytest.mark.parametrize("is_padded", [False, True])
def test_image_tokens_see_each_other(is_padded, calls, no_dense_mask):
    keep = padding("left", 16)[:2] if is_padded else None
    inputs = with_images([1, 6]) | dict(attention_mask=keep)
    expected = logits_and_gradients(gemma3("eager"), keep, **inputs)
    assert_close(logits_and_gradients(gemma3("unattn"), keep, **inputs), expected)
    assert len(tapes_of(calls)) == 2


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("kind", ["chunks", "images"])
def test_generation(kind, cache, calls, no_dense_mask):
    build = gemma3 if kind == "images" else lambda name: tiny("llama4_text", name)
    settings = with_images([1, 6]) if kind == "images" else dict(input_ids=tokens(2, 16))
    settings |= dict(
        attention_mask=padding("left", 16)[:2], cache_implementation=cache, max_new_tokens=6, do_sample=False,
        output_logits=True, return_dict_in_generate=True, disable_compile=True,
    )  # fmt: skip
    if (kind, cache) == ("chunks", "static") and transformers.__version__.startswith("5.17."):
        pytest.skip("this transformers raises a TypeError here, with eager attention too")
    assert_close(build("unattn").generate(**settings).logits, build("eager").generate(**settings).logits)
    assert tapes_of(calls)


@pytest.mark.parametrize("is_static", [False, True])
@torch.no_grad()
def test_a_growing_cache_needs_no_new_kernel(is_static, calls, no_dense_mask):
    model, ids = tiny("llama4_text"), tokens(2, 20)
    cache = transformers.StaticCache(model.config, 24) if is_static else transformers.DynamicCache(config=model.config)
    logits = [model(part, past_key_values=cache).logits for part in ids.split([6, 3, 5, 6], dim=1)]
    assert_close(torch.cat(logits, 1), tiny("llama4_text", "eager")(ids).logits)
    assert len(set(tapes_of(calls)[1:])) == 1


def run_overlay(implementation, ids, **overlays):
    model = tiny("llama", implementation)
    mask = create_causal_mask(model.config, model.model.embed_tokens(ids), None, None, **overlays)
    return logits_and_gradients(model, input_ids=ids, attention_mask=mask)


GROUPS = torch.tensor([[0, 0, 1, 1, 0, 2, 2, 1, 0]], device=DEVICE)
OVERLAYS = {
    "groups that are not runs": (True, lambda b, h, q, kv: GROUPS[b, q] == GROUPS[b, kv]),
    "operators": (True, lambda b, h, q, kv: ~((1 + q * 2 - kv) % 3 != 0) | (-(kv - q) < 2)),
    "functions": (True, lambda b, h, q, kv: torch.where(q > 4, torch.div(kv, 2, rounding_mode="trunc"), q) >= 1),
    "the head": (False, lambda b, h, q, kv: q - kv <= h + 1),
    "a reduction": (False, lambda b, h, q, kv: (GROUPS[:, q] == GROUPS[:, kv]).all()),
    "a cast": (False, lambda b, h, q, kv: (q - kv).to(torch.bool) == (kv % 2 == 1)),
}


@pytest.mark.parametrize("name", OVERLAYS)
def test_an_overlay_is_a_function_only_if_kernels_can_compile_it(name, calls):
    (is_function, overlay), ids = OVERLAYS[name], tokens(1, 9)
    overlays = dict(and_mask_function=lambda b, h, q, kv: overlay(b, h, q, kv) | (q == kv))
    assert_close(run_overlay("unattn", ids, **overlays), run_overlay("eager", ids, **overlays))
    assert tapes_of(calls) if is_function else has_dense_mask(calls)


def test_a_new_prefix_length_needs_no_new_kernel(calls):
    ids = tokens(1, 9)
    for prefix in (3, 5):
        overlays = dict(or_mask_function=lambda b, h, q, kv, prefix=prefix: kv < prefix)
        assert_close(run_overlay("unattn", ids, **overlays), run_overlay("eager", ids, **overlays))
    assert len(set(tapes_of(calls))) == 1


@pytest.mark.parametrize("given", ["positions", "offsets"])
@torch.no_grad()
def test_documents_with_chunks_and_padding(given, calls, no_dense_mask):
    ids, rows, keep = tokens(3, 12), [[5, 1, 6], [3, 9], [1, 11]], padding("right")
    inputs = dict(position_ids=positions_of(rows)) | (offsets_of(rows) if given == "offsets" else {})
    logits = tiny("llama4_text")(ids, attention_mask=keep, **inputs).logits
    assert_close(logits[keep.bool()], each_alone(tiny("llama4_text", "eager"), ids, rows, keep))
    assert tapes_of(calls)


@pytest.mark.parametrize("backend", ["sdpa", "math"])
@torch.no_grad()
def test_a_named_backend_gets_what_it_can_run(backend, calls):
    ids = tokens(2, 12)
    with unattn.use_backend(backend):
        logits = tiny("llama4_text", **ONE_LAYER)(ids).logits
    assert_close(logits, tiny("llama4_text", "eager", **ONE_LAYER)(ids).logits)
    assert has_dense_mask(calls) == (backend == "sdpa")


def test_a_function_follows_its_layer_to_another_device(no_dense_mask):
    model = tiny("llama4_text")
    embeds = model.model.embed_tokens(tokens(3, 12))
    mask = transformers.masking_utils.create_chunked_causal_mask(model.config, embeds, padding("left"), None)
    x = torch.empty(3, 4, 12, 8, device="meta")
    out, _ = transformers.AttentionInterface()["unattn"](model, x, x, x, mask.to("meta"))
    assert out.is_meta and mask.options["mask_mod"].device == DEVICE


@pytest.mark.parametrize("how", ["checkpointed", "each layer"])
# The `kernels` package, which newer transformers use, sets a global in every attention layer.
@torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True)
def test_compiled_training(how):
    torch.compiler.reset()
    settings, graphs = ONE_LAYER | dict(moe_layers=[]), []
    model = tiny("llama4_text", **settings)
    if how == "checkpointed":
        model.gradient_checkpointing_enable()

    def keep_graph(graph, example_inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, example_inputs)

    (model.model.layers[0] if how == "each layer" else model).compile(fullgraph=True, backend=keep_graph)
    for side in ("left", "right"):
        inputs = dict(input_ids=tokens(3, 12), attention_mask=padding(side), keep=padding(side), use_cache=False)
        expected = logits_and_gradients(tiny("llama4_text", "eager", **settings), **inputs)
        assert_close(logits_and_gradients(model, **inputs), expected)
    (graph,) = graphs
    nodes = [node for module in graph.modules() if hasattr(module, "graph") for node in module.graph.nodes]
    shapes = [tuple(getattr(node.meta.get("example_value"), "shape", ())) for node in nodes]
    assert (3, 12, 4, 8) in shapes and (12, 12) not in [shape[-2:] for shape in shapes]


class Overlaid(torch.nn.Module):
    """Gemma's masks, without its vision tower."""

    def __init__(self, implementation):
        super().__init__()
        self.model = tiny("gemma3_text", implementation, num_hidden_layers=1, layer_types=["sliding_attention"])

    def forward(self, ids, keep, blocks):
        make_masks = transformers.models.gemma3.modeling_gemma3.create_masks_for_vision_model
        masks = make_masks(self.model.config, self.model.model.embed_tokens(ids), keep, None, None, blocks)
        return self.model(ids, attention_mask=masks, use_cache=False).logits


@pytest.mark.parametrize(
    ("kind", "how"),
    [
        ("chunks", "export"),
        pytest.param("chunks", "trace", marks=pytest.mark.torchscript),
        ("images", "export"),
        ("images", "compile"),
    ],
)
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*jit.trace.*:DeprecationWarning")
@torch.no_grad()
def test_a_recorded_model_takes_other_lengths_and_masks(kind, how, no_dense_mask):
    torch.compiler.reset()

    def build(name):
        if kind == "images":
            return Overlaid(name)
        settings = ONE_LAYER | dict(attention_chunk_size=10, moe_layers=[], use_cache=False)
        return Positional(tiny("llama4_text", name, **settings), ["input_ids", "attention_mask"])

    def inputs(length, side):
        blocks = (torch.arange(length, device=DEVICE) // (length // 3) - 1).repeat(3, 1)
        return (tokens(3, length), padding(side, length), blocks)[: 2 + (kind == "images")]

    example = inputs(9, "right")
    if how == "export":
        lengths = ({1: torch.export.Dim.DYNAMIC},) * len(example)
        shapes = lengths if kind == "images" else (lengths,)
        program = torch.export.export(build("unattn"), example, dynamic_shapes=shapes).module()
    elif how == "trace":
        program = torch.jit.trace(build("unattn"), example)
    else:
        program = torch.compile(build("unattn"), fullgraph=True, backend="eager")
    given = inputs(17, "left")
    assert_close(program(*given)[given[1].bool()], build("eager")(*given)[given[1].bool()])
