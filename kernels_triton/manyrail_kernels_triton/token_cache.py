"""A paged cache with one key for each token or span, as latent attention and the indexers keep."""

import numpy as np
from torch import Tensor

from manyrail import sdk
from manyrail_kernels_triton.cache_kernels import write_tokens
from manyrail_kernels_triton.launch import ceil_div
from manyrail_kernels_triton.layered_cache import LayeredCache
from manyrail_kernels_triton.quantization import kernel_dtype


class TokenCache(LayeredCache, sdk.PagedCache):
    """`cache[layer]` is `[block, key, size]`."""

    def __init__(self, context: sdk.OpContext, block_size: int, tokens_per_key: int = 1) -> None:
        super().__init__(context)
        self.layout = {"BLOCK_SIZE": block_size, "TOKENS_PER_KEY": tokens_per_key}
        """The constants by which a kernel finds a key."""

    def plan(
        self, host: sdk.AttentionBatch[np.ndarray], device: sdk.AttentionBatch[Tensor]
    ) -> None:
        self.batch = device

    def cached_keys(self, layer: int) -> Tensor:
        """A layer's cache, as a kernel gets it."""
        return self.cache[layer].view(kernel_dtype(self.spec.cache_dtype, self.launcher.table))

    def store(self, layer: int, key: Tensor, rope_key: Tensor | None = None) -> None:
        """Writes this step's keys, each followed by its `rope_key`, to the planned slots."""
        num_tokens, key_size = key.shape
        rope_size = self.cache[layer].shape[-1] - key_size
        config = self.launcher.table.whole_row_config(max(key_size, rope_size))
        self.launcher.launch(
            write_tokens,
            (ceil_div(num_tokens, config.block_m),),
            config,
            key,
            key.stride(0),
            rope_key,
            0 if rope_key is None else rope_key.stride(0),
            self.cached_keys(layer),
            self.batch.slots,
            self.batch.query_starts,
            self.batch.sequence_lengths,
            len(self.batch.sequence_lengths),
            num_tokens,
            KEY_SIZE=key_size,
            ROPE_SIZE=rope_size,
            **self.layout,
        )
