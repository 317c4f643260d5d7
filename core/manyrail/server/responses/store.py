"""Finished responses, kept in memory for `previous_response_id` and for retrieval."""

import secrets
import sys
import threading
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from manyrail.server.errors import ApiError

_ID_PREFIX = "resp_"
_KEY_CHARS = 32
_OVERHEAD_BYTES = 1024  # of a response's record, its ids and its entry in the store

Owner = int | None
"""The index of the API key that made a response."""


def new_response_id() -> str:
    return _ID_PREFIX + secrets.token_hex(_KEY_CHARS // 2)


def item_id(prefix: str, response_id: str, index: int) -> str:
    """Returns the id of a response's item, which says where it is stored. Inputs count first."""
    return f"{prefix}_{response_id.removeprefix(_ID_PREFIX)}{index:04x}"


@dataclass(frozen=True)
class StoredResponse:
    """A response as JSON. It holds its own items, and only the id of the response before it."""

    id: str
    owner: Owner
    previous_id: str | None
    fields: bytes
    """The response object, without `output`."""
    input_items: Sequence[bytes]
    output_items: Sequence[bytes]

    @property
    def items(self) -> list[bytes]:
        return [*self.input_items, *self.output_items]

    @cached_property
    def num_bytes(self) -> int:
        objects = [self.fields, self.input_items, self.output_items, *self.items]
        return _OVERHEAD_BYTES + sum(map(sys.getsizeof, objects))


class ResponseStore:
    """A thread-safe LRU cache of responses. Another owner's response is as if it did not exist."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.num_bytes = 0
        self._responses: OrderedDict[str, StoredResponse] = OrderedDict()
        self._lock = threading.Lock()

    def add(self, response: StoredResponse) -> None:
        if response.num_bytes > self.max_bytes:
            return
        with self._lock:
            self._responses[response.id] = response
            self.num_bytes += response.num_bytes
            self._use_chain(response)
            while self.num_bytes > self.max_bytes:
                _, evicted = self._responses.popitem(last=False)
                self.num_bytes -= evicted.num_bytes

    def get(self, response_id: str, owner: Owner, param: str | None = None) -> StoredResponse:
        """Raises a 404 that blames the request's field `param`, as do the methods below."""
        with self._lock:
            return self._find(response_id, owner, param)

    def chain(
        self, response_id: str, owner: Owner, param: str | None = None
    ) -> list[StoredResponse]:
        """Returns a response's whole conversation, from its first response on."""
        with self._lock:
            chain = self._use_chain(self._find(response_id, owner, param))
        if chain[-1].previous_id is not None:
            message = f"{response_id} continues {chain[-1].previous_id}, which is no longer stored"
            raise ApiError(404, message, param)
        return chain[::-1]

    def item(self, item_id: str, owner: Owner, param: str) -> bytes:
        key = item_id.partition("_")[2]
        try:
            response = self.get(_ID_PREFIX + key[:_KEY_CHARS], owner)
            index = int(key[_KEY_CHARS:], 16)
            if index >= len(response.input_items):
                return response.output_items[index - len(response.input_items)]
            return response.input_items[index]
        except (ApiError, ValueError, IndexError):
            raise ApiError(404, f"no item {item_id!r:.80} is stored", param) from None

    def delete(self, response_id: str, owner: Owner) -> None:
        with self._lock:
            self.num_bytes -= self._find(response_id, owner, param=None).num_bytes
            del self._responses[response_id]

    def _find(self, response_id: str, owner: Owner, param: str | None) -> StoredResponse:
        response = self._responses.get(response_id)
        if response is None or response.owner != owner:
            raise ApiError(404, f"no response {response_id!r:.80} is stored", param)
        return response

    def _use_chain(self, last: StoredResponse) -> list[StoredResponse]:
        """Marks a response and those before it as used, and returns them, newest first.

        In that order, none is evicted before those that continue it.
        """
        chain = []
        response: StoredResponse | None = last
        while response is not None:
            chain.append(response)
            self._responses.move_to_end(response.id)
            response = self._responses.get(response.previous_id or "")
        return chain
