"""float32 on Hopper's tensor cores, with the options and head dims that the catalogue has only in 16 bits."""

import pytest
import torch

import unattn
from tests.harness.case import Case
from tests.harness.checker import check
from tests.harness.targets import DEVICE

pytestmark = pytest.mark.skipif(
    "triton" not in unattn.supported_backends(DEVICE) or not unattn.is_hopper(), reason="needs Triton and a Hopper GPU"
)
CROSS = Case(q_lens=(133, 133), kv_lens=(376, 376), heads=2, dtype=torch.float32, data="peaked")
RAGGED = CROSS.but(q_lens=(259, 1, 0, 125), kv_lens=(129, 382, 7, 0), q_form="padded", kv_form="padded", heads_kv=1)
DECODE = RAGGED.but(q_lens=(1,) * 4, q_form="dense", kv_lens=(1200, 1, 0, 300), grad=False)
DIMS = (32, 40, 80, 128, 160, 256)
CASES = {
    **{f"dim{dim}": RAGGED.but(dim=dim, causal=True, sinks=True, lse_grad=True) for dim in DIMS},
    **{f"decode-dim{dim}": DECODE.but(dim=dim) for dim in (64, 96, 128, 256)},
    "dim72x40": CROSS.but(dim=72, dim_v=40),
    "dim192x128": CROSS.but(dim=192, dim_v=128),
    "dim64x256": CROSS.but(dim=64, dim_v=256),
    "dim200x8": CROSS.but(dim=200, dim_v=8),
    "wide-bias": CROSS.but(dim=184, mask="float", mask_axes="hqk", mask_grad=True, dropout=0.25),
    "wide-functions": CROSS.but(dim=136, score_mod="relative", capture_grad=True, mask_mod="prefix"),
    "float8-cache": CROSS.but(dim=128, fp8="kv", descale="heads"),
    "paged": RAGGED.but(kv_form="paged", causal=True, dim=128),
    "bias": CROSS.but(mask="float", mask_axes="hqk", mask_grad=True),
    "unaligned-bias": CROSS.but(kv_lens=(197, 197), mask="float", mask_axes="hqk", mask_grad=True),
    "key-mask": CROSS.but(mask="bool", mask_axes="bk"),
    "dropout": RAGGED.but(dropout=0.25),
    "functions": CROSS.but(score_mod="relative", capture_grad=True, mask_mod="prefix", softcap=4.0),
    "very-negative": CROSS.but(data="very_negative"),
}


@pytest.mark.parametrize("name", CASES)
def test_case(name):
    check(CASES[name], "triton", DEVICE)
