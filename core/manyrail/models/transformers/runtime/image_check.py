"""Checks that a model treats an image as the engine will: as embeddings for its image tokens.

The real image has up to thousands of tokens, which on the host would take a large model minutes.
So all of them are compared where they enter the language model, and the first few at the logits.
"""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from manyrail import sdk
from manyrail.models.transformers.description import Description, path_pattern
from manyrail.models.transformers.runtime.attention import route_attention
from manyrail.models.transformers.runtime.check import in_float32, logprobs_match, run_one_step
from manyrail.models.transformers.runtime.errors import refuse_on_error
from manyrail.models.transformers.runtime.interception import Arguments, intercepting, run_up_to
from manyrail.models.transformers.runtime.processor import Processor
from manyrail.sdk.images import ImageTile

# Some processors make fewer crops of a square image, and others of a wide one.
_IMAGE_SIZES = ((64, 64), (192, 48))
_PROMPT = "See {} and say what it is."
_NUM_CHECKED_TOKENS = 8  # from the first image token on
_REASONS = {
    "position_ids": "it numbers image tokens in its own way, as with M-RoPE",
    "attention_mask": "its image tokens have their own attention mask",
    "inputs_embeds": "an image changes the embeddings of other tokens than its own",
}


class Sample(NamedTuple):
    """An image, and what transformers' own forward pass did with it."""

    tile: ImageTile
    image_token_id: int
    features: Tensor
    called_modules: frozenset[str]
    """The `path_pattern` of each module that ran for it, and does not on text."""


def check_images(model: Any, description: Description, processor: Processor) -> Sample:
    """Raises `Unsupported`. `model` must be untouched, and is left so."""
    images = [_gradients(*size) for size in _IMAGE_SIZES]
    processor.check_options(images[0])
    processed = [processor.process(image) for image in images]
    _check_replacements(processor, images, [each.text for each in processed])
    tiles = [each.tiles[0] for each in processed]
    image, tile = min(zip(images, tiles, strict=True), key=lambda pair: pair[1].num_patches)

    inputs = processor.run(_PROMPT.format(processor.inputs.placeholder), [image]).tensors
    comparison = _Comparison(model, description, inputs, processor.inputs.image_token_id)
    with _leaving_no_trace(model), in_float32(model):
        with refuse_on_error("transformers' own forward pass fails on an image"):
            comparison.run_own_forward()
        with refuse_on_error("it cannot run image tokens one to a row"):
            comparison.check_step()
    return Sample(
        tile, processor.inputs.image_token_id, comparison.features, comparison.tower_modules
    )


def _gradients(width: int, height: int) -> Image.Image:
    random = np.random.default_rng(0)
    coarse = Image.fromarray(random.integers(0, 256, (4, 4, 3), np.uint8))
    return coarse.resize((width, height), Image.Resampling.BILINEAR)


def _check_replacements(processor: Processor, images: list[Image.Image], texts: list[str]) -> None:
    """The frontend writes out each placeholder by itself, and leaves the rest of the prompt."""
    template = _PROMPT * len(images)
    text = template.format(*[processor.inputs.placeholder] * len(images))
    token_ids = processor.run(text, images).tensors["input_ids"][0].tolist()
    if token_ids != processor.tokenize(template.format(*texts)):
        raise sdk.Unsupported(
            "its processor does more to a prompt than write out each placeholder by itself"
        )


class _Comparison:
    """One prompt with an image, through transformers' own forward pass and then through a step."""

    features: Tensor
    tower_modules: frozenset[str]

    def __init__(
        self, model: Any, description: Description, inputs: dict[str, Tensor], image_token_id: int
    ) -> None:
        self._model = model
        self._description = description
        self._language_model = model.get_submodule(description.language_model)
        self._inputs = inputs
        self._token_ids = inputs["input_ids"][0]
        self._is_image = self._token_ids == image_token_id
        first_image_token = int(self._is_image.nonzero()[0])
        self._num_checked = min(first_image_token + _NUM_CHECKED_TOKENS, len(self._token_ids))

    def run_own_forward(self) -> None:
        as_text = run_up_to(self._language_model, self._model, {"input_ids": self._token_ids[None]})

        def compare_and_shorten(arguments: Arguments) -> Arguments:
            self._compare(arguments, as_text)
            self.features = arguments["inputs_embeds"][0, self._is_image]
            return {name: self._shorten(value) for name, value in arguments.items()}

        with (
            _recording_calls(self._model) as called_modules,
            intercepting(self._language_model, compare_and_shorten),
        ):
            logits = self._model(**self._inputs, use_cache=False).logits
        self._logprobs = logits[0].float().log_softmax(-1)
        self.tower_modules = frozenset(called_modules - self._description.called_modules)
        if not self.tower_modules:
            raise sdk.Unsupported("it runs no vision tower on an image")
        if not self.features.isfinite().all():
            raise sdk.Unsupported("transformers' own forward pass gives NaN for an image")

    def check_step(self) -> None:
        is_image = self._is_image[: self._num_checked]

        def merge(embeddings: Tensor) -> Tensor:
            return embeddings.masked_scatter(is_image[:, None], self.features)

        token_ids = self._token_ids[: self._num_checked]
        # As the frontend does for an image token that is past the vocabulary.
        token_ids = token_ids.where(token_ids < self._description.vocab_size, 0)
        logprobs = run_one_step(self._model, self._description, token_ids, merge)
        if not logprobs_match(logprobs, self._logprobs):
            raise sdk.Unsupported("its logprobs for an image differ from transformers' own")

    def _compare(self, with_image: Arguments, as_text: Arguments) -> None:
        """The language model must get what it gets for text, but for the image tokens' rows."""
        if with_image.get("inputs_embeds") is None:
            raise sdk.Unsupported("it does not put an image into its input embeddings")
        parameters = inspect.signature(self._language_model.forward).parameters
        passing_through = self._inputs.keys() - parameters.keys()
        names = (with_image.keys() | as_text.keys()) - passing_through
        for name in sorted(names, key=lambda name: (name in _REASONS, name)):
            values = [each.get(name) for each in (with_image, as_text)]
            if name == "inputs_embeds":
                values = [None if each is None else each[:, ~self._is_image] for each in values]
            if not _are_equal(*values):
                extra = f"its language model takes {name} with an image"
                raise sdk.Unsupported(_REASONS.get(name, extra))

    def _shorten(self, value: Any) -> Any:
        """Cuts an argument of the language model to the tokens that are checked."""
        if isinstance(value, dict):
            return {name: self._shorten(each) for name, each in value.items()}
        if not isinstance(value, Tensor):
            return value
        length = len(self._token_ids)
        if value.shape[:2] == (1, length):  # and a later size may equal the length by chance
            return value[:, : self._num_checked]
        cuts = [slice(self._num_checked if size == length else None) for size in value.shape]
        return value[tuple(cuts)]


def _are_equal(first: Any, second: Any) -> bool:
    if type(first) is not type(second):
        return False
    if isinstance(first, Tensor):
        return torch.equal(first, second)
    if isinstance(first, dict):
        return first.keys() == second.keys() and _are_equal([*first.values()], [*second.values()])
    if isinstance(first, list | tuple):
        return len(first) == len(second) and all(map(_are_equal, first, second))
    return bool(first == second)


@contextmanager
def _recording_calls(model: nn.Module) -> Iterator[set[str]]:
    patterns = {module: path_pattern(path) for path, module in model.named_modules()}
    called: set[str] = set()
    with ExitStack() as hooks:
        for module in patterns:
            hook = module.register_forward_pre_hook(lambda each, _: called.add(patterns[each]))
            hooks.enter_context(hook)
        yield called


@contextmanager
def _leaving_no_trace(model: nn.Module) -> Iterator[None]:
    """A model may keep tensors from an image for its next call, such as M-RoPE's offsets."""
    saved = {module: dict(vars(module)) for module in model.modules()}
    try:
        yield
    finally:
        route_attention(model, "eager", None)
        for module, before in saved.items():
            for name, value in vars(module).items():
                if isinstance(value, Tensor):
                    vars(module)[name] = before.get(name)
