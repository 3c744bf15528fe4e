"""Each adapter's kernels, on its double, against the oracle. `--sweep 400` or more takes the whole catalogue."""

import random

import pytest
import torch

from tests.harness.catalogue import catalogue
from tests.harness.checker import check
from tests.harness.sweep import draw, variants
from tests.harness.targets import Target
from tests.vendors.machine import pretend
from unattn.backends import sdpa
from unattn.backends.vendors import aiter, cudnn_graph, flash2, flash3, flash4, natten

CASES = catalogue(16, torch.bfloat16)
SETUPS = {
    "flash2": ("A100", flash2.Flash2, {}),
    "flash2-2.7.0": ("L40", flash2.Flash2, {"version": "2.7.0.post2"}),
    "flash2-cache": ("A100", flash2.Flash2Cache, {}),
    "flash2-rocm": ("MI300X", flash2.Flash2Rocm, {}),
    "flash3": ("H100", flash3.Flash3, {}),
    "flash3-fp8": ("H100", flash3.Flash3Fp8, {}),
    "flash4": ("H100", flash4.Flash4, {}),
    "flash4-sm100": ("B200", flash4.Flash4Blackwell, {}),
    "flash4-fp8": ("B200", flash4.Flash4Fp8, {}),
    "flash4-paged": ("B200", flash4.Flash4Pages, {}),
    "flash4-masks": ("B200", flash4.Flash4Masks, {}),
    "flash4-sm120": ("RTX 5090", flash4.Flash4Rtx, {}),
    "natten-cutlass": ("A100", natten.NattenCutlass, {}),
    "natten-hopper": ("H100", natten.NattenHopper, {}),
    "natten-blackwell": ("B200", natten.NattenBlackwell, {}),
    "natten-fp8": ("B200", natten.NattenFp8, {}),
    "aiter": ("MI300X", aiter.Aiter, {"version": "0.1.7.post2.dev18"}),
    "aiter-main": ("MI355X", aiter.Aiter, {"version": "0.1.99"}),
    "aiter-paged": ("MI355X", aiter.AiterPaged, {}),
    "cudnn": ("H100", cudnn_graph.CudnnGraph, {}),
    "sdpa": ("H100", sdpa.Flash, {}),
    "sdpa-rocm": ("MI355X", sdpa.RocmFlash, {}),
    "sdpa-rocm-padded-lse": ("MI300X", sdpa.RocmFlash, {"pads_lse": True}),
}


@pytest.mark.parametrize("setup", SETUPS)
def test_on_its_double(setup, request):
    gpu, kind, quirks = SETUPS[setup]
    count, pool = request.config.getoption("sweep"), variants(torch.bfloat16)
    with pretend(gpu) as machine:
        getattr(machine, kind.name)(**quirks)
        target = Target(kind.name, machine.use(kind))
        listed = [case for case in CASES.values() if target.takes(case)]
        drawn = [case for seed in range(2 * count) if target.takes(case := draw(seed, pool[seed % len(pool)], 16))]
        assert any(sum(case.q_lens) and sum(case.kv_lens or [1]) for case in listed), "it refuses everything"
        for case in random.Random(setup).sample(listed, min(count, len(listed))) + drawn[: count // 4]:
            check(case, kind.name, "cpu")
