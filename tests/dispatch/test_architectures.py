"""What `auto` chooses on the GPUs that are not here, and that Triton meets none that it does not know."""

import pytest
import torch

from tests.docs import choice_table
from tests.docs.choice_table import call, choice, gpu, installed
from tests.harness.targets import ON_GPU
from unattn import architectures
from unattn.architectures import Ranges
from unattn.dispatch import failures
from unattn.dispatch.selection import Request, select
from unattn.kernels.triton import utility

triton = pytest.importorskip("triton", minversion="3.6", reason="needs Triton")
pytestmark = pytest.mark.skipif(ON_GPU, reason="stands in for a GPU")


def test_the_choices_are_those_in_the_manual():
    print(choice_table.choices(False), choice_table.choices(True), sep="\n")
    assert choice_table.PAGE.read_text() == choice_table.updated_page(), "run python -m tests.docs.choice_table"


def test_float32_repeats_its_kv_heads_unless_the_keys_outnumber_the_queries():
    wide = dict(heads_kv=4, dim=320, dtype=torch.float32)
    with installed(vendors=False):
        assert choice(call(**wide), "sm90") == "sdpa"
        assert choice(call(queries=128, **wide), "sm90") == "triton"


def test_ranges_order_each_makers_numbers():
    ranges = Ranges(("sm86", "sm103"), ("gfx90a", None))
    assert all(arch in ranges for arch in ("sm86", "sm90", "sm103", "gfx90a", "gfx942", "gfx1100"))
    assert not any(arch in ranges for arch in ("sm80", "sm107", "sm1100", "gfx908", "", "xpu"))


@pytest.mark.parametrize("arch", ["sm104", "sm130", "gfx960", "gfx1300"])
def test_an_unknown_gpu_gets_torchs_kernels(arch, recwarn):
    with installed(vendors=True, triton="9.0"):
        assert choice(call(is_causal=True), arch) == "sdpa"
        assert choice(call(score_mod=lambda score, *_: score.tanh()), arch) == "math"
        assert "may abort" in select(call(), gpu(arch), Request("triton")).refusals["triton"][0]
    assert not recwarn.list


@pytest.mark.parametrize("arch, old, new", [("sm107", "3.8.0", "3.9.0"), ("sm110", "3.6.0", "3.7.0+git1234")])
def test_a_newer_gpu_waits_for_the_triton_that_knows_it(arch, old, new, monkeypatch):
    monkeypatch.setattr(failures, "_warned", set())
    with installed(vendors=False, triton=old):
        assert choice(call(window_size=(9, 0)), arch) == "sdpa"
        with pytest.warns(UserWarning, match=f"needs Triton {new[:3]} or later on this GPU, not {old}"):
            assert choice(call(softcap=9.0), arch) == "math"
    with installed(vendors=False, triton=new):
        assert choice(call(softcap=9.0), arch) == "triton"
    with installed(vendors=True, triton=old):
        assert choice(call(), arch) == "flash4"


def test_an_older_gpu_keeps_to_the_tritons_that_still_know_it(monkeypatch):
    monkeypatch.setattr(failures, "_warned", set())
    with installed(vendors=False, triton="3.8.0"):
        assert choice(call(), "gfx1030") == "triton"
    with installed(vendors=False, triton="3.9.0"), pytest.warns(UserWarning, match="needs a Triton before 3.9"):
        assert choice(call(), "gfx1030") == "math"


@pytest.mark.parametrize(
    "arch, version, runs",
    [("sm75", "3.5.0", True), ("sm90", "3.5.0", True), ("sm107", "3.8.0", False), ("sm107", "3.9.0", True),
     ("gfx1030", "3.8.0", True), ("gfx1030", "3.9.0", False), ("sm130", "9.0", False), ("gfx1300", "9.0", False)],
)  # fmt: skip
def test_the_small_kernels_keep_to_the_gpus_that_triton_knows(arch, version, runs, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(utility, "describe_device", lambda _: gpu(arch))
    monkeypatch.setattr(triton, "__version__", version)
    assert utility.runs_on.__wrapped__(torch.device("cuda", 0)) == runs


@triton.jit
def _sum_a_row(row):
    triton.language.store(row, triton.language.sum(triton.language.load(row + triton.language.arange(0, 64))))


@pytest.mark.parametrize("arch", dict.fromkeys(arch for each in architectures.TABLE for arch in each[:2]))
def test_triton_compiles_for_the_ends_of_each_range(arch):
    from unattn.kernels.triton.loader import _target

    if reason := architectures.architecture_of(arch).why_unknown_to(triton.__version__):
        pytest.skip(reason)
    assert triton.compile(triton.compiler.ASTSource(_sum_a_row, {"row": "*fp32"}), _target(gpu(arch))).kernel
