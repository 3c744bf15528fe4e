"""What users are told about missing, broken, old and look-alike installs, and which backend each GPU prefers."""

import pathlib
import re
import shlex
import sys

import pytest
import torch

import unattn
from tests.docs.choice_table import call
from tests.vendors.machine import pretend
from unattn.backends import BUILT_IN
from unattn.backends.vendors.base import Vendor
from unattn.dispatch.order import in_order

PYPROJECT = pathlib.Path(__file__).parents[2] / "pyproject.toml"
X = torch.randn(1, 20, 2, 32, dtype=torch.bfloat16)


def refusal(name, **options):
    return "; ".join(unattn.explain(X, X, X, backend=name, **options).refusals[name])


@pytest.mark.parametrize(
    "gpu, name, command",
    [
        ("A100", "flash2", '--no-build-isolation "flash-attn>=2.7.0,<3"'),
        ("H100", "flash3", "subdirectory=hopper"),
        ("B200", "flash4", 'pip install "flash-attn-4>=4.0.0b43"'),
        ("MI300X", "aiter", "github.com/ROCm/aiter"),
    ],
)
def test_a_missing_package_comes_with_its_install_command(gpu, name, command):
    with pretend(gpu) as machine:
        machine.use_named(name)
        assert command in refusal(name) and name not in unattn.supported_backends()


@pytest.mark.parametrize("name", ["flash2", "flash4", "natten", "cudnn"])
def test_a_hint_asks_for_the_versions_that_the_extra_does(name):
    """With a bare name, pip would keep a version that the probe has just refused."""
    (requirement,) = re.findall(rf'(?m)^{name} = \["(.*)"\]', PYPROJECT.read_text())
    words = shlex.split(next(x.install for x in BUILT_IN if x.name == name and isinstance(x, Vendor)))
    assert words[-1] == requirement and ("--no-build-isolation" in words) == (name in ("flash2", "natten"))


def test_the_aiter_extra_installs_nothing():
    assert re.search(r"(?m)^aiter = \[\]", PYPROJECT.read_text())


@pytest.mark.parametrize("version", ["0.1.7.post2.dev18", "0.1.12", "0.1.99"])
def test_an_older_aiter_runs_only_when_named_and_refuses_only_its_faults(version):
    is_old = version != "0.1.99"
    with pretend("MI355X") as machine:
        machine.aiter(version)
        aiter = machine.use_named("aiter")
        assert unattn.explain(X, X, X).backend == unattn.supported_backends()[0] == ("math" if is_old else "aiter")
        named, exact = (unattn.attention(X, X, X, backend=name) for name in ("aiter", "math"))
        torch.testing.assert_close(named, exact, atol=2e-2, rtol=0)

        def refuses(problem, backward):
            return "needs amd-aiter>=0.1.16" in str(aiter.refusals(problem, machine.device, backward))

        assert refuses(call(keys=512), False) == is_old and not refuses(call(queries=512), True)
        assert refuses(call(batch=256), True) == is_old and not refuses(call(batch=256), False)
        packed = call(heads_kv=4, is_causal=True, seqlens_Q=[2000, 48])
        assert refuses(packed, True) == (version == "0.1.12") and not refuses(packed, False)


@pytest.mark.parametrize("gpu, name", [("A100", "flash3"), ("H100", "aiter"), ("MI300X", "natten"), ("L40", "flash4")])
def test_the_wrong_gpu_gets_no_install_command(gpu, name):
    with pretend(gpu) as machine:
        machine.use_named(name)
        assert refusal(name) == f"does not run on {machine.device.arch}"


@pytest.mark.parametrize("fault", ["raise OSError('undefined symbol')", "raise SystemExit('undefined symbol')"])
@pytest.mark.parametrize(
    "gpu, name, module, distribution",
    [
        ("H100", "flash2", "flash_attn", None),
        ("H100", "flash3", "flash_attn_3", None),
        ("H100", "flash4", "flash_attn", ("flash-attn-4", "4.0.0b43")),
        ("H100", "natten", "natten", None),
        ("H100", "cudnn", "cudnn", ("nvidia-cudnn-frontend", "1.18.0")),
        ("MI355X", "aiter", "aiter", ("amd-aiter", "0.1.7")),
    ],
)
def test_a_package_that_fails_to_import_is_a_reason(gpu, name, module, distribution, fault, monkeypatch):
    monkeypatch.delitem(sys.modules, module, raising=False)
    with pretend(gpu) as machine:
        (machine.site / module).mkdir()
        (machine.site / module / "__init__.py").write_text(fault)
        if distribution:
            machine.add_distribution(*distribution)
        machine.use_named(name)
        assert "undefined symbol" in refusal(name)
        assert torch.equal(unattn.attention(X, X, X), unattn.attention(X, X, X, backend="math"))


def test_the_other_aiter_is_not_taken_for_amds():
    with pretend("MI300X") as machine:
        machine.add_module("aiter")
        machine.add_distribution("aiter", "0.13.20191203")
        machine.use_named("aiter")
        assert "needs amd-aiter" in refusal("aiter")


def test_aiter_without_its_compiled_kernels_is_refused(monkeypatch):
    monkeypatch.setenv("ENABLE_CK", "0")
    with pretend("MI300X") as machine:
        machine.aiter()
        machine.use_named("aiter")
        assert "without its CK" in refusal("aiter")


def test_flash4_alone_is_not_taken_for_flash2():
    with pretend("H100") as machine:
        machine.flash4()
        machine.use_named("flash2", "flash4")
        assert unattn.supported_backends() == ["flash4", "math"] and "needs flash-attn;" in refusal("flash2")


def test_flash2s_old_copy_of_flash4_is_refused():
    with pretend("H100") as machine:
        machine.flash4()
        sys.modules["flash_attn.cute.interface"]._flash_attn_fwd = lambda q, k, v: None
        machine.use_named("flash4")
        assert "lacks return_lse" in refusal("flash4")


@pytest.mark.parametrize(
    "name, module, version, is_usable",
    [
        ("flash2", "flash_attn", "2.6.3", False),
        ("flash2", "flash_attn", "2.7.4.post1+cu12torch2.6", True),
        ("natten", "natten", "0.21.6", False),
        ("natten", "natten", "0.21.7+torch2110cu130", True),
        ("natten", "natten", "0.22.0", False),
    ],
)
def test_versions_are_gated(name, module, version, is_usable, monkeypatch):
    with pretend("H100") as machine:
        getattr(machine, name)()
        monkeypatch.setattr(sys.modules[module], "__version__", version)
        machine.use_named(name)
        assert (name in unattn.supported_backends()) == is_usable
        assert is_usable or f"not {version}" in refusal(name)


def test_natten_without_its_library_is_refused(monkeypatch):
    with pretend("H100") as machine:
        machine.natten()
        sys.modules["natten"].HAS_LIBNATTEN = False
        machine.use_named("natten")
        assert "without its compiled library" in refusal("natten")


@pytest.mark.parametrize("name, lacks", [("flash2", "softcap"), ("flash3", "tanh softcapping")])
def test_a_feature_that_is_compiled_out_is_refused(name, lacks):
    with pretend("H100") as machine:
        getattr(machine, name)(lacks=[lacks])
        machine.use_named(name)
        assert f"build does not support {lacks}" in refusal(name, softcap=2.0)
        assert [unattn.explain(X, X, X, softcap=softcap).backend for softcap in (None, 2.0)] == [name, "math"]


def test_a_build_without_backward_or_float8_does_the_rest():
    stored = X.to(torch.float8_e4m3fn)
    with pretend("H100") as machine:
        machine.flash2(lacks=["backward"]), machine.flash3(lacks=["FP8"])
        machine.use_named("flash2")
        chosen = unattn.explain(X.clone().requires_grad_(), X, X)
        assert (chosen.backend, chosen.backward_backend) == ("flash2", "math")
        machine.use_named("flash3")
        assert unattn.explain(stored, stored, stored, backend="flash3").rewrites == ["dequantise float8"]


def test_auto_probes_no_further_than_it_must():
    with pretend("H100") as machine:
        machine.flash3()
        (machine.site / "flash_attn.py").write_text("open(__file__ + '.imported', 'w').close()")
        machine.use_named("flash3", "flash2")
        unattn.attention(X, X, X)
        assert not list(machine.site.glob("*.imported"))
        unattn.explain(X, X, X)
        assert list(machine.site.glob("*.imported"))
        del sys.modules["flash_attn"]


@pytest.mark.parametrize(
    "gpu, best",
    [
        ("A100", "flash2"), ("L40", "flash2"), ("H100", "hopper"), ("B200", "flash4"), ("RTX 5090", "flash2"),
        ("MI300X", "aiter"), ("MI355X", "aiter"),
    ],
)  # fmt: skip
def test_each_architecture_has_an_order(gpu, best):
    with pretend(gpu) as machine:
        names = [backend.name for backend in in_order(BUILT_IN, machine.device)]
        assert (names[0], names[-1]) == (best, "math")
