"""The axes along which a model and its load grow, and how far a supplier goes along each."""

from collections.abc import Mapping
from dataclasses import dataclass, fields

from manyrail.sdk.errors import PlatformError


@dataclass(frozen=True, kw_only=True)
class Limits:
    """The largest size that is supported along each axis. None declares no limit.

    A platform sets `Capabilities.limits`, and a kernel `Op.limits`. A layer whose own shape is
    beyond a kernel class's limit goes to the next supplier. For any other size beyond a limit, the
    engine warns at start-up. The conformance suite tests up to the limits and no further.
    With tensor parallelism, sizes are those of one rank.
    """

    context: int | None = None
    """The tokens of one sequence, cached and new."""
    window: int | None = None
    """The tokens in a sliding window or an attention chunk."""
    num_blocks: int | None = None
    """The blocks of the KV cache, which is one more than the largest block id."""
    cache_bytes: int | None = None
    """The bytes of one layer's KV cache or recurrent states."""
    num_state_slots: int | None = None
    """The slots for recurrent states."""
    num_seqs: int | None = None
    """The sequences in a step, which are also the sampler's rows."""
    num_tokens: int | None = None
    """The tokens in a step."""
    num_queries: int | None = None
    """The tokens of one sequence in a step."""
    num_heads: int | None = None
    """The query heads of a layer."""
    num_kv_heads: int | None = None
    """The KV heads of a layer."""
    heads_per_kv_head: int | None = None
    """The query heads that share a KV head."""
    head_size: int | None = None
    """The features of a head, or of a latent vector without its rotary part."""
    in_features: int | None = None
    """The width of a matrix's input, or of the rows that a norm or an activation takes."""
    out_features: int | None = None
    """The width of a matrix's output."""
    vocab_size: int | None = None
    """The tokens in the vocabulary."""
    num_experts: int | None = None
    """The routed experts of a layer."""
    experts_per_token: int | None = None
    """The experts that a token is routed to."""
    num_edits: int | None = None
    """The logit edits in a step: biases and banned tokens."""
    rope_base: int | None = None
    """The base of the rotary frequencies."""
    position: int | None = None
    """The positions that are rotated, which is one more than the largest."""
    lora_rank: int | None = None
    """The rank of a LoRA adapter."""
    num_lora_slots: int | None = None
    """The LoRA adapters on the device at once."""
    tensor_elements: int | None = None
    """The elements of one weight or activation tensor."""
    tensor_bytes: int | None = None
    """The bytes of one weight or activation tensor."""

    def __post_init__(self) -> None:
        for axis, limit in self.declared().items():
            if type(limit) is not int or not 0 < limit < 2**64:
                raise PlatformError(f"the limit on {axis} must be a positive int, not {limit!r}")

    def declared(self) -> dict[str, int]:
        """The limits that are set, by axis."""
        return {axis: limit for axis, limit in vars(self).items() if limit is not None}

    def exceeded(self, sizes: Mapping[str, int]) -> dict[str, int]:
        """The limits that `sizes` go beyond, by axis."""
        return {
            axis: limit for axis, limit in self.declared().items() if sizes.get(axis, 0) > limit
        }


AXES = tuple(field.name for field in fields(Limits))


def declared_limits(kernel: object) -> Limits:
    """A kernel's or its class's. A plugin that predates limits may use the name for its own."""
    limits = getattr(kernel, "limits", None)
    if isinstance(limits, Mapping) and limits.keys() & set(AXES):
        raise PlatformError(f"the limits of {kernel!r} must be an sdk.Limits, not {limits!r}")
    return limits if isinstance(limits, Limits) else Limits()
