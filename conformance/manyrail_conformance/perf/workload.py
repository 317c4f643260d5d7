"""What a timed layer is: a kernel, its inputs, and the least that a call must move and compute."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from manyrail import sdk
from manyrail.planning.resolve import allows_bfloat16, default_cache_dtype
from manyrail_conformance.harness.context import CaseContext, torch_dtype
from manyrail_conformance.harness.scale import Scale

WEIGHT_DTYPE = torch.bfloat16
_NUM_RANDOM_VALUES = 2**18 + 3  # shares no factor with a row's length, so rows differ

Call = Callable[[], Tensor]


@dataclass(frozen=True)
class Step:
    """A batch of like sequences, each of which has `context` tokens once the step has run."""

    num_seqs: int
    num_queries: int
    context: int

    @property
    def num_tokens(self) -> int:
        return self.num_seqs * self.num_queries

    @property
    def sizes(self) -> dict[str, int]:
        """Along the axes of `sdk.Limits`."""
        return asdict(self) | {"num_tokens": self.num_tokens}

    @property
    def positions(self) -> np.ndarray:
        return np.tile(np.arange(self.context - self.num_queries, self.context), self.num_seqs)

    def __str__(self) -> str:
        kind = "decode" if self.num_queries == 1 else "prefill"
        return f"{kind} of {self.num_tokens} at context {self.context}"


class Cost(NamedTuple):
    """The least that one call needs: each input read once, and each output written once."""

    num_bytes: int
    flops: int = 0
    """Of matrix products alone. A multiply-add is two."""


class Setup:
    """Builds kernels and inputs as an engine's defaults would, for a bfloat16 checkpoint."""

    def __init__(self, ctx: CaseContext) -> None:
        self.ctx = ctx
        capabilities = ctx.capabilities
        dtype = "bfloat16" if "bfloat16" in capabilities.dtypes else capabilities.dtypes[0]
        self.dtype = torch_dtype(dtype)
        self.cache_dtype = torch_dtype(default_cache_dtype(dtype, capabilities))
        self.block_size = capabilities.block_sizes[0]
        self.allow_bfloat16 = allows_bfloat16("auto", "bfloat16", None, capabilities)
        self._random_values = ctx.randn(_NUM_RANDOM_VALUES, dtype=torch.float32)

    def build(self, contract: Any, *args: Any) -> Any:
        return self.ctx.build_kernel(
            self.dtype, contract, *args, allow_bfloat16=self.allow_bfloat16
        )

    def require_within_limits(self, sizes: dict[str, int]) -> None:
        """Like `CaseContext.at_scale`, but proves no size, since no result is checked."""
        Scale([sdk.Limits(**self.ctx.scale.limits)]).claim(sizes)

    def random(self, *shape: int, dtype: torch.dtype, scale: float = 1.0) -> Tensor:
        """Normal values on the host. They recur, since drawing gigabytes would take minutes."""
        size = math.prod(shape)
        values = (self._random_values[:size] * scale).to(dtype)
        return values.repeat(math.ceil(size / len(values)))[:size].view(shape)

    def activations(self, *shape: int) -> Tensor:
        return self.random(*shape, dtype=self.dtype).to(self.ctx.platform.device)

    def upload(self, array: np.ndarray) -> Tensor:
        return self.ctx.platform.upload([array.copy()])[0]

    def indices(self, array: np.ndarray) -> Tensor:
        return self.upload(array.astype(self.ctx.capabilities.index_dtype))


class Workload(ABC):
    """One layer's use of an op. Subclasses are frozen dataclasses, so equal ones are timed once."""

    in_graph: ClassVar[bool] = True
    """Whether an engine captures it with the rest of a step."""

    @property
    @abstractmethod
    def contract(self) -> type[sdk.Op]: ...

    @property
    def sizes(self) -> dict[str, int]:
        """Along the axes of `sdk.Limits`."""
        return {}

    @property
    def weight_bytes(self) -> int:
        """As a checkpoint stores them."""
        return 0

    @abstractmethod
    def cost(self, setup: Setup, step: Step) -> Cost: ...

    @abstractmethod
    def arguments(self, setup: Setup) -> tuple[Any, ...]:
        """Those of the kernel's constructor, after the context."""

    @abstractmethod
    def bind(self, setup: Setup, kernel: Any, step: Step) -> Call:
        """A call of the kernel on new inputs."""
