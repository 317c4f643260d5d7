"""Loads a model's `AutoProcessor`, and has it turn an image into text and tensors."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from PIL import Image
from torch import Tensor
from transformers.models.auto import processing_auto

from manyrail import sdk
from manyrail.checkpoints.source import ModelSource
from manyrail.config.parsing import unknown_name_error
from manyrail.layers.patches import NUM_CHANNELS
from manyrail.models.transformers.description import ImageInputs
from manyrail.models.transformers.processor_process import ProcessorSpec
from manyrail.models.transformers.runtime.errors import refuse_on_error
from manyrail.sdk.errors import RequestError, SettingsError
from manyrail.sdk.images import ImageTile, TileTensor
from manyrail.sdk.vision import ProcessedImage
from manyrail.utils.numbers import ceil_div

_DEFAULT_PATCH_SIZE = 14
_LARGE_IMAGE_SIZE = (2048, 2048)
_PROBLEM = "the model's processor fails"


class Prompt(NamedTuple):
    """What the processor makes of one prompt."""

    tensors: dict[str, Tensor]
    """The arguments of the model's forward pass."""
    replacements: list[str]
    """The text that each placeholder became."""


class Processor:
    """Called on an image, it gives the tile for a prompt that has nothing else."""

    def __init__(self, spec: ProcessorSpec) -> None:
        source = ModelSource(Path(spec.folder), spec.repo_id, access=spec.access)
        self.inputs = spec.inputs
        self._options = spec.options
        self._processor = load_processor(source, spec.trust_remote_code)

    def __call__(self, image: Image.Image) -> ProcessedImage:
        try:
            return self.process(image)
        except sdk.Unsupported as reason:
            raise RequestError(str(reason)) from None

    def process(self, image: Image.Image) -> ProcessedImage:
        """Raises `Unsupported`."""
        prompt = self.run(self.inputs.placeholder, [image])
        token_ids = prompt.tensors["input_ids"][0]
        (places,) = torch.where(token_ids == self.inputs.image_token_id)
        if not len(places):
            raise sdk.Unsupported("the model's processor makes no image tokens")
        num_tokens = int(places[-1] - places[0]) + 1
        num_values = max(each.numel() for each in prompt.tensors.values())
        tile = ImageTile(
            height=image.height,
            width=image.width,
            pixels=b"",
            tensors={name: _pack(tensor) for name, tensor in prompt.tensors.items()},
            num_patches=ceil_div(num_values, NUM_CHANNELS * self.inputs.patch_size**2),
            num_tokens=num_tokens,
            num_columns=num_tokens,
        )
        return ProcessedImage(prompt.replacements[0], [tile])

    def run(self, text: str, images: Sequence[Image.Image]) -> Prompt:
        return self._run(text, images, self._options)

    def tokenize(self, text: str) -> list[int]:
        return list(self._processor.tokenizer.encode(text, add_special_tokens=False))

    def check_options(self, image: Image.Image) -> None:
        """transformers would ignore an unknown name, and refuse a value only for a request."""
        if not self._options:
            return
        with refuse_on_error("the model's processor does not list its options"):
            declared = (
                self._processor.image_processor.valid_kwargs,
                self._processor.valid_processor_kwargs.__annotations__["images_kwargs"],
            )
            names = sorted({name for each in declared for name in each.__annotations__})
        for name in self._options:
            if name not in names:
                raise unknown_name_error("key of mm_processor_kwargs", name, names)
        try:
            self.process(image)
        except sdk.Unsupported as reason:
            self._run(self.inputs.placeholder, [image], {})  # it may fail without them too
            raise SettingsError(f"mm_processor_kwargs: {reason}") from None

    def num_patches_of_a_large_image(self) -> int:
        (tile,) = self.process(Image.new("RGB", _LARGE_IMAGE_SIZE, "gray")).tiles
        return tile.num_patches

    def _run(self, text: str, images: Sequence[Image.Image], options: Mapping[str, Any]) -> Prompt:
        with refuse_on_error(_PROBLEM):
            output = self._processor(
                text=[text],
                images=[list(images)],
                add_special_tokens=False,
                return_tensors="pt",
                return_text_replacement_offsets=True,
                **options,
            )
            (offsets,) = output.pop("text_replacement_offsets", [[]])
            if len(offsets) != len(images):
                raise sdk.Unsupported("the model's processor does not replace each placeholder")
            output.pop("attention_mask", None)  # one prompt has no padding
            tensors = {name: torch.as_tensor(value) for name, value in output.items()}
            return Prompt(tensors, [each["replacement"] for each in offsets])


def describe_image_inputs(
    source: ModelSource, trust_remote_code: bool, config: Any
) -> ImageInputs | str:
    """Returns why not, if the model can take no images."""
    vision_config = getattr(config, "vision_config", None)
    if vision_config is None:
        return "it has no vision tower"
    try:
        processor = load_processor(source, trust_remote_code)
    except sdk.Unsupported as reason:
        return str(reason)
    placeholder = getattr(processor, "image_token", None)
    image_token_id = getattr(config, "image_token_id", None)
    if placeholder is None or not isinstance(image_token_id, int):
        return "it has no token that stands for an image"
    patch_size = getattr(vision_config, "patch_size", None)
    if not isinstance(patch_size, int):
        patch_size = _DEFAULT_PATCH_SIZE
    return ImageInputs(str(placeholder), image_token_id, patch_size)


def load_processor(source: ModelSource, trust_remote_code: bool) -> Any:
    # Only remote code itself knows which files it needs, so it may download them.
    repo_id = source.repo_id if trust_remote_code else None
    with refuse_on_error("transformers cannot load its processor"):
        try:
            processor = transformers.AutoProcessor.from_pretrained(
                repo_id or str(source.folder),
                revision=source.folder.name if repo_id else None,
                trust_remote_code=trust_remote_code,
                **source.access.keywords,
            )
        except (ImportError, ValueError) as error:
            if "torchvision" not in str(error).lower() or transformers.is_torchvision_available():
                raise
            model_type = str((source.read_json("config.json") or {}).get("model_type"))
            names = processing_auto.PROCESSOR_MAPPING_NAMES  # type: ignore[attr-defined]
            name = names.get(model_type, "its processor")
            raise sdk.Unsupported(f"{name} needs torchvision, which is not installed") from None
    if not hasattr(processor, "image_processor"):
        raise sdk.Unsupported("the checkpoint has no image processor")
    return processor


def unpack(tensor: TileTensor) -> np.ndarray:
    return np.frombuffer(tensor.data, tensor.dtype).reshape(tensor.shape).copy()


def _pack(tensor: Tensor) -> TileTensor:
    array = (tensor.float() if tensor.is_floating_point() else tensor).numpy()
    return TileTensor(array.dtype.name, array.shape, array.tobytes())
