"""The contract for attention over cached keys and values."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from manyrail.sdk.cache import PagedCache
from manyrail.sdk.op import Feature, OpContext

if TYPE_CHECKING:
    import numpy as np
    import torch
    from torch import Tensor


@dataclass(frozen=True)
class AttentionSpec:
    """Describes one KV cache group: layers of one shape and window that share a block table.

    Layers and heads are those of this rank alone.
    """

    num_layers: int
    """The layers in the group."""
    num_heads: int
    """The query heads, a multiple of `num_kv_heads`."""
    num_kv_heads: int
    """Query head `h` reads KV head `h // (num_heads // num_kv_heads)`."""
    head_size: int
    """The features of a query, key or value head."""
    scale: float
    """Multiplies `query @ key` before the softmax."""
    block_size: int
    """The tokens in one KV cache block."""
    cache_dtype: torch.dtype
    """The KV cache's dtype, which may differ from the activations'.

    A float8_e4m3fn cache has no scale: core applies a checkpoint's own outside the kernel. With
    int8, each token's head has a float32 `scale = amax / 127`, and codes `round(x / scale)`, which
    are 0 if the scale is.
    """
    sliding_window: int | None = None
    """A query attends to at most this many keys, its own included. None is full attention."""
    soft_cap: float | None = None
    """Scaled scores become `soft_cap * tanh(score / soft_cap)`."""
    has_sinks: bool = False
    """Whether each head has a sink: see `Attention.load_sinks`. It needs the feature `sinks`."""
    sparse_span: int | None = None
    """If set, core calls `attend_sparse` in place of `attend`. It needs the feature `sparse`.

    Span `i` is the keys from position `i * sparse_span` up to the next span. Such a group has no
    window, soft cap or sinks.
    """
    is_shared: bool = False
    """Whether later layers attend to these layers' caches too. It needs the feature `shared_kv`."""

    @property
    def stored_size(self) -> int:
        """The cache elements per head: `head_size`, plus the four bytes of an int8 head's scale."""
        if self.cache_dtype.is_floating_point:
            return self.head_size
        return self.head_size + 4

    @property
    def block_shape(self) -> tuple[int, ...]:
        """`(num_layers, 2, block_size, num_kv_heads, stored_size)`: keys, and then values.

        An int8 head is its codes, and then the bytes of its scale, little-endian.
        """
        return (self.num_layers, 2, self.block_size, self.num_kv_heads, self.stored_size)


class KeyEnds(NamedTuple):
    """For each query, the position after the last key that it sees.

    That is after the query's own position, and within its sequence's length. It never decreases
    along a sequence's queries. Padding tokens have 0.
    """

    host: np.ndarray
    """`[tokens]`, in the index dtype."""
    device: Tensor
    """`[tokens]`, in the index dtype: the same, on the device."""


class Attention(PagedCache):
    """Causal attention over a paged KV cache, for batches that mix prefill and decode.

    For each layer of a step, core calls `write` and then `attend`. If `spec.is_shared`, it may call
    `attend` again for a layer at any later point of the step.
    """

    name = "attention"
    spec: AttentionSpec

    @abstractmethod
    def __init__(self, context: OpContext, spec: AttentionSpec) -> None:
        """Takes the group's description. The cache's memory waits for `allocate`."""
        self.spec = spec

    @staticmethod
    def required_features(spec: AttentionSpec) -> set[Feature]:
        features: set[Feature] = set()
        if spec.has_sinks:
            features.add("sinks")
        if spec.sparse_span is not None:
            features.add("sparse")
        if spec.is_shared:
            features.add("shared_kv")
        return features

    @abstractmethod
    def write(self, layer: int, key: Tensor, value: Tensor) -> None:
        """Writes keys and values to the planned slots.

        Values are rounded to nearest even. A floating-point cache saturates at its largest finite
        value, because one infinite key would corrupt a whole sequence. NaN stays NaN: in int8, as
        the head's scale.

        Args:
            key: `[tokens, num_kv_heads, head_size]`, in the activation dtype, already rotated.
            value: `[tokens, num_kv_heads, head_size]`, in the activation dtype.
        """

    @abstractmethod
    def attend(self, layer: int, query: Tensor) -> Tensor:
        """Attends over the cache, which already holds this step's keys and values.

        Each head computes `softmax(query @ keys.T * scale) @ values`, from the values as they were
        stored. A query at position `p` sees positions 0 to `p`, or with a window those from
        `p - sliding_window + 1`. The soft cap comes after the scale and before the mask.

        Args:
            query: `[tokens, num_heads, head_size]`, in the activation dtype.

        Returns:
            `[tokens, num_heads * head_size]`, in the activation dtype, with a row for each padding
            token too.
        """

    def load_sinks(self, layer: int, sinks: Tensor) -> None:
        """Takes a layer's sinks, before the first `allocate`. It needs the feature `sinks`.

        A sink is one more score in its head's softmax, whose value is zero. It is neither scaled
        nor capped.

        Args:
            sinks: `[num_heads]`, in float32.
        """
        raise NotImplementedError

    def attend_bidirectional(self, layer: int, query: Tensor, key_ends: KeyEnds) -> Tensor:
        """Like `attend`, but a query may also see later keys, as those of its own image.

        A sliding window still starts where it would. A query that sees no later key gets the same
        result as from `attend`. It needs the feature `bidirectional`, and is never captured.

        Args:
            query: `[tokens, num_heads, head_size]`, in the activation dtype.

        Returns:
            `[tokens, num_heads * head_size]`, in the activation dtype.
        """
        raise NotImplementedError

    def attend_sparse(self, layer: int, query: Tensor, spans: Tensor) -> Tensor:
        """Like `attend`, but each query sees only the keys in its spans, up to its own position.

        Args:
            query: `[tokens, num_heads, head_size]`, in the activation dtype.
            spans: `[tokens, num_kv_heads, top_k]`, in the index dtype, as `BlockIndexer.select`
                returns it: ascending, and then -1 for no span. The query heads of one KV head share
                a row.

        Returns:
            `[tokens, num_heads * head_size]`, in the activation dtype.
        """
        raise NotImplementedError
