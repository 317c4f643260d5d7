"""The calling thread's NUMA memory policy, through Linux's system calls: libnuma may be missing."""

import ctypes
import errno
import os
import platform
import sys
from typing import NamedTuple

# From linux/mempolicy.h.
DEFAULT = 0
BIND = 2
INTERLEAVE = 3
STATIC_NODES = 1 << 15
_FLAGS = 7 << 13

_MAX_NODES = 1024
_SYSCALL_NUMBERS = {
    "x86_64": {"get_mempolicy": 239, "set_mempolicy": 238},
    "aarch64": {"get_mempolicy": 236, "set_mempolicy": 237},
}


class MemoryPolicy(NamedTuple):
    """Where new pages go: by default, to the node of the thread that first touches them."""

    mode: int = DEFAULT
    nodes: frozenset[int] = frozenset()

    @property
    def is_strict(self) -> bool:
        """Whether the process is killed when `nodes` are full, instead of using others."""
        return self.mode & ~_FLAGS == BIND


def get_policy() -> MemoryPolicy:
    """The default, if the system will not tell."""
    mode = ctypes.c_int()
    mask = ctypes.create_string_buffer(_MAX_NODES // 8)
    try:
        _syscall("get_mempolicy", ctypes.addressof(mode), ctypes.addressof(mask), _MAX_NODES, 0, 0)
    except OSError:
        return MemoryPolicy()
    bits = int.from_bytes(mask.raw, "little")
    return MemoryPolicy(mode.value, frozenset(n for n in range(_MAX_NODES) if bits >> n & 1))


def set_policy(policy: MemoryPolicy) -> None:
    """Raises OSError, as in a container without CAP_SYS_NICE."""
    bits = sum(1 << node for node in policy.nodes)
    mask = ctypes.create_string_buffer(bits.to_bytes(_MAX_NODES // 8, "little"))
    _syscall("set_mempolicy", policy.mode, ctypes.addressof(mask), _MAX_NODES + 1)


def _syscall(name: str, *arguments: int) -> None:
    numbers = _SYSCALL_NUMBERS.get(platform.machine())
    if sys.platform != "linux" or numbers is None:
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.syscall(*map(ctypes.c_long, (numbers[name], *arguments))):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
