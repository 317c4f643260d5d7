"""The contract for a platform whose compiler takes a whole graph, and not one op at a time."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, ClassVar, Literal

from manyrail.sdk.cache import PagedCache
from manyrail.sdk.model import Network
from manyrail.sdk.ops import LinearWeights
from manyrail.sdk.quantized import Layout, QuantizedWeights

if TYPE_CHECKING:
    from pathlib import Path

    import torch
    from torch import Tensor

    from manyrail.sdk.layers import RopeConfig


class Checkpoint(ABC):
    """The model that an engine was asked to serve, as `Platform.load_model` is given it.

    A parameter's name is that of transformers without `model.`, as in `layers.0.mlp.up_proj.bias`.
    Its tensor is on the host, may map the file, and must not be written to. Under `serve --check`
    no file is read: values mean nothing, and matrices are on torch's meta device.
    """

    family: str
    """The `model_type` that it runs as."""
    folder: Path
    """Its files, for a vendor's own converter."""
    dtype: torch.dtype
    """The activations' dtype."""
    cache_dtype: torch.dtype
    """The KV cache's dtype."""
    block_size: int
    """The tokens in one KV cache block."""
    max_model_len: int
    """Every position is below this."""

    @property
    @abstractmethod
    def network(self) -> Network:
        """The family's modules, unloaded. Each layer has its hyperparameters in `config`."""

    @abstractmethod
    def has(self, name: str) -> bool:
        """Whether it has a parameter. Tied embeddings may be stored under either name."""

    @abstractmethod
    def load(self, name: str, *shape: int) -> Tensor:
        """Loads a parameter that is never quantized, such as a norm's. It must have this shape.

        Returns:
            `[*shape]`, in a weight dtype.
        """

    @abstractmethod
    def load_linear(
        self,
        path: str,
        output_size: int,
        input_size: int,
        bias: bool = False,
        layouts: Collection[Layout] = (),
    ) -> LinearWeights | QuantizedWeights:
        """Loads a linear layer or an embedding table, given its module's path.

        Raises `Unsupported` if it is quantized, other than in one of `layouts`.
        """

    @abstractmethod
    def check_all_loaded(self) -> None:
        """Raises if a parameter was left out, as when `config.json` is another model's."""

    @abstractmethod
    def rope_table(self, rope: RopeConfig) -> Tensor:
        """The table of `Rope`, for heads whose features are in `rope.feature_order`.

        Returns:
            `[max_model_len, head_size]`, in float32: each position's cosines, then its sines.
        """


class WholeModel(ABC):
    """A causal language model that a platform runs by itself, from token ids to logits.

    It owns its weights and the KV cache's memory. Core keeps scheduling, prefix caching, input
    preparation and sampling, for which it uses the platform's kernels for the sampling ops.

    Core calls `compile`, measures the free memory, and allocates each of `caches`. In each step it
    plans the caches, calls `forward`, and then `compute_logits` for the rows that it needs.

    Chunked prefill, preemption, prompt logprobs, offloading, and speculation by n-grams or a draft
    model need nothing more. LoRA, tensor and pipeline parallelism, MTP heads, encoders and
    `attention_backend` are refused at start-up. A model with a vision tower serves text alone.
    """

    name: ClassVar[str] = "whole_model"
    """Its name in logs and reports, where it stands for all the ops of a forward pass."""

    features: ClassVar[Collection[Literal["quantization", "pooling"]]] = ()
    """What it also supports. Core refuses the rest at start-up.

    - `quantization`: it takes its matrices from `Checkpoint.load_linear`, however they are stored.
    - `pooling`: `forward` returns the hidden states after the last norm, and the checkpoint need
      not have an LM head.
    """
    invariant: bool = False
    """Whether a token's logits have the same bits whatever the batch, chunking or thread count."""
    caches: Sequence[PagedCache]
    """One for each cache group: the layers that share a window, and so a block table."""
    weight_bytes: int
    """The size of its parameters, by which `serve --check` plans the device's memory."""

    @abstractmethod
    def compile(self) -> None:
        """Does the slow part of loading, which `serve --check` leaves out.

        The model must then hold all the memory that it will keep, but for its caches.
        """

    @abstractmethod
    def forward(self, token_ids: Tensor, positions: Tensor) -> Tensor:
        """Runs the planned step, and writes its keys and values to the caches.

        Args:
            token_ids: `[tokens]`, in the index dtype.
            positions: `[tokens]`, in the index dtype.

        Returns:
            `[tokens, features]`, in the activation dtype and on the platform's device: each token's
            hidden state, or whatever else `compute_logits` takes. The next call may overwrite them.
        """

    @abstractmethod
    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        """Turns some of `forward`'s rows into logits.

        Args:
            hidden_states: `[rows, features]`, in the dtype of `forward`'s result.

        Returns:
            A new `[rows, vocab_size]`, in the activation dtype or float32.
        """
