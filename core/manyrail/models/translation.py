"""Maps a checkpoint's config and tensors onto the modules of a family."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from manyrail import sdk
from manyrail.sdk.architecture import Translator
from manyrail.sdk.errors import CheckpointError
from manyrail.sdk.model import Network

if TYPE_CHECKING:
    from torch import Tensor

TEXT_MODEL_NAMES = ((r"\blanguage_model\.", ""),)
"""`Model.renames` for a family whose text model transformers saves under its wrapper's names."""

_LANGUAGE_MODEL = re.compile(r"(^|(?<=^model\.))(language|text)_model\.")
_TEXT_ONLY_NAME = re.compile(r"(model\.)?(lm_head|embed_tokens|layers|norm|mtp|score)\.")


def without_towers(values: Mapping[str, Any]) -> sdk.Translation:
    """The language model of a multimodal checkpoint."""
    text_config = values.get("text_config")
    if not isinstance(text_config, dict):
        raise CheckpointError(f"text_config must be an object, not {text_config!r}")
    if values.get("tie_word_embeddings") is not None:
        text_config = text_config | {"tie_word_embeddings": values["tie_word_embeddings"]}

    def rename(name: str) -> str | None:
        if _LANGUAGE_MODEL.search(name):
            return _LANGUAGE_MODEL.sub("", name)
        return name if _TEXT_ONLY_NAME.match(name) else None

    return sdk.Translation(text_config, rename)


def by_plugin(name: str, translator: Translator, values: dict[str, Any]) -> sdk.Translation:
    """A plugin's restatement of the architecture `name` as another family."""
    try:
        translation = translator(values)
        return sdk.Translation(dict(translation.config), translation.rename, translation.convert)
    except sdk.Unsupported as reason:
        raise CheckpointError(f"the plugin for {name} refuses this model: {reason}") from None
    except Exception as error:
        raise CheckpointError(f"the plugin for {name} failed: {error!r}") from error


def onto_modules(first: sdk.Translation, family: type[Network]) -> sdk.Translation:
    """Follows a translation with the family's own `renames` and `convert`."""
    earlier_names: dict[str, str] = {}  # which `first.convert` expects

    def rename(stored: str) -> str | None:
        name = first.rename(stored) if first.rename else stored
        if name is None:
            return None
        path = rename_module(family.renames, name)
        earlier_names[path] = name
        return path

    def convert(path: str, tensor: Tensor) -> Tensor:
        if first.convert:
            tensor = first.convert(earlier_names[path], tensor)
        return family.convert(path, tensor) if family.convert else tensor

    converts = first.convert or family.convert
    return sdk.Translation(first.config, rename, convert if converts else None)


def rename_module(renames: Sequence[tuple[str, str]], name: str) -> str:
    for pattern, replacement in renames:
        name = re.sub(pattern, replacement, name)
    return name
