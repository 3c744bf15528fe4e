"""A pretrained encoder's own queries, keys and values, packed, give its own attention output.

UNATTN_TEST_MODEL may name a folder that holds a BERT-like model, for a machine that cannot reach the hub.
"""

import os

import pytest
import torch

import unattn
from tests.harness.oracle import attend
from tests.harness.targets import DEVICE, ON_GPU

pytestmark = pytest.mark.download

MODEL = os.environ.get("UNATTN_TEST_MODEL") or "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = [
    "Yes.",
    "The ferry leaves at six, unless the wind turns.",
    "She kept the letters in a tin under the stairs, and nobody read them until the house was sold.",
    "Why is the sky dark at night?",
    " ".join(f"On day {day} the river rose a little more, and the town watched the bridge." for day in range(1, 18)),
]


@pytest.fixture(scope="module")
def recorded():
    """The sentences' lengths, and each layer's (query, key, value, out) as [tokens, heads, dim]."""
    transformers = pytest.importorskip("transformers")
    batch = transformers.AutoTokenizer.from_pretrained(MODEL)(SENTENCES, padding=True, return_tensors="pt")
    model = transformers.AutoModel.from_pretrained(MODEL, attn_implementation="eager", add_pooling_layer=False)
    is_token, heads, seen = batch["attention_mask"].bool(), model.config.num_attention_heads, []

    def record(module, args, output):
        padded = output[0] if isinstance(output, tuple) else output
        seen.append(padded[is_token].unflatten(1, (heads, -1)).to(DEVICE))

    for layer in model.encoder.layer:
        attention = layer.attention.self
        for module in (attention.query, attention.key, attention.value, attention):
            module.register_forward_hook(record)
    with torch.no_grad():
        model.float().eval()(**batch)
    return is_token.sum(1).tolist(), [seen[start : start + 4] for start in range(0, len(seen), 4)]


def test_auto_in_float32(recorded):
    lengths, layers = recorded
    assert len(set(lengths)) == len(SENTENCES) and len(layers) >= 2
    for *qkv, expected in layers:
        out = unattn.attention(*qkv, seqlens_Q=lengths, layout="thd")
        torch.testing.assert_close(out, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_auto_in_16_bits(recorded, dtype):
    lengths, layers = recorded
    for *qkv, expected in layers:
        qkv = [x.to(dtype) for x in qkv]
        chosen = unattn.explain(*qkv, seqlens_Q=lengths, layout="thd")
        assert not ON_GPU or chosen.backend != "math", chosen
        error = (unattn.attention(*qkv, seqlens_Q=lengths, layout="thd") - expected).abs().max()
        plain = torch.cat([attend(*one).out for one in zip(*(x.split(lengths) for x in qkv), strict=True)])
        assert error <= 2 * (plain - expected).abs().max() < expected.abs().max() / 4
        print(f"{chosen.backend} in {dtype}: error {error:.2g} among values up to {expected.abs().max():.2g}")


def test_a_training_step_of_a_checkpoint_with_huge_scores_matches_float64():
    """Pythia's scores reach the thousands, where a kernel's two passes must round them alike."""
    transformers = pytest.importorskip("transformers")
    name = "EleutherAI/pythia-14m"
    unattn.integrations.transformers.register()
    tokens = transformers.AutoTokenizer.from_pretrained(name)(SENTENCES[-1], return_tensors="pt").input_ids.to(DEVICE)

    def gradients(implementation, dtype):
        model = transformers.AutoModelForCausalLM.from_pretrained(name, attn_implementation=implementation, dtype=dtype)
        logits = model.to(DEVICE).eval()(tokens).logits
        torch.nn.functional.cross_entropy(logits[0, :-1], tokens[0, 1:]).backward()
        return torch.cat([parameter.grad.double().flatten() for parameter in model.parameters()])

    exact = gradients("sdpa", torch.float64)  # its eager softmax is in float32
    ours, eager = ((gradients(each, torch.float32) - exact).norm() / exact.norm() for each in ("unattn", "eager"))
    print(f"relative error of the gradients: {ours:.1e}, and {eager:.1e} with eager attention")
    assert ours < min(0.02, 10 * eager)
