"""A vision tower makes one call a layer."""

import pytest
import torch
import transformers

import unattn
from tests.harness.targets import DEVICE
from tests.integrations.language_models import assert_close

unattn.integrations.transformers.register()
COMMON = dict(depth=2, hidden_size=32, intermediate_size=32, num_heads=2, patch_size=2, initializer_range=0.2)
TOWERS = {
    "Qwen2_5_VisionTransformerPretrainedModel": dict(window_size=8, fullatt_block_indexes=[1], out_hidden_size=32),
    "Qwen2VisionTransformerPretrainedModel": dict(embed_dim=32),
    "Qwen3VLVisionModel": dict(out_hidden_size=32, num_position_embeddings=16, deepstack_visual_indexes=[0]),
}


@pytest.mark.parametrize("name", TOWERS)
def test_one_call_a_layer_gives_eager_attentions_results(name, record):
    package = {"Qwen2_": "qwen2_5_vl", "Qwen2V": "qwen2_vl", "Qwen3V": "qwen3_vl"}[name[:6]]
    tower = getattr(getattr(getattr(transformers.models, package), f"modeling_{package}"), name)
    config = transformers.AutoConfig.for_model(package, vision_config=COMMON | TOWERS[name]).vision_config
    torch.manual_seed(0)
    model = tower._from_config(config, attn_implementation="eager").to(DEVICE)
    grids = torch.tensor([[1, 8, 12], [2, 4, 6]], device=DEVICE)
    patches = torch.randn(144, 24, device=DEVICE, requires_grad=True)
    calls, results = record("transformers.forward"), []
    for implementation in ("eager", "unattn", "eager"):
        model.set_attn_implementation(implementation)
        out = model(patches, grid_thw=grids).pooler_output
        results.append((out, *torch.autograd.grad(out.sin().mean() * 10, patches)))
    assert len(calls) == 2 and all(call["cumulative_seqlen_Q"] is not None for call in calls)
    assert_close(results[1], results[0])
    assert_close(results[2], results[0])
