"""What the names of GGUF files say: their parts, and their type of quantization."""

import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from manyrail.sdk.errors import CheckpointError

_PART = re.compile(r"-\d{5}-of-(?!00000)(\d{5})\.gguf$")


def is_gguf(path: Path) -> bool:
    """By its content too, since some programs store models under their hashes."""
    with suppress(OSError), path.open("rb") as file:
        if file.read(4) == b"GGUF":
            return True
    return path.suffix.lower() == ".gguf"


def all_parts(name: str) -> list[str]:
    """The names of a split file's parts, in order, given any of them."""
    if (part := _PART.search(name)) is None:
        return [name]
    stem, count = name[: part.start()], int(part[1])
    return [f"{stem}-{index + 1:05}-of-{count:05}.gguf" for index in range(count)]


def choose_file(repo_id: str, names: Iterable[str], quantization: str) -> str:
    """The model whose name ends in a type such as `Q4_K_M`."""
    models = {
        _PART.sub(".gguf", name): name
        for name in sorted(names)  # a whole file sorts after its parts, and so replaces them
        if name.endswith(".gguf") and "mmproj" not in name.lower()  # which is a vision encoder
    }
    ending = re.compile(rf"(?i)(^|[-._/]){re.escape(quantization)}\.gguf$")
    found = [name for whole, name in models.items() if ending.search(whole)]
    if len(found) != 1:
        choices = ", ".join(all_parts(name)[0] for name in found or models.values())
        raise CheckpointError(
            f"{repo_id} has {len(found) or 'no'} GGUF files of type {quantization}"
            + f"; name one of these as {repo_id}/FILE: {choices}" * bool(choices)
        )
    return found[0]
