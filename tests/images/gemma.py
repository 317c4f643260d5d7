"""Small random Gemma checkpoints with towers. Every image is longer than the window of 21."""

import functools
import importlib
import sys
from unittest import mock

import torch

from tests.images.support import IMAGE_TOKEN_ID, ImageFamily, ImageOracle, image_model
from tests.support.checkpoints import EOS, VOCAB_SIZE
from tests.support.families import merged, small_config

_TOWER = {
    "hidden_size": 24,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "patch_size": 2,
}
_GEMMA3_TOKENS = {
    "image_token": "<image_soft_token>",
    "boi_token": "<start_of_image>",
    "eoi_token": "<end_of_image>",
}
_GEMMA4_TOKENS = {
    "image_token": "<|image|>",
    "boi_token": "<|image>",
    "eoi_token": "<image|>",
    "audio_token": "<|audio|>",
    "boa_token": "<|audio>",
    "eoa_token": "<audio|>",
}

# google/gemma-3-4b-it, which leaves as much to the defaults. A picture is 6 x 6 tokens.
GEMMA3 = ImageFamily(
    name="gemma3",
    config={
        "architectures": ["Gemma3ForConditionalGeneration"],
        "model_type": "gemma3",
        "eos_token_id": EOS,
        "image_token_index": IMAGE_TOKEN_ID,
        "mm_tokens_per_image": 36,
        "torch_dtype": "float32",
        "text_config": {
            "model_type": "gemma3_text",
            "head_dim": 16,
            "hidden_size": 48,
            "intermediate_size": 88,
            "num_attention_heads": 4,
            "num_hidden_layers": 4,
            "num_key_value_heads": 2,
            "query_pre_attn_scalar": 12,
            "rope_scaling": {"factor": 8.0, "rope_type": "linear"},
            "sliding_window": 21,
            "sliding_window_pattern": 2,
            "vocab_size": VOCAB_SIZE,
        },
        "vision_config": _TOWER
        | {"model_type": "siglip_vision_model", "image_size": 24, "vision_use_head": False},
    },
    tokens=tuple(_GEMMA3_TOKENS.values()),
    marker="<start_of_image>",
    processor_class="gemma3.processing_gemma3.Gemma3Processor",
    processor_config={"image_seq_length": 36},
    image_processor_class="gemma3.image_processing_pil_gemma3.Gemma3ImageProcessorPil",
    preprocessor_config={"do_pan_and_scan": None, "size": {"height": 24, "width": 24}},
    tokenizer_config={"extra_special_tokens": _GEMMA3_TOKENS},
)


def _gemma4(name, tower, **text_changes):
    """A token is 6 x 6 pixels, and a picture is up to 70 tokens."""
    changes = {"image_token_id": IMAGE_TOKEN_ID, "vision_config": tower}
    return ImageFamily(
        name=name,
        config=merged(small_config(name, **text_changes), changes),
        tokens=tuple(_GEMMA4_TOKENS.values()),
        marker="<|image|>",
        processor_class="gemma4.processing_gemma4.Gemma4Processor",
        processor_config={"feature_extractor": None, "video_processor": None},
        image_processor_class="gemma4.image_processing_pil_gemma4.Gemma4ImageProcessorPil",
        preprocessor_config={"max_soft_tokens": 70, "patch_size": 2},
        tokenizer_config={"extra_special_tokens": _GEMMA4_TOKENS, "pad_token": "</s>"},
    )


_VIT = _TOWER | {"head_dim": 12, "position_embedding_size": 420}
_PUBLISHED_ROPE = {"rope_parameters": {"rope_theta": 30.0, "rope_type": "default"}}
# Bidirectional attention shows in a global layer only if another layer follows it.
_LAYER_TYPES = ["sliding_attention", "full_attention"] * 2
_LAYERS = {"num_hidden_layers": 4, "layer_types": _LAYER_TYPES}
_E2B = _gemma4("gemma4-e2b", _VIT | {"use_clipped_linears": True}, pad_token_id=7)
GEMMAS = {
    "gemma3": GEMMA3,
    "gemma4-e2b": _E2B,
    "gemma4-e2b-bidirectional": _E2B.with_config(
        text_config={"use_bidirectional_attention": "vision"}
    ),
    "gemma4-31b": _gemma4("gemma4-31b", _VIT | _PUBLISHED_ROPE | {"standardize": True}, **_LAYERS),
    "gemma4-unified": _gemma4(
        "gemma4-unified",
        {"mm_embed_dim": 24, "mm_posemb_size": 140, "output_proj_dims": 24},
        **_LAYERS,
    ),
}


def gemma_model(family):
    """Each clipped linear layer has bounds of its own, which many of its values pass."""
    model = image_model(family)
    generator = torch.Generator().manual_seed(0)
    for name, bound in model.named_buffers():
        if name.endswith(("put_min", "put_max")):
            bound.uniform_(0.4, 1.2, generator=generator).mul_(-1 if name.endswith("min") else 1)
    return model


def gemma_oracle(folder, family, **options):
    is_unified = family.config["model_type"] == "gemma4_unified"
    return (_UnifiedOracle if is_unified else ImageOracle).load(folder, family, **options)


class _UnifiedOracle(ImageOracle):
    """Its own image processor is Gemma 4's and then `patches_merge`, but only on torchvision."""

    def inputs(self, prompt):
        inputs = super().inputs(prompt)
        patches, positions = inputs["pixel_values"], inputs["image_position_ids"]
        merged_patches = patches.new_zeros(
            len(patches), patches.shape[1] // 9, 9 * patches.shape[2]
        )
        merged_positions = positions.new_full((*merged_patches.shape[:2], 2), -1)
        for index, is_real in enumerate(positions[..., 0] >= 0):
            length = int(is_real.sum()) // 9
            merged_patches[index, :length], merged_positions[index, :length] = _patches_merge()(
                patches[index, is_real], positions[index, is_real], length
            )
        inputs.update(pixel_values=merged_patches, image_position_ids=merged_positions)
        return inputs

    def _continue(self, inputs, token_ids):
        """With the masks of `generate`, which are Gemma 4's. Those of a bare `forward` differ."""
        masks = self.model.create_masks_for_generate(
            self.model.config,
            inputs_embeds=torch.empty(*token_ids.shape, 1),
            attention_mask=None,
            cache=None,
            position_ids=None,
            mm_token_type_ids=(token_ids == IMAGE_TOKEN_ID).long(),
        )
        return super()._continue(inputs | {"attention_mask": masks}, token_ids)


@functools.cache
def _patches_merge():
    name = "transformers.models.gemma4_unified.image_processing_gemma4_unified"
    with mock.patch.dict(sys.modules, {"torchvision.transforms.v2": mock.Mock()}):
        return importlib.import_module(name).patches_merge
