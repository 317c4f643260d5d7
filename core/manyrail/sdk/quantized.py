"""The contracts over quantized weights. Core turns every file format into one of a few layouts."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, ClassVar, Literal

from manyrail.sdk.op import Feature, Op, OpContext
from manyrail.sdk.ops import ActivationSpec, Ungated, activation_features

if TYPE_CHECKING:
    from torch import Tensor

Layout = Literal["int4", "int8", "fp8", "mxfp4", "nvfp4"]
"""The format of `QuantizedWeights.codes`."""


@dataclass(frozen=True)
class SuperBlocks:
    """Scales or offsets in two levels, as in the K-quants: a group's is `coarse * fine`.

    A super-block is `SIZE` consecutive inputs of a row. The last may be short.
    """

    SIZE: ClassVar[int] = 256
    """The inputs in a super-block."""

    coarse: Tensor
    """`[outputs, ceil(inputs / 256)]`, in float16."""
    fine: Tensor
    """`[outputs, groups]`, in int8, down to -128. A group has 16 or 32 inputs."""


@dataclass(frozen=True)
class QuantizedWeights:
    """A quantized linear layer's host tensors.

    Within a row, each group of `group_size` consecutive inputs shares a scale and an offset. The
    last group may be short, so `groups` is `ceil(inputs / group_size)`. With `g = i // group_size`:

        weight[o, i] = code[o, i] * scale[o, g] + offset[o, g]

    A kernel keeps the weights quantized, in any packing of at most 1.5 times their bytes.
    """

    layout: Layout
    """How `codes` and `scales` are stored. A kernel raises `Unsupported` for one that it lacks."""
    codes: Tensor
    """The quantized values. By layout:

    - `int4`: uint8 `[outputs, inputs / 2]`. Each nibble is a code plus 8; the low one comes first.
    - `int8`: int8 `[outputs, inputs]`, down to -128.
    - `fp8`: float8_e4m3fn `[outputs, inputs]`, without NaN.
    - `mxfp4`, `nvfp4`: uint8 `[outputs, inputs / 2]`. Each nibble is an E2M1 number: a sign bit,
      then an index into 0, 0.5, 1, 1.5, 2, 3, 4, 6. The low one comes first. Each needs the feature
      of its name.
    """
    group_size: int
    """Any size, up to a whole row. But 32 with `mxfp4` and 16 with `nvfp4`, which have no short
    group.
    """
    scales: Tensor
    """`[outputs, groups]`: float16 or float32, of either sign. But by layout:

    - `mxfp4`: uint8, below 255. The scale is `2 ** (byte - 127)`.
    - `nvfp4`: float8_e4m3fn, without NaN. The scale is that times the row's `row_scales`.
    """
    offsets: Tensor | None = None
    """`[outputs, groups]`, in float16 or float32. Only with `int4` and `int8`. None is zeros."""
    bias: Tensor | None = None
    """`[outputs]`, in a weight dtype."""
    round_inputs: bool = False
    """Whether a kernel may quantize its activations to int8, from -127 to 127.

    It must give each token a scale of its own for every aligned block of 32 inputs, or of 16: the
    block's largest magnitude over 127. A token with a NaN still gives NaN.
    """
    row_scales: Tensor | None = None
    """`[outputs]`, in float32. Always and only with `nvfp4`."""
    factored_scales: SuperBlocks | None = field(default=None, init=False)
    """The factors that `scales` was rounded from, if known. They take about half its memory.

    A kernel may ignore the factors, or keep them instead of `scales` and `offsets`. By them, a
    weight is `(code + code_shift) * factored scale + factored offset`.

    Only `with_factors` sets them. `dataclasses.replace` drops them, so they cannot go stale.
    """
    factored_offsets: SuperBlocks | None = field(default=None, init=False)
    """Present exactly when `factored_scales` and `offsets` both are."""
    code_shift: int = field(default=0, init=False)
    """What makes the codes count up from a factored offset: 8 in Q4_K. Without those, 0."""

    @property
    def shape(self) -> tuple[int, int]:
        """The unpacked weight's shape: `(out_features, in_features)`."""
        output_size, bytes_per_row = self.codes.shape
        codes_per_byte = 2 if self.layout in ("int4", "mxfp4", "nvfp4") else 1
        return output_size, bytes_per_row * codes_per_byte

    def with_factors(
        self, scales: SuperBlocks, offsets: SuperBlocks | None = None, code_shift: int = 0
    ) -> QuantizedWeights:
        """Returns these weights, with the factors that their scales and offsets came from."""
        if self.layout not in ("int4", "int8") or self.group_size not in (16, 32):
            raise ValueError(f"{self.layout} in groups of {self.group_size} cannot have factors")
        if (offsets is None) != (self.offsets is None) or (code_shift and offsets is None):
            raise ValueError("offsets need factors, and only they may have factors or a code_shift")
        output_size, input_size = self.shape
        num_super_blocks = -(-input_size // SuperBlocks.SIZE)
        expected = (output_size, num_super_blocks), tuple(self.scales.shape)
        for factors in filter(None, (scales, offsets)):
            shapes = tuple(factors.coarse.shape), tuple(factors.fine.shape)
            if shapes != expected:
                raise ValueError(f"the factors must have the shapes {expected}, not {shapes}")
        factored = replace(self)
        vars(factored).update(
            factored_scales=scales, factored_offsets=offsets, code_shift=code_shift
        )
        return factored


@dataclass(frozen=True)
class StreamedWeights:
    """`QuantizedWeights` that are still in their file, for a kernel that sets `streams_weights`.

    One that reads and packs a few rows at a time never holds a layer twice. It must finish reading
    in its constructor.
    """

    output_size: int
    """The rows of the whole matrix."""
    read: Callable[[Sequence[range]], QuantizedWeights]
    """Returns these ranges of rows, in order, without `bias` or `round_inputs`.

    No range may be empty.
    """
    template: QuantizedWeights
    """One row of meaningless values, in the format of all that `read` returns."""
    code_values: Sequence[int] = range(-128, 128)
    """With `int8`: every code that may occur, ascending."""
    bias: Tensor | None = None
    """`[outputs]`, in a weight dtype."""
    round_inputs: bool = False
    """As `QuantizedWeights.round_inputs`."""

    @property
    def shape(self) -> tuple[int, int]:
        """The unpacked weight's shape: `(out_features, in_features)`."""
        return self.output_size, self.template.shape[1]


def layout_features(weights: object) -> set[Feature]:
    if isinstance(weights, StreamedWeights):
        weights = weights.template
    if isinstance(weights, QuantizedWeights) and weights.layout in ("mxfp4", "nvfp4"):
        return {weights.layout}
    return set()


class QuantizedLinear(Op):
    """A `Linear` with quantized weights."""

    name = "quantized_linear"

    @abstractmethod
    def __init__(self, context: OpContext, weights: QuantizedWeights) -> None:
        """Takes the weights, and packs its own copy."""

    @staticmethod
    def required_features(weights: QuantizedWeights) -> set[Feature]:
        return layout_features(weights)

    @abstractmethod
    def __call__(self, x: Tensor) -> Tensor:
        """Computes `x @ weight.T + bias`.

        Args:
            x: `[tokens, in_features]`, in the activation dtype.

        Returns:
            `[tokens, out_features]`, in the activation dtype.
        """


class QuantizedGatedMlp(Op):
    """A `GatedMlp` with quantized weights. `gate_up` and `down` may differ in layout."""

    name = "quantized_gated_mlp"

    @abstractmethod
    def __init__(
        self,
        context: OpContext,
        gate_up: QuantizedWeights,
        down: QuantizedWeights,
        activation: ActivationSpec | Ungated,
    ) -> None:
        """Takes both projections, whose rows are as in `GatedMlp`."""

    @staticmethod
    def required_features(
        gate_up: QuantizedWeights, down: QuantizedWeights, activation: ActivationSpec | Ungated
    ) -> set[Feature]:
        return layout_features(gate_up) | layout_features(down) | activation_features(activation)

    @abstractmethod
    def __call__(self, x: Tensor) -> Tensor:
        """Computes what `GatedMlp` does.

        Args:
            x: `[tokens, features]`, in the activation dtype.

        Returns:
            `[tokens, features]`, in the activation dtype.
        """


class QuantizedTable(Op):
    """A `TiedEmbedding` with a quantized table. A model with an untied head calls only `embed`."""

    name = "quantized_table"

    @abstractmethod
    def __init__(self, context: OpContext, table: QuantizedWeights) -> None:
        """Takes the table, whose shape is `(vocab_size, features)`."""

    @staticmethod
    def required_features(table: QuantizedWeights) -> set[Feature]:
        return layout_features(table)

    @abstractmethod
    def embed(self, ids: Tensor) -> Tensor:
        """Looks up rows, and dequantizes them.

        Args:
            ids: `[tokens]`, in the index dtype.

        Returns:
            `[tokens, features]`, in the activation dtype.
        """

    @abstractmethod
    def project(self, x: Tensor) -> Tensor:
        """Computes the logits, `x @ table.T`.

        Args:
            x: `[tokens, features]`, in the activation dtype.

        Returns:
            `[tokens, vocab_size]`, in the activation dtype.
        """
