"""Every backend against the oracle, on each case of the catalogue that its declared limits admit."""

import pytest

import unattn
from tests.harness.call import Call
from tests.harness.catalogue import catalogue
from tests.harness.checker import check
from tests.harness.targets import DEVICE, DTYPE, TILE, targets

CASES = catalogue(TILE, DTYPE)
OVERFLOWING = ("flash2", "flash3", "flash4")


def pytest_generate_tests(metafunc):
    chosen = targets(metafunc.config.getoption("backend"))
    if "case" not in metafunc.fixturenames:
        return metafunc.parametrize("target", chosen, ids=str)
    admitted = [
        pytest.param(target, case, id=f"{target}-{name}")
        for target in chosen
        for name, case in CASES.items()
        if target.takes(case)
    ]
    metafunc.parametrize("target, case", admitted)


def test_case(backend, case, request):
    if case.data == "very_large" and backend in (*OVERFLOWING, "natten"):  # of NATTEN's kernels, only Hopper's fails
        reason = "its kernel gives NaN for scores above about 1e9"
        request.applymarker(pytest.mark.xfail(reason=reason, strict=backend in OVERFLOWING))
    check(case, backend, DEVICE)


def test_every_other_case_is_refused_with_a_reason(target, backend):
    refused = [case for case in CASES.values() if not target.takes(case)]
    if target.kernel is None or target.kernel.has_backward:  # the others serve one kind of inference call
        assert len(refused) <= (0 if backend == "math" else len(CASES) - 15)
    assert any(target.takes(case) for case in CASES.values() if sum(case.q_lens) and sum(case.kv_lens or [1]))
    for case in refused:
        call = Call(case, DEVICE, blank=True)
        with pytest.raises(unattn.UnsupportedError, match=rf"\n  {backend}: \w"):
            unattn.attention(*call.args, backend=backend, **call.kwargs)
