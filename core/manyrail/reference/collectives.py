"""Collectives on torch.distributed's backends, without its global process group."""

from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, distributed

from manyrail import sdk
from manyrail.sdk.collectives import RankGroup

_PATIENCE = timedelta(hours=1)  # ranks load at different speeds; the executor notices a lost one
_GATHERED_BYTES = 1 << 20
"""Up to this size, a sum takes one exchange. Past it, two that move less."""


class Collectives(sdk.Collectives):
    """The backend only moves tensors. They are added here, in float32 and in order of rank."""

    invariant = True

    def __init__(self, context: sdk.OpContext, group: RankGroup) -> None:
        self._size, self._backend = group.size, _join(group)
        self._wire = torch.device("cpu") if group.backend == "gloo" else context.device
        self._via_host = self._wire != context.device
        self.capturable = not self._via_host
        self._sending: Any = None

    def all_reduce(self, x: Tensor) -> None:
        if self._size == 2 or x.nbytes <= _GATHERED_BYTES:
            x.copy_(_add_in_order(self.all_gather(x)))
            return
        flat = x.view(-1)
        padded = torch.nn.functional.pad(flat.to(self._wire), (0, -len(flat) % self._size))
        addends = torch.empty_like(padded)  # every rank's, for the stretch that this one adds up
        self._backend.alltoall_base(addends, padded, [], []).wait()
        stretch = _add_in_order(addends.view(self._size, -1)).to(x.dtype)
        flat.copy_(self.all_gather(stretch).view(-1)[: len(flat)])

    def all_gather(self, x: Tensor) -> Tensor:
        gathered = torch.empty(self._size, *x.shape, dtype=x.dtype, device=self._wire)
        self._backend.allgather([list(gathered)], [x.to(self._wire)]).wait()
        return gathered.to(x.device)

    def send(self, x: Tensor, rank: int) -> None:
        if self._sending is not None:  # one at a time, which lets this rank start its next step
            self._sending.wait()
        self._sending = self._backend.send([x.to(self._wire, copy=True)], rank, 0)

    def receive(self, x: Tensor, rank: int) -> None:
        landing = torch.empty(x.shape, dtype=x.dtype, device=self._wire) if self._via_host else x
        self._backend.recv([landing], rank, 0).wait()
        if self._via_host:
            x.copy_(landing)

    def close(self) -> None:
        if self._backend is not None:
            self._backend.abort()
        self._sending = self._backend = None


def _add_in_order(addends: Tensor) -> Tensor:
    total = addends[0].float()
    for addend in addends[1:]:
        total += addend
    return total


def _join(group: RankGroup) -> Any:
    torch_has: Any = distributed
    name, members = group.backend, (group.store, group.rank, group.size)
    if name == "gloo":
        gloo = torch_has.ProcessGroupGloo
        options = gloo._Options()  # by default it would listen on the host name's address
        options._devices = [gloo.create_device(hostname=group.address)]
        options._timeout = _PATIENCE
        return gloo(*members, options)
    if built_in := getattr(distributed, f"ProcessGroup{name.upper()}", None):
        options = built_in.Options()
        options._timeout = _PATIENCE
        return built_in(*members, options)
    if (added := torch_has.Backend._plugins.get(name.upper())) is None:
        raise sdk.PlatformError(f"this build of torch has no {name} backend to join ranks with")
    if not added.extended_api:
        return added.creator_fn(*members, _PATIENCE)
    options = torch_has.distributed_c10d._DistributedBackendOptions()
    options.store, options.group_rank, options.group_size = members
    options.timeout = _PATIENCE
    return added.creator_fn(options, None)
