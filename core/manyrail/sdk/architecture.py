"""How a plugin adds an architecture: by restating its checkpoints as those of a built-in family."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Translation:
    """One checkpoint, in the terms that transformers uses for a family that Manyrail runs."""

    config: Mapping[str, Any]
    """As that family's `config.json`, with its `model_type`."""
    rename: Callable[[str], str | None] | None = None
    """From a stored tensor's name to that family's; to None for a tensor to leave out."""
    convert: Callable[[str, Tensor], Tensor] | None = None
    """Takes each tensor as it is read, with its new name. It must not change it in place."""


Translator = Callable[[dict[str, Any]], Translation]
"""Takes the content of `config.json`. It imports no torch, and raises `Unsupported` to refuse."""
