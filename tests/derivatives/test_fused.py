"""The `triton` tangent and second-order passes against the oracle. They need a GPU or the interpreter."""

import functools

import pytest
import torch

import unattn
from benchmarks.derivatives import double_backward, jvp
from tests.harness.case import Case
from tests.harness.catalogue import catalogue
from tests.harness.checker import assert_close
from tests.harness.higher import check_higher
from tests.harness.targets import DEVICE, DTYPE, ON_GPU, TILE, Target, targets
from unattn.backends.math import Math
from unattn.backends.triton import Triton
from unattn.device import describe_device
from unattn.dispatch.checks.accuracy import measure_higher
from unattn.dispatch.checks.samples import Operands, samples_with

pytestmark = pytest.mark.skipif(
    "triton" not in unattn.supported_backends(DEVICE),
    reason="needs Triton and a GPU; without one, test_interpreted.py runs this under the interpreter",
)
CASES = {
    name: case
    for name, case in catalogue(TILE, DTYPE).items()
    if case.has_gradients
    and not case.key_indices
    and case.strides != "broadcast"  # torch cannot give such a tensor a tangent
    and Target("triton", Triton()).takes(case)
    and all(map(sum, (case.q_lens, case.kv_lens or [1])))
}
CAUSAL = Case(q_lens=(2 * TILE + 9,), heads=2, heads_kv=1, causal=True, dtype=DTYPE)


@pytest.fixture
def without_math(monkeypatch):
    monkeypatch.delattr(Math, "_tangent")
    monkeypatch.delattr(Math, "_second_order")


@pytest.mark.parametrize("name", CASES)
def test_case(name, without_math):
    check_higher(CASES[name], "triton", DEVICE)


def test_most_options_on_a_call_small_enough_for_the_interpreter(without_math):
    scores = {"softcap": 4.0, "sinks": True, "score_mod": "gated", "capture_grad": True, "dropout": 0.125}
    check_higher(CAUSAL.but(q_lens=(21,), mask="float", mask_grad=True, **scores), "triton", DEVICE)


@pytest.mark.parametrize("moving", range(3))
def test_an_absent_tangent_is_zero(moving):
    *qkv, tangent = torch.randn(4, 1, TILE + 3, 2, 64, dtype=DTYPE, device=DEVICE)

    def tangent_on(backend):
        def attend(x):
            return unattn.attention(*qkv[:moving], x, *qkv[moving + 1 :], backend=backend)

        return torch.func.jvp(attend, (qkv[moving],), (tangent,))[1]

    assert_close(tangent_on("triton"), tangent_on("math"))


def test_a_large_tangent_cancels_where_a_query_sees_one_key():
    query, key, value, tangent = torch.randn(4, 1, 20, 1, 64, dtype=torch.float16, device=DEVICE)

    def attend(x):
        return unattn.attention(x, key, value, window_size=(0, 0), backend="triton")

    # The scores' tangents are about 1000, which float16 rounds by 0.25.
    assert torch.func.jvp(attend, (query,), (1000 * tangent,))[1].abs().max() < 0.01


@pytest.mark.parametrize("second_order", [False, True])
@pytest.mark.parametrize("features", [(), ("mask_grad", "dropout", "sinks", "score_mod", "capture_grad")], ids=len)
def test_the_first_use_check_tells_right_from_wrong(monkeypatch, features, second_order):
    sample = samples_with(DEVICE, Operands(DTYPE, DTYPE, DTYPE, 64, 64), *features, queries=3)[0]
    backend = Triton() if ON_GPU else Math()  # the samples are too long for the interpreter
    assert not backend._higher_refusals(sample, describe_device(DEVICE))
    assert measure_higher(backend, sample, second_order).fault is None
    own = getattr(backend, name := "_second_order" if second_order else "_tangent")
    monkeypatch.setattr(backend, name, lambda p, inputs, t, *x: own(p, inputs, t._replace(key=None), *x))
    assert "is off in" in measure_higher(backend, sample, second_order).fault


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["auto", "hopper"])
@pytest.mark.parametrize("dropout", [0.0, 0.25])
def test_other_backends_hand_over_to_them(monkeypatch, backend, dropout):
    if backend != "auto" and backend not in unattn.supported_backends(DEVICE):
        pytest.skip("needs a Hopper GPU")
    if backend != "auto":
        targets([backend])[0].require(CAUSAL.but(dropout=dropout))
    own, runs = Triton._second_order, []
    monkeypatch.setattr(Triton, "_second_order", lambda *x: runs.append(x[1].q.longest) or own(*x))
    check_higher(CAUSAL.but(dropout=dropout), backend, DEVICE)
    assert CAUSAL.q_lens[0] in runs


@pytest.mark.gpu
@pytest.mark.parametrize("step", [jvp, double_backward], ids=lambda step: step.__name__)
def test_memory_at_32k_tokens_is_a_few_inputs_worth(step):
    attend = functools.partial(unattn.attention, backend="triton")
    tensors = [torch.randn(1, 32768, 2, 128, dtype=DTYPE, device=DEVICE) for _ in range(7)]
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    results = step(attend, tensors)
    working = torch.cuda.max_memory_allocated() - before - sum(x.nbytes for x in results)
    assert working < 8 * tensors[0].nbytes  # which is 2 GiB for 2 rows of 16 heads
