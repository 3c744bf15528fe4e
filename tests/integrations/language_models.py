"""Tiny transformers models with random weights."""

import copy

import torch
import transformers

from tests.harness.targets import DEVICE

VOCABULARY = 64
_COMMON = dict(
    vocab_size=VOCABULARY, hidden_size=32, intermediate_size=32, num_hidden_layers=2, num_attention_heads=4,
    num_key_value_heads=2, head_dim=8, pad_token_id=0, bos_token_id=1, eos_token_id=None,
    initializer_range=0.2,  # large enough for the scores to matter
)  # fmt: skip
_MIXED = dict(sliding_window=4, layer_types=["sliding_attention", "full_attention"])
_SETTINGS = {
    "llama": {},
    "mistral": dict(sliding_window=4),
    "gemma2": _MIXED | dict(attn_logit_softcapping=1.0, query_pre_attn_scalar=4),
    "gemma3_text": _MIXED | dict(query_pre_attn_scalar=4),
    "gpt_oss": _MIXED | dict(num_local_experts=2, num_experts_per_tok=2),
    "deepseek_v3": dict(
        num_key_value_heads=4, q_lora_rank=16, kv_lora_rank=16, qk_rope_head_dim=8, qk_nope_head_dim=8, v_head_dim=12,
        first_k_dense_replace=1, n_routed_experts=2, num_experts_per_tok=2, n_group=1, topk_group=1,
        moe_intermediate_size=16,
    ),
    "llama4_text": dict(attention_chunk_size=4, num_local_experts=2, intermediate_size_mlp=32, no_rope_layers=[1, 0]),
    "modernbert": dict(local_attention=4, global_attn_every_n_layers=2, cls_token_id=1, sep_token_id=2),
    "t5": dict(d_kv=8, d_ff=32, num_decoder_layers=2, dropout_rate=0.0, decoder_start_token_id=0),
    "doge": dict(keep_window_size=6),
    "bloom": {},
    "gpt_neo": dict(attention_types=[[["global"], 2]]),
}  # fmt: skip
_HEADS = {"modernbert": transformers.AutoModelForMaskedLM, "t5": transformers.AutoModelForSeq2SeqLM}


def tiny(kind, implementation="unattn"):
    config = transformers.AutoConfig.for_model(kind, **copy.deepcopy(_COMMON | _SETTINGS[kind]))
    torch.manual_seed(1)
    head = _HEADS.get(kind, transformers.AutoModelForCausalLM)
    return head.from_config(config, attn_implementation=implementation).to(DEVICE)


def tokens(*shape):
    return torch.randint(3, VOCABULARY, shape, device=DEVICE)


def padding(kind, length=12):
    """A mask for three rows, or None."""
    keep = (torch.arange(length) < torch.tensor([[length], [length - 5], [2]])).long().to(DEVICE)
    return {"none": None, "right": keep, "left": keep.flip(1), "holes": keep.roll(3, 1)}[kind]


def logits_and_gradients(model, keep=None, **inputs):
    """`keep` marks the tokens that count."""
    logits = model(**inputs).logits
    logits = logits if keep is None else logits[keep.bool()]
    model.zero_grad()
    logits.sin().mean().backward()
    return logits.detach(), {name: x.grad for name, x in model.named_parameters() if x.grad is not None}


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=5e-5, rtol=1e-4)
