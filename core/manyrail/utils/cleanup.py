"""Cleans up after a start that fails halfway."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress


@contextmanager
def closing_on_error(close: Callable[[], None]) -> Iterator[None]:
    try:
        yield
    except BaseException:
        with suppress(Exception):  # a broken device may not close, and that must not hide why
            close()
        raise
