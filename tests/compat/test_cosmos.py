"""The stand-in for Cosmos's attention package."""

import enum
import inspect

import pytest
import torch

import unattn
from tests.compat.flash_cases import integers, normal
from tests.harness import oracle
from tests.harness.checker import assert_close
from tests.harness.neighborhood_oracle import attend_neighborhood
from tests.harness.running import results_of
from tests.harness.targets import DEVICE, DTYPE
from tests.vendors.machine import pretend
from unattn.compat import cosmos

Theirs = enum.Enum("CausalType", {"TopLeft": 0, "BottomRight": 1, "DontCare": 2})
_LAST = "backend=None, return_lse=False, backend_kwargs=None"
_WINDOW = "query, key, value, window_size=-1, stride=1, dilation=1"
# Those of cosmos-transfer2.5.
SIGNATURES = {
    "attention": "query, key, value, is_causal=False, causal_type=None, scale=None, seqlens_Q=None, seqlens_KV=None, "
    f"cumulative_seqlen_Q=None, cumulative_seqlen_KV=None, max_seqlen_Q=None, max_seqlen_KV=None, {_LAST}",
    "multi_dimensional_attention": f"{_WINDOW}, is_causal=False, scale=None, {_LAST}",
    "spatio_temporal_attention": f"{_WINDOW}, scale=None, {_LAST}",
    "multi_dimensional_attention_varlen": f"query, key, value, metadata, scale=None, {_LAST}",
    "merge_attentions": "outputs, lse_tensors, torch_compile=False",
    "generate_varlen_parameters": "query, key, value, seqlens_Q=None, seqlens_KV=None",
    "generate_multi_dim_varlen_parameters": "token_layout_list, head_dim, device, dtype, requires_grad, "
    "window_size_list=None, stride_list=None, dilation_list=None, is_causal=False, **kwargs",
}


def qkv(queries, keys=None):
    shapes = (*queries, 4, 32), (*(keys or queries), 2, 32), (*(keys or queries), 2, 32)
    return [normal(*shape).requires_grad_() for shape in shapes]


def compare(run, right, tensors):
    """The output, the LSE and the gradients through both. `right` gives the LSE with a last axis of 1."""
    expected = results_of(lambda *x: [(each := right(*x))[0], each[1][..., 0]], *tensors)
    for ours, theirs in zip(results_of(run, *tensors), expected, strict=True):
        assert_close(ours, theirs, dtype=DTYPE)


def joined(parts):
    return [torch.cat([each.flatten(1, -3) for each in results], 1) for results in zip(*parts, strict=True)]


def compiled(function):
    return torch.compile(function, fullgraph=True, backend="aot_eager")


def grids_of(grids, **options):
    return cosmos.generate_multi_dim_varlen_parameters(grids, 32, DEVICE, DTYPE, True, **options)


@pytest.mark.parametrize("name", SIGNATURES)
def test_the_signature_is_the_real_one(name):
    parameters = inspect.signature(getattr(cosmos, name)).parameters.values()
    assert ", ".join(str(each.replace(annotation=each.empty)) for each in parameters) == SIGNATURES[name]


@pytest.mark.parametrize("causal_type", [*Theirs, *cosmos.CausalType])
def test_dense(causal_type):
    tensors = qkv((2, 12), (2, 12 if causal_type.name == "DontCare" else 20))
    lengths = cosmos.generate_varlen_parameters(*tensors)
    compare(
        lambda *x: cosmos.attention(*x, True, causal_type, 0.2, None, None, *lengths, None, True),
        lambda *x: oracle.attend_batch(*x, causal=True, bottom_right=causal_type.name == "BottomRight", scale=0.2),
        tensors,
    )


@pytest.mark.parametrize("form", ["lengths", "offsets", "compiled"])
def test_packed(form):
    tensors, q_lens, kv_lens = qkv((1, 12), (1, 20)), [3, 9], [9, 11]
    lengths = integers(q_lens), integers(kv_lens)
    if form != "lengths":
        lengths = None, None, *cosmos.generate_varlen_parameters(*tensors, *lengths)
        assert [lengths[2].tolist(), lengths[3].dtype, *lengths[4:]] == [[0, 3, 12], torch.int32, 9, 11]

    def run(*x):
        return cosmos.attention(*x, True, Theirs.BottomRight, None, *lengths, return_lse=True)

    def right(q, k, v):
        sequences = zip(q.split(q_lens, 1), k.split(kv_lens, 1), v.split(kv_lens, 1), strict=True)
        return joined(oracle.attend_batch(*each, causal=True, bottom_right=True) for each in sequences)

    compare(compiled(run) if form == "compiled" else run, right, tensors)


def test_merging_three_parts():
    def run(q, k, v):
        parts = [cosmos.attention(q, *kv, return_lse=True) for kv in zip(k.chunk(3, 1), v.chunk(3, 1), strict=True)]
        return cosmos.merge_attentions([out for out, _ in parts], [lse for _, lse in parts], torch_compile=False)

    compare(run, oracle.attend_batch, qkv((2, 12), (2, 20)))


@pytest.mark.parametrize(
    "grid, given, meaning",
    [
        ((9,), (), (-1,)),
        ((7, 8), ((3, 4), (1, 2), (2, 1), (False, True)), None),
        ((1, 7, 8), (3, 2, 2), ((1, 3, 3), (1, 2, 2), (1, 2, 2))),
    ],
)
def test_a_grid(grid, given, meaning):
    compare(
        lambda *x: cosmos.multi_dimensional_attention(*x, *given, scale=0.2, return_lse=True),
        lambda *x: attend_neighborhood(*x, *(meaning or given), scale=0.2),
        qkv((2, *grid)),
    )


def test_video_is_causal_in_time_and_may_be_float8():
    tensors = qkv((1, 3, 4, 5))
    compare(
        lambda *x: cosmos.spatio_temporal_attention(*x, (-1, 3, 3), return_lse=True),
        lambda *x: attend_neighborhood(*x, (-1, 3, 3), is_causal=(True, False, False)),
        tensors,
    )
    stored = [x.detach().to(torch.float8_e4m3fn) for x in tensors]
    right, _ = attend_neighborhood(*stored, -1, is_causal=(True, False, False))
    assert cosmos.is_fp8(stored[0].dtype) and not cosmos.is_fp8(DTYPE)
    assert_close(cosmos.spatio_temporal_attention(*stored), right)


@pytest.mark.parametrize("wrap", [lambda function: function, compiled], ids=["eager", "compiled"])
def test_packed_grids(wrap):
    grids, windows, strides = [(4, 5), (4, 5), (6, 3)], [(3, -1), (3, -1), (2, 2)], [(1, 1), (1, 1), (2, 1)]
    metadata = grids_of(grids, window_size_list=windows, stride_list=strides, is_causal=(False, True))

    def right(*tensors):
        samples = zip(grids, windows, strides, *(x.split([20, 20, 18], 1) for x in tensors), strict=True)
        return joined(
            attend_neighborhood(*(x.unflatten(1, grid) for x in own), window, stride, 1, (False, True))
            for grid, window, stride, *own in samples
        )

    tensors = qkv((1, 58))
    compare(wrap(lambda *x: cosmos.multi_dimensional_attention_varlen(*x, metadata, return_lse=True)), right, tensors)
    assert_close(cosmos.multi_dimensional_attention_varlen(*tensors, metadata), right(*tensors)[0])


def test_keywords_without_a_backend_are_ignored_with_a_warning():
    tensors = qkv((1, 5))
    with pytest.warns(UserWarning, match="no backend is named"):
        assert_close(cosmos.attention(*tensors, backend_kwargs={"num_splits": 2}), oracle.attend_batch(*tensors)[0])


def test_a_supported_backend_may_be_named(monkeypatch):
    x = torch.randn(1, 20, 2, 32, dtype=torch.bfloat16)
    with pretend("H100") as machine:
        monkeypatch.setattr(cosmos, "describe_device", lambda: machine.device)
        machine.use_named("flash2", "flash3", "natten")
        machine.flash3(), machine.natten()
        assert cosmos.FLASH3_SUPPORTED and cosmos.NATTEN_SUPPORTED and not cosmos.FLASH2_SUPPORTED
        for name, keywords in (("flash3", {"deterministic": True}), ("natten", None)):
            out = cosmos.attention(x, x, x, backend=name, backend_kwargs=keywords)
            assert_close(out, oracle.attend_batch(x, x, x)[0])
        with pytest.raises(unattn.UnsupportedError, match="needs flash-attn"):
            cosmos.attention(x, x, x, backend="flash2")


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda *x: cosmos.attention(*x, True, enum.Enum("Other", "Middle").Middle), "causal_type must be"),
        (lambda *x: cosmos.spatio_temporal_attention(*x), r"query must be \[batch, T"),
        (lambda *x: cosmos.multi_dimensional_attention(*x, (2, 2)), "window_size must be one value"),
        (lambda *x: cosmos.merge_attentions(x, x[0]), "lse_tensors must be a list"),
        (lambda *x: cosmos.generate_varlen_parameters(*x, integers([6])), "must be given together"),
        (lambda *x: cosmos.generate_varlen_parameters(*x, integers([6]), integers([3, 3])), "same positive length"),
        (lambda *x: cosmos.multi_dimensional_attention_varlen(*x, {}), "metadata must come from"),
        (lambda *x: cosmos.multi_dimensional_attention_varlen(*x, grids_of([(2, 2)])), "the 4 tokens of metadata's"),
        (lambda *x: grids_of([(2, 3)], stride_list=[]), "stride_list must have an entry for each"),
        (lambda *x: grids_of([(2, 3)], kernel_size=2), "further keywords must be among"),
        (lambda *x: grids_of([(2, 0)]), "token_layout_list must hold grids"),
    ],
)
def test_a_bad_call_is_refused(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(*qkv((1, 6)))
