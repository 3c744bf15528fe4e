"""What computed float8 refuses, before its history moves."""

import pytest
import torch

import unattn
from tests.harness.targets import DEVICE

X = torch.ones(2, 8, 2, 8, dtype=torch.bfloat16, device=DEVICE)
STORED = dict.fromkeys(("key", "value"), X.to(torch.float8_e4m3fn))
LEARNED = X.clone().requires_grad_()
BAD_CALLS = [
    (dict(fp8=True), TypeError, "fp8 must be an unattn.Fp8 or None, got True"),
    (dict(query=X.float(), key=X.float(), value=X.float()), TypeError, "float16 or bfloat16 inputs, got torch.float32"),
    (dict(page_table=torch.zeros(2, 1, dtype=torch.int32), seqlens_KV=[1, 1]), ValueError, "stored in float8"),
    (dict(descale=(None, 2.0, None)), ValueError, "descale is for float8 keys"),
    (dict(STORED, descale=(2.0, None, None)), ValueError, r"descale\[0\] must be None"),
    (dict(STORED, fp8=unattn.Fp8("mxfp8")), ValueError, "needs 16-bit keys and values"),
    (dict(STORED, query=LEARNED), ValueError, "float8 inputs are for inference"),
    (dict(query=LEARNED, fp8=unattn.Fp8(output=True)), ValueError, "output=True is for inference"),
    (dict(seqlens_Q=[9, 1]), ValueError, "seqlens_Q must be at most"),
    (dict(backend="sdpa", softcap=1.0), unattn.UnsupportedError, "does not support softcap"),
    (dict(fp8=unattn.Fp8("delayed").to("meta")), ValueError, "history on the query's device"),
]


@pytest.mark.parametrize(("arguments", "error", "message"), BAD_CALLS, ids=["-".join(x[0]) for x in BAD_CALLS])
def test_a_bad_call(arguments, error, message):
    fp8 = unattn.Fp8("delayed")
    with pytest.raises(error, match=message):
        unattn.attention(**dict(query=X, key=X, value=X, fp8=fp8) | arguments)
    assert not fp8.history.any()


def test_a_compiled_call_that_cannot_run_moves_no_history():
    fp8 = unattn.Fp8("delayed").to(DEVICE)
    compiled = torch.compile(
        lambda x: unattn.attention(x, x, x, fp8=fp8, backend="sdpa", softcap=1.0), backend="eager", fullgraph=True
    )
    with pytest.raises(unattn.UnsupportedError, match="softcap"):
        compiled(X)
    assert not fp8.history.any()


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        (dict(scaling="e4m3"), ValueError, "scaling must be one of"),
        (dict(backward="yes"), TypeError, "backward must be True or False"),
        (dict(output=2), TypeError, "output must be True or False"),
        (dict(scaling="mxfp8", output=True), ValueError, "gives one descale"),
    ],
)
def test_bad_settings(settings, error, message):
    with pytest.raises(error, match=message):
        unattn.Fp8(**settings)


@pytest.mark.parametrize("backward", [False, True])
def test_there_is_no_second_derivative(backward):
    out = unattn.attention(LEARNED, X, X, fp8=unattn.Fp8("delayed", backward))
    (grad,) = torch.autograd.grad(out.square().sum(), LEARNED, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        grad.sum().backward()
