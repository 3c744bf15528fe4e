"""diffusers models with random weights, each with inputs for it."""

import diffusers
import torch


def flux(device="cpu", heads=2, dim=16, side=4, text=8):
    """One block of each kind. FLUX.1 has 24 heads of 128."""
    torch.manual_seed(1)
    with torch.device(device):
        model = diffusers.FluxTransformer2DModel(
            in_channels=16, num_layers=1, num_single_layers=1, num_attention_heads=heads, attention_head_dim=dim,
            joint_attention_dim=32, pooled_projection_dim=32, axes_dims_rope=(dim // 4, dim // 4, dim // 2),
        )  # fmt: skip
        inputs = dict(
            hidden_states=torch.randn(2, side * side, 16),
            encoder_hidden_states=torch.randn(2, text, 32),
            pooled_projections=torch.randn(2, 32),
            timestep=torch.tensor([0.25, 0.5]),  # times 1000 is exact in bfloat16, so Inductor agrees with eager
            img_ids=torch.cartesian_prod(torch.arange(1), torch.arange(side), torch.arange(side)).float(),
            txt_ids=torch.zeros(text, 3),
        )
    return model, inputs


def wan(device="cpu"):
    torch.manual_seed(1)
    with torch.device(device):
        model = diffusers.WanTransformer3DModel(
            in_channels=4, out_channels=4, num_layers=1, num_attention_heads=2, attention_head_dim=12, text_dim=16,
            freq_dim=32, ffn_dim=32, rope_max_seq_len=32,
        )  # fmt: skip
        inputs = dict(
            hidden_states=torch.randn(2, 4, 2, 8, 8),
            timestep=torch.rand(2),
            encoder_hidden_states=torch.randn(2, 6, 16),
        )
    return model, inputs


def cosmos():
    model = diffusers.CosmosTransformer3DModel(
        in_channels=4, out_channels=4, num_attention_heads=2, attention_head_dim=12, num_layers=1, text_embed_dim=16,
        adaln_lora_dim=4, max_size=(4, 8, 8), concat_padding_mask=False,
    )  # fmt: skip
    text = torch.randn(1, 6, 16)
    return model, dict(hidden_states=torch.randn(1, 4, 1, 8, 8), timestep=torch.ones(1), encoder_hidden_states=text)


def dit():
    model = diffusers.DiTTransformer2DModel(num_attention_heads=2, attention_head_dim=8, num_layers=1, sample_size=8)
    return model.eval(), dict(
        hidden_states=torch.randn(1, 4, 8, 8), timestep=torch.ones(1), class_labels=torch.tensor([1])
    )


def unet():
    model = diffusers.UNet2DModel(
        block_out_channels=(32,), down_block_types=("AttnDownBlock2D",), up_block_types=("AttnUpBlock2D",)
    )
    return model, dict(sample=torch.randn(1, 3, 8, 8), timestep=1)


def vae():
    return diffusers.AutoencoderKL(block_out_channels=(32,)), dict(sample=torch.randn(1, 3, 8, 8))


def output_and_gradients(model, inputs):
    (out,) = model(**inputs, return_dict=False)
    model.zero_grad()
    out.sin().sum().backward()
    return out.detach(), {name: x.grad for name, x in model.named_parameters() if x.grad is not None}


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=1e-4)
