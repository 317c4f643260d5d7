"""Ops and their kernels.

A contract is an abstract op, such as `Linear`. A kernel is a subclass that implements it. A
supplier is a source of kernels: a kernel plugin, the platform, or the plain torch reference.
"""

from __future__ import annotations

from abc import ABC
from collections.abc import Callable, Collection, Sequence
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

from manyrail.sdk.limits import Limits

if TYPE_CHECKING:
    import torch

DType = Literal["float32", "float16", "bfloat16"]
CacheDType = Literal[DType, "float8_e4m3fn", "int8"]
Feature = Literal[
    "sinks",
    "sparse",
    "shared_kv",
    "sigmoid",
    "clamped_swiglu",
    "squared_relu",
    "expert_bias",
    "mxfp4",
    "nvfp4",
    "pooled",
    "sqrt_softplus",
    "up_offset",
    "bidirectional",
    "ungated",
]
"""A part of a contract that a kernel gets only if it lists it in `Op.features`."""


class Op(ABC):
    """The base of every contract. A kernel is a subclass of one contract.

    Core builds a kernel once for each layer (attention, for each cache group), passing an
    `OpContext` and the layer's weights as host tensors.

    It tries kernel plugins, then the platform, then the reference, and takes the first that has
    the layer's features, and whose constructor does not raise `Unsupported`.
    """

    name: ClassVar[str]
    """The contract's name in logs and reports."""

    invariant: bool = False
    """Whether it is batch-invariant.

    A token's result then has the same bits whatever the batch, the chunking or the thread count.
    """

    capturable: bool = False
    """Whether the platform's graph capture (see `Capture`) can record and replay this kernel."""

    features: ClassVar[Collection[Feature]] = ()
    """The optional parts of its contract that this kernel implements."""

    limits: Limits = Limits()
    """The largest sizes that this kernel supports.

    A constructor may replace its class's, where they depend on the layer.
    """

    streams_weights: ClassVar[bool] = False
    """Whether its constructor also takes `StreamedWeights` in place of any `QuantizedWeights`.

    A subclass with another constructor does not inherit it.
    """

    @staticmethod
    def required_features(*args: Any, **kwargs: Any) -> set[Feature]:
        """The features that a layer needs, given the constructor's arguments after the context."""
        return set()


class BuiltKernel(NamedTuple):
    """A record of a kernel that was built: its op, its supplier and what it declares."""

    op: str
    supplier: str
    invariant: bool
    capturable: bool

    def __str__(self) -> str:
        return f"{self.op} ({self.supplier})"


class Unsupported(Exception):  # noqa: N818 - it declines a layer, and is not an error
    """Raised by a kernel's constructor to pass a layer on to the next supplier, with the reason."""


Args = ParamSpec("Args")
OpT = TypeVar("OpT", bound=Op)


class OpBuilder(Protocol):
    """Builds a kernel for a contract, supplying its `OpContext`: `build(Linear, weights)`."""

    def __call__(
        self,
        contract: Callable[Concatenate[OpContext, Args], OpT],
        /,
        *args: Args.args,
        **kwargs: Args.kwargs,
    ) -> OpT: ...


@dataclass(frozen=True)
class OpContext:
    """The first argument of every kernel's constructor."""

    device: torch.device
    """The device that activations are on."""
    dtype: torch.dtype
    """The activations' dtype. Weights arrive in the dtype to keep them in, which may differ."""
    index_dtype: torch.dtype
    """The dtype of token ids, positions, slots, lengths and block tables."""
    shared: Any
    """The `shared` state of the kernel's own `KernelSet`."""
    build: OpBuilder
    """Builds the best kernel for another contract, such as one step of a fused op."""
    fallback: OpBuilder
    """Builds the reference kernel, for inputs that a kernel does not handle itself."""
    allow_bfloat16: bool = False
    """Whether a kernel may round to bfloat16 the operand that meets stored bfloat16 values.

    That is a layer's inputs if its weights are bfloat16, and attention's queries and probabilities
    if its cache is. Sums stay float32.
    """
    allow_int16: bool = False
    """Whether `Linear` and `GatedMlp` may round both inputs and weights to 16-bit integers.

    Each run of up to 64 input features has its own scale, of at most 2^-15 of the run's norm.
    """


@dataclass(frozen=True)
class KernelSet:
    """One supplier's kernels. Where several implement one contract, they are tried in order."""

    kernels: Sequence[type[Op]] = ()
    """Kernel classes. Each subclasses the contract that it implements."""
    shared: Any = None
    """State that these kernels have in common within one engine: a library handle, a workspace."""
