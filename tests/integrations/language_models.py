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
    "gemma4_text": _MIXED | dict(
        num_hidden_layers=4, layer_types=_MIXED["layer_types"] * 2, num_kv_shared_layers=2, global_head_dim=8,
        vocab_size_per_layer_input=VOCABULARY, hidden_size_per_layer_input=8,
    ),
    "persimmon": dict(num_key_value_heads=4),
    "qwen2_vl_text": dict(rope_parameters=dict(rope_type="default", mrope_section=[1, 1, 2])),
    "lfm2": dict(layer_types=["conv", "full_attention"]),
    "layoutlm": dict(hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0),
    "bloom": {},
    "gpt_neo": dict(attention_types=[[["global"], 2]]),
}  # fmt: skip
_HEADS = {
    "modernbert": transformers.AutoModelForMaskedLM,
    "layoutlm": transformers.AutoModelForMaskedLM,
    "t5": transformers.AutoModelForSeq2SeqLM,
    "qwen2_vl_text": transformers.AutoModel,
}


def tiny(kind, implementation="unattn", **settings):
    config = transformers.AutoConfig.for_model(kind, **copy.deepcopy(_COMMON | _SETTINGS[kind] | settings))
    torch.manual_seed(1)
    head = _HEADS.get(kind, transformers.AutoModelForCausalLM)
    return head.from_config(config, attn_implementation=implementation).to(DEVICE)


def tokens(*shape):
    return torch.randint(3, VOCABULARY, shape, device=DEVICE)


def padding(kind, length=12):
    """A mask for three rows, or None."""
    keep = (torch.arange(length) < torch.tensor([[length], [length - 5], [2]])).long().to(DEVICE)
    return {"none": None, "right": keep, "left": keep.flip(1), "holes": keep.roll(3, 1)}[kind]


def positions_of(rows):
    """For rows that are lists of the documents' lengths."""
    return torch.stack([torch.cat([torch.arange(length) for length in row]) for row in rows]).to(DEVICE)


def offsets_of(rows):
    lengths = [length for row in rows for length in row]
    offsets = torch.tensor([0, *lengths], device=DEVICE).cumsum(0).int()
    return dict(cu_seq_lens_q=offsets, cu_seq_lens_k=offsets, max_length_q=max(lengths), max_length_k=max(lengths))


def each_alone(model, ids, rows, keep=None):
    """The logits of the tokens that `keep` marks, with each document run by itself."""
    keep = torch.ones_like(ids) if keep is None else keep
    logits = []
    for row, lengths in enumerate(rows):
        for part, positions, kept in zip(
            *(x[row].split(lengths) for x in (ids, positions_of(rows), keep)), strict=True
        ):
            if kept.any():
                result = model(part[None], position_ids=positions[None], attention_mask=kept[None])
                logits.append(result.logits[0, kept.bool()])
    return torch.cat(logits)


def has_dense_mask(calls):
    assert calls
    return any(call["attn_mask"] is not None and call["attn_mask"].shape[2] > 1 for call in calls)


def logits_and_gradients(model, keep=None, **inputs):
    """`keep` marks the tokens that count."""
    logits = model(**inputs).logits
    logits = logits if keep is None else logits[keep.bool()]
    model.zero_grad()
    logits.sin().mean().backward()
    return logits.detach(), {name: x.grad for name, x in model.named_parameters() if x.grad is not None}


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=5e-5, rtol=1e-4)
