"""The workloads of `unattn bench` with dropout, a learned bias or a dtype of their own, scaled down."""

import dataclasses
import json

import pytest
import torch

from benchmarks import random_calls
from unattn.bench import reference
from unattn.bench.contenders import CannotRun, make_call, make_forward
from unattn.bench.reference import WrongResult, check, make_reference
from unattn.bench.workloads import load_workloads, make_case, read_workload


def small_case(name, **changes):
    (workload,) = load_workloads([name])
    sizes = {"batch": 5, "seq_q": 49, "seq_kv": 49, "heads": 4, "heads_kv": 2, "dim": 16, "dim_v": 16}
    return make_case(dataclasses.replace(workload, **sizes | changes), "cpu", torch.float32)


def train(contender, case):
    return make_call(make_forward(contender, case), case, train=True)()


@pytest.mark.parametrize("name", [each.name for each in load_workloads(["options"])])
def test_each_agrees_with_the_reference(name, monkeypatch):
    monkeypatch.setattr(reference, "_SCORES_IN_A_BATCH", 10_000)
    case = small_case(name)
    expected = make_reference(case, gradients=True)
    for contender in ("unattn", "sdpa"):
        results = train(contender, case)
        assert len(results) == 4 + case.workload.learns_bias
        assert check(results, expected) < (0.6 if case.workload.dropout else 1e-5)


def test_a_missing_or_wrong_dropout_is_caught():
    case = small_case("dropout-bert")
    for wrong in (train("unattn", small_case("dropout-bert", dropout=p)) for p in (0.0, 0.6)):
        with pytest.raises(WrongResult, match="noise"):
            check(wrong, make_reference(case, gradients=True))
    with pytest.raises(CannotRun, match="has no dropout"):
        make_forward("fa3", case)


@pytest.mark.parametrize("entry", [{"learns_bias": True}, {"dropout": 1}, {"dtype": "int8"}], ids=str)
def test_a_bad_option_is_named(entry):
    with pytest.raises(ValueError, match=next(iter(entry))):
        read_workload({"name": "bad", "seq_q": 8, "heads": 1, "dim": 8} | entry)


def test_random_calls_follow_their_seed(capsys):
    for seed in ("1", "1", "2"):
        random_calls.main(["--list", "--seed", seed])
    first, again, other = (list(map(read_workload, json.loads(x))) for x in capsys.readouterr().out.splitlines())
    assert len(first) == 60 and first == again != other
    assert len({each.dtype for each in first}) == 3 and len({each.dim for each in first}) > 6
    assert any(each.dropout for each in first + other) and any(each.learns_bias for each in first + other)
