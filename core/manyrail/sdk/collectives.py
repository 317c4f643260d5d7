"""The contract for communication between tensor-parallel ranks and between pipeline stages."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from manyrail.sdk.op import Op, OpContext

if TYPE_CHECKING:
    from torch import Tensor
    from torch._C._distributed_c10d import Store


@dataclass(frozen=True, kw_only=True)
class RankGroup:
    """A process group, as one of its members sees it."""

    rank: int
    """This member's rank within the group."""
    size: int
    """The number of members."""
    store: Store
    """A key-value store private to this group, for its members' rendezvous."""
    address: str
    """The only address that this rank may listen on."""
    one_machine: bool
    """Whether all members are on the same machine."""
    backend: str
    """The platform's `Capabilities.collectives`."""


class Collectives(Op):
    """Collective and point-to-point communication within one `RankGroup`.

    All members construct it at the same time, and make matching calls in the same order. Tensors
    are contiguous and on the device. Only `all_reduce` is ever captured; for host tensors, each
    such call reaches torch's dispatcher as one custom op.
    """

    name = "collectives"

    process_group: Any = None
    """The `torch.distributed` backend that moves its tensors, if one does."""

    @abstractmethod
    def __init__(self, context: OpContext, group: RankGroup) -> None:
        """Joins the group."""

    @abstractmethod
    def all_reduce(self, x: Tensor) -> None:
        """Overwrites `x` with its sum over the ranks. Every rank must get the same bits.

        To be batch-invariant, add in rank order. A ring's order depends on the tensor's size.

        Args:
            x: Any shape, in the activation dtype or float32.
        """

    @abstractmethod
    def all_gather(self, x: Tensor) -> Tensor:
        """Stacks every rank's `x`, in rank order.

        Args:
            x: Any shape and any dtype, the same on all ranks.

        Returns:
            `[size, *x.shape]`, in the dtype of `x`.
        """

    @abstractmethod
    def send(self, x: Tensor, rank: int) -> None:
        """Sends `x` to a rank.

        It may return before `x` has arrived, but the caller is then free to overwrite `x`.

        Args:
            x: Any shape and any dtype.
        """

    @abstractmethod
    def receive(self, x: Tensor, rank: int) -> None:
        """Overwrites `x` with the next tensor that `rank` sent to this one.

        Args:
            x: Any shape and any dtype, the same as that tensor's.
        """

    def close(self) -> None:
        """Releases the group's resources. It must not wait for other ranks, which may be gone."""
