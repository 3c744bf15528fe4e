"""Our own kernels stay in bounds on lengths, pages and indices that were never validated.

A stray access seldom faults by itself, so run this under a checker, with one allocation for each tensor:
PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --report-api-errors no \\
    python -m pytest tests/conformance/test_wrong_lengths.py --backend hopper
"""

import pytest
import torch

import unattn
from tests.harness.call import Call
from tests.harness.case import Case
from tests.harness.catalogue import LATENT
from tests.harness.checker import check
from tests.harness.targets import DEVICE, DTYPE, ON_GPU, targets

pytestmark = pytest.mark.gpu
MOST = 2**31 - 1
BASE = Case(q_lens=(150, 3, 70), kv_lens=(90, 260, 130), heads=2, heads_kv=1, dtype=DTYPE, lengths_as="bounded")
FEW = BASE.but(q_lens=(9, 3, 5))
CASES = {
    "padded": BASE.but(q_form="padded", kv_form="padded"),
    "packed": BASE.but(q_form="packed", kv_form="packed"),
    "counted": BASE.but(q_form="counted", kv_form="counted", dim=128),
    "gapped": BASE.but(q_form="gapped", kv_form="gapped"),
    "masked": BASE.but(q_form="packed", kv_form="packed", mask="float"),
    "paged": BASE.but(q_form="packed", kv_form="paged", dim=128, page_size=64),
    "decode": BASE.but(q_lens=(1,) * 3, kv_form="padded", dim=128, grad=False),
    "paged-decode": BASE.but(q_lens=(1,) * 3, kv_form="paged", dim=128),
    "wide": BASE.but(q_form="packed", kv_form="packed", dim=512),
    "wide-masked": BASE.but(q_form="packed", kv_form="packed", dim=320, dim_v=256, mask="float", grad=False),
    "latent": FEW.but(q_form="packed", kv_form="paged", page_size=64, **LATENT),
    "latent-pages-of-1": FEW.but(q_lens=(2,) * 3, kv_form="paged", page_size=1, **LATENT),
    "latent-fp8": FEW.but(q_lens=(1,) * 3, kv_form="paged", fp8="kv", **LATENT),
    "indices": FEW.but(q_form="gapped", kv_form="gapped", heads=4, heads_kv=2, key_indices=70, indices_by_head=True),
    "indices-masked": FEW.but(q_form="padded", kv_form="padded", key_indices=70, mask="float", mask_grad=True),
    "indices-latent": FEW.but(q_form="packed", kv_form="packed", key_indices=150, **LATENT),
    "indices-paged": FEW.but(q_lens=(1,) * 3, kv_form="paged", key_indices=600, **LATENT),
}
# Each replaces a tensor of lengths, offsets, pages or indices.
CORRUPTIONS = (
    lambda x: x + 200,
    lambda x: x * 1000,
    lambda x: -x - 1,
    lambda x: x.flip(-1),
    torch.zeros_like,
    lambda x: torch.full_like(x, MOST),
    lambda x: torch.where(x % 2 == 0, MOST, -MOST - 1),
    lambda x: torch.randint_like(x, -600, 600),
)


def pytest_generate_tests(metafunc):
    chosen = targets(metafunc.config.getoption("backend"))
    ours = [target for target in chosen if target.name in ("hopper", "triton", "math")]
    pairs = [(target, name) for target in ours for name in CASES if target.takes(CASES[name])]
    metafunc.parametrize("target, name", pairs if ON_GPU else pairs[:1], ids=str)


def test_wrong_lengths_do_no_harm(backend, name, monkeypatch):
    monkeypatch.delenv("UNATTN_CHECK", raising=False)
    for case in (CASES[name], CASES[name].but(causal=True)):
        call = Call(case, DEVICE, wild_padding=False)
        before = [x.detach().float().clone() for x in call.args]
        for wrong in _wrong_arguments(call.kwargs):
            out, _ = unattn.attention(*call.args, backend=backend, **call.kwargs | wrong)
            if out.requires_grad:
                torch.autograd.grad(out, [*call.leaves().values()], torch.ones_like(out))
        assert all(map(torch.equal, before, (x.float() for x in call.args)))
    check(CASES[name].but(causal=True), backend, DEVICE)


def _wrong_arguments(kwargs):
    starts = ("seqlens", "cumulative", "page_table", "key_indices")
    names = [name for name, given in kwargs.items() if name.startswith(starts) and given is not None]
    for corrupt in CORRUPTIONS:
        together = {name: corrupt(kwargs[name]).int() for name in names}
        yield together
        yield from ({name: tensor} for name, tensor in together.items())
    yield {"max_seqlen_Q": 2, "max_seqlen_KV": 2}
