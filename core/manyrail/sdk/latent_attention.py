"""The contract for multi-head latent attention (MLA), whose cache holds no keys or values."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING

from manyrail.sdk.cache import PagedCache
from manyrail.sdk.op import Feature, OpContext

if TYPE_CHECKING:
    import torch
    from torch import Tensor


@dataclass(frozen=True)
class LatentAttentionSpec:
    """Describes one group of latent attention layers. Layers and heads are this rank's alone."""

    num_layers: int
    """The layers in the group."""
    num_heads: int
    """The query heads."""
    latent_size: int
    """The features of a token's latent vector."""
    rope_size: int
    """The features of its rotary key."""
    scale: float
    """Multiplies the scores before the softmax."""
    block_size: int
    """The tokens in one block of the cache."""
    cache_dtype: torch.dtype
    """Any but int8. Values are rounded, and saturate, as in `Attention.write`."""
    is_sparse: bool = False
    """If set, core calls `attend_sparse` in place of `attend`. It needs the feature `sparse`."""

    @property
    def sliding_window(self) -> None:
        """Always None."""
        return None

    @property
    def block_shape(self) -> tuple[int, ...]:
        """`(num_layers, block_size, latent_size + rope_size)`: the latent vector comes first."""
        return (self.num_layers, self.block_size, self.latent_size + self.rope_size)


class LatentAttention(PagedCache):
    """Causal MLA in its absorbed form, for prefill and decode alike.

    All heads read one latent vector for each token, as both key and value. A head's score is
    `(query @ latent + rope_query @ rope_key) * scale`.
    """

    name = "latent_attention"
    spec: LatentAttentionSpec

    @abstractmethod
    def __init__(self, context: OpContext, spec: LatentAttentionSpec) -> None:
        """Takes the group's description."""
        self.spec = spec

    @staticmethod
    def required_features(spec: LatentAttentionSpec) -> set[Feature]:
        return {"sparse"} if spec.is_sparse else set()

    @abstractmethod
    def write(self, layer: int, latent: Tensor, rope_key: Tensor) -> None:
        """Writes each token to its planned slot.

        Args:
            latent: `[tokens, latent_size]`, in the activation dtype.
            rope_key: `[tokens, rope_size]`, in the activation dtype, already rotated.
        """

    @abstractmethod
    def attend(self, layer: int, query: Tensor, rope_query: Tensor) -> Tensor:
        """Attends over the cache, which already holds this step's tokens.

        Args:
            query: `[tokens, num_heads, latent_size]`, in the activation dtype.
            rope_query: `[tokens, num_heads, rope_size]`, in the activation dtype.

        Returns:
            `[tokens, num_heads, latent_size]`, in the activation dtype:
            `softmax(scores) @ latents`.
        """

    def attend_sparse(
        self, layer: int, query: Tensor, rope_query: Tensor, positions: Tensor
    ) -> Tensor:
        """Like `attend`, but each query sees only the tokens of its sequence that it lists.

        Args:
            query: `[tokens, num_heads, latent_size]`, in the activation dtype.
            rope_query: `[tokens, num_heads, rope_size]`, in the activation dtype.
            positions: `[tokens, top_k]`, in the index dtype, as `TokenIndexer.select` returns it.

        Returns:
            `[tokens, num_heads, latent_size]`, in the activation dtype.
        """
        raise NotImplementedError
