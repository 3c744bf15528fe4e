"""The checker must catch small faults, or the conformance suite proves nothing."""

import pytest
import torch

from tests.harness.case import Case
from tests.harness.checker import check
from tests.harness.doubles import Double
from tests.harness.oracle import attend
from tests.harness.targets import built_in
from unattn.problem import FEATURES

CASE = Case(q_lens=(70, 20), q_form="packed", dim=16, dtype=torch.bfloat16, sinks=True, lse_grad=True, window=(40, 0))


def unwritten_tail(out):
    return torch.cat([out[:, :-1], torch.empty_like(out[:, -1:])], 1)


FORWARD_FAULTS = {
    "zeros": lambda run, p, x: (run(p, x)[0] * 0, run(p, x)[1]),
    "window off by one": lambda run, p, x: run(p._replace(left=p.left + 1), x),
    "base 2": lambda run, p, x: (run(p, x)[0], run(p, x)[1] * 1.4427),
    "rounded LSE": lambda run, p, x: (run(p, x)[0], run(p, x)[1].bfloat16().float()),
    "unwritten tail": lambda run, p, x: (unwritten_tail(run(p, x)[0]), run(p, x)[1]),
    "nearly zero tail": lambda run, p, x: (run(p, x)[0] + 1e-6, run(p, x)[1]),
}
BACKWARD_FAULTS = {
    "dq": lambda run, p, x, y, dout, dlse: run(p, x, y, dout, None),
    "dk": lambda run, *args: run(*args)._replace(key=run(*args).key * 1.1),
    "dsinks": lambda run, *args: run(*args)._replace(sinks=run(*args).sinks * 1.1),
    "dv": lambda run, p, x, *rest: run(p, x._replace(seed=x.seed + 1), *rest),  # another dropout mask
}


def assert_caught(case, which_pass, fault, name):
    double = Double(features=FEATURES)
    with built_in([double]):
        check(case, "double", "cpu")
        run = getattr(double, which_pass)
        setattr(double, which_pass, lambda *args: fault(run, *args))
        with pytest.raises(AssertionError, match=rf"^double: .*{name}\[.* in Case\(.*\)$"):
            check(case, "double", "cpu")


@pytest.mark.parametrize("name", FORWARD_FAULTS)
def test_a_wrong_forward_is_caught(name):
    assert_caught(CASE.but(grad=False), "forward", FORWARD_FAULTS[name], "(out|lse)")


@pytest.mark.parametrize("name", BACKWARD_FAULTS)
def test_a_wrong_backward_is_caught(name):
    assert_caught(CASE.but(dropout=0.25 * (name == "dv")), "backward", BACKWARD_FAULTS[name], name)


def test_the_oracle_on_numbers_worked_out_in_advance():
    # Query 0 sees key 0 and the sink, each of weight 1; query 1 also sees key 1, of weight 2.
    query, key, value = (torch.tensor(x).double().view(2, 1, 1) for x in ([1.0, 1.0], [1.0, 2.0], [4.0, 8.0]))
    one = attend(query, key.log(), value, causal=True, sinks=torch.zeros(1))
    assert one.out.flatten().tolist() == pytest.approx([2, 5])
    assert one.lse.exp().flatten().tolist() == pytest.approx([2, 4])
    assert one.max_logit.exp().tolist() == pytest.approx([2])
