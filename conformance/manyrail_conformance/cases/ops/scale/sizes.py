"""Sizes that shrink to a declared limit, and the places where a large axis tends to go wrong."""

from typing import NamedTuple

from manyrail import sdk
from manyrail.worker.kernel_selector import REFERENCE
from manyrail_conformance.harness.assertions import NotDeclared
from manyrail_conformance.harness.context import CaseContext
from manyrail_conformance.harness.memory import require_memory

MAX_EDGES = 79
"""More than `edge_indices` gives for any axis."""


class Size(NamedTuple):
    """A size along one axis of `sdk.Limits`."""

    axis: str
    size: int

    def __str__(self) -> str:
        return str(self.size)


def edge_indices(end: int) -> list[int]:
    """The last two indices below `end`, and those around each power of two, ascending."""
    around = {2**bit + step for bit in range(end.bit_length()) for step in (-1, 0, 1)}
    return sorted(index for index in {end - 2, end - 1, *around} if 0 <= index < end)


def has_own_memory(ctx: CaseContext) -> bool:
    """Whether the device is an accelerator that reports its memory."""
    return ctx.platform.device.type != "cpu" and ctx.platform.memory() is not None


def require_own_kernel(ctx: CaseContext, *contracts: type[sdk.Op]) -> None:
    """Skips a case that would spend gigabytes or seconds to test only torch."""
    suppliers = ctx.suppliers.first_choices()
    if all(suppliers[contract.name] == REFERENCE for contract in contracts):
        raise NotDeclared(f"only the reference supplies {contracts[0].name}")


def skip_host_reference(ctx: CaseContext, *contracts: type[sdk.Op]) -> None:
    """Like `require_own_kernel`, but an accelerator's port of torch is worth testing."""
    if ctx.platform.device.type == "cpu":
        require_own_kernel(ctx, *contracts)


def claim_huge_tensor(ctx: CaseContext, num_elements: int, itemsize: int) -> None:
    """Skips the case on an accelerator that cannot tell whether the tensor would fit."""
    if ctx.platform.device.type != "cpu" and not has_own_memory(ctx):
        raise NotDeclared("the platform does not report its memory")
    ctx.at_scale(tensor_elements=num_elements, tensor_bytes=num_elements * itemsize)


def require_huge_copy(ctx: CaseContext, num_elements: int, itemsize: int) -> None:
    """Like `claim_huge_tensor`, for one that a kernel will copy, perhaps by way of the host."""
    claim_huge_tensor(ctx, num_elements, itemsize)
    require_memory(ctx, device_bytes=num_elements * itemsize, host_bytes=num_elements * itemsize)
