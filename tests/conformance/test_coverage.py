"""How many of the catalogue's cases each kernel takes, so that a refusal cannot grow unseen.

A new case changes these counts. Update them only after seeing that each change is one that you meant.
"""

import pytest
import torch

from tests.harness.call import Call
from tests.harness.catalogue import catalogue
from tests.harness.targets import problem_of
from tests.vendors.machine import pretend
from tests.vendors.test_conformance import SETUPS
from unattn.backends import BUILT_IN
from unattn.backends.vendors.base import Vendor
from unattn.device import Device
from unattn.dispatch.registry import label_of
from unattn.dispatch.routes import route_for

H100 = Device("cuda", "nvidia", "sm90", "H100", 132)
TAKEN = {
    "hopper": 435, "hopper (fp8)": 15, "hopper (fp8-cache)": 19, "hopper (wide)": 61,
    "triton": 525, "cudnn (torch)": 119,
    "sdpa (flash)": 278, "sdpa (efficient)": 177, "sdpa (ROCm flash)": 161, "sdpa (ROCm efficient)": 149,
    "sdpa (cpu)": 399, "math": 531,
}  # fmt: skip
TAKEN_BY_VENDORS = {
    "flash2": 288, "flash2-cache": 16, "flash2-rocm": 280, "flash3": 283, "flash3-fp8": 14, "flash4": 282,
    "flash4-sm100": 279, "flash4-fp8": 14, "flash4-sm120": 270, "natten-cutlass": 186, "natten-hopper": 122,
    "natten-blackwell": 161, "natten-fp8": 12, "aiter": 265, "aiter-main": 274, "aiter-paged": 9, "cudnn": 289,
    "flash4-paged": 27, "flash4-masks": 22,
}  # fmt: skip


@pytest.fixture(scope="module")
def problems():
    calls = (Call(case, "cpu", blank=True) for case in catalogue(128, torch.bfloat16).values())
    return [problem_of(*call.args, **call.kwargs) for call in calls]


def count_taken(kernel, device, problems):
    def takes(problem):
        passes = () if problem.is_empty else (False, True)[: 1 + problem.backward]
        return not any(kernel.refusals(route_for(kernel, problem, each).problem, device, each) for each in passes)

    return sum(map(takes, problems))


def test_our_kernels_and_torchs(problems, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "version", lambda: 91900)
    kernels = {label_of(kernel): kernel for kernel in BUILT_IN if not isinstance(kernel, Vendor)}
    assert {name: count_taken(kernel, H100, problems) for name, kernel in kernels.items()} == TAKEN
    assert TAKEN["math"] == len(problems)


@pytest.mark.parametrize("setup", TAKEN_BY_VENDORS)
def test_a_vendors_kernel(setup, problems):
    gpu, kind, quirks = SETUPS[setup]
    with pretend(gpu) as machine:
        getattr(machine, kind.name)(**quirks)
        assert count_taken(machine.use(kind), machine.device, problems) == TAKEN_BY_VENDORS[setup]
