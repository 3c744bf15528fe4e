"""Any architecture of transformers, shrunk from its default config by the names of the settings, and inputs for it."""

import copy
import functools
import inspect
import itertools
import re

import torch
import transformers
from transformers.models.auto import modeling_auto

VOCABULARY, FIRST_WORD, LAYERS, WINDOW = 128, 48, 4, 4
MOST_PARAMETERS = 110e6
_HEADS = ["IMAGE_TEXT_TO_TEXT", "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "MASKED_LM", "CAUSAL_LM"]
_MAPPINGS = [*(getattr(modeling_auto, f"MODEL_FOR_{head}_MAPPING") for head in _HEADS), modeling_auto.MODEL_MAPPING]
_DEPTH = r"(.*_)?(layers|n_layer|depth|num_blocks)"
# A pattern for a setting's name, and the most that it may be.
_SIZES = {
    _DEPTH: LAYERS,
    r".*vocab_size.*": VOCABULARY,
    r".*(intermediate_size.*|ffn_dim|ffn_hidden_size|d_ff|n_inner|dff|mlp_dim)": 32,
    r"(n|num|moe_num)_(local_|routed_)?experts|zero_expert_num": 4,
    r"num_experts_per_tok(en)?|moe_(top_?)?k|top_k_experts|first_k_dense_replace|num_kv_shared_layers": 2,
    r"n_groups?|topk_group|mamba_n_groups|index_kpool": 1,
    r"encoder_hash_byte_group_vocab": 64,
    r"sliding_window(_size)?|attention_chunk_size|local_attention|index_topk|indexer_budget": WINDOW,
    r"indexer_compress_ratio": 2,
    r"mamba_chunk_size|chunk_size|mamba_d_state|(ssm_)?state_size": 8,
    r"max_position_embeddings": 4096,
    r"mamba_d_ssm": 64,
    r"max_source_positions": 32,
    r"image_size": 224,
}
_WIDTHS = {
    r"(.*_)?(hidden_size.*|d_model|n_embd|embed_dim|embedding_size|hidden_dim|projection_dim)|dim": 64,
    r"adapter_(.*_dim|input_size)": 64,
    r"(.*_)?(num_attention_heads|attention_heads|num_heads|n_heads?)": 4,
    r".*(key_value_heads|kv_heads)": 4,
    r".*(head_dim|head_size|d_kv|lora_rank|kv_channels)": 16,
    r"rotary_dim|qk_rope_head_dim|qk_nope_head_dim": 8,
}


# Left out, so that the config works them out again.
_DERIVED = (
    "model_type|transformers_version|out_(features|indices)|stage_names|per_layer_config|hybrid_layer_ids"
    "|attention_(hidden_size|head_dim)"
)
# For settings whose default, None, cannot be run.
_MISSING = dict(
    vocab_size=VOCABULARY, head_dim=16, num_experts_per_tok=2, n_routed_experts=4, n_shared_experts=1, pad_token_id=0,
    vocabulary_map={"<image>": 3}, sliding_window=WINDOW, decoder_start_token_id=1, num_key_value_heads=4,
    default_language="en_XX", num_experts=4, top_k_experts=2, moe_intermediate_size=32,
)  # fmt: skip
# Settings without which an architecture cannot be built, or would not use what sets it apart.
_PARTICULAR = {
    "bamba": dict(attn_layer_indices=[1, 3]),
    "dbrx": dict(
        attn_config=dict(kv_n_heads=2, rope_theta=1e4, clip_qkv=8.0),
        ffn_config=dict(hidden_size=64, ffn_hidden_size=32),
    ),
    "gemma4_text": dict(num_kv_shared_layers=2),
    "granitemoehybrid": dict(layer_types=["mamba", "attention"] * 2),
    "jamba": dict(attn_layer_period=2, attn_layer_offset=1),
    "lfm2": dict(layer_types=["conv", "full_attention"] * 2),
    "lfm2_moe": dict(layer_types=["conv", "full_attention"] * 2),
    "qwen4_exp_text": dict(
        indexer_n_heads=2, indexer_kv_heads=1, indexer_head_dim=16, indexer_budget=WINDOW, indexer_compress_ratio=2
    ),
    "zamba2": dict(layers_block_type=["mamba", "hybrid"] * 2, n_mamba_heads=4, mamba_headdim=32),
}


def names():
    configs = transformers.CONFIG_MAPPING
    return sorted(name for name in configs.keys() if any(name in each._model_mapping for each in _MAPPINGS))  # noqa: SIM118


def heads(name):
    """The architecture's main class, and its decoder alone if that is another."""
    default = transformers.CONFIG_MAPPING[name]
    models = [each[default] for each in _MAPPINGS if name in each._model_mapping]
    models = [each[0] if isinstance(each, tuple) else each for each in models]
    is_decoder = [each for each in models[1:] if each.__name__.endswith(("CausalLM", "LMHeadModel"))]
    return list(dict.fromkeys(models[:1] + is_decoder))


def configs(name, is_decoder):
    """Functions that make configs to try. Some settings depend on each other in ways that their names do not tell."""
    default = transformers.CONFIG_MAPPING[name]()
    if is_decoder and hasattr(default, "is_decoder"):
        default.is_decoder = True
    few_heads = {pattern: most for pattern, most in _WIDTHS.items() if "heads" in pattern}
    wide_heads = {pattern: 128 for pattern in _WIDTHS if "head_dim|head_size" in pattern}  # as rotary sections assume
    wide_heads[next(iter(_WIDTHS))] = 512
    for limits in (_SIZES | _WIDTHS, _SIZES | _WIDTHS | wide_heads, _SIZES | few_heads, _SIZES):
        for missing in ({}, _MISSING):
            yield functools.partial(_shrink, default, limits, missing)


def _shrink(config, limits, missing):
    old = {name: x for name, x in config.to_dict().items() if not re.fullmatch(_DERIVED, name)}
    depths = {x for name, x in old.items() if re.fullmatch(_DEPTH, name) and isinstance(x, int) and x > LAYERS}
    new = {}
    for name, x in old.items():
        most = [most for pattern, most in limits.items() if re.fullmatch(pattern, name)]
        if isinstance(part := vars(config).get(name), transformers.PreTrainedConfig):
            x = _shrink(part, limits, missing)
        elif x is None:
            x = missing.get(name)
        elif type(x) is int and most:
            x = min(x, *most)
        elif type(x) is int and re.search(r"token(_index)?$|_id$", name) and x >= FIRST_WORD:
            x = 3 + x % (FIRST_WORD - 3)
        elif isinstance(x, list | tuple) and len(x) in depths:  # an entry for each layer: keep each kind
            kinds = [kind for index, kind in enumerate(x) if kind not in x[:index]]
            x = [min(kind, *most) if most and type(kind) is int else kind for kind in (kinds * LAYERS)[:LAYERS]]
        elif isinstance(x, list) and name.endswith("token_id"):
            x = [2]
        new[name] = x
    if old.get("num_key_value_heads") not in (None, old.get("num_attention_heads")):
        new["num_key_value_heads"] = min(new["num_key_value_heads"], 2)
    if all(type(old.get(name)) is int for name in ("hidden_size", "num_attention_heads")) and not any(
        "hidden_size.*" in pattern for pattern in limits
    ):
        new["hidden_size"] = old["hidden_size"] // old["num_attention_heads"] * new["num_attention_heads"]
    if "mamba_d_head" in new:
        new |= dict(mamba_d_head="auto", mamba_n_heads=4)
    if "vocab_size" in new:
        new["vocab_size"] = new["vocab_size"] and VOCABULARY
    return type(config)(**new | _PARTICULAR.get(config.model_type, {}))


def build(model_class, config, implementation, like=None):
    """With `like`'s weights, or else with random ones that are large enough for the scores to matter."""
    if like is None:
        with torch.device("meta"):
            count = model_class._from_config(copy.deepcopy(config), attn_implementation="eager").num_parameters()
        if count > MOST_PARAMETERS:
            raise MemoryError(f"{count} parameters")
    torch.manual_seed(1)
    model = model_class._from_config(copy.deepcopy(config), attn_implementation=implementation, dtype=torch.float32)
    if like is not None:
        model.load_state_dict(like.state_dict())
        return model.eval()
    with torch.no_grad():
        for weight in model.parameters():
            if weight.is_floating_point():
                spread = 0.1 if weight.ndim < 2 else weight[0].numel() ** -0.5 if weight.numel() else 0
                weight += torch.randn_like(weight) * min(spread, 0.2)
    return model.eval()


def words(*shape):
    return torch.randint(FIRST_WORD, VOCABULARY, shape, generator=torch.Generator().manual_seed(shape[-1]))


def takes(model, name):
    """Whether its `forward` names that argument, or passes it on to a part that does."""
    parts = [model, getattr(model, "base_model", model)] if name.endswith("position_ids") else [model]
    return any(name in inspect.signature(part.forward).parameters for part in parts)


def possible_inputs(model, batch, length):
    """Sets of inputs that the model's signature and config suggest, the fullest first."""
    text = {name: words(batch, length) for name in ("input_ids", "decoder_input_ids") if takes(model, name)}
    for media in _possible_media(model.config, batch):
        if all(takes(model, name) for name in media):
            yield text | media
    if text:
        yield text


def _possible_media(config, batch):
    def setting(*names, default):
        parts = [getattr(config, name, None) for name in ("vision_config", "audio_config", "encoder_config")]
        found = [getattr(part, name, None) for part in (*parts, config) for name in names]
        return next((x[0] if isinstance(x, list | tuple) else x for x in found if x), default)

    torch.manual_seed(2)
    side, channels = setting("image_size", default=64), setting("num_channels", default=3)
    if isinstance(side, int) and side <= 1024:
        yield {"pixel_values": torch.randn(batch, channels, side, side)}
        for name in ("pixel_values", "pixel_values_videos"):
            yield {name: torch.randn(1, min(setting("num_frames", default=2), 16), channels, side, side)}
    patch, grids = setting("patch_size", default=14), torch.tensor([[1, 4, 4], [1, 2, 6]])
    for name, frames in itertools.product(
        ("hidden_states", "pixel_values"), (setting("temporal_patch_size", default=1), 1)
    ):
        yield {name: torch.randn(28, frames * channels * patch**2), "grid_thw": grids}
    bins = setting("num_mel_bins", "input_feat_per_channel", "feature_projection_input_dim", default=80)
    yield {"input_features": torch.randn(batch, bins, 2 * setting("max_source_positions", default=32))}
    yield {"input_features": torch.randn(batch, 64, bins)}
    yield {"input_values": torch.randn(batch, 4000)}
    yield {"input_values": torch.randn(batch, 1, 8000)}
