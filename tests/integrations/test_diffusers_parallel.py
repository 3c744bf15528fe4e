"""diffusers' ring and Ulysses attention on two gloo ranks, against its native backend in one process."""

import datetime
import os
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.nn.attention.flex_attention import create_block_mask, noop_mask

import unattn
from tests.integrations.libraries import import_diffusers

diffusers = import_diffusers()

from diffusers.models.attention_dispatch import dispatch_attention_fn  # noqa: E402

from tests.integrations.diffusion_models import assert_close, flux, output_and_gradients, wan  # noqa: E402

RANKS = 2


@pytest.mark.skipif(not dist.is_available() or not dist.is_gloo_available(), reason="needs gloo")
def test_two_ranks(tmp_path):
    torch.multiprocessing.spawn(run_rank, (tmp_path / "store",), nprocs=RANKS)


def run_rank(rank, store):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    timeout = datetime.timedelta(minutes=2)
    dist.init_process_group("cpu:gloo", f"file://{store}", timeout, RANKS, rank)
    unattn.integrations.diffusers.register()
    for degree in ("ring_degree", "ulysses_degree"):
        for build in (flux, wan):
            config = check_model(build, {degree: RANKS})
        check_dispatcher(config, rank)
    for kind in ("ring", "ulysses"):
        model, inputs = flux(text=5)  # which two ranks cannot share evenly
        with torch.no_grad():
            expected = model(**inputs, return_dict=False)
            parallelise(model, {f"{kind}_degree": RANKS, f"{kind}_anything": True})
            assert_close(model(**inputs, return_dict=False), expected)
    dist.destroy_process_group()


def parallelise(model, settings):
    model.set_attention_backend("unattn")
    mesh = dist.init_device_mesh(
        "cpu", (settings.get("ring_degree", 1), settings.get("ulysses_degree", 1)), mesh_dim_names=("ring", "ulysses")
    )
    config = diffusers.ParallelConfig(diffusers.ContextParallelConfig(mesh=mesh, **settings))
    with mock.patch("torch.accelerator.device_count", return_value=1):  # diffusers divides by it
        model.enable_parallelism(config=config)
    return config


def check_model(build, settings):
    model, inputs = build()
    expected = output_and_gradients(model, inputs)
    config = parallelise(model, settings)
    out, grads = output_and_gradients(model, inputs)
    for grad in grads.values():  # each rank holds its own tokens' share
        dist.all_reduce(grad)
    assert_close((out, grads), expected)
    return config


def check_dispatcher(config, rank):
    torch.manual_seed(2)
    whole, grad = torch.randn(3, 2, 8, 4, 8, requires_grad=True), torch.randn(2, 8, 4, 8)
    padding = torch.arange(8) < torch.tensor([[3], [7]])
    is_ring = config.context_parallel_config.ring_degree > 1

    def mine(x, dim=1):
        return x.chunk(RANKS, dim)[rank]

    def run(mask=None, dropout_p=0.0, **keywords):
        return dispatch_attention_fn(
            *mine(whole, 2), mask, dropout_p, scale=0.5, attention_kwargs=keywords, backend="unattn",
            parallel_config=config,
        )  # fmt: skip

    for mask in [None] if is_ring else [None, padding, mine(padding)]:
        whole_mask = None if mask is None else padding[:, None, None]
        out, lse = unattn.attention(*whole, return_lse=True, attn_mask=whole_mask, scale=0.5, softcap=3.0)
        with torch.no_grad():
            assert_close(run(mask, return_lse=True, softcap=3.0), (mine(out), mine(lse[..., 0])))
        (actual,) = torch.autograd.grad(run(mask, softcap=3.0), whole, mine(grad))
        assert_close(mine(actual, 2), mine(torch.autograd.grad(out, whole, grad)[0], 2))

    refused = {"dropout_p": dict(dropout_p=0.1), "gradient of the LSE": dict(return_lse=True)}
    refused["BlockMask"] = dict(mask=create_block_mask(noop_mask, None, None, 8, 8, "cpu"))
    refused["fp8"] = dict(fp8=unattn.Fp8())
    refused["ring" if is_ring else "gradient of attn_mask"] = dict(mask=torch.zeros(2, 8, requires_grad=not is_ring))
    for reason, call in refused.items():
        with pytest.raises(unattn.UnsupportedError, match=reason):
            run(**call)
