"""The contracts over quantized weights. Core turns every file format into one of three layouts."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from manyrail.sdk.op import Op, OpContext
from manyrail.sdk.ops import ActivationKind

if TYPE_CHECKING:
    from torch import Tensor

Layout = Literal["int4", "int8", "fp8"]


@dataclass(frozen=True)
class QuantizedWeights:
    """A linear layer whose weight is `code * scale + offset`. Kernels keep it quantized.

    Each run of `group_size` inputs of one output shares a scale and an offset. The last group may
    be short.
    """

    layout: Layout
    codes: Tensor
    """By layout:

    - `int4`: uint8 `[outputs, inputs / 2]`. Each nibble is a code plus 8; the low one comes first.
    - `int8`: int8 `[outputs, inputs]`, down to -128.
    - `fp8`: float8_e4m3fn `[outputs, inputs]`, without NaN.
    """
    group_size: int
    scales: Tensor  # [outputs, groups], float16 or float32; of either sign
    offsets: Tensor | None = None  # like `scales`; never with `fp8`
    bias: Tensor | None = None  # [outputs]
    round_inputs: bool = False
    """Lets a kernel round its inputs to whole numbers from -127 to 127, for integer arithmetic.

    It must give each token a scale of its own for every aligned run of 32 inputs, or of 16: the
    run's largest magnitude over 127. A token with a NaN still gives NaN.
    """

    @property
    def shape(self) -> tuple[int, int]:
        """The number of outputs, and of inputs."""
        outputs, width = self.codes.shape
        return outputs, width * 2 if self.layout == "int4" else width


class QuantizedLinear(Op):
    """As `Linear`."""

    name = "quantized_linear"

    @abstractmethod
    def __init__(self, context: OpContext, weights: QuantizedWeights) -> None: ...

    @abstractmethod
    def __call__(self, x: Tensor) -> Tensor: ...


class QuantizedGatedMlp(Op):
    """As `GatedMlp`. The two layers may differ in layout."""

    name = "quantized_gated_mlp"

    @abstractmethod
    def __init__(
        self,
        context: OpContext,
        gate_up: QuantizedWeights,
        down: QuantizedWeights,
        activation: ActivationKind,
    ) -> None: ...

    @abstractmethod
    def __call__(self, x: Tensor) -> Tensor: ...


class QuantizedTable(Op):
    """As `TiedEmbedding`. A model whose head is not tied calls only `embed`."""

    name = "quantized_table"

    @abstractmethod
    def __init__(self, context: OpContext, table: QuantizedWeights) -> None: ...

    @abstractmethod
    def embed(self, ids: Tensor) -> Tensor: ...

    @abstractmethod
    def project(self, x: Tensor) -> Tensor: ...
