"""Admission control: bounds what requests hold, from their first byte to their response's last."""

from collections.abc import Iterator
from contextlib import contextmanager

from manyrail.server.errors import ApiError


class CapacityLimiter:
    """Limits the total of one resource, such as sequences or body bytes, across all requests."""

    def __init__(self, capacity: int, unit: str) -> None:
        self.capacity = capacity
        self.unit = unit
        self._num_reserved = 0

    @contextmanager
    def reserve(self) -> Iterator["Reservation"]:
        """Reserves one unit, to be resized once the request's need is known. Releases on exit."""
        reservation = Reservation(self)
        reservation.resize(1)
        try:
            yield reservation
        finally:
            reservation.resize(0)

    def adjust(self, change: int) -> None:
        """Adds `change` to the reserved total. Raises a 429 if that would exceed the capacity."""
        if self._num_reserved + change > self.capacity:
            usage = f"{self._num_reserved} of {self.capacity} {self.unit}"
            message = f"the server is full: it holds {usage}"
            raise ApiError(429, message, headers={"Retry-After": "1"})
        self._num_reserved += change


class Reservation:
    """One request's share of a `CapacityLimiter`."""

    def __init__(self, limiter: CapacityLimiter) -> None:
        self._limiter = limiter
        self._size = 0

    def resize(self, size: int) -> None:
        """Sets the number of units reserved. Raises a 429 if there is no room for them."""
        self._limiter.adjust(size - self._size)
        self._size = size

    def grow(self, change: int) -> None:
        """Like `resize`, but raises a 400 if even an idle server would have no room."""
        limiter = self._limiter
        if self._size + change > limiter.capacity:
            most = f"{limiter.capacity} {limiter.unit}"
            raise ApiError(400, f"the request takes more memory than the server's {most}")
        self.resize(self._size + change)
