"""`unattn check`, and the check that `auto` makes before it first uses a backend on an unproven GPU."""

import contextlib
import itertools
import math
import re
import warnings

import pytest
import torch
from torch._subclasses import FakeTensorMode

import unattn
from tests.harness.doubles import Double
from tests.harness.targets import built_in
from unattn.arguments.table import ALL_FEATURES
from unattn.backends import Hopper, Triton
from unattn.backends.math import Math
from unattn.cli import check, main
from unattn.device import Device
from unattn.dispatch import explanation, plan
from unattn.dispatch.checks import accuracy, first_use, verified
from unattn.dispatch.checks.accuracy import measure
from unattn.dispatch.checks.samples import Operands, make_inputs, samples_like, samples_with
from unattn.problem import FEATURES, Inputs

MI355X = Device("cuda", "amd", "gfx950", "MI355X", 256)
B200 = Device("cuda", "nvidia", "sm100", "B200", 148)
H100 = Device("cuda", "nvidia", "sm90", "H100", 132)
CPU = torch.device("cpu")

pytestmark = pytest.mark.filterwarnings("error:unattn is passing over")


def crash(_):
    raise RuntimeError("invalid device function")


class Inaccurate(Double):
    """Spoils one of its results."""

    def __init__(self, quantity="out", spoil=lambda x: x * 1.05, **limits):
        super().__init__("inaccurate", features=FEATURES, **limits)
        self.quantity, self.spoil = quantity, spoil

    def forward(self, *args):
        return self._spoiled(("out", "lse"), super().forward(*args))

    def backward(self, *args):
        return self._spoiled(("dq", "dk", "dv"), super().backward(*args))

    def _spoiled(self, names, results):
        return [self.spoil(x) if name == self.quantity else x for name, x in itertools.zip_longest(names, results)]


def samples(dtype):
    return samples_with(CPU, Operands(dtype, dtype, dtype, 16, 16))


def qkv(dtype=torch.float32, dim=8, tokens=20, grad=False):
    return [torch.randn(1, tokens, 2, dim, dtype=dtype, requires_grad=grad) for _ in range(3)]


@pytest.fixture
def machine(monkeypatch):
    """Installs the given backends before `math`, and has dispatch take the CPU for the given device."""
    with contextlib.ExitStack() as stack:

        def install(*backends, device=MI355X):
            for module in (plan, explanation):
                monkeypatch.setattr(module, "describe_device", lambda _: device)
            stack.enter_context(built_in([*backends, Math()]))
            return backends[0]

        yield install


@pytest.fixture
def few_calls(monkeypatch):
    monkeypatch.setattr(check, "_DTYPES", (torch.bfloat16,))
    monkeypatch.setattr(check, "_MAIN_DIM", 16)
    monkeypatch.setattr(check, "_OTHER_DIMS", ((24, 8),))


def test_the_command_passes_the_real_backends(few_calls, capsys):
    main(["check", "--device", "cpu", "--backend", "sdpa", "--backend", "math"])
    printed = capsys.readouterr().out
    assert re.search(r"(?m)^sdpa \(cpu\) +bfloat16 x 24/8 +(\de-\d\d +){5}ok", printed)
    assert re.search(r"(?m)^math +float8_e4m3fn x 128 .* ok", printed) and "\n0 of " in printed


@pytest.mark.parametrize(
    "features, queries", [(["top_left"], 1), (["causal", "capture_grad"], 100), (["window", "capture_grad"], 100)]
)
def test_a_gradient_that_could_cancel_raises_no_false_alarm(features, queries):
    operands = Operands(torch.float32, torch.float32, torch.float32, 64, 64)
    for sample in samples_with(CPU, operands, *features, queries=queries):
        assert measure(Math(), sample, True).fault is None
        if queries == 1:
            assert "dq by" in measure(Inaccurate("dq", lambda x: x + 1e-3), sample, True).fault


@pytest.mark.parametrize(
    "spoil, verdict, detail", [(torch.zeros_like, "wrong", "dk by 1.0e"), (crash, "crashed", "inv")]
)
def test_the_command_fails_on_a_bad_backend(machine, few_calls, capsys, spoil, verdict, detail):
    machine(Inaccurate("dk", spoil))
    with pytest.raises(SystemExit, match="1"):
        main(["check", "--device", "cpu", "--backend", "inaccurate"])
    printed = capsys.readouterr().out
    assert re.search(f"(?m)^inaccurate +bfloat16 x 16 .* {verdict}", printed) and detail in printed


def test_the_command_fails_when_it_checks_nothing(machine, capsys):
    machine(Double(dtypes=[torch.float64]))
    with pytest.raises(SystemExit, match="1"):
        main(["check", "--device", "cpu", "--backend", "double"])
    assert "skipped" in capsys.readouterr().out


@pytest.mark.parametrize("option", ["--backend=abacus", "--device=cuda:99", "--device=meta"])
def test_a_bad_option_gets_the_usage(option, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["check", option])
    assert "usage: unattn check" in capsys.readouterr().err


@pytest.mark.parametrize("quantity", accuracy.QUANTITIES)
@pytest.mark.parametrize("spoil", [torch.zeros_like, lambda x: x * math.nan, lambda x: x * 1.05, lambda x: x[None]])
def test_each_quantity_is_judged(quantity, spoil):
    fault = accuracy.measure(Inaccurate(quantity, spoil), samples(torch.bfloat16)[0], quantity[0] == "d").fault
    assert re.search(f"{quantity} (by|must)", fault)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_kernel_that_rounds_its_scores_to_16_bits_passes(dtype):
    class Rounding(Double):
        def forward(self, problem, inputs):
            scores = torch.einsum("bqhd,bkhd->bhqk", inputs.query * problem.scale, inputs.key)
            return torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), inputs.value), scores.float().logsumexp(-1)

    errors, fault = accuracy.measure(Rounding(), samples(dtype)[0], backward=False)
    assert fault is None and errors["out"] > torch.finfo(dtype).eps / 4


@pytest.mark.parametrize("device, spoil", [(MI355X, lambda x: x * 1.05), (B200, crash), (H100, torch.zeros_like)])
def test_auto_passes_over_a_bad_backend_with_one_warning(machine, device, spoil):
    machine(Inaccurate(spoil=spoil), device=device)
    with pytest.warns(UserWarning, match=f"passing over inaccurate on {device.name}") as caught:
        for args in (qkv(), qkv(tokens=29, grad=True)):
            assert torch.equal(unattn.attention(*args), unattn.attention(*args, backend="math"))
        chosen = unattn.explain(*args)
    assert len(caught) == 1 and (chosen.backend, chosen.backward_backend) == ("math", "math")
    assert "failed its first-use check for float32 x 8: the dense call" in chosen.refusals["inaccurate"][0]


def test_wrong_gradients_cost_only_the_backward_pass(machine):
    machine(Inaccurate("dv"))
    assert unattn.explain(*qkv()).backend == "inaccurate"
    with pytest.warns(UserWarning, match="the backward pass of inaccurate.* dv by"):
        chosen = unattn.explain(*qkv(grad=True))
    assert (chosen.backend, chosen.backward_backend) == ("inaccurate", "math")
    assert unattn.explain(*qkv(grad=True), dropout_p=0.1).backend == "math"


def test_explain_shows_a_failed_kernel_whose_name_still_runs(machine):
    machine(Inaccurate(kernel="first"), Double("inaccurate", kernel="second"))
    with pytest.warns(UserWarning, match=r"inaccurate \(first\)"):
        chosen = unattn.explain(*qkv())
    assert chosen.backend == "inaccurate" and "its first kernel failed its first-use check" in str(chosen)


def test_a_backend_that_takes_no_sample_is_not_trusted(machine):
    machine(Double(max_batch_and_heads=2))
    with pytest.warns(UserWarning, match="takes none of the sample calls"):
        assert unattn.explain(*qkv()).backend == "math"


def test_a_right_backend_is_checked_once_for_each_dtype_and_head_dim(machine):
    double = machine(Double(features=FEATURES))
    for args, checks in ((qkv(), 2), (qkv(), 0), (qkv(tokens=27), 0), (qkv(dim=4), 2), (qkv(torch.float16), 2)):
        double.passes.clear()
        unattn.attention(*args)
        assert double.passes == ["forward"] * (checks + 1)


@pytest.mark.parametrize("device, name", [(Device("cpu"), "auto"), (MI355X, "inaccurate")])
def test_cpus_and_named_backends_are_not_checked(machine, device, name):
    inaccurate = machine(Inaccurate(), device=device)
    unattn.attention(*qkv(), backend=name)
    assert inaccurate.passes == ["forward"]


def test_graph_capture_puts_the_check_off(machine, monkeypatch):
    inaccurate, args = machine(Inaccurate()), qkv()
    monkeypatch.setattr(first_use, "is_capturing", lambda _: True)
    unattn.attention(*args)
    assert inaccurate.passes == ["forward"]
    monkeypatch.setattr(first_use, "is_capturing", lambda _: False)
    with pytest.warns(UserWarning, match="passing over"):
        assert torch.equal(unattn.attention(*args), unattn.attention(*args, backend="math"))
    monkeypatch.setattr(first_use, "is_capturing", lambda _: True)
    assert unattn.explain(*qkv(tokens=29)).backend == "math"


def test_a_full_gpu_is_not_held_against_the_backend(machine):
    def run_out(_):
        raise torch.OutOfMemoryError

    backend = machine(Inaccurate(spoil=run_out))
    with pytest.raises(torch.OutOfMemoryError):
        unattn.attention(*qkv())
    backend.spoil = torch.clone
    assert unattn.explain(*qkv()).backend == "inaccurate"


@contextlib.contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


MODES = {
    "autocast": lambda: torch.autocast("cpu", torch.bfloat16),
    "inference_mode": torch.inference_mode,
    "no_grad": torch.no_grad,
    "default device": lambda: torch.device("meta"),
    "default dtype": lambda: default_dtype(torch.bfloat16),
    "fake tensors": lambda: FakeTensorMode(allow_non_fake_inputs=True),
}


@pytest.mark.parametrize("mode", MODES)
def test_the_check_ignores_the_callers_modes_and_leaves_the_rng(machine, mode):
    double, args = machine(Double(features=FEATURES)), qkv(grad=True)
    accuracy._plain_reference.cache_clear()
    state = torch.get_rng_state()
    with MODES[mode]():
        assert unattn.explain(*args).backend == "double"
    assert double.passes[:2] == ["forward"] * 2 and torch.equal(torch.get_rng_state(), state)


def test_the_check_runs_inside_the_op(machine):
    double, args = Double(), qkv(grad=True)
    machine(Inaccurate(), double)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        out = torch.compile(unattn.attention, backend="eager", fullgraph=True)(*args)
        out.sum().backward()
    assert sum("passing over inaccurate" in str(each.message) for each in caught) == 1
    assert double.passes[-1] == "backward" and torch.equal(out, unattn.attention(*args, backend="math"))


class WrongWhen(Double):
    """Is off in one result, on just the calls that `when` picks."""

    def __init__(self, when, backward=False, index=0):
        super().__init__("picky", features=FEATURES)
        self.when, self.wrong = when, (backward, index)

    def forward(self, problem, *args):
        return self._spoiled(problem, False, super().forward(problem, *args))

    def backward(self, problem, *args):
        return self._spoiled(problem, True, super().backward(problem, *args))

    def _spoiled(self, problem, backward, results):
        is_picked = self.when(problem)
        return [x + 0.3 if is_picked and (backward, i) == self.wrong else x for i, x in enumerate(results)]


def uses(*features):
    return lambda problem: problem.features >= set(features)


RISKS = {
    "mask and causal": (WrongWhen(uses("mask", "causal")), {"attn_mask": torch.ones(20, 20) > 0, "is_causal": True}),
    "sinks": (WrongWhen(uses("sinks")), {"sinks": torch.ones(2)}),
    "dsinks": (WrongWhen(uses("sinks"), True, 4), {"sinks": torch.ones(2)}),
    "dmask": (WrongWhen(uses("mask_grad"), True, 3), {"attn_mask": torch.ones(20, 20, requires_grad=True)}),
    "gaps": (WrongWhen(uses("gapped")), {"cumulative_seqlen_Q": [0, 19, 20], "seqlens_Q": [18, 1]}),
    "max_logit": (WrongWhen(uses("max_logit"), index=2), {"return_max_logit": True}),
    "lse_grad": (WrongWhen(uses("lse_grad"), True), {"return_lse": True}),
    "dropout": (WrongWhen(uses("dropout")), {"dropout_p": 0.1}),
    "dropout's gradient": (WrongWhen(uses("dropout"), True, 2), {"dropout_p": 0.1}),
    "more queries": (WrongWhen(lambda p: p.q.longest > p.kv.longest), {"seqlens_KV": [5]}),
    "three options": (
        WrongWhen(uses("softcap", "alibi", "window")),
        {"softcap": 30.0, "alibi_slopes": torch.ones(2), "window_size": (3, 3)},
    ),
}


@pytest.mark.parametrize("risk", RISKS)
def test_a_call_is_checked_with_all_its_features(machine, risk):
    backend, options = RISKS[risk]
    machine(backend, device=H100)
    assert unattn.explain(*qkv(grad=True)).backward_backend == "picky"
    with pytest.warns(UserWarning, match="passing over"):
        assert unattn.explain(*qkv(grad=True), **options).backward_backend == "math"
    machine(Double(features=FEATURES))
    assert unattn.explain(*qkv(grad=True), **options).backward_backend == "double"


def test_a_kernel_that_ignores_dropout_is_found(machine):
    class Undropped(Double):
        def forward(self, problem, inputs):
            return super().forward(problem._replace(dropout_p=0.0), inputs)

    machine(Undropped(features=FEATURES))
    with pytest.warns(UserWarning, match="drops 0% of the probabilities"):
        assert unattn.explain(*qkv(), dropout_p=0.5).backend == "math"


def test_the_samples_use_every_feature_and_every_tensor():
    operands, given = Operands(*[torch.float16] * 3, 16, 16), set()
    for name in ALL_FEATURES:
        for sample in samples_with(CPU, operands, name):
            assert name in sample.features
            assert all(each.features == sample.features for each in samples_like(sample))
            given |= {field for field, tensor in make_inputs(sample)._asdict().items() if tensor is not None}
    assert given == set(Inputs._fields) - {"q_descale"}  # which needs a float8 query


def test_a_kernel_that_relies_on_a_shared_prefix_is_not_checked_on_pages_that_share_none():
    plain = samples_with(CPU, Operands(*[torch.float16] * 3, 16, 16), "paged", queries=1)[0]
    (sample,) = samples_like(plain._replace(shared_prefix=300))
    assert sample.shared_prefix is None and [sample] == samples_like(plain)


@pytest.mark.parametrize("is_right", [True, False])
def test_a_verdict_is_kept_on_disk_until_the_version_changes(machine, is_right):
    def start_process(version):
        backend = machine(Inaccurate(spoil=torch.clone if is_right else torch.zeros_like))
        backend.version = lambda: version
        with contextlib.nullcontext() if is_right else pytest.warns(UserWarning, match="passing over"):
            assert unattn.explain(*qkv()).backend == ("inaccurate" if is_right else "math")
        return backend.passes

    assert start_process("1.0") and not start_process("1.0") and start_process("1.1")


def test_only_variants_that_have_run_on_that_gpu_are_exempt(monkeypatch):
    (sample, _), hopper, triton = (
        samples_with(CPU, Operands(*[torch.bfloat16] * 3, 64, 64), "causal"),
        Hopper(),
        Triton(),
    )
    monkeypatch.setattr(hopper, "version", lambda: "NVRTC 13.0")
    monkeypatch.setattr(triton, "version", lambda: "3.7.1")
    assert verified.is_verified(hopper, sample, H100)
    assert not verified.is_verified(triton, sample, H100) and not verified.is_verified(hopper, sample, B200)
    for untried in (sample._replace(dim=40), sample._replace(softcap=1.0), sample._replace(dtype=torch.float32)):
        assert not verified.is_verified(hopper, untried, H100)
