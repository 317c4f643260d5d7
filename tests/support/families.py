"""Small random checkpoints of today's families, from their published configs.

Only sizes change. Windows, top-k, spans and clamps count as sizes, and are small enough to matter
in 100 tokens. The files have the published keys and tensor names, and the published extras.
"""

import copy
import json
from typing import NamedTuple

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support import multi_stream_configs as streams
from tests.support import published_configs as published
from tests.support.checkpoints import EOS, VOCAB_SIZE, write_checkpoint
from tests.support.published_configs import FULL, LINEAR, SLIDING


class Family(NamedTuple):
    """A published config, the sizes that shrink it, and what its checkpoints carry unused."""

    published: dict
    text_sizes: dict
    tower_sizes: dict | None = None
    unused: tuple[str, ...] = ()  # tensors that transformers neither writes nor reads


def _next_token_layer(prefix):
    names = ("enorm", "eh_proj", "input_layernorm", "self_attn.o_proj", "shared_head.head")
    return tuple(f"{prefix}.{name}.weight" for name in names)


_SMALL = {
    "num_hidden_layers": 2,
    "hidden_size": 48,
    "intermediate_size": 88,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": VOCAB_SIZE,
    "max_position_embeddings": 1024,
}
_GQA = _SMALL | {"head_dim": 16}
_EXPERTS = {"n_routed_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 20}
_LOCAL_EXPERTS = {"num_local_experts": 6, "num_experts_per_tok": 3}
_ONE_DENSE = {"num_hidden_layers": 3, "first_k_dense_replace": 1}
_TOWER = {
    "hidden_size": 16,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "patch_size": 2,
}

_GEMMA = _GQA | {
    "num_hidden_layers": 3,
    "layer_types": [SLIDING, SLIDING, FULL],
    "global_head_dim": 32,
    "sliding_window": 21,
    "vocab_size_per_layer_input": VOCAB_SIZE,
}
_GEMMA_K_EQ_V = _GEMMA | {
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "num_global_key_value_heads": 2,
}
_GEMMA_SHARING = _GEMMA | {  # layers 3 and 4 read the caches of layers 2 and 1
    "num_hidden_layers": 5,
    "layer_types": [SLIDING, FULL, SLIDING, SLIDING, FULL],
    "num_key_value_heads": 1,
    "num_kv_shared_layers": 2,
    "hidden_size_per_layer_input": 12,
}
_GEMMA_TOWER = _TOWER | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 4}
_GEMMA_AUDIO = _TOWER | {"subsampling_conv_channels": [4, 4], "output_proj_dims": 8}

_LATENT = {
    **_SMALL | _EXPERTS | _ONE_DENSE,
    "num_key_value_heads": 4,
    "q_lora_rank": 28,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "v_head_dim": 16,
}
_GROUPED = _LATENT | {"n_routed_experts": 12, "n_group": 4, "topk_group": 2}
# A key scores exactly 0 if ReLU silences every head. With this many heads, no two keys tie so.
_INDEXER = {"index_n_heads": 32, "index_head_dim": 16, "index_topk": 19}
_GLM5 = _LATENT | _INDEXER | {"qk_head_dim": 24, "v_head_dim": 24, "head_dim": 8}
_GLM52 = _GLM5 | {
    "num_hidden_layers": 4,
    "head_dim": 16,
    "index_skip_topk_offset": 2,
    "index_topk_freq": 2,
    "indexer_types": ["full", "full", "shared", "full"],
    "mlp_layer_types": ["dense", "sparse", "sparse", "sparse"],
}

_MINIMAX = _GQA | _LOCAL_EXPERTS | {"intermediate_size": 20, "rotary_dim": 8}
_MINIMAX_M3 = _MINIMAX | {
    "num_hidden_layers": 3,
    "moe_layer_freq": [0, 1, 1],
    "dense_intermediate_size": 88,
    "shared_intermediate_size": 28,
    "swiglu_limit": 1.5,
    "sparse_attention_config": {
        "sparse_attention_freq": [0, 1, 1],
        "sparse_disable_index_value": [0, 1, 1],
        "sparse_num_index_heads": 2,
        "sparse_index_dim": 24,
        "sparse_block_size": 8,
        "sparse_topk_blocks": 3,
    },
}
_MIMO = {  # transformers assumes the published pattern of layers, so these are its first three
    **_SMALL | _EXPERTS,
    "num_hidden_layers": 3,
    "hybrid_layer_pattern": [0, 1, 1],
    "moe_layer_freq": [0, 1, 1],
    "num_attention_heads": 8,
    "swa_num_attention_heads": 8,
    "swa_num_key_value_heads": 4,
    **dict.fromkeys(["head_dim", "swa_head_dim"], 24),
    **dict.fromkeys(["v_head_dim", "swa_v_head_dim"], 16),
    **dict.fromkeys(["sliding_window", "sliding_window_size", "attention_chunk_size"], 21),
}
_GPT_OSS = {
    **_GQA | _LOCAL_EXPERTS,
    "experts_per_token": 3,
    "intermediate_size": 48,  # as published, the down projection is square
    "layer_types": [SLIDING, FULL],
    "sliding_window": 21,
    "swiglu_limit": 1.5,
}
_MUSE = _GQA | {
    "layer_types": [SLIDING, FULL],
    "layer_rope_theta": [5e5, 0],
    "sliding_window": 21,
    "final_logit_softcapping": 1.0,
}
_QWEN = _GQA | {"rope_scaling": {"mrope_section": [4, 2, 2]}}
_QWEN_TOWER = {
    "vision_config": {
        "hidden_size": 16,
        "intermediate_size": 8,
        "depth": 1,
        "num_heads": 2,
        "patch_size": 2,
        "out_hidden_size": 48,
        "num_position_embeddings": 4,
        "deepstack_visual_indexes": [0],
    }
}
_PIXTRAL = {"vision_config": _TOWER | {"head_dim": 8, "image_size": 8}}

_QWEN_HYBRID = _GQA | {
    "num_hidden_layers": 3,
    "head_dim": 32,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 8,
}
_QWEN35 = _QWEN_HYBRID | {
    "layer_types": [LINEAR, FULL, LINEAR],
    "rope_parameters": {"mrope_section": [2, 1, 1]},
}
_QWEN35_TOWER = {"vision_config": _QWEN_TOWER["vision_config"] | {"deepstack_visual_indexes": []}}
_QWEN_EXPERTS = {
    "num_experts": 6,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 20,
    "shared_expert_intermediate_size": 28,
}
_QWEN_MTP = ("mtp.fc.weight", "mtp.norm.weight", "mtp.layers.0.self_attn.o_proj.weight")
_NEMOTRON = {
    **_GQA | _EXPERTS,
    "num_hidden_layers": 5,
    "hybrid_override_pattern": "MEM*E",
    "mamba_num_heads": 8,
    "mamba_head_dim": 8,
    "n_groups": 4,
    "ssm_state_size": 16,
    "chunk_size": 32,
    "moe_shared_expert_intermediate_size": 28,
}
_MAMBA2 = {
    "num_hidden_layers": 2,
    "hidden_size": 48,
    "intermediate_size": 96,
    "vocab_size": VOCAB_SIZE,
    "num_heads": 8,
    "head_dim": 12,
    "n_groups": 4,
    "state_size": 16,
    "chunk_size": 32,
}
_LFM2 = _SMALL | {"num_hidden_layers": 3, "layer_types": [FULL, "conv", "conv"]}
_LFM2_DENSE = _LFM2 | {"block_ff_dim": 130, "intermediate_size": 130, "block_multiple_of": 8}
_GRANITE = _SMALL | {
    "num_hidden_layers": 3,
    "layer_types": ["attention", "mamba", "mamba"],
    "attention_multiplier": 0.2,  # which goes with the size of a head
    "shared_intermediate_size": 28,
    "mamba_n_heads": 8,
    "mamba_d_head": 12,
    "mamba_d_state": 16,
    "mamba_chunk_size": 32,
}

RECURRENT_FAMILIES = {
    "qwen3.5": Family(
        published.QWEN35, _QWEN35 | {"linear_num_value_heads": 4}, _QWEN35_TOWER, _QWEN_MTP
    ),
    "qwen3.5-moe": Family(published.QWEN35_MOE, _QWEN35 | _QWEN_EXPERTS, _QWEN35_TOWER, _QWEN_MTP),
    "qwen3-next": Family(
        published.QWEN3_NEXT,
        _QWEN_HYBRID | _QWEN_EXPERTS | {"full_attention_interval": 2},
        unused=_QWEN_MTP,
    ),
    "nemotron-3-nano": Family(published.NEMOTRON3_NANO, _NEMOTRON),
    "nemotron-3-super": Family(
        published.NEMOTRON3_SUPER,
        _NEMOTRON | {"moe_latent_size": 32},
        unused=_next_token_layer("mtp.layers.0"),
    ),
    "codestral-mamba": Family(published.CODESTRAL_MAMBA, _MAMBA2),
    "lfm2": Family(published.LFM2, _LFM2_DENSE),
    "lfm2-moe": Family(
        published.LFM2_MOE,
        _LFM2 | {"num_dense_layers": 1, "num_experts": 6, "moe_intermediate_size": 20},
    ),
    "lfm2-vl": Family(
        published.LFM2_VL,
        _LFM2_DENSE,
        {"vision_config": _TOWER | {"num_patches": 4}, "projector_hidden_size": 8},
    ),
    "granite-4-h": Family(published.GRANITE4_DENSE, _GRANITE),
    "granite-4-h-moe": Family(
        published.GRANITE4_MOE, _GRANITE | _LOCAL_EXPERTS | {"intermediate_size": 20}
    ),
}
_QWEN4_MTP = ("mtp.fc_hidden.weight", "mtp.layers.0.self_attn.o_proj.weight")
_GLM_TOWER = {"depth": 1, "num_heads": 2, "out_hidden_size": 48, "projection_intermediate_size": 8}
MULTI_STREAM_FAMILIES = {
    "qwen4": Family(streams.QWEN4, streams.SMALL_QWEN4, _QWEN35_TOWER, _QWEN4_MTP),
    "qwen3.8-flash-next": Family(
        streams.QWEN38_FLASH_NEXT, streams.SMALL_QWEN4_MOE, _QWEN35_TOWER, _QWEN4_MTP
    ),
    "glm-5.3": Family(
        streams.GLM53_FLASH,
        streams.SMALL_GLM53,
        {"vision_config": _TOWER | _GLM_TOWER},
        _next_token_layer("model.language_model.layers.3"),
    ),
    "deepseek-v4": Family(
        streams.DEEPSEEK_V4_FLASH,
        streams.SMALL_DEEPSEEK_V4,
        unused=("mtp.0.enorm.weight", "mtp.0.hc_head_fn"),
    ),
}
FAMILIES = RECURRENT_FAMILIES | {
    "gemma4-e2b": Family(
        published.GEMMA4_E2B,
        _GEMMA_SHARING,
        {"vision_config": _GEMMA_TOWER, "audio_config": _GEMMA_AUDIO},
        tuple(
            f"model.language_model.layers.{layer}.self_attn.{name}.weight"
            for layer in (3, 4)
            for name in ("k_proj", "v_proj", "k_norm")
        ),
    ),
    "gemma4-31b": Family(published.GEMMA4_31B, _GEMMA_K_EQ_V, {"vision_config": _GEMMA_TOWER}),
    "gemma4-26b": Family(
        published.GEMMA4_26B,
        _GEMMA_K_EQ_V | {"num_experts": 6, "top_k_experts": 3, "moe_intermediate_size": 20},
        {"vision_config": _GEMMA_TOWER},
    ),
    "gemma4-unified": Family(
        published.GEMMA4_12B,
        _GEMMA | {"num_global_key_value_heads": 1},
        {
            "vision_config": {"patch_size": 2, "mm_embed_dim": 8, "output_proj_dims": 8},
            "audio_config": {"audio_embed_dim": 8},
        },
    ),
    "gpt-oss": Family(published.GPT_OSS, _GPT_OSS),
    "deepseek-v3": Family(
        published.DEEPSEEK_V3, _GROUPED, unused=_next_token_layer("model.layers.3")
    ),
    "deepseek-v3.2": Family(
        published.DEEPSEEK_V32, _GROUPED | _INDEXER, unused=_next_token_layer("model.layers.3")
    ),
    "kimi-k2": Family(published.KIMI_K2, _LATENT),
    "kimi-k2.5": Family(
        published.KIMI_K25,
        _LATENT,
        {
            "vision_config": _TOWER
            | {"vt_hidden_size": 16, "pos_emb_height": 2, "pos_emb_width": 2},
            "projection_hidden_size": 16,
        },
    ),
    "glm-4.5": Family(
        published.GLM45, _GQA | _EXPERTS | _ONE_DENSE, unused=_next_token_layer("model.layers.3")
    ),
    "glm-4.5-air": Family(
        published.GLM45_AIR, _GQA | _EXPERTS, unused=_next_token_layer("model.layers.2")
    ),
    "glm-5": Family(published.GLM5, _GLM5, unused=_next_token_layer("model.layers.3")),
    "glm-5.2": Family(published.GLM52, _GLM52, unused=_next_token_layer("model.layers.4")),
    "minimax-m2": Family(published.MINIMAX_M2, _MINIMAX),
    "minimax-m3": Family(
        published.MINIMAX_M3,
        _MINIMAX_M3,
        {"vision_config": _TOWER, "projector_hidden_size": 8},
        _next_token_layer("language_model.model.mtp.layers.0"),
    ),
    "mistral-small-3": Family(published.MISTRAL_SMALL, _GQA, _PIXTRAL),
    "ministral-3": Family(
        published.DEVSTRAL_SMALL,
        _GQA
        | {"max_position_embeddings": 48 * 24}
        | {"rope_parameters": {"original_max_position_embeddings": 24}},
        _PIXTRAL,
    ),
    "mimo-v2": Family(published.MIMO_V2, _MIMO, unused=_next_token_layer("model.mtp.layers.0")),
    "muse-glimmer": Family(
        published.MUSE_GLIMMER,
        _MUSE,
        {
            "vision_config": _TOWER | {"pos_emb_height": 2, "pos_emb_width": 2},
            "out_hidden_size": 64,
            "projector_hidden_size": 8,
        },
    ),
    "qwen3-vl": Family(published.QWEN3_VL, _QWEN, _QWEN_TOWER),
    "qwen3-vl-moe": Family(
        published.QWEN3_VL_MOE,
        _QWEN | {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 20},
        _QWEN_TOWER,
    ),
}
FAMILIES |= MULTI_STREAM_FAMILIES


def small_config(name, **text_changes):
    """The content of `config.json`, for float32 weights."""
    family = FAMILIES[name]
    config = merged(family.published, family.tower_sizes or {})
    text = config.get("text_config", config)
    text |= merged(merged(text, family.text_sizes), text_changes)
    for level in (config, text):
        level.pop("quantization_config", None)
        level |= {key: "float32" for key in ("dtype", "torch_dtype") if key in level}
        level |= {key: EOS for key in ("eos_token_id",) if key in level}
    return config


def family_model(name, **text_changes):
    """transformers' model. Every stored tensor is random enough that leaving it out would show."""
    values = small_config(name, **text_changes)
    if not name.startswith("lfm2"):  # other published files that are silent are untied
        values.setdefault("tie_word_embeddings", False)
    return model_with_config(values)


def model_with_config(values):
    model = _auto_class(values).from_config(_parsed(values))
    generator = torch.Generator().manual_seed(0)
    for key, tensor in model.eval().requires_grad_(False).state_dict().items():
        if key.endswith("tid2eid"):  # distinct experts for each token
            order = torch.rand(len(tensor), values["n_routed_experts"], generator=generator)
            tensor.copy_(order.argsort()[:, : tensor.shape[1]])
        if not tensor.is_floating_point():
            continue
        is_gain = bool((tensor == 1).all())
        tensor.normal_(float(is_gain), _spread(key, tensor), generator=generator)
        if key.endswith("A_log"):  # from heads that forget at once, to those that hardly do
            tensor += torch.linspace(-9, 1, len(tensor))
    return model


def write_family(folder, name, model=None, **text_changes):
    """A checkpoint as its authors lay it out. The tensors that nothing may use hold NaN."""
    write_checkpoint(folder, model=model or family_model(name, **text_changes))
    return lay_out_as_published(folder, name, small_config(name, **text_changes))


def lay_out_as_published(folder, name, values):
    (folder / "config.json").write_text(json.dumps(values))
    (folder / "generation_config.json").unlink(missing_ok=True)
    path = folder / "model.safetensors"
    tensors = dict(_as_published(name, *saved) for saved in load_file(path).items())
    unused = FAMILIES[name].unused if name in FAMILIES else ()
    tensors |= {key: torch.full((4, 4), torch.nan) for key in unused}
    save_file(tensors, path, {"format": "pt"})
    return folder


def load_family_oracle(folder):
    """transformers' reading of the files, which must hold every tensor that it needs."""
    values = json.loads((folder / "config.json").read_text())
    model, report = _auto_class(values).from_pretrained(
        folder, config=_parsed(values), dtype=torch.float32, output_loading_info=True
    )
    assert not report["missing_keys"]
    return model.eval().requires_grad_(False)


def _auto_class(values):
    if "text_config" in values:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def _parsed(values):
    if values["model_type"] == "kimi_k2":  # which transformers lacks; it names DeepSeek's class
        values = values | {"model_type": "deepseek_v3"}
    return transformers.AutoConfig.for_model(**values)


def _as_published(name, key, tensor):
    """transformers saves the published layout of all but these."""
    if name == "kimi-k2.5":
        key = key.replace("language_model.model.blocks.", "language_model.model.layers.")
    if name == "deepseek-v4":
        key = key.removeprefix("model.").replace("embed_tokens.", "embed.")
        key = key.replace("hc_head.hc_", "hc_head_").replace(".attn.norm.", ".attn.kv_norm.")
    if name == "qwen3-vl-moe" and ".experts." in key:
        tensor = tensor.transpose(1, 2)
    return key, tensor.clone(memory_format=torch.contiguous_format)


def _spread(key, tensor):
    if key.endswith(("e_score_correction_bias", "expert_bias", "layer_scalar")):
        return 0.1  # more would choose the same experts for every token, or silence a layer
    if key.endswith("sinks"):
        return 2.0  # to count beside tens of keys
    return 0.17 if tensor.ndim > 1 else 0.3


def merged(values, changes):
    """A deep copy, in which a dict of changes changes only the keys that it names."""
    result = copy.deepcopy(values)
    for key, change in changes.items():
        is_nested = isinstance(change, dict) and isinstance(result.get(key), dict)
        result[key] = merged(result[key], change) if is_nested else copy.deepcopy(change)
    return result
