"""The tiles of other NVIDIA GPUs, run on a Hopper GPU for their results.

The driver compiles the very PTX of an older GPU. That of a newer one cannot run, so its tiles are compiled for Hopper.
"""

import pytest

from tests.harness.case import Case
from tests.harness.checker import check
from tests.harness.targets import DEVICE, DTYPE, forget_plans
from unattn import is_hopper
from unattn.backends import triton as backend
from unattn.device import describe_device

pytestmark = pytest.mark.skipif(not is_hopper(), reason="needs a Hopper GPU")
TRAINING = Case(q_lens=(300, 77), heads=4, heads_kv=2, dtype=DTYPE, causal=True, q_form="packed", lse_grad=True)
DECODING = Case(q_lens=(1, 1), kv_lens=(700, 9), kv_form="paged", heads=4, heads_kv=1, dtype=DTYPE, grad=False)


@pytest.fixture(params=["sm80", "sm89", "sm100", "sm120"])
def built(request, monkeypatch):
    """Makes the backend take the GPU for another. Gives the architectures that it then loads kernels for."""
    from unattn.kernels.triton import loader

    real, build, built = describe_device(DEVICE), loader._build, []
    feigned = real._replace(arch=request.param)

    def build_to_run_here(function, types, constants, device, options):
        is_older = device.capability < real.capability
        kernel = build(function, types, constants, device if is_older else real, options)
        if is_older:
            kernel.runner.kernel = kernel.runner.asm["ptx"].encode()
        built.append(device.arch)
        return kernel

    monkeypatch.setattr(backend, "describe_device", lambda _: feigned)
    monkeypatch.setattr(loader, "_build", build_to_run_here)
    forget_plans()
    yield built
    forget_plans()
    assert set(built) == {request.param}


@pytest.mark.parametrize("dim", [64, 128, 256])
def test_training(built, dim):
    check(TRAINING.but(dim=dim), "triton", DEVICE)


def test_decoding(built):
    check(DECODING.but(dim=128), "triton", DEVICE)
