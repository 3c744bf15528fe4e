"""A kernel that cannot be compiled or loaded is reported once, and running out of memory is never held against one."""

import warnings

import pytest
import torch

import unattn
from tests.harness.targets import built_in
from unattn.backends import Hopper, Math
from unattn.cli import info, main
from unattn.device import Device
from unattn.dispatch import failures, plan, registry
from unattn.kernels.triton import utility

H100 = Device("cuda", "nvidia", "sm90", "H100", 132)


@pytest.fixture
def hopper(monkeypatch):
    """On a described H100, with a `prepare` that raises its `error` and counts its calls."""

    class Failing(Hopper):
        error, attempts = RuntimeError("NVRTC could not compile"), []

        def probe(self, device):
            return None

        def prepare(self, problem, backward):
            self.attempts.append(problem)
            raise self.error

    monkeypatch.setattr(plan, "describe_device", lambda _: H100)
    monkeypatch.setattr(failures, "_reasons", {})
    monkeypatch.setattr(failures, "_warned", set())
    with built_in([backend := Failing(), Math()]):
        yield backend
    registry.why_unusable.cache_clear()


def attend(tokens):
    return unattn.attention(*torch.randn(3, 1, tokens, 2, 64, dtype=torch.bfloat16))


def test_a_failed_compilation_warns_once_and_is_not_tried_again(hopper):
    with pytest.warns(UserWarning, match="because hopper could not prepare its kernel: NVRTC") as caught:
        assert all(attend(tokens).any() for tokens in (20, 50, 200))
    assert len(caught) == len(hopper.attempts) == 1


def test_a_library_that_fails_to_load_warns_once(hopper):
    hopper.probe = lambda device: "needs cuda-bindings"
    with pytest.warns(UserWarning, match="because hopper needs cuda-bindings") as caught:
        attend(20), attend(50)
    assert len(caught) == 1


def test_info_compiles_a_kernel_to_see_whether_it_can(hopper, monkeypatch, capsys):
    monkeypatch.setattr(info, "read_device", lambda _: H100)
    monkeypatch.setenv("COLUMNS", "200")
    main(["info", "--device", "cpu"])
    assert "could not prepare its kernel: NVRTC could not compile" in capsys.readouterr().out


@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError(), RuntimeError("failed: CUDA_ERROR_OUT_OF_MEMORY")], ids=repr
)
def test_a_full_gpu_does_not_pin_a_slower_kernel(hopper, error):
    hopper.error = error
    for _ in range(2):
        with pytest.raises(type(error)):
            attend(20)
    assert len(hopper.attempts) == 2


def test_a_full_gpu_does_not_switch_a_small_kernel_off(monkeypatch):
    def launch(tensor):
        if errors:
            raise errors.pop()

    monkeypatch.setattr(utility, "runs_on", lambda device: True)
    kernel, errors = utility.OptionalKernel("none"), [torch.OutOfMemoryError()]
    kernel._function = launch
    with pytest.raises(torch.OutOfMemoryError):
        kernel(torch.ones(1))
    assert kernel(torch.ones(1))
    errors.append(RuntimeError("no C compiler"))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert not kernel(torch.ones(1)) and not kernel(torch.ones(1))
    assert len(caught) == 1
