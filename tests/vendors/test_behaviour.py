"""What the adapters promise beyond the conformance cases."""

import contextlib
import warnings

import pytest
import torch

import unattn
from tests.conformance.test_neighborhood import GRIDS, make_qkv
from tests.harness.call import Call
from tests.harness.case import Case
from tests.harness.checker import check
from tests.harness.doubles import Double
from tests.harness.running import assert_same, bind, results_of
from tests.vendors.machine import pretend
from unattn.backends.sdpa import RocmEfficient
from unattn.cli import main

DENSE = Case(q_lens=(20, 20), heads=2, dim=32, dtype=torch.bfloat16)
CROSS = DENSE.but(q_lens=(9, 0, 20), kv_lens=(0, 7, 31), q_form="packed", kv_form="packed", lengths_as="bounded")
DECODE = DENSE.but(q_lens=(1, 1), kv_lens=(30, 7), kv_form="padded", grad=False)
ADAPTERS = [("A100", "flash2"), ("H100", "flash3"), ("B200", "flash4"), ("H100", "natten"), ("MI355X", "aiter")]
ADAPTERS += [("H100", "cudnn")]


def run(case, backend="auto", **options):
    call = Call(case, "cpu", wild_padding=False)
    return results_of(bind(call, backend), *call.args, **options)


def explain(case, **options):
    call = Call(case, "cpu")
    return unattn.explain(*call.args, **call.kwargs, **options)


@pytest.mark.parametrize("gpu, name", ADAPTERS)
def test_auto_checks_it_then_runs_it_and_it_compiles(gpu, name):
    with pretend(gpu) as machine, warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        getattr(machine, name)()
        machine.use_named(name)
        chosen, call = explain(CROSS), Call(CROSS, "cpu")
        assert (chosen.backend, chosen.backward_backend) == (name, name)
        compiled = torch.compile(bind(call, name), backend="aot_eager", fullgraph=True)
        assert_same(results_of(compiled, *call.args), run(CROSS, "math"))
    torch.compiler.reset()


@pytest.mark.parametrize("gpu, name", ADAPTERS)
def test_auto_keeps_nan_in_padding_out(gpu, name):
    with pretend(gpu) as machine:
        getattr(machine, name)()
        machine.use_named(name)
        assert explain(DECODE).backend == ("flash2" if name == "flash2" else "math")
        check(DECODE, "auto", "cpu")


def test_an_inaccurate_aiter_is_passed_over_where_it_errs_and_fails_the_check(capsys, monkeypatch):
    one_query = DENSE.but(q_lens=(1,), kv_lens=(512,), q_form="packed", kv_form="packed", slack=0, grad=False)
    with pretend("MI300X") as machine:
        machine.aiter(error=0.1)
        machine.use_named("aiter")
        with pytest.raises(AssertionError, match="aiter: out"):
            check(one_query, "aiter", "cpu")
        with pytest.warns(UserWarning, match=r"passing over aiter .* on MI300X") as caught:
            check(one_query, "auto", "cpu")
            check(one_query.but(kv_lens=(300,)), "auto", "cpu")
        assert len(caught) == 1 and explain(DENSE).backend == "aiter"
        monkeypatch.setattr("unattn.cli.check.describe_device", lambda _: machine.device)
        monkeypatch.setattr("unattn.cli.check._DTYPES", (torch.bfloat16,))
        monkeypatch.setattr("unattn.cli.check._OTHER_DIMS", ())
        with pytest.raises(SystemExit, match="1"):
            main(["check", "--device", "cpu", "--backend", "aiter"])
        assert "is off in out" in capsys.readouterr().out


@pytest.mark.parametrize("gpu, name", [each for each in ADAPTERS if each[1] not in ("natten", "cudnn")])
def test_determinism_reaches_the_backward_pass(gpu, name):
    with pretend(gpu) as machine:
        double = getattr(machine, name)()
        machine.use_named(name)
        for case, keywords in ((DENSE, {}), (DENSE, {"deterministic": True}), (DENSE.but(deterministic=True), {})):
            run(case, name, backend_kwargs=keywords)
            assert double.calls[-1].deterministic == (case.deterministic or bool(keywords))
        with pytest.raises(unattn.UnsupportedError, match=r"\['deterministic'\] of type bool, not 'yes'"):
            run(DENSE, name, backend_kwargs={"deterministic": "yes"})


def test_flash3_refuses_determinism_where_it_has_none():
    with pretend("H100") as machine:
        machine.flash3()
        machine.use_named("flash3")
        with pytest.raises(unattn.UnsupportedError, match="deterministic gradients up to head dim 192"):
            run(DENSE.but(dim=256), "flash3", backend_kwargs={"deterministic": True})


def test_flash2_decodes_in_place_and_gathers_other_pages():
    with pretend("A100") as machine:
        double = machine.flash2()
        machine.use_named("flash2")
        for page_size, rewrites in ((256, []), (16, ["gather the pages into a padded cache"])):
            paged = DECODE.but(kv_form="paged", page_size=page_size)
            check(paged, "flash2", "cpu")
            assert explain(paged, backend="flash2").rewrites == rewrites
            assert hasattr(double.calls[-1], "cache_seqlens") == (not rewrites)


@pytest.mark.parametrize("dtype, dim, is_native", [(torch.bfloat16, 128, False), (torch.float16, 128, True)])
def test_aiters_assembly_gets_neither_pages_nor_a_softcap(dtype, dim, is_native):
    paged = DECODE.but(kv_form="paged", page_size=128, dtype=dtype, dim=dim)
    with pretend("MI300X") as machine:
        machine.aiter()
        machine.use_named("aiter")
        check(paged, "aiter", "cpu")
        assert (not explain(paged, backend="aiter").rewrites) == is_native
        assert (explain(paged.but(softcap=2.0), backend="aiter").backend is not None) == is_native


def test_aiters_backward_pass_runs_with_its_tensors_gpu_current(monkeypatch):
    """It reads the current stream before it sets the device."""
    calls_within = []

    @contextlib.contextmanager
    def device_of(tensor):
        before = len(double.calls)
        yield
        calls_within.extend(double.calls[before:])

    monkeypatch.setattr(torch.cuda, "device_of", device_of)
    with pretend("MI300X") as machine:
        double = machine.aiter()
        machine.use_named("aiter")
        run(DENSE, "aiter")
    assert hasattr(double.calls[-1], "dq") and calls_within[-1] is double.calls[-1]


@pytest.mark.parametrize("leaks", [False, True])
def test_on_blackwell_pages_go_to_flash4_unless_nan_in_their_padding_gets_through(leaks):
    paged = DECODE.but(kv_form="paged", page_size=16, lengths_as="bounded")
    with pretend("B200") as machine, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        double = machine.flash4()
        double.loads_whole_pages = leaks
        machine.use_named("flash4")
        check(paged, "auto", "cpu")
        assert explain(paged).backend == ("math" if leaks else "flash4") and double.calls[-1].tile_mn == (128, 128)
        assert explain(paged.but(page_size=128)).backend == "math"
    assert any("passing over flash4" in str(each.message) for each in caught) == leaks


def test_a_trial_with_dropout_leaves_the_rng_alone():
    with pretend("A100") as machine:
        machine.flash2()
        machine.use_named("flash2")
        call, state = Call(DENSE.but(dropout=0.5), "cpu"), torch.get_rng_state()
        assert unattn.explain(*call.args, **call.kwargs, backend="flash2").backend == "flash2"
        assert torch.equal(torch.get_rng_state(), state)


def test_natten_runs_the_kernel_that_is_asked_for():
    with pretend("H100") as machine:
        ran = machine.natten()
        machine.use_named("natten")
        tiles = {"q_tile_size": 64, "kv_tile_size": 64, "backward_q_tile_size": 64, "backward_kv_tile_size": 64}
        for case, keywords, kernel in (
            (DENSE, {}, "hopper_fmha"),
            (CROSS, {"backend": "cutlass-fmha", **tiles}, "fmha"),
        ):
            assert_same(run(case, "natten", backend_kwargs=keywords), run(case, "math"))
            assert ran[-2:] == [kernel] * 2
        for keywords, reason in (
            ({"backend": "blackwell-fmha"}, "ask for 'blackwell-fmha'"),
            ({"q_tile_shape": (8, 8)}, "takes a tile's size"),
            ({"backward_q_tile_size": 3, "backward_kv_tile_size": 3}, "Invalid configuration"),
        ):
            with pytest.raises(unattn.UnsupportedError, match=reason):
                run(DENSE, "natten", backend_kwargs=keywords)


@pytest.mark.parametrize("grad", [False, True], ids=["hopper", "cutlass"])
def test_natten_never_meets_the_empty_sides_that_it_fails_on(grad):
    mixed = CROSS.but(q_lens=(9, 0, 20, 4, 0, 0, 3, 0, 5), kv_lens=(0, 7, 31, 0, 0, 2, 6, 8, 0), grad=grad)
    with pretend("H100") as machine:
        ran = machine.natten()
        machine.use_named("natten")
        for case in (mixed, mixed.but(causal=True, align="top_left"), mixed.but(kv_lens=None)):
            check(case, "natten", "cpu")
        assert set(ran) == {"fmha" if grad else "hopper_fmha"}


def test_natten_keeps_packed_gradients_from_its_hopper_kernel():
    packed = CROSS.but(lengths_as="list", kv_lens=None)
    with pretend("H100") as machine:
        machine.natten()
        machine.use_named("natten")
        with pytest.raises(unattn.UnsupportedError, match="packed"):
            run(packed, "natten", backend_kwargs={"backend": "hopper-fmha"})


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_natten_multiplies_in_float8_on_blackwell_only_when_named_and_without_descales(dtype):
    stored = CROSS.but(fp8="qkv", fp8_dtype=dtype)
    with pretend("B200") as machine:
        machine.natten()
        machine.use_named("natten")
        for case, backend, is_native in (
            (stored, "natten", True),
            (stored.but(descale="heads"), "natten", False),
            (stored, "auto", False),
        ):
            check(case, backend, "cpu")
            assert ("dequantise float8" not in explain(case, backend=backend).rewrites) == is_native


@pytest.mark.parametrize("gpu, kernel", [("A100", "fna"), ("H100", "hopper_fna"), ("B200", "blackwell_fna")])
@pytest.mark.parametrize("grid", ["causal-strides", "image", "everything", "an-axis-of-one", "causal-on-whole-axes"])
def test_natten_runs_neighborhoods(gpu, kernel, grid):
    axes, *window = GRIDS[grid]
    operands = make_qkv(axes, batch=2, heads=4, heads_kv=2, dim=24, dtype=torch.bfloat16)
    with pretend(gpu) as machine:
        ran = machine.natten()
        machine.use_named("natten")
        got, expected = (
            results_of(unattn.neighborhood_attention, *operands, *window, return_lse=True, backend=backend)
            for backend in ("natten", "math")
        )
        assert_same(got, expected)
        assert set(ran) == {kernel}


def test_auto_checks_a_neighborhood():
    class Shifted(Double):
        def forward(self, problem, inputs):
            shifted = tuple(axis._replace(window=axis.window - 1) for axis in problem.neighborhood)
            return super().forward(problem._replace(neighborhood=shifted), inputs)

    operands = make_qkv((9, 11))
    with pretend("A100") as machine, torch.no_grad():
        machine.use(lambda: Shifted(features=["neighborhood"]))
        with pytest.warns(UserWarning, match="the neighborhood call of .* is off in out"):
            out = unattn.neighborhood_attention(*operands, 3)
        assert torch.equal(out, unattn.neighborhood_attention(*operands, 3, backend="math"))


def test_cudnn_plans_the_first_size_exactly_and_then_once_for_each_power_of_two():
    with pretend("H100") as machine:
        plans = machine.cudnn()
        machine.use_named("cudnn")
        for lens in ((140, 60), (129, 1), (20, 3, 200), (190, 0, 11, 40), (140, 60)):
            check(DENSE.but(q_lens=lens, q_form="packed", window=(9, 0), lengths_as="list"), "cudnn", "cpu")
        assert [plan.queries for plan in plans] == [140, 140, 256, 256]  # both passes of each


def test_named_cudnn_decodes_through_torch_until_its_lengths_keep_changing(monkeypatch):
    monkeypatch.setattr("unattn.backends.cudnn._cudnn_version", lambda: 91900)
    with pretend("H100") as machine:
        plans = machine.cudnn()
        machine.use_named("cudnn")
        for keys in range(2, 19):
            assert not plans
            explain(DENSE.but(q_lens=(1,), kv_lens=(keys,), grad=False), backend="cudnn")
        assert len(plans) == 1


@pytest.mark.parametrize("form", ["dense", "padded"])
@pytest.mark.parametrize("window", [None, (9, 0)])
def test_cudnn_takes_rows_of_a_fixed_size_without_offsets(form, window):
    q_lens, kv_lens = ((128,) * 3, (256,) * 3) if form == "dense" else ((130, 9, 20), (150, 0, 3))
    with pretend("H100") as machine:
        plans = machine.cudnn()
        machine.use_named("cudnn")
        check(DENSE.but(q_lens=q_lens, kv_lens=kv_lens, q_form=form, kv_form=form, window=window), "cudnn", "cpu")
        assert [plan.is_ragged for plan in plans] == [False, False]


def test_rocms_efficient_kernel_gets_an_unpadded_lse():
    def backward(grad_out, query, key, value, bias, out, q_offsets, kv_offsets, queries, keys, lse, *_, **__):
        assert lse.shape == (2, 2, 20) and lse.is_contiguous()
        return query + 1, key, value, None

    def forward(query, *_, **__):
        return query.clone(), torch.ones(2, 2, 20), torch.empty(()), torch.empty(()), 0, 0

    with pretend("MI300X") as machine, torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_efficient_attention_forward", forward, "CPU")
        library.impl("_efficient_attention_backward", backward, "CPU")
        machine.use(RocmEfficient)
        out, dq, *_ = run(DENSE.but(lse=False), "sdpa")
        assert torch.equal(dq, out + 1)
