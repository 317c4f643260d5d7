"""Checks that declared limits agree with the rest of what the platform declares."""

from collections.abc import Iterator

from manyrail import sdk
from manyrail.sdk.limits import declared_limits
from manyrail_conformance.harness.assertions import NotDeclared, expect
from manyrail_conformance.harness.case import Case
from manyrail_conformance.harness.context import CaseContext


def cases(_capabilities: sdk.Capabilities) -> Iterator[Case]:
    yield Case("contract/limits", _limits, mandatory=True)


def _limits(ctx: CaseContext) -> None:
    """No limit rules out a size that the capabilities offer, or that every engine needs."""
    capabilities = ctx.capabilities
    by_owner = {"the platform": capabilities.limits} | {
        f"{supplier}'s {kernel.__name__}": declared_limits(kernel)
        for supplier, kernel_set in ctx.suppliers.sets.items()
        for kernel in kernel_set.kernels
    }
    if not any(limits.declared() for limits in by_owner.values()):
        raise NotDeclared("neither the platform nor a kernel declares a limit")

    block_size = capabilities.block_sizes[0]
    needed = {"context": block_size, "position": block_size}
    for owner, limits in by_owner.items():
        _expect_room(owner, limits, needed, "one block of the default size")

    # A kernel's limits are its own, since a plugin does not choose the platform's capabilities.
    offered = {
        "head_size": max(capabilities.head_sizes or [0]),
        "num_tokens": max(capabilities.max_num_batched_tokens, *capabilities.token_buckets, 0),
    }
    if capabilities.static_shapes:  # which cut the default budget to the largest bucket
        offered["num_tokens"] = capabilities.token_buckets[-1]
    _expect_room("the platform", capabilities.limits, offered, "what its capabilities offer")


def _expect_room(owner: str, limits: sdk.Limits, sizes: dict[str, int], what: str) -> None:
    errors = [
        f"{owner} limits {axis} to {limit:,}, below the {sizes[axis]:,} of {what}"
        for axis, limit in limits.exceeded(sizes).items()
    ]
    expect(not errors, "; ".join(errors))
