"""Collectives for ranks on one machine: sums in shared memory, and no network port."""

import mmap
import os
import socket
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import torch
from torch import Tensor

from manyrail import sdk

_SLOT_BYTES = 1 << 20
_SPIN_SECONDS = 0.001  # a peer is seldom further behind, and waking up takes longer than a sum


class SharedMemory(sdk.Collectives):
    """Each rank writes to its own slot, and then sends the others one byte over a Unix socket.

    That byte orders the memory on any processor, and a closed socket shows that a rank is gone.
    Two sets of slots take turns: a rank can be one exchange ahead of a reader, but not two.
    """

    invariant = capturable = True

    def __init__(self, context: sdk.OpContext, group: sdk.RankGroup) -> None:
        if not (group.one_machine and hasattr(os, "memfd_create")):
            raise sdk.Unsupported("shared memory needs ranks on one Linux machine")
        self._rank, self._size = group.rank, group.size
        self._sockets = _connect(group)
        memory = _share(self._sockets, group.rank, 2 * group.size * _SLOT_BYTES)
        self._slots = list(torch.frombuffer(memory, dtype=torch.uint8).view(2, group.size, -1))

    def all_reduce(self, x: Tensor) -> None:
        flat = x.view(-1)
        for piece, (first, second, *rest) in self._exchange(flat):
            total = torch.add(first, second, out=flat[piece])
            for addend in rest:
                total += addend

    def all_gather(self, x: Tensor) -> Tensor:
        gathered = x.new_empty(self._size, x.numel())
        for piece, slots in self._exchange(x.view(-1)):
            gathered[:, piece] = slots
        return gathered.view(self._size, *x.shape)

    def send(self, x: Tensor, rank: int) -> None:
        try:
            self._sockets[rank].sendall(_bytes_of(x))
        except ConnectionError:
            raise _lost(rank) from None

    def receive(self, x: Tensor, rank: int) -> None:
        self._read(rank, _bytes_of(x))

    def close(self) -> None:
        for peer in self._sockets.values():
            peer.close()

    def _exchange(self, flat: Tensor) -> Iterator[tuple[slice, Tensor]]:
        """For each piece that fits a slot, every rank's values: `[ranks, length]`."""
        step = _SLOT_BYTES // flat.itemsize
        for start in range(0, len(flat), step):
            own = flat[piece := slice(start, start + step)]
            self._slots.reverse()
            slots = self._slots[0].view(flat.dtype)[:, : len(own)]
            slots[self._rank] = own
            self._meet()
            yield piece, slots

    def _meet(self) -> None:
        for peer in self._sockets.values():
            with suppress(ConnectionError):  # reading will tell
                peer.send(b"\0")
        for rank in self._sockets:
            self._read(rank, memoryview(bytearray(1)))

    def _read(self, rank: int, into: memoryview) -> None:
        peer, sleep_at = self._sockets[rank], time.monotonic() + _SPIN_SECONDS
        while into:
            try:
                flags = socket.MSG_DONTWAIT if time.monotonic() < sleep_at else 0
                count = peer.recv_into(into, 0, flags)
            except BlockingIOError:
                os.sched_yield()
                continue
            except ConnectionError:
                count = 0
            if not count:
                raise _lost(rank)
            into = into[count:]


def _lost(rank: int) -> ConnectionError:
    return ConnectionError(f"member {rank} of this rank's group has closed its connection")


def _bytes_of(x: Tensor) -> memoryview:
    return x.view(-1).view(torch.uint8).numpy().data


def _connect(group: sdk.RankGroup) -> dict[int, socket.socket]:
    """A socket to every other rank. They meet in folders that only this user can enter."""
    peers = {}
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="manyrail-"))
        listener = stack.enter_context(_unix_socket())
        listener.bind(stack.enter_context(_socket_path(folder)))
        listener.listen(group.size)
        group.store.set(f"folder {group.rank}", folder)
        for rank in range(group.rank):
            peers[rank] = _unix_socket()
            with _socket_path(group.store.get(f"folder {rank}").decode()) as path:
                peers[rank].connect(path)
            peers[rank].sendall(group.rank.to_bytes(2))
        while len(peers) < group.size - 1:
            peer, _ = listener.accept()
            peer.settimeout(None)
            peers[int.from_bytes(peer.recv(2, socket.MSG_WAITALL))] = peer
    return peers


def _unix_socket() -> socket.socket:
    created = socket.socket(socket.AF_UNIX)
    created.settimeout(None)  # whatever the program's default
    return created


@contextmanager
def _socket_path(folder: str) -> Iterator[str]:
    """A short one. The limit is 107 bytes, which a deep temporary folder would pass."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        yield f"/proc/self/fd/{descriptor}/socket"
    finally:
        os.close(descriptor)


def _share(peers: dict[int, socket.socket], rank: int, size: int) -> mmap.mmap:
    """The memory has no name, so nothing of it is left once the ranks have ended."""
    if rank == 0:
        descriptor = os.memfd_create("manyrail")
        os.ftruncate(descriptor, size)
        for peer in peers.values():
            socket.send_fds(peer, [b"\0"], [descriptor])
    elif received := socket.recv_fds(peers[0], 1, 1)[1]:
        (descriptor,) = received
    else:
        raise _lost(0)
    try:
        return mmap.mmap(descriptor, size)
    finally:
        os.close(descriptor)
