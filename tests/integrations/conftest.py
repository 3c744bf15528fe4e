"""Records what the adapters ask of `attention`."""

import importlib
import inspect

import pytest

import unattn


@pytest.fixture
def record(monkeypatch):
    """`record(module)` gives a list that gains the arguments of each call from that module of unattn.integrations."""

    def start(module):
        calls = []

        def spy(*args, **kwargs):
            call = inspect.signature(unattn.attention).bind(*args, **kwargs)
            call.apply_defaults()
            calls.append(call.arguments)
            return unattn.attention(*args, **kwargs)

        monkeypatch.setattr(importlib.import_module(f"unattn.integrations.{module}"), "attention", spy)
        return calls

    return start
