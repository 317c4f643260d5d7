"""The one mechanism behind every kernel: a contract, and implementations that may decline it."""

from __future__ import annotations

from abc import ABC
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import (
    TYPE_CHECKING,
    Any,
    ClassVar,
    Concatenate,
    Literal,
    NamedTuple,
    ParamSpec,
    Protocol,
    TypeVar,
)

if TYPE_CHECKING:
    import torch

DType = Literal["float32", "float16", "bfloat16"]
CacheDType = Literal[DType, "float8_e4m3fn", "int8"]


class Op(ABC):
    """The base of every contract. A kernel is a subclass of one contract.

    Core builds a kernel once for each layer, passing an `OpContext` and the layer's weights as host
    tensors. It tries kernel plugins, then the platform, then the reference, and takes the first
    whose constructor does not raise `Unsupported`.
    """

    name: ClassVar[str]
    """The contract's name in logs and reports."""

    invariant: bool = False
    """A token's result has the same bits whatever the batch, the chunking or the thread count."""

    capturable: bool = False
    """The platform's `Capture` can record and replay this kernel."""


class BuiltKernel(NamedTuple):
    """What one supplier's kernel for one contract said of itself."""

    op: str
    supplier: str
    invariant: bool
    capturable: bool

    def __str__(self) -> str:
        return f"{self.op} ({self.supplier})"


class Unsupported(Exception):  # noqa: N818 - a verdict, not a failure
    """Raised by a kernel's constructor to pass a layer on to the next supplier, with the reason."""


Args = ParamSpec("Args")
OpT = TypeVar("OpT", bound=Op)


class OpBuilder(Protocol):
    """Builds a kernel for a contract: `build(Linear, weight, bias)`."""

    def __call__(
        self,
        contract: Callable[Concatenate[OpContext, Args], OpT],
        /,
        *args: Args.args,
        **kwargs: Args.kwargs,
    ) -> OpT: ...


@dataclass(frozen=True)
class OpContext:
    """What core hands to each kernel that it builds."""

    device: torch.device
    dtype: torch.dtype
    """Of activations. Weights arrive in the width that they should be kept in, which may differ."""
    index_dtype: torch.dtype
    """Of token ids, positions, slots, lengths and block tables."""
    shared: Any
    """The `shared` of the kernel's own `KernelSet`."""
    build: OpBuilder
    """Builds the best kernel for another contract, for a fused op's parts."""
    fallback: OpBuilder
    """Builds the reference kernel, for inputs that a kernel would rather not handle."""
    allow_bfloat16: bool = False
    """Lets a kernel round to the nearest bfloat16 what it multiplies by stored bfloat16 values.

    That is a layer's inputs if its weights are bfloat16, and attention's queries and probabilities
    if its cache is. Sums stay float32.
    """


@dataclass(frozen=True)
class KernelSet:
    """One supplier's kernels. Where several implement one contract, they are tried in order."""

    kernels: Sequence[type[Op]] = ()
    shared: Any = None
    """State that these kernels have in common within one engine: a library handle, a workspace."""
