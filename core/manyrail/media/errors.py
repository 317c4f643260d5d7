"""The error of an image that cannot be used."""

from collections.abc import Iterator
from contextlib import contextmanager

from manyrail.sdk.errors import RequestError


@contextmanager
def errors_about(where: str) -> Iterator[None]:
    """Names an image's place, such as `messages[0].content[1]`, in any `RequestError`."""
    try:
        yield
    except RequestError as error:
        error.args = (f"{where}: {error}",)
        error.param = where.partition("[")[0].partition(".")[0]
        raise


def check_num_bytes(num_bytes: int, max_bytes: int) -> None:
    if num_bytes > max_bytes:
        raise RequestError(f"the image is larger than {max_bytes} bytes (max_image_bytes)")
