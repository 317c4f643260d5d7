"""Writes tiny random checkpoints of a text encoder, and of a decoder with a vision tower."""

import json
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from manyrail_conformance.cases.engine.checkpoints import (
    VOCAB_SIZE,
    Shape,
    random_weight,
    write_model,
)
from manyrail_conformance.harness.context import CaseContext
from manyrail_conformance.oracle.encoders import TextEncoder, VisionDecoder, VisionTower
from manyrail_conformance.oracle.network import NORM_EPS

IMAGE_TOKEN_ID = VOCAB_SIZE - 1
IMAGE_SIZE = 32
NUM_PATCHES = 64
NUM_IMAGE_COLUMNS = 4
NUM_IMAGE_TOKENS = NUM_IMAGE_COLUMNS**2
_PATCH_SIZE = 4
_NUM_LAYERS = 2
_HEAD_SIZE = 24
_HIDDEN_SIZE = 72
_INTERMEDIATE_SIZE = 104
_CONFIG = {
    "hidden_size": _HIDDEN_SIZE,
    "intermediate_size": _INTERMEDIATE_SIZE,
    "num_hidden_layers": _NUM_LAYERS,
    "num_attention_heads": _HIDDEN_SIZE // _HEAD_SIZE,
    "layer_norm_eps": NORM_EPS,
}
_BERT_NAMES = {
    "embed_tokens": "embeddings.word_embeddings",
    "embed_token_types": "embeddings.token_type_embeddings",
    "embed_positions": "embeddings.position_embeddings",
    "norm": "embeddings.LayerNorm",
    "layers": "encoder.layer",
    "self_attn": "attention",
    "q_proj": "self.query",
    "k_proj": "self.key",
    "v_proj": "self.value",
    "o_proj": "output.dense",
    "attention_norm": "attention.output.LayerNorm",
    "mlp": "",
    "up_proj": "intermediate.dense",
    "down_proj": "output.dense",
    "mlp_norm": "output.LayerNorm",
}
_TOWER_NAMES = {
    "embed_patches": "model.vision_model.embeddings.patch_embedding",
    "embed_positions": "model.vision_model.embeddings.position_embedding",
    "layers": "model.vision_model.encoder.layers",
    "o_proj": "out_proj",
    "attention_norm": "layer_norm1",
    "up_proj": "fc1",
    "down_proj": "fc2",
    "mlp_norm": "layer_norm2",
    "norm": "model.vision_model.post_layernorm",
    "projector": "model.connector.modality_projection.proj",
}


def write_bert(
    ctx: CaseContext, folder: Path, dtype: torch.dtype, max_positions: int
) -> TextEncoder:
    """Writes a checkpoint whose tokens are pooled by their mean, and returns the oracle's model."""
    tables = {"embed_tokens": VOCAB_SIZE, "embed_token_types": 2, "embed_positions": max_positions}
    shapes = {f"{name}.weight": (num_rows, _HIDDEN_SIZE) for name, num_rows in tables.items()}
    weights = _encoder_weights(ctx, dtype, shapes)
    config = _CONFIG | {
        "model_type": "bert",
        "architectures": ["BertModel"],
        "vocab_size": VOCAB_SIZE,
        "max_position_embeddings": max_positions,
    }
    (folder / "config.json").write_text(json.dumps(config))
    save_file(_renamed(weights, _BERT_NAMES), folder / "model.safetensors")
    _write_mean_pooling(folder)
    return TextEncoder(weights, _HEAD_SIZE, activation="gelu", num_layers=_NUM_LAYERS)


def write_smolvlm(
    ctx: CaseContext, folder: Path, dtype: torch.dtype, max_positions: int
) -> VisionDecoder:
    """Writes a Llama and its vision tower, and returns the oracle's model of both."""
    decoder = write_model(ctx, folder, "llama", dtype, max_positions)
    text_config = json.loads((folder / "config.json").read_text())
    shapes: dict[str, Shape] = {
        "embed_patches.weight": (_HIDDEN_SIZE, 3 * _PATCH_SIZE**2),
        "embed_patches.bias": (_HIDDEN_SIZE,),
        "embed_positions.weight": (NUM_PATCHES, _HIDDEN_SIZE),
        "projector.weight": (text_config["hidden_size"], 4 * _HIDDEN_SIZE),
    }
    weights = _encoder_weights(ctx, dtype, shapes)

    kernel = weights["embed_patches.weight"].unflatten(1, (3, _PATCH_SIZE, _PATCH_SIZE))
    stored = _renamed(weights | {"embed_patches.weight": kernel}, _TOWER_NAMES)
    for name, weight in decoder.weights.items():
        stored[name if name == "lm_head.weight" else f"model.text_model.{name}"] = weight
    save_file(stored, folder / "model.safetensors")
    config = {
        "model_type": "idefics3",
        "text_config": text_config,
        "vision_config": _CONFIG | {"image_size": IMAGE_SIZE, "patch_size": _PATCH_SIZE},
        "image_token_id": IMAGE_TOKEN_ID,
        "tie_word_embeddings": False,
    }
    (folder / "config.json").write_text(json.dumps(config))
    processor = {"max_image_size": {"longest_edge": IMAGE_SIZE}}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))

    tower = VisionTower(
        weights, _HEAD_SIZE, activation="gelu_tanh", num_layers=_NUM_LAYERS, patch_size=_PATCH_SIZE
    )
    return VisionDecoder(**vars(decoder), tower=tower)


def _write_mean_pooling(folder: Path) -> None:
    """The files in which sentence-transformers describes it."""
    paths = {"Transformer": "", "Pooling": "1_Pooling"}
    modules = [
        {
            "idx": index,
            "name": str(index),
            "path": path,
            "type": f"sentence_transformers.models.{kind}",
        }
        for index, (kind, path) in enumerate(paths.items())
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    pooling = {"word_embedding_dimension": _HIDDEN_SIZE, "pooling_mode_mean_tokens": True}
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text(json.dumps(pooling))


def _encoder_weights(
    ctx: CaseContext, dtype: torch.dtype, others: Mapping[str, Shape]
) -> dict[str, Tensor]:
    """The layers and the one norm outside them, and tensors of these other shapes."""
    layer: dict[str, Shape] = {
        **{f"self_attn.{part}_proj": (_HIDDEN_SIZE, _HIDDEN_SIZE) for part in "qkvo"},
        "attention_norm": (_HIDDEN_SIZE,),
        "mlp.up_proj": (_INTERMEDIATE_SIZE, _HIDDEN_SIZE),
        "mlp.down_proj": (_HIDDEN_SIZE, _INTERMEDIATE_SIZE),
        "mlp_norm": (_HIDDEN_SIZE,),
    }
    modules: dict[str, Shape] = {"norm": (_HIDDEN_SIZE,)}
    for index in range(_NUM_LAYERS):
        modules |= {f"layers.{index}.{name}": shape for name, shape in layer.items()}
    shapes = dict(others)
    for name, shape in modules.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    return {name: random_weight(ctx, name, shape).to(dtype) for name, shape in shapes.items()}


def _renamed(weights: Mapping[str, Tensor], parts: Mapping[str, str]) -> dict[str, Tensor]:
    """Replaces these parts of the dotted names, and drops those that become empty."""

    def rename(name: str) -> str:
        return ".".join(filter(None, (parts.get(part, part) for part in name.split("."))))

    return {rename(name): weight for name, weight in weights.items()}
