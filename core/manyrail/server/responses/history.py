"""Gathers a request's items: those that it sends, and those that it names in the store."""

from dataclasses import dataclass

import msgspec

from manyrail.sdk.errors import RequestError
from manyrail.server.responses.conversation import PlacedItem
from manyrail.server.responses.items import Item, ItemReference, Message, read_item
from manyrail.server.responses.protocol import ResponsesRequest
from manyrail.server.responses.store import Owner, ResponseStore

_PREVIOUS = "previous_response_id"
_decode_item = msgspec.json.Decoder(Item).decode


@dataclass
class HistoryReader:
    """Reads one request's items."""

    store: ResponseStore
    owner: Owner
    max_bytes: int
    """Of stored items. Without it, a short request could name far more than a body may hold."""
    _num_bytes: int = 0

    def earlier_items(self, body: ResponsesRequest) -> list[PlacedItem]:
        """Returns the inputs and outputs of the conversation that the request continues."""
        if body.previous_response_id is None:
            return []
        chain = self.store.chain(body.previous_response_id, self.owner, _PREVIOUS)
        stored = [item for response in chain for item in response.items]
        return [
            PlacedItem(f"{_PREVIOUS}.items[{index}]", self._load(item, _PREVIOUS))
            for index, item in enumerate(stored)
        ]

    def input_items(self, body: ResponsesRequest) -> list[PlacedItem]:
        if isinstance(body.input, str):
            return [PlacedItem("input", Message("user", body.input))]
        if not isinstance(body.input, list | None):
            raise RequestError("input must be text or a list of items", "input")
        items = []
        for index, fields in enumerate(body.input or ()):
            where = f"input[{index}]"
            item = read_item(fields, where)
            if isinstance(item, ItemReference):
                item = self._load(self.store.item(item.id, self.owner, "input"), "input")
            if item is not None:
                items.append(PlacedItem(where, item))
        return items

    def _load(self, stored: bytes, param: str) -> Item:
        self._num_bytes += len(stored)
        if self._num_bytes > self.max_bytes:
            message = f"{param} brings in more than {self.max_bytes} bytes of stored items"
            raise RequestError(message, param)
        item: Item = _decode_item(stored)
        return item
