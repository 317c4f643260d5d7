"""Attends for a transformers vision tower."""

from functools import cache

import numpy as np
from torch import Tensor, nn
from torch.nn import functional

from manyrail import sdk
from manyrail.layers.runtime.uploader import Uploader
from manyrail.models.transformers.runtime.attention import check_arguments


class TowerAttention:
    """Computes transformers' eager attention: on our kernel if every token sees all the others.

    A mask that hides anything, or keys that are not the queries' own, leave it to torch.
    """

    def __init__(self, build_op: sdk.OpBuilder, upload: Uploader) -> None:
        self._kernel = cache(lambda spec: build_op(sdk.EncoderAttention, spec))
        self._upload = upload

    def __call__(
        self,
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None = None,
        *,
        scaling: float | None = None,
        dropout: float = 0.0,
        is_causal: bool | None = None,  # eager attention heeds the mask alone
        **others: object,
    ) -> Tensor:
        """Takes `[batch, heads, tokens, size]`, and returns `[batch, tokens, heads, size]`."""
        check_arguments("its vision tower's attention", dropout, others)
        batch_size, num_heads, length, head_size = query.shape
        scale = head_size**-0.5 if scaling is None else float(scaling)
        is_masked = attention_mask is not None and bool(attention_mask.any())  # it is additive
        if is_masked or not query.shape[2:] == key.shape[2:] == value.shape[2:]:
            return functional.scaled_dot_product_attention(
                query, key, value, attention_mask, scale=scale, enable_gqa=True
            ).transpose(1, 2)

        kernel = self._kernel(sdk.EncoderAttentionSpec(num_heads, key.shape[1], head_size, scale))
        sequences = self._upload.sequences(np.arange(batch_size + 1) * length)
        queries, keys, values = (
            each.transpose(1, 2).flatten(0, 1).to(self._upload.dtype).contiguous()
            for each in (query, key, value)
        )
        output: Tensor = kernel(queries, keys, values, sequences)
        return output.view(batch_size, length, num_heads, head_size).to(query.dtype)
