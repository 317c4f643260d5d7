"""What a vendor implements: a device, what it can do, and its kernels."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, NamedTuple

from manyrail.sdk.op import CacheDType, DType, KernelSet

if TYPE_CHECKING:
    import numpy as np
    import torch
    from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    """What a platform can do. Core fits the user's settings to it, or refuses them."""

    dtypes: tuple[DType, ...] = ("float32", "float16", "bfloat16")
    """For activations. A model whose own dtype is not listed computes in the first."""
    cache_dtypes: tuple[CacheDType, ...] = ("float16", "bfloat16", "float32")
    """The default is the narrowest that has the range of the activations.

    An 8-bit type that is not listed gets the reference's attention.
    """
    block_sizes: tuple[int, ...] = (16, 32, 64, 128)
    """The first is the default."""
    head_sizes: tuple[int, ...] | None = None
    """None means any."""
    index_dtype: Literal["int32", "int64"] = "int64"
    token_buckets: tuple[int, ...] = ()
    """Ascending. A step that fits one is padded to it, and can be captured."""
    static_shapes: bool = False
    """Every step must fit a bucket, so the largest bucket bounds the token budget.

    The sampler's numbers of edits, masks and top logprobs still vary.
    """
    steps_in_flight: int = 1
    """Above 1, the host plans a step while the device runs the one before."""
    max_num_batched_tokens: int = 2048
    """The default token budget of a step."""
    memory_bound_tokens: int = 128
    """Up to this many tokens, a step takes little longer than one. Speculation stays within it."""
    cache_memory_share: float = 0.9
    """The cache's default share of the memory that is free once the model is loaded."""
    host_cache_bytes: int = 0
    """The default size of the cache's tier in host memory, for a device with memory of its own."""
    collectives: str = "gloo"
    """The `torch.distributed` backend that joins devices of this kind."""
    computes_on_host: bool = False
    """A step never waits for a device, so one that leaves the host's processor idle has hung."""


class Memory(NamedTuple):
    """A device's memory, in bytes."""

    free: int
    total: int


Capture = Callable[[Callable[[], "Tensor"]], Callable[[], "Tensor"]]
"""Records a step function, and returns a function that replays it.

The step reads its inputs from fixed buffers, and may be run any number of times while it is
recorded. Each replay may return the same tensor, overwritten.
"""


class Platform(ABC):
    """One device, as one engine uses it. Everything but `device` has a default that works."""

    capabilities: Capabilities = Capabilities()

    emulated: bool = False
    """True when the kernels run on something other than the hardware that they are written for."""

    @property
    @abstractmethod
    def device(self) -> torch.device: ...

    def describe(self) -> str:
        """The device in a few words, for logs and reports."""
        return str(self.device)

    def kernels(self) -> KernelSet:
        """The platform's own kernels. The reference supplies the rest."""
        return KernelSet()

    def memory(self) -> Memory | None:
        """None if the device cannot tell."""
        return None

    def peak_bytes(self, work: Callable[[], None]) -> int | None:
        """Calls `work`, the largest step, and returns the most memory that it took.

        The default does not call it and returns None, so that core works out a bound instead.
        """
        return None

    def upload(self, arrays: Sequence[np.ndarray]) -> list[Tensor]:
        """Puts a step's inputs on the device, as new tensors that core may keep and overwrite.

        Core does not use the arrays for anything else afterwards.
        """
        import torch

        return [torch.from_numpy(array).to(self.device) for array in arrays]

    def download(self, tensors: Sequence[Tensor]) -> Callable[[], list[np.ndarray]]:
        """Starts to fetch a step's results. Calling the result is the step's one host wait."""
        return lambda: [tensor.cpu().numpy() for tensor in tensors]

    def capture(self) -> Capture | None:
        """The means to record a step for each of `token_buckets`, if the device has one."""
        return None

    def close(self) -> None:  # noqa: B027 - optional
        """Gives cached memory back to the system, after the engine has dropped its tensors."""
