"""Deliberately broken plugins, each with the cases that must catch it.

`--self-test` runs them, as a mutation test of the suite.
"""

from manyrail_conformance.faults import (
    attention,
    attention_scale,
    attention_variants,
    bidirectional,
    encoder_attention,
    experts,
    hyper_connection,
    indexers,
    lora,
    multi_query_attention,
    ops,
    ops_scale,
    pooling,
    quantized,
    recurrent,
    recurrent_scale,
    runtime,
    sampler,
    sampler_scale,
    scheduling,
    selection_scale,
    whole_model,
)
from manyrail_conformance.faults.fault import NO_FAULT, PLATFORM_NAME, Fault

__all__ = ["FAULTS", "NO_FAULT", "PLATFORM_NAME", "Fault"]

_MODULES = (
    attention,
    attention_scale,
    selection_scale,
    attention_variants,
    bidirectional,
    encoder_attention,
    multi_query_attention,
    indexers,
    recurrent,
    recurrent_scale,
    pooling,
    ops,
    ops_scale,
    hyper_connection,
    quantized,
    experts,
    lora,
    sampler,
    scheduling,
    sampler_scale,
    runtime,
    whole_model,
)
FAULTS: tuple[Fault, ...] = tuple(fault for module in _MODULES for fault in module.FAULTS)
