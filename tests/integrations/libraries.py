"""Imports diffusers, which only a machine with a GPU may lack."""

import importlib

import pytest

from tests.harness.targets import ON_GPU


def import_diffusers():
    if ON_GPU:
        return pytest.importorskip("diffusers", reason="this GPU's machine has no diffusers")
    return importlib.import_module("diffusers")
