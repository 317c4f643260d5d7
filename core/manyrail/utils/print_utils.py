"""What scripts import from `vllm.utils.print_utils`."""

import reprlib


def print_embeddings(embeds: list[float], prefix: str = "Embeddings") -> None:
    """Prints a vector's first few features, and how many it has."""
    print(f"{prefix}: {reprlib.repr(embeds)}, {len(embeds)} features")
