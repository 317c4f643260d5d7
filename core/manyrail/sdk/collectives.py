"""The contract for traffic between ranks."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING

from manyrail.sdk.op import Op, OpContext

if TYPE_CHECKING:
    from torch import Tensor
    from torch._C._distributed_c10d import Store


@dataclass(frozen=True, kw_only=True)
class RankGroup:
    """Ranks that work together, as one of them sees it."""

    rank: int
    size: int
    store: Store
    """Keys that only this group uses, for its members to find one another."""
    address: str
    """The only address that this rank may listen on."""
    one_machine: bool
    backend: str
    """The platform's `Capabilities.collectives`."""


class Collectives(Op):
    """Every member builds it at once, and they make matching calls in one order.

    Tensors are contiguous and on the device. Only `all_reduce` is ever captured; on the host's
    processor, torch's dispatcher is shown each such call as one op.
    """

    name = "collectives"

    @abstractmethod
    def __init__(self, context: OpContext, group: RankGroup) -> None: ...

    @abstractmethod
    def all_reduce(self, x: Tensor) -> None:
        """Overwrites `x` with its sum over the ranks, which all get the same bits.

        To be invariant, add in order of rank. A ring's order depends on the tensor's size.
        """

    @abstractmethod
    def all_gather(self, x: Tensor) -> Tensor:
        """Every rank's `x`, in order of rank: `[size, *x.shape]`."""

    @abstractmethod
    def send(self, x: Tensor, rank: int) -> None:
        """May return before `x` has arrived. The caller is then free to overwrite it."""

    @abstractmethod
    def receive(self, x: Tensor, rank: int) -> None:
        """Overwrites `x` with the next tensor that the rank sent here."""

    def close(self) -> None:
        """Must not wait for the other ranks, which may be gone."""
