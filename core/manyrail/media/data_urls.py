"""Reads `data:` URLs, as loosely as browsers do."""

import base64
import binascii
from urllib.parse import unquote_to_bytes

from manyrail.media.errors import check_num_bytes
from manyrail.sdk.errors import RequestError

_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_WHITESPACE = b" \t\r\n"
_SLICE_CHARS = 1 << 16


def read_data_url(url: str, max_bytes: int) -> bytes:
    """Returns the file in a data URL. Its media type is ignored, as it is often wrong."""
    header, comma, payload = url.partition(",")
    if not (comma and header.rstrip().lower().endswith(";base64")):
        raise RequestError("a data URL must have the form data:image/png;base64,...")
    if not payload.isascii():
        raise RequestError("the data URL is not valid base64")
    digits = _unquote(payload).translate(_FROM_URL_SAFE, _WHITESPACE).rstrip(b"=")
    check_num_bytes(len(digits) * 3 // 4, max_bytes)
    try:
        return base64.b64decode(digits + b"=" * (-len(digits) % 4), validate=True)
    except binascii.Error:
        raise RequestError("the data URL is not valid base64") from None


def _unquote(text: str) -> bytes:
    """Undoes percent-encoding a slice at a time, since it takes an object for each escape."""
    pieces = []
    start = 0
    while start < len(text):
        end = start + _SLICE_CHARS
        last_escape = text.rfind("%", end - 2, end)
        if last_escape >= 0:
            end = last_escape
        pieces.append(unquote_to_bytes(text[start:end]))
        start = end
    return b"".join(pieces)
