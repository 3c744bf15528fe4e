"""Other people's models, unedited, with `unattn.patch` and without it."""

import contextlib
import importlib.util
import runpy
import subprocess
import sys
import types
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import unattn
from tests.harness.targets import DEVICE
from tests.integrations.libraries import import_diffusers

WHEELS = ("timm==1.0.32", "qwen-tts==0.1.1", "diffsynth==1.1.7")


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A folder with those packages, but not the many that they depend on."""
    folder = tmp_path_factory.mktemp("site")
    options = ["--no-deps", "--only-binary", ":all:", "--no-compile", "--retries", "1", "--timeout", "10", "--target"]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, folder, *WHEELS], check=True)
    return folder


@contextlib.contextmanager
def forgetting(*packages):
    before = set(sys.modules)
    try:
        yield
    finally:
        for name in set(sys.modules) - before:
            if name.partition(".")[0] in packages:
                del sys.modules[name]


def output_and_gradients(model, inputs):
    torch.manual_seed(2)
    out = model.to(DEVICE)(**{name: x.to(DEVICE) if torch.is_tensor(x) else x for name, x in inputs.items()})
    out = out if isinstance(out, torch.Tensor) else out[0]
    weights = [x for x in model.parameters() if x.requires_grad]
    grads = torch.autograd.grad(out, weights, torch.randn_like(out), allow_unused=True)
    return out.detach(), torch.cat([x.flatten() for x in grads if x is not None])


def assert_near(got, right):
    """Errors add up over a model's layers."""
    for ours, theirs in zip(got, right, strict=True):
        assert (ours - theirs).norm() < (1e-4 if got[0].dtype == torch.float32 else 5e-3) * theirs.norm()


def check_under_patch(model, inputs):
    with mock.patch.object(F, "scaled_dot_product_attention", wraps=F.scaled_dot_product_attention) as torchs:
        right, calls = output_and_gradients(model, inputs), torchs.call_count
        with unattn.patch() as patch:
            assert_near(output_and_gradients(model, inputs), right)
    assert 0 < calls == torchs.call_count == patch.calls.total()


def sd_unet(diffusers):
    model = diffusers.UNet2DConditionModel(
        block_out_channels=(32,), down_block_types=("CrossAttnDownBlock2D",), up_block_types=("CrossAttnUpBlock2D",),
        layers_per_block=1, cross_attention_dim=16, attention_head_dim=4,
    )  # fmt: skip
    model.enable_gradient_checkpointing()
    text = dict(encoder_hidden_states=torch.randn(2, 6, 16), encoder_attention_mask=torch.ones(2, 6).tril(3))
    return model, dict(sample=torch.randn(2, 4, 8, 8), timestep=1, **text)


def sd3(diffusers):
    model = diffusers.SD3Transformer2DModel(
        sample_size=8, in_channels=4, out_channels=4, num_layers=2, attention_head_dim=8, num_attention_heads=2,
        joint_attention_dim=16, caption_projection_dim=16, pooled_projection_dim=8, pos_embed_max_size=8,
    )  # fmt: skip
    text = dict(encoder_hidden_states=torch.randn(2, 6, 16), pooled_projections=torch.randn(2, 8))
    return model, dict(hidden_states=torch.randn(2, 4, 8, 8), timestep=torch.ones(2), **text)


def cogvideox(diffusers):
    model = diffusers.CogVideoXTransformer3DModel(
        num_attention_heads=2, attention_head_dim=8, in_channels=4, out_channels=4, time_embed_dim=4, text_embed_dim=16,
        num_layers=1, sample_width=8, sample_height=8, sample_frames=5, max_text_seq_length=6,
    )  # fmt: skip
    text = torch.randn(1, 6, 16)
    return model, dict(hidden_states=torch.randn(1, 2, 4, 8, 8), timestep=torch.ones(1), encoder_hidden_states=text)


def cosmos(diffusers):
    return importlib.import_module("tests.integrations.diffusion_models").cosmos()


def vae(diffusers):
    return importlib.import_module("tests.integrations.diffusion_models").vae()


@pytest.mark.parametrize("build", [sd_unet, sd3, cogvideox, cosmos, vae])
def test_a_diffusers_model(build):
    check_under_patch(*build(import_diffusers()))


def test_multihead_attention():
    x, padding = torch.randn(7, 2, 32), torch.ones(2, 7).triu(5).bool()
    inputs = dict(query=x[:5], key=x, value=x, key_padding_mask=padding, need_weights=False)
    check_under_patch(torch.nn.MultiheadAttention(32, 4), inputs)


@pytest.mark.download
def test_a_timm_vit(site, monkeypatch):
    monkeypatch.syspath_prepend(site)
    with forgetting("timm", "torchvision"):
        if not importlib.util.find_spec("torchvision"):  # timm imports it for data sets and layers that a ViT lacks
            parts = "", ".ops.misc", ".datasets", ".transforms", ".transforms.functional"
            sys.modules.update({f"torchvision{part}": mock.MagicMock(FrozenBatchNorm2d=type) for part in parts})
        from timm.models.vision_transformer import VisionTransformer

        model = VisionTransformer(img_size=32, patch_size=8, num_classes=5, embed_dim=32, depth=2, num_heads=2)
        check_under_patch(model, dict(x=torch.randn(2, 3, 32, 32)))


def qwen_audio_block(site):
    """Its fallback attends to its own padding, so the sequences are of one length."""
    code = runpy.run_path(str(site / "qwen_tts/core/tokenizer_25hz/vq/whisper_encoder.py"))
    offsets = torch.tensor([0, 9, 18, 27], dtype=torch.int32)
    return code["MultiHeadAttention"](32, 2), dict(x=3 * torch.randn(27, 32).half(), cu_seqlens=offsets)


def diffsynth_wan(site):
    with forgetting("wan"):
        sys.modules["wan"] = types.ModuleType("wan")  # the package's own __init__ imports every model
        sys.modules["wan"].__path__ = [str(site / "diffsynth/models")]
        model = importlib.import_module("wan.wan_video_dit").WanModel(24, 4, 32, 4, 16, 8, 1e-6, (1, 2, 2), 2, 1, False)
    return model, dict(x=torch.randn(1, 4, 2, 8, 8), timestep=torch.ones(1), context=torch.randn(1, 6, 16))


@pytest.mark.download
@pytest.mark.parametrize("build, calls", [(qwen_audio_block, 1), (diffsynth_wan, 2)])
def test_code_that_imports_flash_attn_matches_its_own_fallback(build, calls, site):
    if any(map(importlib.util.find_spec, ("flash_attn", "flash_attn_interface"))):
        pytest.skip("flash-attn is installed, so the fallback would not run")
    torch.manual_seed(1)
    right = output_and_gradients(*build(site))
    with unattn.patch(sdpa=False) as patch:
        torch.manual_seed(1)
        assert_near(output_and_gradients(*build(site)), right)
    assert patch.calls.total() == calls
