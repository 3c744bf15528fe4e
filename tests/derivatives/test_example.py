"""The MeanFlow example learns, and its gradients are those of the plain formula."""

import pathlib
import re
import runpy

import torch

import unattn
from tests.harness.targets import DEVICE

EXAMPLE = runpy.run_path(str(pathlib.Path(__file__).parents[2] / "examples" / "meanflow.py"))


def test_the_loss_falls(capsys):
    EXAMPLE["main"](["--steps", "12"])
    first, *_, last = map(float, re.findall(r"MeanFlow ([\d.]+)", capsys.readouterr().out))
    assert last < 0.7 * first


def test_the_gradients_are_those_of_the_formula(monkeypatch):
    def gradients():
        torch.manual_seed(0)
        model, critic = (EXAMPLE["DiT"](outputs).to(DEVICE) for outputs in (EXAMPLE["PIXELS"], 1))
        images = EXAMPLE["draw_images"](DEVICE)
        EXAMPLE["meanflow_loss"](model, images).backward()
        EXAMPLE["critic_losses"](critic, images, images)[1].backward()
        return [each.blocks[0].qkv.weight.grad for each in (model, critic)]

    def formula(query, key, value):
        weights = torch.einsum("bqhd,bkhd->bhqk", query, key).div(query.shape[-1] ** 0.5).softmax(-1)
        return torch.einsum("bhqk,bkhd->bqhd", weights, value)

    got = gradients()
    monkeypatch.setattr(unattn, "attention", formula)
    for ours, expected in zip(got, gradients(), strict=True):
        assert (ours - expected).norm() < 1e-4 * expected.norm()
