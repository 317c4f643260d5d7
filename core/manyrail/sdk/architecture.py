"""How a plugin adds an architecture: by mapping its checkpoints onto a built-in model family."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Translation:
    """Maps one checkpoint's config and tensors to those of a built-in family, such as Llama."""

    config: Mapping[str, Any]
    """The equivalent `config.json` of that family, as transformers writes it, with `model_type`."""
    rename: Callable[[str], str | None] | None = None
    """Maps a stored tensor's name to that family's name for it, or to None to skip the tensor."""
    convert: Callable[[str, Tensor], Tensor] | None = None
    """Converts each tensor as it is read, given its new name. It must not modify it in place.

    The tensor is on the host, of any shape and any dtype.
    """


Translator = Callable[[dict[str, Any]], Translation]
"""Makes a `Translation` from the content of `config.json`, or raises `Unsupported`.

It must not import torch.
"""
