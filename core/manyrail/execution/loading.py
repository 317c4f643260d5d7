"""Builds a model from a checkpoint, out of a platform's kernels."""

import ctypes
import logging
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from tqdm import tqdm

from manyrail import sdk
from manyrail.execution.kernels import KernelBuilder
from manyrail.models.decoder import Decoder
from manyrail.models.parts import Parts
from manyrail.sdk.op import BuiltKernel

logger = logging.getLogger(__name__)

_BAR_DELAY_SECONDS = 0.5  # a small model would only make it flash


@dataclass(frozen=True)
class LoadedModel:
    """All that runs on the device. The caches are built, but not yet allocated."""

    vocab_size: int
    decoder: Decoder
    caches: list[sdk.Attention]
    sampler: sdk.Sampler
    logprobs: sdk.Logprobs
    capture: sdk.Capture | None
    kernels: list[BuiltKernel]


@torch.inference_mode()
def load_model(
    parts: Parts,
    build: KernelBuilder,
    block_size: int,
    cache_dtype: torch.dtype,
    max_length: int,
    capture: sdk.Capture | None,
) -> LoadedModel:
    model = parts.model
    caches = {
        window: build(sdk.Attention, _attention_spec(parts, window, block_size, cache_dtype))
        for window in model.cache_groups
    }
    decoder = _build_decoder(parts, caches, max_length)
    if parts.shard.size > 1:  # a recording would leave out the sums over ranks
        capture = None
    # Only the decoder is captured, so this is asked before the sampler is built.
    if capture is not None and (eager := sorted(k for k in build.built if not k.capturable)):
        logger.info(
            "Steps run eagerly, as these cannot be captured: %s", ", ".join(map(str, eager))
        )
        capture = None
    sampler, logprobs = build(sdk.Sampler), build(sdk.Logprobs)
    return LoadedModel(
        model.vocab_size,
        decoder,
        [*caches.values()],
        sampler,
        logprobs,
        capture,
        sorted(build.built),
    )


def return_freed_memory() -> None:
    """To the system. glibc would keep it for the process."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _build_decoder(
    parts: Parts, caches: Mapping[int | None, sdk.Attention], max_length: int
) -> Decoder:
    with tqdm(
        desc="Loading",
        total=len(parts.model.windows),
        unit="layer",
        leave=False,
        delay=_BAR_DELAY_SECONDS,
        disable=None,  # unless stderr is a terminal
    ) as bar:

        def on_layer_built() -> None:
            return_freed_memory()  # or the layers' temporaries add up to a third of the model
            bar.update()

        return Decoder(parts, caches, max_length, on_layer_built)


def _attention_spec(
    parts: Parts, window: int | None, block_size: int, cache_dtype: torch.dtype
) -> sdk.AttentionSpec:
    model = parts.model
    return sdk.AttentionSpec(
        num_layers=model.windows.count(window),
        num_heads=parts.shard.share_of(model.num_heads),
        num_kv_heads=parts.shard.share_of(model.num_kv_heads),
        head_size=model.head_size,
        scale=model.attention_scale,
        block_size=block_size,
        cache_dtype=cache_dtype,
        sliding_window=window,
        soft_cap=model.attention_cap,
    )
