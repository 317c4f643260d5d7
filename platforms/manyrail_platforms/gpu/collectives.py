"""Collectives on NCCL or XCCL, bound to the network interface that the rank may listen on."""

import os
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from manyrail import sdk

_INTERFACE_VARIABLES = {
    "nccl": {"NCCL_SOCKET_IFNAME": "={}"},  # RCCL's too; without "=", it is a prefix
    "xccl": {"CCL_KVS_IFACE": "{}", "FI_TCP_IFACE": "{}"},
}
_BLOCKING_WAIT_VARIABLES = ("TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT")

_open_groups: "WeakSet[Collectives]" = WeakSet()
"""Those of the whole process, since any group's watchdog can break any capture."""


class Collectives(sdk.Collectives):
    """The vendor's library moves the tensors, and the reference adds them in order of rank."""

    invariant = True

    def __init__(self, context: sdk.OpContext, group: sdk.RankGroup) -> None:
        # These libraries take the interface only from the environment. The user's own setting wins.
        for variable, template in _INTERFACE_VARIABLES[group.backend].items():
            if variable not in os.environ:
                os.environ[variable] = template.format(_interface_of(group.address))
        self.capturable = group.backend == "nccl"
        self._reference = context.fallback(sdk.Collectives, group)
        self._group = group
        _open_groups.add(self)

    def all_reduce(self, x: Tensor) -> None:
        self._reference.all_reduce(x)

    def all_gather(self, x: Tensor) -> Tensor:
        return self._reference.all_gather(x)

    def send(self, x: Tensor, rank: int) -> None:
        self._reference.send(x, rank)

    def receive(self, x: Tensor, rank: int) -> None:
        self._reference.receive(x, rank)

    def close(self) -> None:
        _open_groups.discard(self)
        self._reference.close()

    def wait_for_watchdog(self) -> None:
        """Returns once NCCL's watchdog thread has seen every operation finish, and dropped it."""
        # Only a `ProcessGroup` offers this wait, so one is put around the bare backend.
        process_group_class: Any = torch.distributed.ProcessGroup
        nccl = process_group_class.BackendType.NCCL
        wrapper = process_group_class(self._group.store, self._group.rank, self._group.size)
        wrapper._register_backend(torch.device("cuda"), nccl, self._reference.process_group)
        wrapper._set_default_backend(nccl)
        wrapper._wait_for_pending_works()


def quiet_watchdogs() -> None:
    """Keeps every watchdog thread from polling an event, until the next eager collective.

    Before ROCm 7.2.1, such a poll during a capture aborts the process, whatever the capture's mode.
    Captured collectives are not watched.
    """
    for variable in _BLOCKING_WAIT_VARIABLES:
        if os.environ.get(variable, "").lower() in ("1", "y", "yes", "t", "true"):
            return  # torch then starts no watchdog, and the wait would never end
    for collectives in _open_groups:
        collectives.wait_for_watchdog()


def _interface_of(address: str) -> str:
    import psutil  # a single rank must run without it

    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            return name
    raise sdk.PlatformError(f"no network interface of this machine has the address {address}")
