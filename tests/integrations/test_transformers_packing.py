"""Each packed document equals itself run alone on eager attention, or else the call warns."""

import concurrent.futures
import itertools
import threading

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
pytestmark = pytest.mark.filterwarnings("error:.*unattn")

ROWS = [[5, 1, 6], [3, 9], [1, 11]]


def logits_of(model, ids, keep=None, **inputs):
    logits = model(ids, attention_mask=keep, **inputs).logits
    return logits.flatten(0, 1) if keep is None else logits[keep.bool()]


@pytest.mark.parametrize("case", ["cache", "no cache", "ones", "right", "offsets"])
@pytest.mark.parametrize("kind", ["gemma4_text", "persimmon", "modernbert", "llama4_text", "doge"])
def test_logits_and_gradients(kind, case, record):
    calls, ids, settings = record("transformers.forward"), tokens(3, 12), {"keep_window_size": 12}
    keep = padding("right") if case == "right" else torch.ones_like(ids)
    inputs = dict(position_ids=positions_of(ROWS) * keep, use_cache=case != "no cache")
    inputs |= (
        offsets_of(ROWS) if case == "offsets" else dict(attention_mask=keep if case in ("ones", "right") else None)
    )
    eager = tiny(kind, "eager", **settings)
    expected = each_alone(eager, ids, ROWS, keep)
    expected.sin().mean().backward()
    grads = {name: x.grad for name, x in eager.named_parameters() if x.grad is not None}
    assert_close(logits_and_gradients(tiny(kind, **settings), keep, input_ids=ids, **inputs), (expected, grads))
    assert has_dense_mask(calls) == (kind == "doge")


@pytest.mark.parametrize("kind", ["mistral", "modernbert", "llama4_text"])
@pytest.mark.parametrize("value", [0, 1, -1], ids="pads at position {}".format)
@torch.no_grad()
def test_masked_pads_start_no_document(kind, value):
    """One pad is in the middle of a document, and the others come first."""
    ids, rows = tokens(2, 12), [[2, 6, 4], [5, 7]]
    keep = torch.ones_like(ids)
    keep[0, :2] = keep[1, 8] = 0
    positions = torch.where(keep.bool(), positions_of(rows), value)
    assert_close(
        logits_of(tiny(kind), ids, keep, position_ids=positions), each_alone(tiny(kind, "eager"), ids, rows, keep)
    )


@torch.no_grad()
def test_only_the_last_logits_with_shared_keys():
    ids, rows = tokens(1, 12), [[7, 5]]
    logits = logits_of(tiny("gemma4_text"), ids, position_ids=positions_of(rows), logits_to_keep=7)
    assert_close(logits, each_alone(tiny("gemma4_text", "eager"), ids, rows)[-7:])


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing(use_reentrant):
    inputs, model = dict(input_ids=tokens(3, 12), position_ids=positions_of(ROWS)), tiny("modernbert")
    expected = logits_and_gradients(model, **inputs)
    assert_close(expected[0].flatten(0, 1), each_alone(tiny("modernbert", "eager"), inputs["input_ids"], ROWS))
    model = tiny("modernbert")
    model.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
    assert_close(logits_and_gradients(model, **inputs), expected)


@torch.no_grad()
def test_forward_called_directly_with_positional_arguments():
    model, ids = tiny("modernbert").model, tokens(1, 12)
    assert_close(model.forward(ids, None, positions_of([[7, 5]]))[0][:, 7:], model(ids[:, 7:])[0])


def test_threads_keep_their_own_documents():
    model, ids, barrier = tiny("modernbert"), tokens(1, 12), threading.Barrier(2, timeout=60)

    @model.model.embeddings.register_forward_hook
    def meet_before_the_masks_are_made(*args):
        barrier.wait()

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda row: logits_of(model, ids, position_ids=positions_of([row])), ROWS[:2]))
    assert_close(results, [each_alone(tiny("modernbert", "eager"), ids, [row]) for row in ROWS[:2]])


@pytest.mark.parametrize("is_static", [False, True])
@pytest.mark.parametrize("kind", ["gemma2", "llama4_text"])
@torch.no_grad()
def test_documents_that_start_after_cached_tokens(kind, is_static, record):
    model, ids, rows, calls = tiny(kind), tokens(2, 14), [[6, 7], [7, 2, 4]], record("transformers.forward")
    cache = transformers.StaticCache(model.config, 16) if is_static else transformers.DynamicCache(config=model.config)
    chunks = zip(ids[:, :13].split([5, 8], 1), positions_of(rows).split([5, 8], 1), strict=True)
    logits = torch.cat([model(x, position_ids=positions, past_key_values=cache).logits for x, positions in chunks], 1)
    assert_close(logits.flatten(0, 1), each_alone(tiny(kind, "eager"), ids[:, :13], rows))
    assert not has_dense_mask(calls)
    with pytest.warns(UserWarning, match="cache holds packed documents"):
        model(ids[:, 13:], past_key_values=cache)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generating_from_packed_documents_warns(cache):
    ids, rows = tokens(1, 12), [[7, 5]]
    settings = dict(max_new_tokens=2, output_logits=True, return_dict_in_generate=True, disable_compile=True)
    with pytest.warns(UserWarning, match="cache holds packed documents"):
        result = tiny("llama").generate(ids, position_ids=positions_of(rows), cache_implementation=cache, **settings)
    assert_close(result.logits[0][0], each_alone(tiny("llama", "eager"), ids, rows)[-1])


@torch.no_grad()
def test_positions_from_zero_after_cached_tokens_warn():
    ids, caches = tokens(1, 12), [transformers.DynamicCache(), transformers.DynamicCache()]

    def run(model, cache):
        return [model(x, position_ids=positions_of([[6]]), past_key_values=cache).logits for x in ids.chunk(2, 1)]

    with pytest.warns(UserWarning, match="start from 0 after cached tokens"):
        assert_close(run(tiny("llama"), caches[0]), run(tiny("llama", "eager"), caches[1]))


@pytest.mark.parametrize("case", ["cache", "no cache", "ones"])
@pytest.mark.parametrize(
    ("positions", "documents", "doubt"),
    [
        ([0, 1, 2, 3, 4, 5, 3, 4, 5], [9], "jump or repeat"),
        ([0, 1, 2, 7, 8, 0, 1, 1, 2], [5, 4], "jump or repeat"),
        ([0, 0, 0, 0, 1, 2], [1, 1, 1, 3], "repeat their lowest value"),
    ],
    ids=str,
)
@torch.no_grad()
def test_doubtful_positions_have_one_meaning_and_warn(positions, documents, doubt, case):
    ids, positions = tokens(1, len(positions)), torch.tensor([positions], device=DEVICE)
    eager, parts = tiny("llama", "eager"), zip(ids.split(documents, 1), positions.split(documents, 1), strict=True)
    expected = torch.cat([logits_of(eager, x, torch.ones_like(x), position_ids=places) for x, places in parts])
    keep = torch.ones_like(ids) if case == "ones" else None
    with pytest.warns(UserWarning, match=doubt):
        assert_close(
            logits_of(tiny("llama"), ids, keep, position_ids=positions, use_cache=case != "no cache"), expected
        )


@pytest.mark.parametrize("use_cache", [False, True])
@torch.no_grad()
def test_positions_with_several_axes(use_cache):
    """An image's patches share a time. Only a fourth axis, the text's own, marks documents."""
    ids, model, eager = tokens(1, 6), tiny("qwen2_vl_text"), tiny("qwen2_vl_text", "eager")
    axes = torch.tensor([[[0, 0, 0, 0, 2, 3]], [[0, 0, 1, 1, 2, 3]], [[0, 1, 0, 1, 2, 3]]], device=DEVICE)
    assert_close(model(ids, position_ids=axes, use_cache=use_cache)[0], eager(ids, position_ids=axes)[0])
    packed = model(ids, position_ids=torch.cat([positions_of([[4, 2]])[None], axes]), use_cache=use_cache)[0]
    assert_close(packed[:, 4:], eager(ids[:, 4:], position_ids=axes[..., 4:])[0])


@pytest.mark.parametrize(
    ("kind", "settings", "reason", "is_compiled"),
    [
        ("llama4_text", {"floor_scale": 8}, "attn_temperature_tuning", False),
        *[("lfm2", {}, "conv layers mix tokens", each) for each in (False, True)],
        *[("layoutlm", {"num_hidden_layers": 1}, "makes its mask", each) for each in (False, True)],
    ],
    ids=str,
)
@torch.no_grad()
def test_a_model_that_mixes_documents_warns(kind, settings, reason, is_compiled):
    torch.compiler.reset()
    ids, model, eager = tokens(1, 12), tiny(kind, **settings), tiny(kind, "eager", **settings)
    if is_compiled:
        model.compile(fullgraph=True, backend="aot_eager")
    assert_close(logits_of(model, ids, position_ids=positions_of([[12]])), logits_of(eager, ids))
    with pytest.warns(UserWarning, match=reason):
        model(ids, position_ids=positions_of([[7, 5]]))


@pytest.mark.parametrize(
    ("how", "side"), [("graph breaks", "right"), *itertools.product(["fullgraph", "export"], ["none", "right"])]
)
@torch.no_grad()
def test_a_recorded_model_finds_new_documents(how, side):
    torch.compiler.reset()
    names = ["input_ids", "position_ids", "attention_mask"][: 2 + (side != "none")]

    def inputs(rows):
        return (tokens(3, sum(rows[0])), positions_of(rows), padding(side, sum(rows[0])))[: len(names)]

    program = Positional(tiny("persimmon", num_hidden_layers=1), names)
    if how == "export":
        lengths = ({1: torch.export.Dim.DYNAMIC},) * len(names)
        program = torch.export.export(program, inputs([[9]] * 3), dynamic_shapes=(lengths,)).module()
    else:
        program = torch.compile(program, fullgraph=how == "fullgraph", backend="eager")
    for rows in ([[12]] * 3, ROWS):
        ids, positions, *keep = inputs(rows)
        logits = program(ids, positions, *keep)
        expected = each_alone(tiny("persimmon", "eager", num_hidden_layers=1), ids, rows, *keep)
        assert_close(logits[keep[0].bool()] if keep else logits.flatten(0, 1), expected)


@torch.no_grad()
def test_a_decoding_step_reads_no_tensor():
    class Reads(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.add(function.__name__)
            return function(*args, **kwargs or {})

    model, cache, seen, positions = tiny("gemma2"), transformers.DynamicCache(), set(), positions_of([[6]])
    model(tokens(1, 5), position_ids=positions[:, :5], past_key_values=cache)
    with Reads():
        model(tokens(1, 1), position_ids=positions[:, 5:], past_key_values=cache)
    assert "linear" in seen and not seen & {"item", "tolist", "nonzero", "__bool__", "__int__", "cpu"}
