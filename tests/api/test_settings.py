"""Process-wide settings, environment variables, and the log. None may be ignored in silence."""

import math

import numpy
import pytest
import torch

import unattn
from tests.harness.doubles import Double
from tests.harness.targets import built_in
from unattn import env
from unattn.backends import Math
from unattn.cli import main

QKV = torch.randn(3, 1, 4, 1, 8)


def test_blocks_that_close_in_the_order_that_they_opened_leave_auto():
    usual = unattn.explain(*QKV).backend
    first, second = unattn.use_backend("math"), unattn.use_backend("triton")
    first.__enter__(), second.__enter__(), first.__exit__(None, None, None)
    assert list(unattn.explain(*QKV).refusals) == ["triton"]
    second.__exit__(None, None, None)
    assert unattn.explain(*QKV).backend == usual != "math"


def test_a_block_that_opens_during_a_first_call_does_not_outlive_itself():
    block = unattn.use_backend("other")

    class Flag(int):
        """Opens the block while the call reads it, as another thread might."""

        def __bool__(self):
            if not opened:
                opened.append(block.__enter__())
            return False

    opened, usual, other = [], Double("usual"), Double("other")
    with built_in([usual, other]):
        unattn.attention(*QKV, return_lse=Flag())
        block.__exit__(None, None, None)
        unattn.attention(*QKV, return_lse=Flag())
    assert opened and usual.passes[-1:] == ["forward"] and len(other.passes) <= 1


@pytest.mark.parametrize("value, is_on", [("1", True), ("true", True), ("ON", True), ("0", False), ("False", False)])
def test_a_flag_takes_the_usual_spellings(monkeypatch, value, is_on):
    monkeypatch.setenv("UNATTN_CHECK", value)
    assert env.checks_everything() is is_on


def test_a_flag_that_means_nothing_gets_a_warning(monkeypatch):
    monkeypatch.setenv("UNATTN_CHECK", "all")
    with pytest.warns(UserWarning, match="UNATTN_CHECK='all' as off"):
        unattn.attention(*QKV, seqlens_Q=[3])


@pytest.mark.parametrize("name, rest", [("UNATTN_CACHE_DIR", ""), ("XDG_CACHE_HOME", "unattn")])
@pytest.mark.parametrize("home", ["~", "$HOME", "${HOME}"])
def test_a_path_is_expanded(monkeypatch, tmp_path, name, rest, home):
    monkeypatch.delenv("UNATTN_CACHE_DIR", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv(name, f"{home}/x")
    assert env.cache_directory() == tmp_path / "x" / rest


def test_a_tuning_file_that_does_not_exist_gets_a_warning(file):
    with pytest.warns(UserWarning, match="UNATTN_TUNING_FILE is .* does not exist"):
        unattn.attention(*QKV)


@pytest.mark.parametrize("value", [math.inf, (-math.inf, 1), numpy.float64(0.5), "inf", True, ()], ids=repr)
def test_a_keyword_reaches_its_backend_as_it_was_given(value):
    class Recorder(Double):
        def forward(self, problem, inputs):
            seen.append(dict(problem.kwargs)["x"])
            return super().forward(problem, inputs)

    seen = []
    with built_in([Recorder(keywords=["x"])]):
        for given in (1, value):
            unattn.attention(*QKV, backend="double", backend_kwargs={"x": given})
    assert seen[1] == value and isinstance(value, type(seen[1])) and (type(seen[1]) is bool) == (value is True)


def test_a_keyword_that_is_nan_is_an_error():
    with pytest.raises(TypeError, match="backend_kwargs"):
        unattn.attention(*QKV, backend="math", backend_kwargs={"x": math.nan})


@pytest.mark.parametrize("command", ["bench", "tune"])
@pytest.mark.parametrize("tokens", [10**13, 10**18, 10**30])
def test_a_shape_that_is_too_large_gets_the_usage(command, tokens, capsys, file):
    with pytest.raises(SystemExit, match="2"):
        main([command, "--seq", str(tokens), "--heads", "64", "--dim", "128"])
    assert "too large" in capsys.readouterr().err


def test_the_log_says_what_was_chosen_once_for_each_kind_of_call(caplog):
    with built_in([Math()]), caplog.at_level("INFO", "unattn"):
        for _ in range(3):
            unattn.attention(*QKV, is_causal=True)
    assert [record.message.partition(" for ")[0] for record in caplog.records] == ["chose math"]
