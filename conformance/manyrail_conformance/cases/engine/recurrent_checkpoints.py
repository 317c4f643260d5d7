"""Writes tiny random checkpoints with recurrent layers: a hybrid, and one with no attention."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import save_file
from torch import Tensor

from manyrail_conformance.cases.engine.checkpoints import VOCAB_SIZE, Shape, random_weight
from manyrail_conformance.harness.context import CaseContext
from manyrail_conformance.oracle.decoder import ROPE_THETA
from manyrail_conformance.oracle.network import NORM_EPS
from manyrail_conformance.oracle.recurrent_decoder import RecurrentDecoder

RECURRENT_FAMILIES = ("qwen3_5", "mamba2")
_HIDDEN_SIZE = 64
_INTERMEDIATE_SIZE = 96
_KERNEL_SIZE = 4
_NUM_HEADS = 4
_NUM_GROUPS = 2
"""Of attention's keys and values, the delta rule's queries and keys, and the scan's b and c."""
_VALUE_SIZE = 32
_KEY_SIZE = 16
_INNER_SIZE = _NUM_HEADS * _VALUE_SIZE
_CONV_SIZE = _INNER_SIZE + 2 * _NUM_GROUPS * _KEY_SIZE
_QWEN_LAYER_TYPES = ("linear_attention", "full_attention", "linear_attention")
_NUM_MAMBA_LAYERS = 2


class _Checkpoint(NamedTuple):
    config: dict[str, Any]
    weights: dict[str, Tensor]


def write_recurrent_model(
    ctx: CaseContext, folder: Path, family: str, dtype: torch.dtype, max_positions: int
) -> RecurrentDecoder:
    """Writes a Hugging Face checkpoint, and returns the oracle's model of it."""
    head_size = min(ctx.capabilities.head_sizes or [32])
    layers = _qwen_layers(head_size) if family == "qwen3_5" else _mamba_layers()
    shapes: dict[str, Shape] = {
        "embed_tokens.weight": (VOCAB_SIZE, _HIDDEN_SIZE),
        "norm.weight": (_HIDDEN_SIZE,),
        "lm_head.weight": (VOCAB_SIZE, _HIDDEN_SIZE),
    }
    for index, layer in enumerate(layers):
        shapes |= {f"layers.{index}.{name}": shape for name, shape in layer.items()}
    weights = {name: _random_weight(ctx, name, shape).to(dtype) for name, shape in shapes.items()}

    config, stored = _as_qwen(weights, head_size) if family == "qwen3_5" else _as_mamba(weights)
    config |= {
        "vocab_size": VOCAB_SIZE,
        "hidden_size": _HIDDEN_SIZE,
        "num_hidden_layers": len(layers),
        "max_position_embeddings": max_positions,
        "tie_word_embeddings": False,
    }
    (folder / "config.json").write_text(json.dumps(config))
    save_file(stored, folder / "model.safetensors")
    windows = [None] * len(layers)
    return RecurrentDecoder(
        weights, head_size, sliding_windows=windows, activation="silu", num_groups=_NUM_GROUPS
    )


def _random_weight(ctx: CaseContext, name: str, shape: Shape) -> Tensor:
    if name.endswith("conv1d.weight"):
        return ctx.randn(*shape, dtype=torch.float32, scale=0.5)
    if name.endswith("dt_bias"):  # heads that remember from a few tokens to the whole context
        return torch.linspace(-5.0, -1.0, *shape)
    weight = random_weight(ctx, name, shape)
    # From 0.5 to 2, subtracting 1 is exact in any dtype.
    return weight.clamp(0.5, 2.0) if name.endswith("norm.weight") else weight


def _recurrence_shapes() -> dict[str, Shape]:
    """What both kinds of recurrent layer have."""
    return {
        "conv1d.weight": (_CONV_SIZE, 1, _KERNEL_SIZE),
        "A_log": (_NUM_HEADS,),
        "dt_bias": (_NUM_HEADS,),
        "out_proj.weight": (_HIDDEN_SIZE, _INNER_SIZE),
    }


def _qwen_layers(head_size: int) -> list[dict[str, Shape]]:
    query_size = _NUM_HEADS * head_size
    delta_net = _recurrence_shapes() | {
        "in_proj_qkv.weight": (_CONV_SIZE, _HIDDEN_SIZE),
        "in_proj_z.weight": (_INNER_SIZE, _HIDDEN_SIZE),
        "in_proj_a.weight": (_NUM_HEADS, _HIDDEN_SIZE),
        "in_proj_b.weight": (_NUM_HEADS, _HIDDEN_SIZE),
        "norm.weight": (_VALUE_SIZE,),
    }
    attention: dict[str, Shape] = {
        "q_proj": (query_size, _HIDDEN_SIZE),
        "gate_proj": (query_size, _HIDDEN_SIZE),
        "k_proj": (_NUM_GROUPS * head_size, _HIDDEN_SIZE),
        "v_proj": (_NUM_GROUPS * head_size, _HIDDEN_SIZE),
        "o_proj": (_HIDDEN_SIZE, query_size),
        "q_norm": (head_size,),
        "k_norm": (head_size,),
    }
    mixers = {
        "linear_attention": {f"linear_attn.{name}": shape for name, shape in delta_net.items()},
        "full_attention": {f"self_attn.{name}.weight": shape for name, shape in attention.items()},
    }
    common: dict[str, Shape] = {
        "input_layernorm.weight": (_HIDDEN_SIZE,),
        "post_attention_layernorm.weight": (_HIDDEN_SIZE,),
        "mlp.gate_proj.weight": (_INTERMEDIATE_SIZE, _HIDDEN_SIZE),
        "mlp.up_proj.weight": (_INTERMEDIATE_SIZE, _HIDDEN_SIZE),
        "mlp.down_proj.weight": (_HIDDEN_SIZE, _INTERMEDIATE_SIZE),
    }
    return [common | mixers[layer_type] for layer_type in _QWEN_LAYER_TYPES]


def _mamba_layers() -> list[dict[str, Shape]]:
    mixer = _recurrence_shapes() | {
        "in_proj.weight": (_INNER_SIZE + _CONV_SIZE + _NUM_HEADS, _HIDDEN_SIZE),
        "conv1d.bias": (_CONV_SIZE,),
        "D": (_NUM_HEADS,),
        "norm.weight": (_INNER_SIZE,),
    }
    layer = {f"mixer.{name}": shape for name, shape in mixer.items()}
    return [layer | {"norm.weight": (_HIDDEN_SIZE,)}] * _NUM_MAMBA_LAYERS


def _as_qwen(weights: Mapping[str, Tensor], head_size: int) -> _Checkpoint:
    """Qwen3.5 stores each head's gate after its query, and all but its gated norms less 1."""
    stored = dict(weights)
    for name, weight in weights.items():
        if name.endswith("q_proj.weight"):
            gate = stored.pop(name.replace("q_proj", "gate_proj"))
            heads = [x.view(_NUM_HEADS, head_size, -1) for x in (weight, gate)]
            stored[name] = torch.cat(heads, dim=1).flatten(0, 1)
        elif name.endswith("norm.weight") and "linear_attn" not in name:
            stored[name] = weight - 1
    config = {
        "model_type": "qwen3_5_text",
        "layer_types": _QWEN_LAYER_TYPES,
        "intermediate_size": _INTERMEDIATE_SIZE,
        "num_attention_heads": _NUM_HEADS,
        "num_key_value_heads": _NUM_GROUPS,
        "head_dim": head_size,
        "rope_parameters": {"rope_theta": ROPE_THETA, "partial_rotary_factor": 1.0},
        "rms_norm_eps": NORM_EPS,
        "linear_conv_kernel_dim": _KERNEL_SIZE,
        "linear_num_key_heads": _NUM_GROUPS,
        "linear_num_value_heads": _NUM_HEADS,
        "linear_key_head_dim": _KEY_SIZE,
        "linear_value_head_dim": _VALUE_SIZE,
    }
    return _Checkpoint(config, _with_prefix("model", stored))


def _as_mamba(weights: Mapping[str, Tensor]) -> _Checkpoint:
    names = {"embed_tokens.weight": "embeddings.weight", "norm.weight": "norm_f.weight"}
    stored = {names.get(name, name): weight for name, weight in weights.items()}
    config = {
        "model_type": "mamba2",
        "expand": _INNER_SIZE // _HIDDEN_SIZE,
        "num_heads": _NUM_HEADS,
        "head_dim": _VALUE_SIZE,
        "n_groups": _NUM_GROUPS,
        "state_size": _KEY_SIZE,
        "conv_kernel": _KERNEL_SIZE,
        "layer_norm_epsilon": NORM_EPS,
    }
    return _Checkpoint(config, _with_prefix("backbone", stored))


def _with_prefix(prefix: str, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The LM head is outside the module that has the prefix."""
    return {
        name if name == "lm_head.weight" else f"{prefix}.{name}": weight
        for name, weight in weights.items()
    }
