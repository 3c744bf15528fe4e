"""The serving workloads of `unattn bench`, scaled down, with doubles that have the two FA3 builds' signatures."""

import json
import math
import types

import pytest
import torch

from tests.vendors.arithmetic import Kernel
from unattn.bench import contenders, flashmla_peer, paged_peers
from unattn.bench.measure import measure
from unattn.bench.workloads import load_workloads, make_case, read_workload
from unattn.cli import main
from unattn.timing import Effort

SMALL = {"name": "small", "heads": 4, "heads_kv": 2, "dim": 64, "causal": True, "page_size": 4}
SMALL |= {"lens_q": [1, 5, 1], "lens_kv": [30, 21, 13]}
KINDS = {
    "plain": {},
    "prefix": {"shared_prefix": 12},
    "fp8": {"fp8_cache": True, "shared_prefix": 8},
    "latent": {"latent": True, "dim_v": 48},
    "window": {"page_size": 1, "window": [6, 0]},
}
# Of vLLM 0.36, less the optional tensors that are never given. Upstream's also have attention_chunk.
SCHEDULE = (
    "(int batch_size, int max_seqlen_q, int max_seqlen_k, int num_heads, int num_heads_k, int headdim, int headdim_v, "
    "ScalarType qkv_dtype, Tensor seqused_k, Tensor? cu_seqlens_q, Tensor? leftpad_k, int? page_size, "
    "int max_seqlen_k_new, bool is_causal, int window_size_left, int window_size_right, bool has_softcap, "
    "int num_splits, bool? pack_gqa, int sm_margin{}) -> Tensor"
)
FORWARD = (
    "(Tensor q, Tensor k, Tensor v, Tensor? q_v, Tensor? cu_seqlens_q, Tensor? seqused_k, int? max_seqlen_q, "
    "int? max_seqlen_k, Tensor? page_table, "
    "Tensor? q_descale, Tensor? k_descale, Tensor? v_descale, float softmax_scale, bool is_causal, "
    "int window_size_left, int window_size_right, float softcap, bool is_rotary_interleaved, "
    "Tensor? scheduler_metadata, int num_splits, bool? pack_gqa, int sm_margin, {}) -> Tensor[]"
)


def define_build(name, schedule_extra, forward_extra, has_fp8):
    def schedule(batch, longest_q, longest_k, *rest):
        return torch.tensor([batch, longest_q, longest_k, rest[10]])

    def forward(q, k, v, q_v, offsets, lens, longest_q, longest_k, table, *rest):
        scale, is_causal, left, *_, scheduled = rest[3:10]
        assert scheduled.tolist() == [len(table), longest_q, longest_k, is_causal] and q.dtype == k.dtype
        if q.itemsize == 1 and not has_fp8:
            raise RuntimeError("This flash attention build does not support FP8.")
        if q_v is not None:
            q, k = torch.cat([q_v, q], -1), torch.cat([v, k], -1)
        rows = list(map(slice, offsets[:-1].tolist(), offsets[1:].tolist()))
        columns = [(number, slice(length)) for number, length in enumerate(lens.tolist())]
        kernel = Kernel(rows, columns, scale, None if left < 0 else left, 0 if is_causal else None)
        out, lse = kernel.forward(q.float(), *(x.float()[table].flatten(1, 2) for x in (k, v)))
        return [out, lse.T]

    library = torch.library.Library(name, "DEF")
    library.define("get_scheduler_metadata" + SCHEDULE.format(schedule_extra))
    library.define("fwd" + FORWARD.format(forward_extra))
    library.impl("get_scheduler_metadata", schedule, "CPU")
    library.impl("fwd", forward, "CPU")
    return types.SimpleNamespace(library=library, ops=getattr(torch.ops, name))


UPSTREAM = define_build("upstream_double", ", int attention_chunk=0", "int attention_chunk=0", has_fp8=False)
VLLM = define_build("vllm_double", "", "Tensor? s_aux, int cp_world_size, int cp_rank", has_fp8=True)


@pytest.fixture
def peers(monkeypatch):
    monkeypatch.setattr(paged_peers, "flash3_ops", lambda: UPSTREAM.ops)
    monkeypatch.setattr(paged_peers, "vllm_ops", lambda: VLLM.ops)
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)


def measured(kind):
    case = make_case(read_workload(SMALL | KINDS[kind]), "cpu", torch.float32)
    (row,) = measure(case, ["unattn", "sdpa", "fa3", "vllm-fa3", "fa3-cascade"], ["fwd", "train"], Effort(1, 1))
    return row.measurements


def test_serving_is_chosen_only_by_asking():
    serving = load_workloads(["serving"])
    assert len(serving) == 8 and all(each.page_size and not each.backward for each in serving)
    assert not any(each.page_size for each in load_workloads(["*", "s*"]))


@pytest.mark.parametrize(
    "kind, able",
    [
        ("plain", ["fa3", "vllm-fa3"]),
        ("prefix", ["fa3", "vllm-fa3", "fa3-cascade"]),
        ("fp8", ["vllm-fa3", "fa3-cascade"]),
        ("latent", ["fa3", "vllm-fa3"]),
        ("window", ["fa3", "vllm-fa3"]),
    ],
)
def test_each_contender_agrees_with_the_reference_or_skips(peers, kind, able):
    results = measured(kind)
    assert [each.failed for each in results.values()] == [None] * 5
    assert [name for name, each in results.items() if each.microseconds] == ["unattn", *able]
    assert results["unattn"].error < 1e-5


def flashmla_double():
    def sparse_prefill_fwd(q, kv, indices, scale, dim_v, sinks, lengths, out):
        keys = kv[indices[:, 0], 0].float()
        return [(q.float() @ keys.mT * scale).softmax(-1) @ keys[..., :dim_v]]

    def dense_decode_fwd(q, cache, dim_v, lens, table, scale, is_causal, schedule, splits, out):
        keys = cache[table].flatten(1, 3).float()
        is_hidden = torch.arange(keys.shape[1]) >= lens[:, None, None]
        weights = (q[:, 0].float() @ keys.mT * scale).masked_fill(is_hidden, -math.inf).softmax(-1)
        return (weights @ keys[..., :dim_v])[:, None], None, "schedule", "splits"

    return types.SimpleNamespace(sparse_prefill_fwd=sparse_prefill_fwd, dense_decode_fwd=dense_decode_fwd)


@pytest.mark.parametrize(
    "shape",
    [{"batch": 2, "seq_q": 3, "seq_kv": 150, "top_k": 128}, {"lens_q": [1, 1], "lens_kv": [70, 9], "page_size": 64}],
    ids=["top-k", "pages"],
)
def test_latent_workloads(peers, shape, monkeypatch):
    monkeypatch.setattr(flashmla_peer, "flashmla_ops", flashmla_double)
    assert len(load_workloads(["latent"])) == 6
    latent = {"name": "small", "heads": 64, "heads_kv": 1, "dim": 576, "dim_v": 512, "latent": True}
    case = make_case(read_workload(latent | shape), "cpu")
    assert case.operands[1].data_ptr() == case.operands[2].data_ptr()
    rows = list(measure(case, ["unattn", "sdpa", "vllm-fa3", "flashmla"], ["fwd", "train"], Effort(1, 1)))
    assert not any(each.failed for row in rows for each in row.measurements.values())
    timed = [[name for name, each in row.measurements.items() if each.microseconds] for row in rows]
    assert timed == [["unattn", "vllm-fa3", "flashmla"], *[["unattn"]] * ("top_k" in shape)]


def test_a_peer_that_fails_does_not_stop_the_others(peers, monkeypatch):
    monkeypatch.setattr(paged_peers, "_merge", lambda first, *rest: first * math.nan)
    monkeypatch.setattr(paged_peers, "flash3_ops", lambda: None)
    results = measured("prefix")
    assert "WrongResult" in results["fa3-cascade"].failed and results["fa3"].failed
    assert results["unattn"].microseconds and results["vllm-fa3"].microseconds


def test_vllms_library_is_found_without_its_package(tmp_path, monkeypatch):
    library, loaded = tmp_path / "peer" / "_vllm_fa3_C.abi3.so", []
    monkeypatch.setattr("sys.path", [str(tmp_path)])
    monkeypatch.setattr(type(torch.ops), "load_library", lambda ops, path: loaded.append(path))
    assert "comes with vLLM" in contenders.why_missing("vllm-fa3", torch.device("cuda"))
    library.parent.mkdir(), library.touch()
    paged_peers.vllm_ops.__wrapped__()
    assert loaded == [str(library)]


def test_tune_takes_pages(file, tmp_path, capsys):
    (tmp_path / "mine.json").write_text(json.dumps([SMALL]))
    main(["tune", "--device", "cpu", "--file", str(tmp_path / "mine.json")])
    assert "small fwd: " in capsys.readouterr().out


@pytest.mark.parametrize(
    "changes, message",
    [({"shared_prefix": 16}, "must fit"), ({"shared_prefix": 6}, "multiple"), ({"backward": True}, "no backward")],
)
def test_bad_pages_are_named(changes, message):
    with pytest.raises(ValueError, match=message):
        read_workload(SMALL | changes)
