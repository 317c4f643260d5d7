"""The image parts of chat messages, and the markers that stand for them in a message's text.

Everything between the client and the template works on text. So a message with images becomes
text with markers in it, and is split into parts again only as the template runs.
"""

import itertools
import os
import re
import secrets
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from manyrail.sdk.errors import RequestError

# OpenAI's two APIs, vLLM's addition, and transformers' form.
_SOURCE_KEYS_BY_PART_TYPE = {
    "image_url": ("image_url",),
    "input_image": ("image_url",),
    "image_pil": ("image_pil",),
    "image": ("image", "url", "path", "base64"),
}
_URL_SCHEME = re.compile(r"\s*[a-zA-Z][a-zA-Z0-9+.-]{0,15}:")

# Markers are digits, which the control token filter leaves alone. No client ever sees one.
_SECRET = f"{secrets.randbits(96):030}"
_TEXT_BOUNDARY = f"{_SECRET}0"
_IMAGE_MARKER = re.compile(rf"{_SECRET}1\d{{18}}")
_ANY_MARKER = re.compile(f"({_TEXT_BOUNDARY}|{_IMAGE_MARKER.pattern})")


class ImagePart(NamedTuple):
    """An image that a conversation names."""

    where: str
    """Its place, for errors."""
    source: object
    """A URL, a `Path`, or else the image itself, not yet validated."""


def is_image_part(part: object) -> bool:
    kind = part.get("type") if isinstance(part, Mapping) else None
    return isinstance(kind, str) and kind in _SOURCE_KEYS_BY_PART_TYPE


def find_image_parts(messages: object) -> list[ImagePart]:
    """Returns a client's images, in order. Faults elsewhere in its messages are not reported."""
    return [ImagePart(where, _read_source(part, where)) for where, part in _image_parts(messages)]


def names_images(messages: object) -> bool:
    """Whether a client's messages have any image part, valid or not."""
    return any(_image_parts(messages))


def join_parts(texts: Sequence[str | None], message_index: int) -> str:
    """Joins the texts of a message's parts so that they can be split again. None is an image."""
    return _TEXT_BOUNDARY.join(
        f"{_SECRET}1{message_index:09}{part_index:09}" if text is None else text
        for part_index, text in enumerate(texts)
    )


def split_parts(content: str) -> list[dict[str, str]]:
    """Returns the content as the list of parts that a multimodal template takes."""
    parts = []
    for piece in _ANY_MARKER.split(content):
        if _IMAGE_MARKER.fullmatch(piece):
            parts.append({"type": "image"})
        elif piece not in ("", _TEXT_BOUNDARY):
            parts.append({"type": "text", "text": piece})
    return parts or [{"type": "text", "text": ""}]


def has_images(content: str) -> bool:
    return _IMAGE_MARKER.search(content) is not None


def without_markers(content: str) -> str:
    return _ANY_MARKER.sub("", content)


def image_markers(conversation: Sequence[Mapping[str, Any]]) -> list[str]:
    """Returns what stands for each image in normalized messages, in order."""
    markers = (_IMAGE_MARKER.findall(message["content"]) for message in conversation)
    return list(itertools.chain.from_iterable(markers))


def _image_parts(messages: object) -> Iterator[tuple[str, Mapping[str, Any]]]:
    for message_index, message in enumerate(_as_list(messages)):
        content = message.get("content") if isinstance(message, Mapping) else None
        for part_index, part in enumerate(_as_list(content)):
            if is_image_part(part):
                yield f"messages[{message_index}].content[{part_index}]", part


def _as_list(value: object) -> Sequence[Any]:
    return value if isinstance(value, list | tuple) else ()


def _read_source(part: Mapping[str, Any], where: str) -> object:
    keys = _SOURCE_KEYS_BY_PART_TYPE[part["type"]]
    key = next((key for key in keys if part.get(key) is not None), None)
    if key is None:
        raise RequestError(f"{where} needs {' or '.join(keys)}", "messages")
    source = part[key]
    if key == "image_url" and isinstance(source, Mapping):
        source = source.get("url")  # beside `detail`, which has no effect
    if key in ("image_url", "url", "base64") and not isinstance(source, str):
        raise RequestError(f"{where}.{key} must have text, such as a URL", "messages")

    if isinstance(source, os.PathLike):
        return Path(source)
    if not isinstance(source, str) or _URL_SCHEME.match(source):
        return source
    if key == "base64":
        return f"data:;base64,{source}"
    return Path(source) if key in ("image", "path") else source
