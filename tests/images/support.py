"""Small random multimodal checkpoints, pictures for them, and transformers' reading of both.

The files have the published keys and tensor names. Only sizes change, of which RoPE's base is one.
"""

import functools
import importlib
import json
import sys
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
from PIL import Image
from transformers import ProcessorMixin

from tests.support.checkpoints import BOS, EOS, VOCAB_SIZE, byte_tokenizer
from tests.support.compare import TOLERANCE, difference
from tests.support.families import (
    lay_out_as_published,
    load_family_oracle,
    merged,
    model_with_config,
    small_config,
)

IMAGE_TOKEN_ID = EOS + 1
_CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}] "
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{% if part.type == 'image' %}MARKER{% else %}{{ part.text }}{% endif %}"
    "{% endfor %}{% endif %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant] {% endif %}"
)


class ImageFamily(NamedTuple):
    """A checkpoint's files, and the classes that read them, by their paths in transformers."""

    name: str
    config: dict
    tokens: tuple[str, ...]  # special ones, with ids from `IMAGE_TOKEN_ID` up
    marker: str  # what the chat template writes for an image
    processor_class: str
    processor_config: dict
    image_processor_class: str
    preprocessor_config: dict
    tokenizer_config: dict | None = None  # such as the names of special tokens

    def with_config(self, **changes):
        return self._replace(config=merged(self.config, changes))

    def prompt(self, text, *images):
        """A prompt for `LLM.generate`. `text` has `{}` in each image's place."""
        text = text.format(*[self.marker] * len(images))
        return {"prompt": text, "multi_modal_data": {"image": list(images)}}


_TOWER = {
    "hidden_size": 32,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "patch_size": 2,
}
_HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}

# HuggingFaceTB/SmolVLM-256M-Instruct. A picture is up to 3 x 3 crops and a thumbnail, of 4 tokens.
_IDEFICS3 = ImageFamily(
    name="idefics3",
    config={
        "architectures": ["Idefics3ForConditionalGeneration"],
        "model_type": "idefics3",
        "image_token_id": IMAGE_TOKEN_ID,
        "scale_factor": 4,
        "tie_word_embeddings": False,
        "torch_dtype": "float32",
        "text_config": {
            "model_type": "llama",
            "bos_token_id": BOS,
            "eos_token_id": EOS,
            "pad_token_id": EOS,
            "head_dim": 16,
            "hidden_size": 48,
            "intermediate_size": 88,
            "max_position_embeddings": 1024,
            "num_attention_heads": 4,
            "num_hidden_layers": 2,
            "num_key_value_heads": 2,
            "rms_norm_eps": 1e-5,
            "rope_theta": 100000,
            "vocab_size": VOCAB_SIZE,
        },
        "vision_config": _TOWER
        | {"hidden_act": "gelu_pytorch_tanh", "image_size": 16, "layer_norm_eps": 1e-6},
    },
    tokens=(
        "<image>",
        "<fake_token_around_image>",
        "<global-img>",
        "<end_of_utterance>",
        *(f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)),
    ),
    marker="<image>",
    processor_class="idefics3.processing_idefics3.Idefics3Processor",
    processor_config={"image_seq_len": 4},
    image_processor_class="idefics3.image_processing_pil_idefics3.Idefics3ImageProcessorPil",
    preprocessor_config={
        **_HALVES,
        "do_image_splitting": True,
        "max_image_size": {"longest_edge": 16},
        "resample": 1,
        "size": {"longest_edge": 48},
    },
)
# SmolVLM's own processor needs num2words, for videos. It writes an image as Idefics3's does.
_SMOLVLM = _IDEFICS3.with_config(
    architectures=["SmolVLMForConditionalGeneration"], model_type="smolvlm"
)._replace(
    name="smolvlm",
    image_processor_class="smolvlm.image_processing_pil_smolvlm.SmolVLMImageProcessorPil",
)


def _qwen(name, deepstack_visual_indexes, **text_changes):
    """A token is 4 x 4 pixels, and a picture is 4 to 30 tokens."""
    tower = {
        "deepstack_visual_indexes": deepstack_visual_indexes,
        "depth": 3,
        "hidden_act": "gelu_pytorch_tanh",
        "hidden_size": 32,
        "in_channels": 3,
        "intermediate_size": 40,
        "num_position_embeddings": 25,
        "spatial_merge_size": 2,
        "temporal_patch_size": 2,
    }
    changes = {"image_token_id": IMAGE_TOKEN_ID, "vision_config": tower}
    return ImageFamily(
        name=name,
        config=merged(small_config(name, **text_changes), changes),
        tokens=("<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>"),
        marker="<|vision_start|><|image_pad|><|vision_end|>",
        processor_class="qwen3_vl.processing_qwen3_vl.Qwen3VLProcessor",
        processor_config={},
        image_processor_class="qwen2_vl.image_processing_pil_qwen2_vl.Qwen2VLImageProcessorPil",
        preprocessor_config={
            **_HALVES,
            "merge_size": 2,
            "patch_size": 2,
            "size": {"longest_edge": 30 * 16, "shortest_edge": 4 * 16},
            "temporal_patch_size": 2,
        },
    )


def _mistral(name):
    """A token is 4 x 4 pixels, and a picture is up to 6 x 6 tokens."""
    changes = {
        "image_token_index": IMAGE_TOKEN_ID,
        "multimodal_projector_bias": False,
        "projector_hidden_act": "gelu",
        "spatial_merge_size": 2,
        "vision_config": _TOWER
        | {"head_dim": 16, "hidden_act": "silu", "image_size": 24, "rope_theta": 100.0},
        "vision_feature_layer": -1,
        "tie_word_embeddings": False,
    }
    return ImageFamily(
        name=name,
        config=merged(small_config(name), changes),
        tokens=("[IMG]", "[IMG_BREAK]", "[IMG_END]"),
        marker="[IMG]",
        processor_class="pixtral.processing_pixtral.PixtralProcessor",
        processor_config={
            "image_break_token": "[IMG_BREAK]",
            "image_end_token": "[IMG_END]",
            "image_token": "[IMG]",
            "patch_size": 2,
            "spatial_merge_size": 2,
        },
        image_processor_class="pixtral.image_processing_pil_pixtral.PixtralImageProcessorPil",
        preprocessor_config={
            "image_mean": [0.48145466, 0.4578275, 0.40821073],
            "image_std": [0.26862954, 0.26130258, 0.27577711],
            "patch_size": 2,
            "resample": 3,
            "size": {"longest_edge": 24},
        },
    )


# With six layers, the first of two pipeline stages has all that the tower feeds.
_QWEN3_VL = {"num_hidden_layers": 6, "rope_theta": 100.0}
_QWEN35 = {"rope_parameters": {"rope_theta": 100.0}}
IMAGE_FAMILIES = {
    family.name: family
    for family in (
        _IDEFICS3,
        _SMOLVLM,
        _qwen("qwen3-vl", [0, 1], **_QWEN3_VL),
        _qwen("qwen3-vl-moe", [0, 1], **_QWEN3_VL),
        _qwen("qwen3.5", [], **_QWEN35),
        _qwen("qwen3.5-moe", [], **_QWEN35),
        _mistral("mistral-small-3"),
        _mistral("ministral-3"),
    )
}


def picture(width, height, seed=0):
    """Patches of colour under noise, so that it has detail at any size."""
    random = np.random.default_rng([width, height, seed])
    coarse = Image.fromarray(random.integers(0, 192, (5, 5, 3), np.uint8))
    colours = np.asarray(coarse.resize((width, height), Image.Resampling.NEAREST))
    return Image.fromarray(colours + random.integers(0, 64, colours.shape, np.uint8))


def image_model(family):
    """transformers' model, with random weights. It never favours the image token."""
    model = model_with_config(family.config)
    model.lm_head.weight[IMAGE_TOKEN_ID] = 0
    return model


def write_image_family(folder, family, model=None):
    (model or image_model(family)).save_pretrained(folder)
    lay_out_as_published(folder, family.name, family.config)
    return write_processor(folder, family)


def write_processor(folder, family):
    """The tokenizer, the chat template and the processors' configs."""
    _tokenizer(family).save_pretrained(folder)
    return _write_processor_configs(folder, family)


def write_configs(folder, family):
    """Enough to make a tower and its processor, without weights or a tokenizer."""
    (folder / "config.json").write_text(json.dumps(family.config))
    return _write_processor_configs(folder, family)


def _write_processor_configs(folder, family):
    (folder / "preprocessor_config.json").write_text(json.dumps(family.preprocessor_config))
    if family.processor_config:
        (folder / "processor_config.json").write_text(json.dumps(family.processor_config))
    return folder


def load_processor(family, **options):
    """transformers' processor, on Pillow and without videos. `options` are for its images."""
    image_processor_class = _import(family.image_processor_class)
    if "pixtral" in family.processor_class:  # it imports a function that both backends have
        with_torchvision = image_processor_class.__module__.replace("_pil_", "_")
        sys.modules.setdefault(with_torchvision, sys.modules[image_processor_class.__module__])
    image_processor = image_processor_class(**merged(family.preprocessor_config, options))
    tokenizer = _tokenizer(family)
    with mock.patch.object(ProcessorMixin, "check_argument_for_proper_class"):
        return _import(family.processor_class)(
            image_processor=image_processor,
            tokenizer=tokenizer,
            chat_template=tokenizer.chat_template,
            **family.processor_config,
        )


class ImageOracle:
    """transformers' processor and model. It takes prompts as `ImageFamily.prompt` makes them."""

    def __init__(self, family, model, **options):
        self.model = model
        self.processor = load_processor(family, **options)

    @classmethod
    def load(cls, folder, family, **options):
        return cls(family, load_family_oracle(folder), **options)

    def inputs(self, prompt):
        images = prompt["multi_modal_data"]["image"]
        return self.processor(text=[prompt["prompt"]], images=[images], return_tensors="pt")

    def logprobs(self, prompt):
        return self.model(**self.inputs(prompt)).logits[0].float().log_softmax(-1)

    def assert_matches(self, prompt, result, tolerance=TOLERANCE):
        """`result` is greedy, and has the logprobs of its prompt and of its output."""
        inputs = dict(self.inputs(prompt))
        assert result.prompt_token_ids == inputs.pop("input_ids")[0].tolist()
        del inputs["attention_mask"]
        largest, is_greedy = difference(functools.partial(self._continue, inputs), result)
        assert largest < tolerance
        assert is_greedy

    def _continue(self, inputs, token_ids):
        """The tokens after the prompt are text."""
        types = {
            key: torch.nn.functional.pad(value, (0, token_ids.shape[1] - value.shape[1]))
            for key, value in inputs.items()
            if key.endswith("token_type_ids")
        }
        return self.model(input_ids=token_ids, **inputs | types)


def _tokenizer(family):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(list(family.tokens), special_tokens=True)
    return type(tokenizer)(
        tokenizer_object=tokenizer.backend_tokenizer,
        bos_token=tokenizer.bos_token,
        eos_token=tokenizer.eos_token,
        chat_template=_CHAT_TEMPLATE.replace("MARKER", family.marker),
        **family.tokenizer_config or {},
    )


def _import(path):
    module, _, name = path.rpartition(".")
    return getattr(importlib.import_module(f"transformers.models.{module}"), name)
