"""The architecture probes."""

import types

import pytest
import torch

import unattn
from unattn import device

PROBES = (unattn.is_hopper, unattn.is_blackwell_dc, unattn.is_mi355x)


@pytest.mark.parametrize(
    "major, minor, gcn, expected",
    [
        (9, 0, None, unattn.is_hopper),
        (10, 0, None, unattn.is_blackwell_dc),
        (10, 3, None, unattn.is_blackwell_dc),
        (12, 0, None, None),
        (8, 0, None, None),
        (9, 5, "gfx950:sramecc+:xnack-", unattn.is_mi355x),
        (9, 0, "gfx90a:sramecc+:xnack-", None),  # its capability reads as Hopper's
    ],
)
def test_each_gpu_answers_to_its_own_probe(monkeypatch, major, minor, gcn, expected):
    gpu = types.SimpleNamespace(major=major, minor=minor, gcnArchName=gcn, name="GPU", multi_processor_count=8)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: gpu)
    monkeypatch.setattr(torch.version, "hip", gcn and "7.0")
    monkeypatch.setattr(device, "_describe_gpu", device._describe_gpu.__wrapped__)
    for probe in PROBES:
        assert probe() == probe(0) == probe("cuda:0") == (probe is expected)
        assert not probe("cpu")


def test_without_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert not any(probe(where) for probe in PROBES for where in (None, "cuda", 0))
    assert unattn.supported_backends() == unattn.supported_backends("cpu")
    with pytest.raises(ValueError, match="torch finds no GPU"):
        unattn.supported_backends("cuda")
