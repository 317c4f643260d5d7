"""Small random checkpoints with a vision tower and a processor, for the backend."""

import json

from tests.images.gemma import GEMMAS
from tests.images.support import IMAGE_FAMILIES, IMAGE_TOKEN_ID, ImageFamily, load_processor
from tests.support.checkpoints import VOCAB_SIZE
from tests.support.families import model_with_config

_TEXT = IMAGE_FAMILIES["idefics3"].config["text_config"]
_TOWER = IMAGE_FAMILIES["idefics3"].config["vision_config"] | {"image_size": 8}
_CLIP = _TOWER | {"model_type": "clip_vision_model"}
_SIGLIP = _TOWER | {"model_type": "siglip_vision_model", "vision_use_head": False}
_SQUARE = {"height": 8, "width": 8}
_LLAMA4_PROJECTOR = {
    "intermediate_size": 128,
    "projector_input_dim": 24,
    "projector_output_dim": 24,
    "vision_output_dim": 24,
}
_GRIDS = [[8, 16], [16, 8], [16, 16]]


def _config(model_type, text=None, vision=_CLIP, **others):
    return {
        "model_type": model_type,
        "image_token_index": IMAGE_TOKEN_ID,
        "text_config": _TEXT | (text or {}),
        "vision_config": vision,
        **others,
    }


def _family(config, processor, image_processor, **others):
    """The classes are given as `folder.Name`, where transformers' `Name` lacks its suffix."""
    folder, name = processor.split(".")
    image_folder, image_name = image_processor.split(".")
    image_module = f"{image_folder}.image_processing_pil_{image_folder}"
    defaults = {"tokens": ("<image>",), "marker": "<image>", "processor_config": {}}
    return ImageFamily(
        name=config["model_type"],
        config=config,
        processor_class=f"{folder}.processing_{folder}.{name}Processor",
        image_processor_class=f"{image_module}.{image_name}ImageProcessorPil",
        **defaults | others,
    )


_WITH_CLASS_TOKEN = {
    "patch_size": 2,
    "num_additional_image_tokens": 1,
    "vision_feature_select_strategy": "default",
}
_CROPPED = {"size": {"shortest_edge": 8}, "crop_size": _SQUARE}
_LLAVA = _family(
    _config("llava"),
    "llava.Llava",
    "clip.CLIP",
    processor_config=_WITH_CLASS_TOKEN,
    preprocessor_config=_CROPPED,
)
FAMILIES = {
    family.name: family
    for family in (
        _LLAVA,
        # Its embedding is scaled, and its features are not.
        _LLAVA._replace(name="llava-gemma", config=_config("llava", {"model_type": "gemma"})),
        # The number of tokens follows the image, and each row ends in a learned embedding.
        _family(
            _config("llava_next", image_grid_pinpoints=_GRIDS),
            "llava_next.LlavaNext",
            "llava_next.LlavaNext",
            processor_config=_WITH_CLASS_TOKEN,
            preprocessor_config=_CROPPED | {"image_grid_pinpoints": _GRIDS},
        ),
        # Text lies between its crops, and its placeholder is not its image token.
        _family(
            _config(
                "aya_vision",
                {"model_type": "cohere2", "sliding_window": 8, "head_dim": 12},
                _SIGLIP,
                alignment_intermediate_size=64,
            ),
            "aya_vision.AyaVision",
            "got_ocr2.GotOcr2",
            tokens=("<|IMG_PATCH|>", "<image>", "<|START_OF_IMG|>", "<|END_OF_IMG|>"),
            processor_config={"patch_size": 2, "img_size": 8, "downsample_factor": 2},
            preprocessor_config={"size": _SQUARE, "max_patches": 4},
            tokenizer_config={"pad_token": "</s>"},
        ),
        # Its decoder is its language model. LLaVA's processor stands in for one on torchvision.
        _LLAVA._replace(
            name="llama4",
            config=_config(
                "llama4",
                {"model_type": "llama4_text", "intermediate_size_mlp": 88, "num_local_experts": 2},
                _TOWER | _LLAMA4_PROJECTOR,
            ),
            processor_config={"patch_size": 4},
        ),
        # Per-layer inputs, and a tower that masks its padding.
        GEMMAS["gemma4-e2b"].with_config(text_config={"num_kv_shared_layers": 0}),
        GEMMAS["gemma3"],
        IMAGE_FAMILIES["idefics3"],
        IMAGE_FAMILIES["qwen3-vl"],
        _family(
            _config("paligemma", {"model_type": "gemma"}, _SIGLIP, projection_dim=48),
            "paligemma.PaliGemma",
            "siglip.Siglip",
            preprocessor_config={"size": _SQUARE, "image_seq_length": 16},
        ),
        _family(
            _config(
                "qwen2_5_vl",
                {
                    "model_type": "qwen2_5_vl_text",
                    "hidden_size": 64,
                    "rope_scaling": {"rope_type": "default", "mrope_section": [2, 3, 3]},
                },
                {
                    "depth": 2,
                    "hidden_size": 32,
                    "intermediate_size": 40,
                    "num_heads": 2,
                    "out_hidden_size": 64,
                    "patch_size": 2,
                    "window_size": 8,
                    "fullatt_block_indexes": [1],
                },
                image_token_id=IMAGE_TOKEN_ID,
                video_token_id=VOCAB_SIZE - 1,
            ),
            "qwen2_5_vl.Qwen2_5_VL",
            "qwen2_vl.Qwen2VL",
            tokens=IMAGE_FAMILIES["qwen3-vl"].tokens,
            marker=IMAGE_FAMILIES["qwen3-vl"].marker,
            preprocessor_config=IMAGE_FAMILIES["qwen3-vl"].preprocessor_config,
        ),
        _family(
            _config(
                "llava",
                vision=_TOWER | {"model_type": "pixtral", "head_dim": 16, "image_size": 24},
                vision_feature_select_strategy="full",
            ),
            "pixtral.Pixtral",
            "pixtral.Pixtral",
            tokens=IMAGE_FAMILIES["ministral-3"].tokens,
            marker="[IMG]",
            processor_config={"patch_size": 2},
            preprocessor_config={"patch_size": 2, "size": {"longest_edge": 12}},
        )._replace(name="pixtral"),
    )
}


def write_image_model(folder, family):
    """Returns transformers' model, which never favours the image token."""
    model = model_with_config(family.config)
    model.get_output_embeddings().weight[IMAGE_TOKEN_ID] = 0
    model.set_attn_implementation("eager")
    model.save_pretrained(folder)
    processor = load_processor(family)
    processor.tokenizer.save_pretrained(folder)
    processor.image_processor.save_pretrained(folder)
    values = family.processor_config | {"processor_class": type(processor).__name__}
    (folder / "processor_config.json").write_text(json.dumps(values))
    return model
