"""What a vendor implements: a device, what it can do, and its kernels."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, NamedTuple

from manyrail.sdk.errors import PlatformError
from manyrail.sdk.limits import Limits
from manyrail.sdk.op import CacheDType, DType, KernelSet

if TYPE_CHECKING:
    import numpy as np
    import torch
    from torch import Tensor

    from manyrail.sdk.whole_model import Checkpoint, WholeModel


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    """What a platform can do. Core fits the user's settings to it, or refuses them."""

    dtypes: tuple[DType, ...] = ("float32", "float16", "bfloat16")
    """The supported activation dtypes. A model whose own is not listed computes in the first."""
    cache_dtypes: tuple[CacheDType, ...] = ("float16", "bfloat16", "float32")
    """The supported KV cache dtypes. The default is the narrowest with the activations' range.

    An 8-bit dtype that is not listed falls back on the reference's attention.
    """
    cache_follows_dtype: bool = False
    """Whether the KV cache's default dtype is that of the activations instead."""
    block_sizes: tuple[int, ...] = (16, 32, 64, 128)
    """The supported KV cache block sizes, in tokens. The first is the default."""
    head_sizes: tuple[int, ...] | None = None
    """The supported attention head sizes. None means any."""
    index_dtype: Literal["int32", "int64"] = "int64"
    """The dtype of token ids, positions, slots, lengths and block tables."""
    token_buckets: tuple[int, ...] = ()
    """The graph capture sizes, in tokens, ascending. A step that fits one is padded to it.

    So is a pooling model's.
    """
    static_shapes: bool = False
    """Whether every step must fit a bucket. The largest bucket then bounds the token budget.

    The sampler's numbers of edits, masks and top logprobs still vary, and so do the changes to the
    block tables, in powers of two. A vision tower's shapes follow the image, so it gets the
    reference's kernels.
    """
    needs_warm_up: bool = False
    """Whether a kernel's or a graph's first use is slow, as with a JIT compiler.

    Core then captures every bucket's graph, and runs each kind of step, before it is ready.
    """
    steps_in_flight: int = 1
    """Above 1, scheduling is asynchronous: the host plans a step while the device runs another."""
    max_num_batched_tokens: int = 2048
    """The default token budget of a step."""
    memory_bound_tokens: int = 128
    """The most tokens for which a step is memory-bound. Speculative decoding stays within it."""
    cache_memory_share: float = 0.9
    """The KV cache's default share of the memory that is free once the model is loaded."""
    host_cache_bytes: int = 0
    """The default host memory for KV cache offloading, for a device with memory of its own."""
    collectives: str = "gloo"
    """The `torch.distributed` backend that connects devices of this kind."""
    computes_on_host: bool = False
    """Whether the model runs on the host's processor, with no accelerator to wait for.

    Core then treats a step that leaves the processor idle as hung, and soft-caps logits with numpy,
    whose result does not depend on the thread count.
    """
    packs_narrow_codes: bool = False
    """Whether the kernels store `int8` codes that need only 5 bits in that many.

    Only then does `quantization="int4"` give some matrices a fifth bit.
    """
    limits: Limits = field(default_factory=Limits)
    """The largest sizes that the device supports, whoever supplies the kernel."""

    def __post_init__(self) -> None:
        if not isinstance(self.limits, Limits):
            raise PlatformError(f"limits must be an sdk.Limits, not {self.limits!r}")


class Memory(NamedTuple):
    """A device's memory, in bytes."""

    free: int
    """What can still be allocated."""
    total: int
    """All that the device has."""


Capture = Callable[[Callable[[], "Tensor"]], Callable[[], "Tensor"]]
"""Graph capture: records a step function, and returns a function that replays it.

The step reads its inputs from fixed buffers, and may be run any number of times while it is
recorded. It returns one tensor, of any shape and any dtype. Each replay may return the same tensor,
overwritten.
"""


class Platform(ABC):
    """One device, as one engine uses it. Everything but `device` has a default that works."""

    capabilities: Capabilities = Capabilities()
    """What it can do."""

    emulated: bool = False
    """True when the kernels run on something other than the hardware that they are written for."""

    @property
    @abstractmethod
    def device(self) -> torch.device:
        """The torch device that holds the weights, the KV cache and the activations."""

    def describe(self) -> str:
        """The device in a few words, for logs and reports."""
        return str(self.device)

    def kernels(self) -> KernelSet:
        """The platform's own kernels. The reference supplies the rest."""
        return KernelSet()

    def load_model(self, checkpoint: Checkpoint) -> WholeModel | None:
        """The model as the platform runs it whole, or None for core to build it from `kernels`.

        Raises `Unsupported` to refuse it at start-up. `serve --check` calls this too, so leave
        slow work, and the device's memory, to `WholeModel.compile`.
        """
        return None

    def memory(self) -> Memory | None:
        """The device's free and total memory, or None if it cannot tell."""
        return None

    def peak_bytes(self, work: Callable[[], None]) -> int | None:
        """Profiles memory: calls `work`, and returns its peak use in bytes.

        The work is the largest step or, to size the graphs' memory, a step of each bucket.
        The default does not call it and returns None, so that core estimates a bound instead.
        """
        return None

    def upload(self, arrays: Sequence[np.ndarray]) -> list[Tensor]:
        """Puts a step's inputs on the device, as new tensors that core may keep and overwrite.

        The tensors may share memory with the arrays. Core still reads the arrays afterwards, for
        `PagedCache.plan`, so do not write to them.

        Args:
            arrays: Each of any shape and any dtype.

        Returns:
            A tensor for each array, with the same shape and the same dtype.
        """
        import torch

        return [torch.from_numpy(array).to(self.device) for array in arrays]

    def download(self, tensors: Sequence[Tensor]) -> Callable[[], list[np.ndarray]]:
        """Starts to copy a step's results to the host, and returns a function that waits for them.

        That wait is the step's only synchronization with the device.

        Args:
            tensors: Each of any shape, and of any dtype that numpy has.

        Returns:
            A function that returns an array for each tensor, with the same shape and the same
            dtype.
        """
        return lambda: [tensor.cpu().numpy() for tensor in tensors]

    def capture(self) -> Capture | None:
        """The device's graph capture, or None to run eager.

        It is used once for each of `token_buckets`, and once more if the model has an MTP head.
        """
        return None

    def close(self) -> None:  # noqa: B027 - optional
        """Gives cached memory back to the system, after the engine has dropped its tensors."""
