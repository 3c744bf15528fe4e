"""`unattn.patch`: what it replaces, what it leaves to torch, and what it counts."""

import importlib
import importlib.util
import inspect
import sys
import threading

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention import flex_attention as flex
from torch.nn.attention.bias import causal_lower_right
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import unattn
from tests.harness.running import assert_same, results_of
from tests.harness.targets import DEVICE, built_in
from tests.vendors.machine import pretend
from unattn.compat.patching.report import describe_calls

SDPA, FLEX = F.scaled_dot_product_attention, flex.flex_attention
pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without", "ignore:.*torch.jit", "ignore:.*nested")


def qkv(keys=24):
    return [torch.randn(2, 4, tokens, 16, device=DEVICE, requires_grad=True) for tokens in (24, keys, keys)]


def causal(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def flash_modules():
    return {name: module for name, module in sys.modules.items() if name.startswith("flash_attn")}


def test_calls_are_counted_by_the_backend_that_runs_them():
    tensors = qkv()
    right, chosen = results_of(causal, *tensors), unattn.explain(*tensors, True, layout="bhsd").backend
    with unattn.patch() as patch:
        for _ in range(3):  # all but the first come from the call cache
            assert_same(results_of(causal, *tensors), right)
        unattn.attention(*tensors)
        with unattn.use_backend("math"):
            worker = threading.Thread(target=causal, args=tensors)
            worker.start()
            worker.join()
    assert patch.calls == {chosen: 3, "math": 1}
    assert "use_backend or UNATTN_BACKEND names it" in describe_calls(patch._tally)


def test_patches_nest_and_end_in_any_order():
    unattn.supported_backends()  # which imports any real flash-attn
    tensors, before = qkv(), flash_modules()
    outer = unattn.patch(flex=False, flash_attn=False)
    assert flex.flex_attention is FLEX and flash_modules() == before
    with pytest.raises(KeyError), unattn.patch() as inner:
        kept = F.scaled_dot_product_attention
        causal(*tensors)
        outer.undo()
        outer.undo()
        causal(*tensors)
        raise KeyError
    assert F.scaled_dot_product_attention is SDPA and flex.flex_attention is FLEX and flash_modules() == before
    assert torch.equal(kept(*tensors), SDPA(*tensors))
    assert (outer.calls.total(), inner.calls.total()) == (1, 2)


def test_bad_arguments_patch_nothing():
    with pytest.raises(TypeError, match="flex must be True or False"):
        unattn.patch(flex="no")
    assert F.scaled_dot_product_attention is SDPA


def test_flex_is_ours_unless_its_function_cannot_be_traced():
    def relative(score, b, h, q, kv):
        return score - (q - kv).abs() / 8

    def in_place(score, b, h, q, kv):
        return score.clone().mul_(2)

    tensors = [x.detach() for x in qkv()]
    with unattn.patch() as patch:
        assert inspect.signature(flex.flex_attention) == inspect.signature(FLEX)
        assert_same([flex.flex_attention(*tensors, relative)], [FLEX(*tensors, relative)])
        assert patch.calls.total() == 1 and not patch.calls["original"]
        assert_same([flex.flex_attention(*tensors, in_place)], [SDPA(*tensors, scale=0.5)])
    assert patch.calls["original"] == 1


def test_a_call_that_auto_cannot_take_goes_to_torch_but_a_named_backend_refuses():
    tensors = qkv()
    with unattn.patch() as patch:
        with built_in([]):
            assert torch.equal(causal(*tensors), SDPA(*tensors, is_causal=True))
        with unattn.use_backend("aiter"), pytest.raises(unattn.UnsupportedError):
            causal(*[x.double() for x in tensors])
    assert patch.calls == {"original": 1} and "cannot run this call" in describe_calls(patch._tally)


def test_a_bad_call_gets_torchs_own_error():
    q, k, v = qkv()
    with pytest.raises(RuntimeError) as theirs:
        causal(q, k.double(), v)
    with unattn.patch(), pytest.raises(RuntimeError) as ours:
        causal(q, k.double(), v)
    assert str(ours.value) == str(theirs.value) and ours.value.__context__ is None


class Tagged(torch.Tensor):
    pass


def penalty(q, k, v):
    (grad,) = torch.autograd.grad(causal(q, k, v).square().sum(), q, create_graph=True)
    return torch.autograd.grad(grad.square().sum(), k, create_graph=True)[0]


def tangent(q, k, v):
    return torch.func.jvp(lambda q: causal(q, k.detach(), v.detach()), (q.detach(),), (k.detach(),))[1]


def gradient(q, k, v):
    return torch.func.grad(lambda q: causal(q, k, v).square().sum())(q)


@pytest.mark.parametrize("run", [penalty, tangent, gradient])
def test_derivatives_are_ours_unless_torchs_math_is_asked_for(run):
    tensors = qkv()
    with unattn.patch() as theirs, sdpa_kernel(SDPBackend.MATH):
        right = run(*tensors)
    with unattn.patch() as ours:
        assert (run(*tensors) - right).norm() < 1e-4 * right.norm()
    assert theirs.calls == {"original": 1} and ours.calls.total() == 1 and not ours.calls["original"]


def test_a_tensor_subclass_goes_to_torch():
    q, k, v = qkv()
    with unattn.patch() as patch:
        out = causal(q.as_subclass(Tagged), k, v)
    assert type(out) is Tagged and torch.equal(out, causal(q, k, v)) and patch.calls == {"original": 1}


class Causal(torch.nn.Module):
    def forward(self, q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)


@pytest.mark.parametrize(
    "save",
    [
        pytest.param(lambda tensors: torch.jit.script(Causal()), marks=pytest.mark.torchscript),
        pytest.param(lambda tensors: torch.jit.trace(Causal(), tensors), marks=pytest.mark.torchscript),
        lambda tensors: torch.fx.symbolic_trace(Causal()),
        lambda tensors: torch.export.export(Causal(), tensors).module(),
    ],
)
def test_a_saved_program_does_not_need_unattn(save):
    tensors = tuple(qkv())
    with unattn.patch():
        program = save(tensors)
    assert "scaled_dot_product_attention" in program.code and "unattn" not in program.code
    assert_same([program(*tensors)], [causal(*tensors)])


def test_a_causal_bias_works_with_our_function_and_with_torchs():
    tensors, bias = qkv(keys=30), causal_lower_right(24, 30)
    right = SDPA(*tensors, bias)
    with unattn.patch() as patch:
        assert_same([F.scaled_dot_product_attention(*tensors, attn_mask=bias)], [right])
        assert patch.calls.total() == 1 and not patch.calls["original"]
        assert_same([SDPA(*tensors, bias)], [right])


def test_compiled_code_follows_the_patch_and_every_run_is_counted():
    def block(q, k, v):
        return checkpoint(causal, q, k, v, use_reentrant=False).sin()

    tensors, compiled = qkv(), torch.compile(block, fullgraph=True, backend="aot_eager")
    right = results_of(compiled, *tensors)
    with unattn.patch() as patch:
        assert_same(results_of(compiled, *tensors), right)
        first = patch.calls.total()
        with torch.compiler.set_stance("fail_on_recompile"):
            assert_same(results_of(compiled, *tensors), right)
    assert first and patch.calls.total() == 2 * first and not patch.calls["original"]
    assert_same(results_of(compiled, *tensors), right)
    assert patch.calls.total() == 2 * first


def test_flex_flash_attn_and_a_call_left_to_torch_compile_whole():
    def block(q, k, v):
        out = flex.flex_attention(q, k, v, lambda score, b, h, q, kv: score * 2) + flash_attn.flash_attn_func(q, k, v)
        with sdpa_kernel(SDPBackend.MATH):
            return out + causal(q, k, v)

    tensors = qkv()
    with unattn.patch():
        import flash_attn

        right = results_of(block, *tensors)
        with unattn.patch() as patch:
            assert_same(results_of(torch.compile(block, fullgraph=True, backend="aot_eager"), *tensors), right)
    assert patch.calls.total() == 3 and patch.calls["original"] == 1


@pytest.mark.parametrize(
    "options",
    [
        {"use_reentrant": True},
        {"use_reentrant": False},
        {"use_reentrant": False, "context_fn": lambda: create_selective_checkpoint_contexts([])},
    ],
)
def test_checkpointing_repeats_the_dropout_and_is_counted_twice(options):
    def block(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, dropout_p=0.3)

    tensors = qkv()
    with unattn.patch() as patch:
        torch.manual_seed(1)
        right = results_of(block, *tensors)
        torch.manual_seed(1)
        assert_same(results_of(lambda *x: checkpoint(block, *x, **options), *tensors), right)
    assert patch.calls.total() == 3 and not patch.calls["original"]


@pytest.mark.parametrize("form", ["jagged", "strided", "with gaps", "compiled"])
def test_nested_tensors_make_one_packed_call(form):
    q_lens, kv_lens = [5, 9, 2], [7, 9, 4]

    def nest(tokens, lens):
        if form == "with gaps":
            rows = torch.nn.utils.rnn.pad_sequence(tokens.split(lens), batch_first=True).flatten(0, 1)
            offsets, lengths = torch.arange(0, 28, 9, device=DEVICE), torch.tensor(lens, device=DEVICE)
            return torch.nested.nested_tensor_from_jagged(rows, offsets, lengths)
        layout = torch.strided if form == "strided" else torch.jagged
        return torch.nested.as_nested_tensor(list(tokens.split(lens)), layout=layout)

    def block(q, kv):
        return q + causal(q.transpose(1, 2), kv.transpose(1, 2), kv.transpose(1, 2)).transpose(1, 2)

    def nested(q, kv):
        run = torch.compile(block, fullgraph=True, backend="aot_eager") if form == "compiled" else block
        return torch.cat(run(nest(q, q_lens), nest(kv, kv_lens)).unbind())

    def one_by_one(q, kv):
        return torch.cat([block(a[None], b[None])[0] for a, b in zip(q.split(q_lens), kv.split(kv_lens), strict=True)])

    tensors = [torch.randn(sum(lens), 4, 16, device=DEVICE, requires_grad=True) for lens in (q_lens, kv_lens)]
    right = results_of(one_by_one, *tensors)
    with unattn.patch() as patch:
        assert_same(results_of(nested, *tensors), right)
    assert patch.calls.total() == 1 and not patch.calls["original"]


def test_importing_flash_attn_gives_the_stand_ins():
    q, k, v = qkv()
    with unattn.patch(sdpa=False) as patch:
        import flash_attn.bert_padding
        import flash_attn_interface
        from flash_attn.flash_attn_interface import _get_block_size_n, flash_attn_func  # noqa: F401 (as its tests do)
        from flash_attn.layers.rotary import apply_rotary_emb  # noqa: F401

        assert flash_attn is unattn.compat.flash_attn and importlib.util.find_spec("flash_attn.bert_padding")
        assert_same([flash_attn_func(q, k, v, softcap=2.0)], [flash_attn_interface.flash_attn_func(q, k, v, softcap=2)])
        causal(q, k, v)
    assert patch.calls.total() == 2
    if DEVICE.type == "cpu":
        assert "2  math  flash_attn: float32 on cpu" in (report := describe_calls(patch._tally))
        assert "sdpa " in report and "softcap" in report.splitlines()[-1]


def test_a_real_flash_attn_keeps_its_other_submodules_and_comes_back(tmp_path, monkeypatch):
    (tmp_path / "flash_attn").mkdir()
    (tmp_path / "flash_attn" / "__init__.py").write_text("__version__ = 'real'")
    (tmp_path / "flash_attn" / "losses.py").write_text("from flash_attn import __version__")
    (tmp_path / "flash_attn" / "layers.py").write_text("is_real = True")
    monkeypatch.syspath_prepend(tmp_path)
    for name in flash_modules():
        monkeypatch.delitem(sys.modules, name)
    try:
        with unattn.patch():
            assert importlib.import_module("flash_attn.losses").__version__ == "2.8.3"
            assert importlib.import_module("flash_attn.layers").is_real
        real = importlib.import_module("flash_attn")
        with unattn.patch():
            assert importlib.import_module("flash_attn") is not real
        assert importlib.import_module("flash_attn") is real and real.losses.__file__.startswith(str(tmp_path))
    finally:
        for name in ("losses", "layers"):
            vars(unattn.compat.flash_attn).pop(name, None)
        for name in flash_modules():
            del sys.modules[name]


@pytest.mark.parametrize("is_installed", [False, True])
def test_the_flash2_backend_never_sees_the_stand_in(is_installed):
    x = torch.randn(1, 20, 2, 32, dtype=torch.bfloat16)
    with pretend("A100") as machine:
        machine.use_named("flash2")
        if is_installed:
            machine.flash2()
        with unattn.patch() as patch:
            import flash_attn

            assert_same([flash_attn.flash_attn_func(x, x, x)], [unattn.attention(x, x, x, backend="math")])
            assert sys.modules["flash_attn"] is flash_attn
    assert patch.calls == {"flash2" if is_installed else "math": 1}
