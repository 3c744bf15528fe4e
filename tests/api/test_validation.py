"""Bad input raises an error that names the argument, before any kernel runs."""

import re

import numpy as np
import pytest
import torch

import unattn
from tests.harness.doubles import Double
from tests.harness.targets import built_in
from unattn.problem import FEATURES

Q, KV, ROW = torch.ones(2, 6, 4, 8), torch.ones(2, 6, 2, 8), torch.ones(1, 10, 2, 8)
FP8 = KV.to(torch.float8_e4m3fn)
DENSE = {"query": Q, "key": KV, "value": KV}
CROSS = DENSE | {"query": Q[:, :3]}
PACKED = {"query": ROW, "key": ROW, "value": ROW}
STORED = DENSE | {"key": FP8, "value": FP8}
PAGED = DENSE | {"page_table": torch.tensor([[0, 1], [1, 9]]), "seqlens_KV": [12, 3]}
LEARNED = torch.ones(4, requires_grad=True)

# (a valid call, what spoils it, the error, part of its message)
BAD = [
    (DENSE, {"query": Q.numpy()}, TypeError, "query must be a torch.Tensor, got ndarray"),
    (DENSE, {"value": None}, TypeError, "value must be a torch.Tensor, got NoneType"),
    (DENSE, {"key": KV.to_sparse()}, TypeError, "key must be a plain strided tensor"),
    (DENSE, {"key": KV.to("meta")}, ValueError, "key must be on the query's device, cpu, got meta"),
    (DENSE, {"key": KV.half()}, TypeError, "got torch.float32, torch.float16 and torch.float32"),
    (DENSE, {name: x.int() for name, x in DENSE.items()}, TypeError, "must share one of float16"),
    (DENSE, {"key": FP8}, TypeError, "unless key and value, or all three"),
    (DENSE, {"layout": "BSHD"}, ValueError, "layout must be one of ['bshd', 'bhsd', 'sbhd', 'thd'], got 'BSHD'"),
    (DENSE, {"layout": "thd"}, ValueError, "query must be [T, H, D] ('thd'), got shape (2, 6, 4, 8)"),
    (DENSE, {"key": KV[0]}, ValueError, "key must be [B, S, H, D]"),
    (DENSE, {"key": KV[..., :4]}, ValueError, "same positive head dim, got 8 and 4"),
    (DENSE, {"query": Q[..., :0], "key": KV[..., :0]}, ValueError, "same positive head dim, got 0 and 0"),
    (DENSE, {"value": KV[:, :5]}, ValueError, "value must have key's shape"),
    (DENSE, {"query": Q[:, :, :3]}, ValueError, "multiple of key's, got 3 and 2, reading layout='bshd'"),
    (DENSE, {"query": Q[:1]}, ValueError, "same batch size, got 1 and 2"),
    (DENSE, {"is_causal": "yes"}, TypeError, "is_causal must be True or False, got 'yes'"),
    (DENSE, {"is_causal": torch.ones(6, 6)}, TypeError, "is_causal must be True or False"),
    (DENSE, {"is_causal": np.ones((6, 6))}, TypeError, "is_causal must be True or False"),
    (DENSE, {"return_lse": None}, TypeError, "return_lse must be True or False, got None"),
    (DENSE, {"return_max_logit": 2}, TypeError, "return_max_logit must be True or False, got 2"),
    (DENSE, {"deterministic": "no"}, TypeError, "deterministic must be True or False"),
    (DENSE, {"causal_type": "left"}, ValueError, "causal_type must be a CausalType"),
    (CROSS, {"is_causal": True}, ValueError, "3 queries and 6 keys. Choose CausalType.TopLeft"),
    (CROSS, {"window_size": (1, 1)}, ValueError, "CausalType.BottomRight"),
    (CROSS, {"alibi_slopes": torch.ones(4)}, ValueError, "causal_type=None needs equal lengths"),
    (CROSS, {"is_causal": True, "causal_type": "dont_care"}, ValueError, "needs equal lengths"),
    (DENSE, {"is_causal": True, "seqlens_KV": [6, 6]}, ValueError, "they may differ here"),
    (DENSE, {"is_causal": True, "causal_type": "dont_care", "seqlens_KV": [6, 5]}, ValueError, "1 has 6 queries and 5"),
    (DENSE, {"scale": torch.tensor(1.0)}, TypeError, "scale must be a number"),
    (DENSE, {"scale": float("nan")}, ValueError, "scale must be finite"),
    (DENSE, {"scale": -1e-50}, ValueError, "scale must be 0, or between 1e-18 and 1e18 in size, got -1e-50"),
    (DENSE, {"softcap": 1e50}, ValueError, "softcap must be 0, or between 1e-18 and 1e18 in size, got 1e+50"),
    (DENSE, {"softcap": -1}, ValueError, "softcap must be finite and lie in [0, inf], got -1.0"),
    (DENSE, {"dropout_p": 1.5}, ValueError, "dropout_p must be finite and lie in [0, 1], got 1.5"),
    (DENSE, {"window_size": 4}, TypeError, "window_size must be a pair (left, right), got 4"),
    (DENSE, {"window_size": (1.5, 0)}, TypeError, "window_size must hold integers or None"),
    (DENSE, {"window_size": (-2, 0)}, ValueError, "-1 or None for no bound, got (-2, 0)"),
    (DENSE, {"attn_mask": [[True]]}, TypeError, "attn_mask must be a torch.Tensor"),
    (DENSE, {"attn_mask": torch.ones(6, 6).long()}, TypeError, "attn_mask must be bool"),
    (DENSE, {"attn_mask": torch.ones(2, 6)}, ValueError, "[B, H, Sq, Skv] = (2, 4, 6, 6), got shape (2, 6)"),
    (DENSE, {"attn_mask": torch.ones(1, 1, 1, 1, 6)}, ValueError, "attn_mask must broadcast"),
    (PACKED, {"seqlens_Q": [7, 3], "attn_mask": torch.ones(7, 6)}, ValueError, "key axis must be 1 or at least"),
    (DENSE, {"alibi_slopes": torch.ones(2)}, ValueError, "alibi_slopes must be [H] = (4,) or [B, H] = (2, 4)"),
    (DENSE, {"alibi_slopes": LEARNED}, ValueError, "alibi_slopes gets no gradient"),
    (DENSE, {"sinks": torch.ones(1, 4)}, ValueError, "sinks must be [H] = (4,), got shape (1, 4)"),
    (DENSE, {"sinks": torch.ones(4).int()}, TypeError, "sinks must have a float dtype"),
    (DENSE, {"descale": (1.0, 1.0, 1.0)}, ValueError, "descale is for float8"),
    (STORED, {"descale": 2.0}, TypeError, "descale must be a triple"),
    (STORED, {"descale": (None, torch.ones(4), None)}, ValueError, "descale[1] must broadcast to [sequences, Hkv]"),
    (STORED, {"descale": (None, None, LEARNED[0])}, ValueError, "descale[2] gets no gradient"),
    (STORED, {"sinks": LEARNED}, ValueError, "float8 inputs are for inference"),
    (DENSE, {"seqlens_Q": 6}, TypeError, "seqlens_Q must be a list, a tuple or an integer tensor, got int"),
    (DENSE, {"seqlens_KV": [6.0, 2]}, TypeError, "seqlens_KV must hold integers, got 6.0"),
    (DENSE, {"seqlens_KV": torch.ones(2)}, TypeError, "seqlens_KV must have an integer dtype"),
    (DENSE, {"seqlens_KV": torch.ones(2, 1).int()}, ValueError, "seqlens_KV must be 1-D"),
    (DENSE, {"seqlens_KV": torch.ones(2, device="meta").int()}, ValueError, "on the CPU or the query's device"),
    (DENSE, {"seqlens_Q": [1, 2, 3]}, ValueError, "one entry for each of the 2 batch rows, got 3"),
    (DENSE, {"seqlens_Q": [-1, 2]}, ValueError, "seqlens_Q must not be negative, got -1"),
    (DENSE, {"seqlens_KV": torch.tensor([2**32 + 1, 2])}, ValueError, "seqlens_KV must be at most the 6 tokens"),
    (CROSS, {"seqlens_Q": [3, 2]}, ValueError, "alone means self-attention"),
    (DENSE, {"cumulative_seqlen_Q": [0, 6, 12]}, ValueError, "need a batch of 1 or layout='thd', got 2"),
    (PACKED, {"seqlens_Q": [7, 4]}, ValueError, "must sum to at most the 10 packed tokens, got 11"),
    (PACKED, {"seqlens_Q": [7, 3], "seqlens_KV": [1, 2, 3]}, ValueError, "same number of sequences, got 2 and 3"),
    (PACKED, {"cumulative_seqlen_Q": []}, ValueError, "one entry more than there are sequences"),
    (PACKED, {"cumulative_seqlen_Q": [0, 11]}, ValueError, "between 0 and the 10 tokens, got 0 to 11"),
    (PACKED, {"cumulative_seqlen_Q": [0, 7, 5]}, ValueError, "must not decrease, got 7 then 5"),
    (PACKED, {"cumulative_seqlen_Q": [0, 5], "seqlens_Q": [2, 3]}, ValueError, "one entry fewer than"),
    (PACKED, {"cumulative_seqlen_Q": [0, 4, 9], "seqlens_Q": [5, 3]}, ValueError, "seqlens_Q[0] must fit the 4"),
    (PACKED, {"seqlens_Q": [7, 3], "max_seqlen_Q": 6}, ValueError, "max_seqlen_Q must be at least the longest"),
    (DENSE, {"seqlens_KV": [6, 3], "max_seqlen_KV": 5}, ValueError, "max_seqlen_KV must be at least the longest"),
    (DENSE, {"max_seqlen_Q": torch.tensor(6)}, TypeError, "max_seqlen_Q must be an int or None"),
    (DENSE, {"max_seqlen_KV": -1}, ValueError, "max_seqlen_KV must not be negative"),
    (PAGED, {"page_table": [[0], [1]]}, TypeError, "page_table must be a torch.Tensor"),
    (PAGED, {"page_table": torch.tensor([0, 1])}, ValueError, "page_table must be 2-D"),
    (PAGED, {"seqlens_KV": None}, ValueError, "page_table needs seqlens_KV"),
    (PAGED, {"seqlens_KV": None, "cumulative_seqlen_KV": [0, 1]}, ValueError, "cumulative_seqlen_KV's 1 sequences"),
    (PAGED, {"seqlens_KV": [1, 2, 3]}, ValueError, "page_table must have a row for each"),
    (PAGED, {"seqlens_KV": [13, 3]}, ValueError, "at most the 12 tokens"),
    (PAGED, {"seqlens_KV": [12, 7]}, ValueError, "page_table[1] must name pages 0 to 1, got 1 to 9"),
    (PAGED, {"key": KV[:, :0], "value": KV[:, :0]}, ValueError, "positive page size"),
    (PAGED, {"sinks": LEARNED}, ValueError, "page_table is for inference"),
    (DENSE, {"backend": "flash9"}, ValueError, "backend must be one of ['auto', 'double'], got 'flash9'"),
    (DENSE, {"backend": 3}, TypeError, "backend must be a name"),
    (DENSE, {"backend_kwargs": {"splits": 2}}, ValueError, "backend_kwargs belong to one backend"),
    (DENSE, {"backend": "double", "backend_kwargs": {"splits": Q}}, TypeError, "backend_kwargs must be a dict"),
]


@pytest.mark.parametrize("valid, change, error, message", BAD, ids=["-".join(row[1]) for row in BAD])
def test_bad_input(valid, change, error, message):
    double = Double(features=FEATURES)
    with built_in([double]):
        unattn.attention(**valid)  # its remembered plan must not let the bad call through
        for function in (unattn.attention, unattn.explain):
            with pytest.raises(error, match=re.escape(message)):
                function(**valid | change)
    assert double.passes == ["forward"]


@pytest.mark.parametrize(
    "one, other",
    [
        ({"window_size": [2, None]}, {"window_size": (np.int64(2), -1)}),
        ({"is_causal": True}, {"is_causal": np.True_, "causal_type": unattn.CausalType.DontCare}),
        ({"scale": 1.0, "softcap": None}, {"scale": 1, "softcap": 0}),
        ({"seqlens_Q": (5, 2)}, {"seqlens_Q": torch.tensor([5, 2], dtype=torch.uint8), "max_seqlen_KV": np.int32(5)}),
        (
            {"seqlens_Q": [5, 2], "is_causal": True},
            {"is_causal": 1} | dict.fromkeys(["seqlens_Q", "seqlens_KV"], (5, 2)),
        ),
        ({}, {"max_seqlen_Q": 1, "backend": None, "backend_kwargs": {}, "descale": (None,) * 3}),
        ({"sinks": torch.ones(4)}, {"sinks": torch.ones(4, dtype=torch.bfloat16)}),
    ],
)
def test_two_spellings_of_one_call(one, other):
    qkv = [torch.randn_like(x) for x in DENSE.values()]
    assert torch.equal(unattn.attention(*qkv, **one), unattn.attention(*qkv, **other))


def test_the_order_of_the_positional_arguments_and_of_the_results():
    out, lse, max_logit = unattn.attention(
        Q, KV, KV, True, "top_left", [6, 1], [2, 6], True, "math", return_max_logit=True
    )
    assert (out.shape, lse.shape, max_logit.shape) == ((2, 6, 4, 8), (2, 6, 4, 1), (4,))
    assert lse[:, :, 0, 0].isfinite().sum(1).tolist() == [6, 1]
