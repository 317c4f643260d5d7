"""Collectives on torch.distributed's backends, without its global process group."""

from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, distributed

from manyrail import sdk
from manyrail.sdk.collectives import RankGroup

_TIMEOUT = timedelta(hours=1)  # ranks load at different speeds; the executor detects a lost one
_MAX_ONE_SHOT_BYTES = 1 << 20
"""Up to this size, an all-reduce is one all-gather. Larger ones take two steps that move less."""


class Collectives(sdk.Collectives):
    """Collectives whose backend only moves tensors. Sums are done here, in float32 and rank order.

    A backend's own all-reduce would add in an order that depends on the tensor's size.
    """

    invariant = True

    def __init__(self, context: sdk.OpContext, group: RankGroup) -> None:
        self._world_size = group.size
        self.process_group = _create_process_group(group)
        # gloo moves only host tensors, so those of any other device are staged through the host.
        self._buffer_location = torch.device("cpu") if group.backend == "gloo" else context.device
        self._via_host = self._buffer_location != context.device
        self.capturable = not self._via_host
        self._pending_send: Any = None

    def all_reduce(self, x: Tensor) -> None:
        if self._world_size == 2 or x.nbytes <= _MAX_ONE_SHOT_BYTES:
            x.copy_(_sum_in_rank_order(self.all_gather(x)))
            return
        # Reduce-scatter, so that each rank sums one chunk; then all-gather the chunks.
        flat = x.view(-1)
        num_padding = -len(flat) % self._world_size
        padded = torch.nn.functional.pad(flat.to(self._buffer_location), (0, num_padding))
        addends = torch.empty_like(padded)
        self.process_group.alltoall_base(addends, padded, [], []).wait()
        reduced_chunk = _sum_in_rank_order(addends.view(self._world_size, -1)).to(x.dtype)
        flat.copy_(self.all_gather(reduced_chunk).view(-1)[: len(flat)])

    def all_gather(self, x: Tensor) -> Tensor:
        gathered = torch.empty(
            self._world_size, *x.shape, dtype=x.dtype, device=self._buffer_location
        )
        self.process_group.allgather([list(gathered)], [x.to(self._buffer_location)]).wait()
        return gathered.to(x.device)

    def send(self, x: Tensor, rank: int) -> None:
        # One send stays in flight, which lets this rank start its next step.
        if self._pending_send is not None:
            self._pending_send.wait()
        self._pending_send = self.process_group.send(
            [x.to(self._buffer_location, copy=True)], rank, 0
        )

    def receive(self, x: Tensor, rank: int) -> None:
        buffer = x
        if self._via_host:
            buffer = torch.empty(x.shape, dtype=x.dtype, device=self._buffer_location)
        self.process_group.recv([buffer], rank, 0).wait()
        if self._via_host:
            x.copy_(buffer)

    def close(self) -> None:
        if self.process_group is not None:
            self.process_group.abort()
        self._pending_send = None
        self.process_group = None


def _sum_in_rank_order(addends: Tensor) -> Tensor:
    total = addends[0].float()
    for addend in addends[1:]:
        total += addend
    return total


def _create_process_group(group: RankGroup) -> Any:
    """Creates a process group of the named backend: gloo, another of torch's, or a plugin's."""
    dist: Any = distributed  # its private names have no type stubs
    name = group.backend
    if name == "gloo":
        gloo = dist.ProcessGroupGloo
        options = gloo._Options()
        # By default, gloo would listen on the host name's address.
        options._devices = [gloo.create_device(hostname=group.address)]
        options._timeout = _TIMEOUT
        return gloo(group.store, group.rank, group.size, options)

    built_in = getattr(dist, f"ProcessGroup{name.upper()}", None)
    if built_in is not None:
        options = built_in.Options()
        options._timeout = _TIMEOUT
        return built_in(group.store, group.rank, group.size, options)

    plugin = dist.Backend._plugins.get(name.upper())
    if plugin is None:
        raise sdk.PlatformError(f"this build of torch has no {name} backend to join ranks with")
    if not plugin.extended_api:
        return plugin.creator_fn(group.store, group.rank, group.size, _TIMEOUT)
    options = dist.distributed_c10d._DistributedBackendOptions()
    options.store = group.store
    options.group_rank = group.rank
    options.group_size = group.size
    options.timeout = _TIMEOUT
    return plugin.creator_fn(options, None)
