"""The sizes that a case runs at, and the declared limits that bound them."""

from collections.abc import Iterable, Mapping

from manyrail import sdk
from manyrail.sdk.limits import AXES
from manyrail_conformance.harness.assertions import NotDeclared


class Scale:
    """The largest size that one case has claimed along each axis."""

    def __init__(self, limits: Iterable[sdk.Limits]) -> None:
        self.sizes: dict[str, int] = {}
        self.limits: dict[str, int] = {}
        """The lowest limit that has been declared along each axis."""
        self.restrict(limits)

    def restrict(self, limits: Iterable[sdk.Limits]) -> None:
        """Adds limits, and skips the case if it has already claimed more."""
        for declaration in limits:
            for axis, limit in declaration.declared().items():
                self.limits[axis] = min(limit, self.limits.get(axis, limit))
        self._require_within_limits()

    def fit(self, axis: str, size: int) -> int:
        _check_axis(axis)
        return min(size, self.limits.get(axis, size))

    def claim(self, sizes: Mapping[str, int]) -> None:
        for axis, size in sizes.items():
            _check_axis(axis)
            self.sizes[axis] = max(int(size), self.sizes.get(axis, 0))
        self._require_within_limits()

    def _require_within_limits(self) -> None:
        for axis, size in self.sizes.items():
            limit = self.limits.get(axis, size)
            if size > limit:
                raise NotDeclared(f"{axis} is {size:,}, and the declared limit is {limit:,}")


def _check_axis(axis: str) -> None:
    if axis not in AXES:
        raise ValueError(f"{axis!r} is not a field of sdk.Limits")
