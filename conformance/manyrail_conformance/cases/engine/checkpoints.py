"""Writes tiny random checkpoints of attention-only models, and LoRA adapters."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor

from manyrail_conformance.harness.context import CaseContext
from manyrail_conformance.oracle.decoder import Decoder
from manyrail_conformance.oracle.network import NORM_EPS

Shape = tuple[int, ...]

FAMILIES = ("llama", "qwen3", "gpt2", "qwen3_moe")
VOCAB_SIZE = 301
_NUM_LAYERS = 2
_NUM_HEADS = 4
_INTERMEDIATE_SIZE = 136
_SLIDING_WINDOW = 21
_NUM_EXPERTS = 6
_EXPERTS_PER_TOKEN = 2
_MOE_INTERMEDIATE_SIZE = 40
_MOE_PREFIX = "layers.1.mlp"  # the first layer's MLP is dense
_GPT2_MODULE_NAMES = {
    "input_layernorm": "ln_1",
    "post_attention_layernorm": "ln_2",
    "self_attn.o_proj": "attn.c_proj",
    "mlp.up_proj": "mlp.c_fc",
    "mlp.down_proj": "mlp.c_proj",
}


def write_model(
    ctx: CaseContext,
    folder: Path,
    family: str,
    dtype: torch.dtype,
    max_positions: int,
    exact_in_int8: bool = False,
) -> Decoder:
    """Writes a Hugging Face checkpoint, and returns the oracle's model of it.

    With `exact_in_int8`, per-channel int8 quantization leaves each matrix as it is.
    """
    head_size = min(ctx.capabilities.head_sizes or [32])
    hidden_size = _NUM_HEADS * head_size if family == "gpt2" else 96
    shapes = _weight_shapes(family, hidden_size, head_size, max_positions)
    weights = {name: random_weight(ctx, name, shape) for name, shape in shapes.items()}
    if family == "qwen3_moe":
        _make_routing_unambiguous(ctx, weights)
    for name, weight in weights.items():
        if exact_in_int8 and weight.ndim == 2:
            weight = _round_to_int8_grid(weight)
        weights[name] = weight.to(dtype)

    config = _hf_config(family, hidden_size, head_size, max_positions)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(_as_gpt2(weights) if family == "gpt2" else weights, folder / "model.safetensors")
    return Decoder(
        weights,
        head_size,
        sliding_windows=[None, _SLIDING_WINDOW if family == "qwen3" else None],
        activation="gelu_tanh" if family == "gpt2" else "silu",
        top_k=_EXPERTS_PER_TOKEN,
    )


def write_adapter(ctx: CaseContext, folder: Path, base: Decoder, rank: int) -> Decoder:
    """Writes a PEFT adapter with a scale of 1, and returns the oracle's model with it applied."""
    matrices = {}
    for name, weight in base.weights.items():
        if not name.endswith("_proj.weight"):
            continue
        module = name.removesuffix(".weight")
        out_features, in_features = weight.shape
        shapes = {"lora_A": (rank, in_features), "lora_B": (out_features, rank)}
        for side, shape in shapes.items():
            matrix = ctx.randn(*shape, dtype=weight.dtype, scale=0.6 * shape[1] ** -0.5)
            matrices[f"{module}.{side}.weight"] = matrix
    folder.mkdir()
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    stored = {f"base_model.model.model.{name}": matrix for name, matrix in matrices.items()}
    save_file(stored, folder / "adapter_model.safetensors")
    return replace(base, weights={**base.weights, **matrices})


def _hf_config(family: str, hidden_size: int, head_size: int, max_positions: int) -> dict[str, Any]:
    config: dict[str, Any] = {"model_type": family, "vocab_size": VOCAB_SIZE}
    if family == "gpt2":
        return config | {
            "n_embd": hidden_size,
            "n_head": _NUM_HEADS,
            "n_inner": _INTERMEDIATE_SIZE,
            "n_layer": _NUM_LAYERS,
            "n_positions": max_positions,
            "layer_norm_epsilon": NORM_EPS,
        }
    config |= {
        "hidden_size": hidden_size,
        "intermediate_size": _INTERMEDIATE_SIZE,
        "num_hidden_layers": _NUM_LAYERS,
        "num_attention_heads": _NUM_HEADS,
        "num_key_value_heads": _NUM_HEADS // 2,
        "head_dim": head_size,
        "max_position_embeddings": max_positions,
        "rms_norm_eps": NORM_EPS,
        "tie_word_embeddings": family != "llama",
    }
    if family == "qwen3":
        config |= {
            "use_sliding_window": True,
            "sliding_window": _SLIDING_WINDOW,
            "max_window_layers": 1,
        }
    if family == "qwen3_moe":
        config |= {
            "num_experts": _NUM_EXPERTS,
            "num_experts_per_tok": _EXPERTS_PER_TOKEN,
            "norm_topk_prob": True,
            "moe_intermediate_size": _MOE_INTERMEDIATE_SIZE,
            "mlp_only_layers": [0],
        }
    return config


def _weight_shapes(
    family: str, hidden_size: int, head_size: int, max_positions: int
) -> dict[str, Shape]:
    """Every tensor's shape, under Llama's names."""
    q_size = _NUM_HEADS * head_size
    kv_size = q_size if family == "gpt2" else q_size // 2
    layer: dict[str, Shape] = {
        "input_layernorm": (hidden_size,),
        "self_attn.q_proj": (q_size, hidden_size),
        "self_attn.k_proj": (kv_size, hidden_size),
        "self_attn.v_proj": (kv_size, hidden_size),
        "self_attn.o_proj": (hidden_size, q_size),
        "post_attention_layernorm": (hidden_size,),
        "mlp.up_proj": (_INTERMEDIATE_SIZE, hidden_size),
        "mlp.down_proj": (hidden_size, _INTERMEDIATE_SIZE),
    }
    if family != "gpt2":
        layer["mlp.gate_proj"] = (_INTERMEDIATE_SIZE, hidden_size)
    if family in ("qwen3", "qwen3_moe"):
        layer |= {"self_attn.q_norm": (head_size,), "self_attn.k_norm": (head_size,)}

    modules: dict[str, Shape] = {}
    for index in range(_NUM_LAYERS):
        modules |= {f"layers.{index}.{name}": shape for name, shape in layer.items()}
    modules["norm"] = (hidden_size,)
    if family == "qwen3_moe":
        modules[f"{_MOE_PREFIX}.gate"] = (_NUM_EXPERTS, hidden_size)
        expert_shapes = {
            "gate_proj": (_MOE_INTERMEDIATE_SIZE, hidden_size),
            "up_proj": (_MOE_INTERMEDIATE_SIZE, hidden_size),
            "down_proj": (hidden_size, _MOE_INTERMEDIATE_SIZE),
        }
        for name, shape in expert_shapes.items():
            del modules[f"{_MOE_PREFIX}.{name}"]
            for expert in range(_NUM_EXPERTS):
                modules[f"{_MOE_PREFIX}.experts.{expert}.{name}"] = shape

    shapes = {f"{name}.weight": shape for name, shape in modules.items()}
    shapes["embed_tokens.weight"] = (VOCAB_SIZE, hidden_size)
    if family == "llama":
        shapes["lm_head.weight"] = (VOCAB_SIZE, hidden_size)
    if family == "gpt2":
        shapes |= {f"{name}.bias": shape[:1] for name, shape in modules.items()}
        shapes["embed_positions.weight"] = (max_positions, hidden_size)
    return shapes


def random_weight(ctx: CaseContext, name: str, shape: Shape) -> Tensor:
    """Values at a scale where attention is selective and each parameter changes the result."""
    values = ctx.randn(*shape, dtype=torch.float32)
    if len(shape) == 2:
        return values * float(1.3 * shape[1] ** -0.5)
    mean = 1 if name.endswith("weight") else 0  # a norm's weight, or a bias
    return values * 0.2 + mean


def _make_routing_unambiguous(ctx: CaseContext, weights: dict[str, Tensor]) -> None:
    """Keeps the router's logits far apart, since rounding may decide a near tie either way.

    The router then reads only the first features, which the embedding sets and no layer adds to.
    """
    levels = np.tile(np.linspace(-0.3, 0.3, _NUM_EXPERTS), (VOCAB_SIZE, 1))
    embedding = weights["embed_tokens.weight"]
    embedding[:, :_NUM_EXPERTS] = torch.from_numpy(ctx.rng.permuted(levels, axis=1))
    weights[f"{_MOE_PREFIX}.gate.weight"] = 2 * torch.eye(_NUM_EXPERTS, embedding.shape[1])
    for name, weight in weights.items():
        if name.endswith(("o_proj.weight", "down_proj.weight")):
            weight[:_NUM_EXPERTS] = 0
        elif name.endswith("post_attention_layernorm.weight"):
            weight[:_NUM_EXPERTS] = 1


def _round_to_int8_grid(matrix: Tensor) -> Tensor:
    """Each row as a power of two times integers, of which the largest is 127."""
    absmax = matrix.abs().amax(1, keepdim=True).clamp(min=2**-7)
    integers = (matrix / absmax * 127).round()
    scales = (absmax / 127).log2().round().exp2()
    return integers * scales


def _as_gpt2(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """The weights as GPT-2 stores them: under its names, transposed, and with QKV fused."""
    stored = {
        "wte.weight": weights["embed_tokens.weight"],
        "wpe.weight": weights["embed_positions.weight"],
    }
    for kind in ("weight", "bias"):
        stored[f"ln_f.{kind}"] = weights[f"norm.{kind}"]
        for index in range(_NUM_LAYERS):
            tensors = {
                gpt2_name: weights[f"layers.{index}.{llama_name}.{kind}"]
                for llama_name, gpt2_name in _GPT2_MODULE_NAMES.items()
            }
            qkv = [weights[f"layers.{index}.self_attn.{part}_proj.{kind}"] for part in "qkv"]
            tensors["attn.c_attn"] = torch.cat(qkv)
            for name, tensor in tensors.items():
                stored[f"h.{index}.{name}.{kind}"] = tensor.t().contiguous()
    return stored
