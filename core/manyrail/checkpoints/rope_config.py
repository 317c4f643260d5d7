"""Reads the RoPE parameters and RoPE scaling of `config.json`. Imports no torch."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple, Self

from manyrail.checkpoints.config_reader import FULL_ATTENTION, SLIDING_ATTENTION, ConfigReader
from manyrail.sdk.errors import CheckpointError

_ORIGINAL_MAX_KEY = "original_max_position_embeddings"
_MROPE_KEY = "mrope_section"


@dataclass(frozen=True)
class LinearScaling:
    """Linear RoPE scaling: divides every frequency by `factor`."""

    factor: float


@dataclass(frozen=True)
class Llama3Scaling:
    """Llama 3's RoPE scaling, by how often each pair rotates within the original context.

    Frequencies under `low_freq_factor` rotations are divided by `factor`, those over
    `high_freq_factor` are kept, and those between are interpolated.
    """

    factor: float
    original_max_position: int
    low_freq_factor: float
    high_freq_factor: float


@dataclass(frozen=True)
class YarnScaling:
    """YaRN: like `Llama3Scaling`, but it interpolates by a pair's index."""

    factor: float
    original_max_position: int
    beta_slow: float
    beta_fast: float
    truncate: bool
    """Whether the interpolation starts and ends at whole indices."""
    attention_factor: float
    """Multiplies queries and keys. Also known as `mscale`."""


@dataclass(frozen=True)
class LongRopeScaling:
    """LongRoPE: each frequency has its own divisor, a long one beyond the original context."""

    short_factors: tuple[float, ...]
    long_factors: tuple[float, ...]
    original_max_position: int
    attention_factor: float


@dataclass(frozen=True)
class DynamicNtkScaling:
    """Dynamic NTK scaling: beyond the original context, the base grows with the context."""

    factor: float
    original_max_position: int


@dataclass(frozen=True)
class ProportionalScaling:
    """Proportional RoPE: a whole head's frequencies, of which only the highest rotate."""

    factor: float
    num_rotated_pairs: int


RopeScaling = (
    LinearScaling
    | Llama3Scaling
    | YarnScaling
    | LongRopeScaling
    | DynamicNtkScaling
    | ProportionalScaling
)


class ContextLengths(NamedTuple):
    default: int
    """The context length, unless the user sets `max_model_len`."""
    longest: int


MropeAxis = Literal["time", "row", "column"]


@dataclass(frozen=True)
class RopeConfig:
    """RoPE over the first `rotary_dim` features of each head."""

    head_size: int
    rotary_dim: int
    theta: float
    scaling: RopeScaling | None = None
    interleaved: bool = False
    """Whether a rotated pair is two neighbours. Otherwise it is half of `rotary_dim` apart."""
    mrope_axes: tuple[MropeAxis, ...] = ()
    """With M-RoPE, the axis that each rotated pair follows."""

    def __post_init__(self) -> None:
        if self.head_size % 2 or self.rotary_dim not in range(2, self.head_size + 1, 2):
            raise CheckpointError(
                f"RoPE over {self.rotary_dim} of a head's {self.head_size} features, by head_dim "
                "and partial_rotary_factor, is not supported"
            )

    @classmethod
    def read(
        cls,
        config: ConfigReader,
        head_size: int,
        layer_type: str | None = None,
        partial: bool = False,
    ) -> Self:
        """Reads the RoPE of the layers of one type, or of all if they share one.

        `partial` says whether the family heeds `partial_rotary_factor`.
        """
        rope = rope_parameters(config, layer_type)
        theta = rope.number("rope_theta", config.get("rope_theta", 10_000.0))
        if theta <= 1:
            raise CheckpointError(f"rope_theta must be above 1, not {theta}")
        share = rope.number("partial_rotary_factor", config.get("partial_rotary_factor", 1))
        rotary_dim = int(head_size * min(share, 2))  # bounded, so that it cannot overflow
        if _rope_type(rope) == "proportional":
            proportional = ProportionalScaling(rope.number("factor", 1), rotary_dim // 2)
            return cls(head_size, head_size, theta, proportional)
        if rotary_dim != head_size and not partial:
            raise CheckpointError(f"a partial_rotary_factor of {share} is not supported here")
        scaling = _read_scaling(config, rope, rotary_dim // 2)
        axes = _read_mrope_axes(config, rotary_dim // 2)
        return cls(head_size, rotary_dim, theta, scaling, mrope_axes=axes)

    @property
    def feature_order(self) -> tuple[int, ...] | None:
        """An order of a head's features that puts the two of each pair half a head apart.

        That is what `sdk.Rope` rotates. Scores do not change, so long as queries and keys are both
        reordered. None if the features are in that order already.
        """
        if self.rotary_dim == self.head_size and not self.interleaved:
            return None
        rotary = range(self.rotary_dim)
        rest = range(self.rotary_dim, self.head_size)
        if self.interleaved:
            firsts, seconds = rotary[::2], rotary[1::2]
        else:
            firsts, seconds = rotary[: len(rotary) // 2], rotary[len(rotary) // 2 :]
        return (*firsts, *rest[: len(rest) // 2], *seconds, *rest[len(rest) // 2 :])

    @property
    def head_parts(self) -> tuple[tuple[int, ...], ...]:
        """`Heads.parts` for the projections whose outputs it rotates."""
        order = self.feature_order
        return () if order is None else (order,)

    def context_lengths(self, declared: int) -> ContextLengths:
        """What the scaling makes of `max_position_embeddings`."""
        match self.scaling:
            case YarnScaling(factor, original):
                # Model cards tell users to add YaRN without raising `max_position_embeddings`.
                longest = max(declared, int(original * factor))
                return ContextLengths(longest, longest)
            # With these, a longer context would change the frequencies of short sequences too.
            case LongRopeScaling(original_max_position=original):
                return ContextLengths(min(original, declared), declared)
            case DynamicNtkScaling(factor):
                return ContextLengths(declared, max(declared, int(declared * factor)))
        return ContextLengths(declared, declared)


def rope_parameters(config: ConfigReader, layer_type: str | None = None) -> ConfigReader:
    """Returns `rope_scaling` or `rope_parameters`, or the latter's part for one type of layer."""
    if layer_type is not None:
        by_layer_type = config.section("rope_parameters")
        if by_layer_type.get("rope_type") or by_layer_type.get("rope_theta"):
            raise CheckpointError(
                f"rope_parameters must be given for {FULL_ATTENTION} and {SLIDING_ATTENTION}"
            )
        return by_layer_type.section(layer_type)
    rope = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
    if rope.get(FULL_ATTENTION) or rope.get(SLIDING_ATTENTION):
        raise CheckpointError("rope_parameters for each type of layer are not supported here")
    return rope


def with_mrope(config: ConfigReader, default_section: list[int]) -> ConfigReader:
    """Makes `RopeConfig.read` heed `mrope_section`, which families without M-RoPE ignore."""
    rope = rope_parameters(config)
    rope.expect("mrope_interleaved", True)
    return config.with_values(mrope_section=rope.get(_MROPE_KEY, default_section))


def _read_mrope_axes(config: ConfigReader, num_pairs: int) -> tuple[MropeAxis, ...]:
    """The axes take turns, until rows and columns have had their sections. Time has the rest."""
    section = config.get(_MROPE_KEY)
    if section is None:
        return ()
    if not isinstance(section, list) or [type(size) for size in section] != [int] * 3:
        raise CheckpointError(f"{_MROPE_KEY} must list 3 whole numbers, not {section!r}")
    _, num_row_pairs, num_column_pairs = section
    axes: list[MropeAxis] = ["time"] * num_pairs
    for pair in range(1, num_pairs, 3)[:num_row_pairs]:
        axes[pair] = "row"
    for pair in range(2, num_pairs, 3)[:num_column_pairs]:
        axes[pair] = "column"
    return tuple(axes)


def _rope_type(rope: ConfigReader) -> object:
    return rope.get("rope_type", rope.get("type", "default"))


def _read_scaling(config: ConfigReader, rope: ConfigReader, num_pairs: int) -> RopeScaling | None:
    rope_type = _rope_type(rope)
    if rope_type == "default":
        return None
    max_position = config.size("max_position_embeddings")
    original_max = config.size(_ORIGINAL_MAX_KEY, rope.get(_ORIGINAL_MAX_KEY, max_position))
    match rope_type:
        case "linear":
            return LinearScaling(rope.number("factor"))
        case "dynamic":
            return DynamicNtkScaling(rope.number("factor"), max_position)
        case "llama3":
            return _read_llama3(rope, original_max)
        case "yarn":
            factor = rope.number("factor", max_position / original_max)
            return _read_yarn(rope, factor, original_max)
        case "longrope":
            factor = rope.number("factor", max_position / original_max)
            return _read_long_rope(rope, factor, original_max, num_pairs)
        case "factors":  # a GGUF file stores Llama 3's scaling as one divisor per frequency
            factors = rope.numbers("factors", num_pairs)
            return LongRopeScaling(factors, factors, max_position, attention_factor=1.0)
    raise CheckpointError(f"RoPE scaling of type {rope_type!r} is not supported")


def _read_llama3(rope: ConfigReader, original_max: int) -> Llama3Scaling:
    low_freq_factor = rope.number("low_freq_factor")
    high_freq_factor = rope.number("high_freq_factor")
    if high_freq_factor <= low_freq_factor:
        raise CheckpointError("high_freq_factor must be above low_freq_factor")
    return Llama3Scaling(rope.number("factor"), original_max, low_freq_factor, high_freq_factor)


def _read_yarn(rope: ConfigReader, factor: float, original_max: int) -> YarnScaling:
    log_term = 0.1 * math.log(max(factor, 1))
    default_attention_factor = 1 + log_term
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        mscale = 1 + log_term * rope.number("mscale")
        mscale_all_dim = 1 + log_term * rope.number("mscale_all_dim")
        default_attention_factor = mscale / mscale_all_dim
    return YarnScaling(
        factor=factor,
        original_max_position=original_max,
        beta_slow=rope.number("beta_slow", 1),
        beta_fast=rope.number("beta_fast", 32),
        truncate=rope.flag("truncate", True),
        attention_factor=rope.number("attention_factor", default_attention_factor),
    )


def _read_long_rope(
    rope: ConfigReader, factor: float, original_max: int, num_pairs: int
) -> LongRopeScaling:
    for key in ("short_mscale", "long_mscale"):
        if rope.get(key) is not None:
            raise CheckpointError(f"{key} is not supported")
    default_attention_factor = math.sqrt(1 + math.log(max(factor, 1), max(original_max, 2)))
    return LongRopeScaling(
        short_factors=rope.numbers("short_factor", num_pairs),
        long_factors=rope.numbers("long_factor", num_pairs),
        original_max_position=original_max,
        attention_factor=rope.number("attention_factor", default_attention_factor),
    )
