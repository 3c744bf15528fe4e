"""diffusers' BlockMasks, in its dispatcher and in the layers of sparse video models."""

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask, create_mask

import unattn
from tests.harness.targets import DEVICE
from tests.integrations.libraries import import_diffusers

diffusers = import_diffusers()
unattn.integrations.diffusers.register()

from diffusers.models.attention_dispatch import dispatch_attention_fn  # noqa: E402
from diffusers.models.autoencoders.ltx2_diffusion_decoder import LTX2VideoVaeNeighborhoodAttention  # noqa: E402
from diffusers.models.transformers import transformer_kandinsky, transformer_kandinsky6_sr  # noqa: E402

from tests.integrations.diffusion_models import assert_close  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error:.*unattn", "ignore:flex_attention called without")


@pytest.fixture
def calls(record):
    return record("diffusers.backend")


def has_only_block_masks(calls):
    return calls and all(call["block_mask"] is not None and call["attn_mask"] is None for call in calls)


@pytest.mark.parametrize("how", ["eager", "compiled", "compiled, naming flex"])
def test_output_and_gradients(how):
    torch.compiler.reset()
    frames = torch.tensor([16, 40], device=DEVICE)

    def frame_causal(b, h, q, kv):
        return kv // frames[b] <= q // frames[b]

    def attend(x, mask, backend):
        return dispatch_attention_fn(*x, mask, backend=backend)

    x = torch.randn(3, 2, 100, 2, 16, device=DEVICE, requires_grad=True)
    expected = attend(x, create_mask(frame_causal, 2, 1, 100, 100, DEVICE), "native")
    blocks = create_block_mask(frame_causal, 2, None, 100, 100, DEVICE, BLOCK_SIZE=32)
    run = attend if how == "eager" else torch.compile(attend, fullgraph=True, backend="aot_eager")
    with diffusers.attention_backend("unattn"):
        out = run(x, blocks, "flex" if "flex" in how else None)
    assert_close(out, expected)
    assert_close(*(torch.autograd.grad(each.sin().sum(), x) for each in (out, expected)))


@pytest.mark.parametrize("is_hard_wired", [False, True], ids=["Kandinsky 5", "Kandinsky 6"])
@torch.no_grad()
def test_blocks_that_a_model_picks(is_hard_wired, calls, monkeypatch):
    """Against a dense mask, because torch's uncompiled flex_attention ignores the lists."""
    x, rotary = torch.randn(2, 256, 32, device=DEVICE), torch.eye(2, device=DEVICE).expand(1, 256, 1, 8, 2, 2)
    settings = dict(sta_mask=torch.eye(4, dtype=torch.bool, device=DEVICE), P=0.3, threshold=0.3)
    module = transformer_kandinsky6_sr if is_hard_wired else transformer_kandinsky
    layer = (module.Kandinsky6SRAttention if is_hard_wired else module.Kandinsky5Attention)(32, 16).to(DEVICE)
    if is_hard_wired:
        with pytest.warns(UserWarning, match="no effect.*inside `with diffusers.attention_backend"):
            layer.set_attention_backend("unattn")
    with diffusers.attention_backend("unattn"):
        out = layer(x, rotary_emb=rotary, sparse_params=settings)
    assert has_only_block_masks(calls)

    def attend_densely(query, key, value, attn_mask, **unused):
        visible = attn_mask.to_dense().bool().repeat_interleave(64, 2).repeat_interleave(64, 3)
        assert not visible.all()
        return dispatch_attention_fn(query, key, value, visible, backend="native")

    monkeypatch.setattr(module, "dispatch_attention_fn", attend_densely)
    assert_close(out, layer(x, rotary_emb=rotary, sparse_params=settings))


@torch.no_grad()
def test_a_processor_that_insists_on_flex(calls):
    layer = LTX2VideoVaeNeighborhoodAttention(32, (3, 3, 3), head_dim=16).to(DEVICE)
    x = torch.randn(1, 4, 6, 6, 32, device=DEVICE)
    expected = layer(x)
    assert not calls
    with diffusers.attention_backend("unattn"):
        assert_close(layer(x), expected)
    layer.set_attention_backend("unattn")
    assert_close(layer(x), expected)
    assert len(calls) == 2 and has_only_block_masks(calls)
