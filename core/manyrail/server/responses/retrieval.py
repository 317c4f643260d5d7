"""The routes that read and delete stored responses. They run in threads."""

from collections.abc import Mapping

import msgspec
from fastapi import APIRouter, Request, Response

from manyrail.sdk.errors import RequestError
from manyrail.server.api import Json
from manyrail.server.context import request_context
from manyrail.server.responses.protocol import INCLUDE_LOGPROBS
from manyrail.server.responses.store import Owner, ResponseStore
from manyrail.server.transport import json_response

_DEFAULT_PAGE_SIZE = 20
_MAX_PAGE_SIZE = 100


def retrieval_router(store: ResponseStore) -> APIRouter:
    router = APIRouter(prefix="/v1/responses/{response_id}")

    @router.get("")
    def retrieve(response_id: str, request: Request) -> Response:
        query = request.query_params
        if query.get("stream", "false") != "false":
            raise RequestError("stream is not supported for a stored response", "stream")
        if INCLUDE_LOGPROBS in query.getlist("include[]") + query.getlist("include"):
            raise RequestError("include cannot add logprobs, which are not stored", "include")
        stored = store.get(response_id, _owner(request))
        output = list(map(msgspec.Raw, stored.output_items))
        fields = msgspec.json.decode(stored.fields, type=dict[str, msgspec.Raw])
        return json_response({**fields, "output": output})

    @router.delete("")
    def delete(response_id: str, request: Request) -> Response:
        store.delete(response_id, _owner(request))
        return json_response({"id": response_id, "object": "response.deleted", "deleted": True})

    @router.get("/input_items")
    def list_input_items(response_id: str, request: Request) -> Response:
        *earlier, last = store.chain(response_id, _owner(request))
        stored = [item for response in earlier for item in response.items] + [*last.input_items]
        return json_response(_page(stored, request.query_params))

    return router


class _Identified(msgspec.Struct):
    id: str


def _owner(request: Request) -> Owner:
    return request_context(request.scope).api_key_index


def _page(items: list[bytes], query: Mapping[str, str]) -> Json:
    order = query.get("order", "desc")
    if order not in ("asc", "desc"):
        raise RequestError('order must be "asc" or "desc"', "order")
    limit = query.get("limit", str(_DEFAULT_PAGE_SIZE))
    if limit not in map(str, range(1, _MAX_PAGE_SIZE + 1)):
        raise RequestError(f"limit must be an integer from 1 to {_MAX_PAGE_SIZE}", "limit")

    if order == "desc":
        items = items[::-1]
    ids = [msgspec.json.decode(item, type=_Identified).id for item in items]
    start = 0
    if "after" in query:
        if query["after"] not in ids:
            raise RequestError("after must be the id of one of the items", "after")
        start = ids.index(query["after"]) + 1
    end = start + int(limit)
    page_ids = ids[start:end]
    return {
        "object": "list",
        "data": list(map(msgspec.Raw, items[start:end])),
        "first_id": page_ids[0] if page_ids else None,
        "last_id": page_ids[-1] if page_ids else None,
        "has_more": end < len(items),
    }
