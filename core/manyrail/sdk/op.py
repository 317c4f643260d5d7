"""Ops and their kernels.

A contract is an abstract op, such as `Linear`. A kernel is a subclass that implements it. A
supplier is a source of kernels: a kernel plugin, the platform, or the plain torch reference. Core
is the rest of Manyrail.

Every tensor is described by its shape and its dtype. The *activation dtype* is `OpContext.dtype`,
the *index dtype* is `OpContext.index_dtype`, and the *cache dtype* is a spec's `cache_dtype`. A
*weight dtype* is float32, float16 or bfloat16, whatever the other tensors of the layer have.

Unless an op says otherwise:

- A constructor's tensors, and those of its `load` methods, are on the host and may have any
  strides. They may map a file, so never write to them, and keep copies: in any packing, on the
  device.
- A call's tensors are on `OpContext.device`. Those in the activation dtype may be views into wider
  rows: each token's values are contiguous, heads included, but `stride(0)` may be larger, and
  differs from argument to argument. The others are contiguous.
- A call leaves its inputs as they are. Its results are new tensors on the device, which no later
  call changes, and in which each token's values are contiguous. Where an op may overwrite an input,
  it may also return that tensor, but must not write between its rows.
- A step's tokens lie end to end along `tokens`. Padding tokens may follow them. NaN in one token,
  padding or not, must not reach the result of another that does not depend on it.
- A formula gives the exact result. The conformance suite's tolerances say how near a kernel must
  come.
"""

from __future__ import annotations

from abc import ABC
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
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
"""The name of an activation dtype."""
CacheDType = Literal[DType, "float8_e4m3fn", "int8"]
"""The name of a cache dtype."""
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
"""An optional part of a contract. A layer that needs one passes over each kernel that does not list
it in `Op.features`.

| Feature | Of | Is needed for |
|---|---|---|
| `sinks` | `Attention` | `has_sinks`, and so `load_sinks` |
| `sparse` | `Attention`, `LatentAttention` | `attend_sparse` |
| `shared_kv` | `Attention` | `is_shared` |
| `bidirectional` | `Attention` | `attend_bidirectional`, which has no fallback |
| `sigmoid` | every op with an `ActivationSpec` | that `ActivationKind` |
| `clamped_swiglu`, `squared_relu` | the same | `ClampedSwiglu`, `SquaredRelu` |
| `up_offset` | the same | a `ClampedSwiglu` whose `up_offset` is not 1 |
| `ungated` | `GatedMlp`, `QuantizedGatedMlp` | `Ungated` |
| `sqrt_softplus` | `GroupedRoute` | that `score` |
| `pooled` | `TokenIndexer` | a `PooledIndexerSpec` |
| `expert_bias` | `Experts`, `QuantizedExperts` | biases on `gate_up` or `down` |
| `mxfp4`, `nvfp4` | the quantized ops | that `layout` |
"""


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
    """Whether the platform's graph capture (see `Capture`) can record and replay this kernel.

    A replay does not run its Python again. So its calls must not wait for the device, and what they
    launch may depend on their inputs' shapes but not on their values.
    """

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
    ) -> OpT:
        """Takes an op's class, and its constructor's arguments after the context."""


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
    """Whether a kernel may round to the nearest bfloat16 what meets stored bfloat16 values.

    That is a layer's inputs if its weights are bfloat16, and attention's queries and probabilities
    if its cache is. Sums stay float32.
    """
    allow_int16: bool = False
    """Whether `Linear` and `GatedMlp` may round both inputs and weights to 16-bit integers.

    Each run of up to 64 input features has its own scale, of at most 2^-15 of the run's norm.
    """
    limits: Limits = field(default_factory=Limits)
    """The platform's `Capabilities.limits`, such as the largest cache that it can allocate."""


@dataclass(frozen=True)
class KernelSet:
    """One supplier's kernels. Where several implement one contract, they are tried in order."""

    kernels: Sequence[type[Op]] = ()
    """Kernel classes. Each subclasses the contract that it implements."""
    shared: Any = None
    """State that these kernels have in common within one engine: a library handle, a workspace."""
