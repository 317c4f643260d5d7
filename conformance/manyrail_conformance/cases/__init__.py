"""Every case. There is a package for each level, which is the first part of a case's id."""

from manyrail import sdk
from manyrail_conformance.cases.attention import (
    bidirectional_cases,
    encoder_cases,
    kv_cases,
    large_cases,
    variant_cases,
)
from manyrail_conformance.cases.contract import capabilities as declared
from manyrail_conformance.cases.contract import limits, plugin_rules
from manyrail_conformance.cases.engine import checks as engine
from manyrail_conformance.cases.ops import checks as ops
from manyrail_conformance.cases.ops.scale import cases as ops_at_scale
from manyrail_conformance.cases.recurrent import state_cases
from manyrail_conformance.cases.sampler import checks as sampler
from manyrail_conformance.cases.sampler import logprobs, penalties
from manyrail_conformance.cases.sampler import scale as sampler_at_scale
from manyrail_conformance.cases.scheduling import checks as scheduling
from manyrail_conformance.cases.scheduling import pool_cases
from manyrail_conformance.harness.case import Case


def all_cases(capabilities: sdk.Capabilities) -> list[Case]:
    """The cases for a platform. Their dtypes and shapes follow from its capabilities."""
    modules = (
        declared,
        limits,
        plugin_rules,
        ops,
        ops_at_scale,
        kv_cases,
        variant_cases,
        bidirectional_cases,
        large_cases,
        encoder_cases,
        state_cases,
        sampler,
        sampler_at_scale,
        penalties,
        logprobs,
        scheduling,
        pool_cases,
        engine,
    )
    return [case for module in modules for case in module.cases(capabilities)]
