"""Reads from a kernel's TTGIR whether its loads overlap its matrix products, on NVIDIA."""

import math
import re
from collections.abc import Iterator

_PRODUCT = re.compile(r"\b(?:tt\.dot|ttng\.warp_group_dot|ttng\.tc_gen5_mma) ")
_TILE_COPY = re.compile(r"async_copy_global_to_local .*?tensor<(\d+)x(\d+)x!tt\.ptr<[a-z]+(\d+)")
_WAIT = re.compile(r"ttg\.async_wait .*num = (\d+)")
_ASYNC_PRODUCT = re.compile(r"(%\w+) = ttng\.warp_group_dot .*isAsync = true")
_STEADY_ITERATIONS = 8


def bytes_in_flight(ttgir: str) -> int | None:
    """The fewest bytes of tiles that are still being copied while a loop's product runs.

    It is 0 if a loop asks for its next tiles after its products and then waits for them at once,
    and None if no loop has a product.
    """
    counts = [count for body in _innermost_loops(ttgir) for count in _replay(body)]
    return min(counts, default=None)


def reads_unfinished_product(ttgir: str) -> bool:
    """Whether arithmetic takes the result of an asynchronous product before any wait for it."""
    unfinished: list[str] = []
    for line in ttgir.splitlines():
        if product := _ASYNC_PRODUCT.search(line):
            unfinished.append(product[1])
        elif "ttng.warp_group_dot_wait" in line:
            unfinished = []
        elif " arith." in line and set(unfinished) & set(re.findall(r"%\w+", line)):
            return True
    return False


def _innermost_loops(ttgir: str) -> Iterator[list[str]]:
    body: list[str] = []
    end = None
    for line in ttgir.splitlines():
        if "scf.for " in line:
            body = []
            end = line[: len(line) - len(line.lstrip())] + "}"
        elif end is not None and line.startswith(end):
            end = None
            yield body
        else:
            body.append(line)


def _replay(body: list[str]) -> list[int]:
    """The bytes in flight at each product. A wait leaves only the latest groups of copies so."""
    groups: list[int] = []
    uncommitted = 0
    for _ in range(_STEADY_ITERATIONS):
        counts = []
        for line in body:
            if copy := _TILE_COPY.search(line):
                uncommitted += math.prod(map(int, copy.groups())) // 8
            elif "ttg.async_commit_group" in line:
                groups.append(uncommitted)
                uncommitted = 0
            elif wait := _WAIT.search(line):
                groups = groups[max(0, len(groups) - int(wait[1])) :]
            elif _PRODUCT.search(line):
                counts.append(sum(groups))
    return counts
