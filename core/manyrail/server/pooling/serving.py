"""The handlers of the pooling routes, shared by the HTTP server and `run-batch`."""

import json
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from manyrail.frontend.engine_client import EngineClient
from manyrail.frontend.pooling.params import PoolingOptions
from manyrail.frontend.pooling.tasks import Task, require_task
from manyrail.frontend.validation.fields import (
    as_input_list,
    check_integer,
    check_text,
    raise_invalid,
)
from manyrail.sdk.errors import RequestError
from manyrail.server.api import Json, ParsedRequest, RequestParser
from manyrail.server.context import RequestContext
from manyrail.server.pooling.protocol import (
    ClassificationRequest,
    EmbeddingRequest,
    PoolingRequest,
    RerankRequest,
    ScoreRequest,
)
from manyrail.server.pooling.response import (
    PoolingResponseBuilder,
    classification_results,
    embedding_results,
    rerank_results,
    score_results,
)
from manyrail.server.protocol import ROUTES_BY_TASK
from manyrail.server.served_models import ServedModels
from manyrail.server.settings import ServerSettings

RequestT = TypeVar("RequestT", bound=PoolingRequest)


class PoolingServing:
    """Validates and tokenizes requests. The handlers block, so call them off the event loop.

    Every model has every route, so that the wrong one can say which is right.
    """

    def __init__(
        self,
        client: EngineClient,
        settings: ServerSettings,
        models: ServedModels,
    ) -> None:
        self._model_config = client.model_metadata.model_config
        self._processor = client.pooling_processor
        self._capacity = settings.capacity(client.info.max_num_seqs)
        self._max_body_bytes = settings.body_limit(takes_images=False)
        self._max_model_len = client.info.max_model_len
        self._models = models
        handlers = {
            "/v1/embeddings": self.embed,
            "/rerank": self.rerank,
            "/v1/rerank": self.rerank,
            "/v2/rerank": self.rerank,
            "/score": self.score,
            "/v1/score": self.score,
            "/classify": self.classify,
        }
        self.routes = {path: _as_parser(handler) for path, handler in handlers.items()}

    def embed(self, request_json: object, context: RequestContext) -> PoolingResponseBuilder:
        body, model_name = self._parse("embed", EmbeddingRequest, request_json)
        texts = _as_inputs("input", body.input)
        self._check_size("input", len(texts), body)
        job = self._processor.process_texts("embed", texts, _options(body, context))
        results = partial(embedding_results, encoding_format=body.encoding_format)
        response_id = f"embd-{context.request_id}"
        return PoolingResponseBuilder(job, model_name, response_id, results)

    def classify(self, request_json: object, context: RequestContext) -> PoolingResponseBuilder:
        body, model_name = self._parse("classify", ClassificationRequest, request_json)
        texts = _as_inputs("input", body.input)
        self._check_size("input", len(texts), body)
        job = self._processor.process_texts("classify", texts, _options(body, context))
        response_id = f"classify-{context.request_id}"
        return PoolingResponseBuilder(job, model_name, response_id, classification_results)

    def score(self, request_json: object, context: RequestContext) -> PoolingResponseBuilder:
        body, model_name = self._parse("score", ScoreRequest, request_json)
        data_1, data_2 = body.queries_and_documents()
        queries = _as_inputs("query", data_1)
        documents = _as_inputs("documents", data_2)
        self._check_pairs_size(queries, len(documents), body)
        job = self._processor.process_pairs(queries, documents, _options(body, context))
        response_id = f"score-{context.request_id}"
        return PoolingResponseBuilder(job, model_name, response_id, score_results)

    def rerank(self, request_json: object, context: RequestContext) -> PoolingResponseBuilder:
        body, model_name = self._parse("score", RerankRequest, request_json)
        top_n = check_integer("top_n", body.top_n, low=0)
        query = _as_document("query", body.query)["text"]
        given = _as_nonempty_list("documents", body.documents)
        self._check_pairs_size([query], len(given), body)
        documents = [_as_document("documents", each, index) for index, each in enumerate(given)]
        texts = [document["text"] for document in documents]
        job = self._processor.process_pairs(query, texts, _options(body, context))
        returned = documents if body.return_documents else None
        results = partial(rerank_results, top_n=top_n, documents=returned)
        response_id = f"rerank-{context.request_id}"
        return PoolingResponseBuilder(job, model_name, response_id, results)

    def _parse(
        self, task: Task, request_type: type[RequestT], request_json: object
    ) -> tuple[RequestT, str]:
        """Returns the body and the model's name."""
        require_task(self._model_config, task, ROUTES_BY_TASK)
        body = request_type.from_json(request_json)
        return body, self._models.resolve_name(body.model)

    def _check_pairs_size(
        self, queries: list[Any], num_documents: int, body: PoolingRequest
    ) -> None:
        assert self._model_config.pooling is not None
        if self._model_config.pooling.task == "embed":
            self._check_size("documents", len(queries) + num_documents, body)
            return
        is_repeated = len(queries) == 1 and isinstance(queries[0], str | list)
        query_length = min(len(queries[0]), self._max_model_len) if is_repeated else 0
        self._check_size("documents", max(len(queries), num_documents), body, query_length)

    def _check_size(
        self, param: str, num_sequences: int, body: PoolingRequest, query_length: int = 0
    ) -> None:
        """Rejects, with a 400 and not a 429, a request that even an idle server cannot hold.

        What every input repeats counts each time, or a small body could fill the memory.
        """
        if num_sequences > self._capacity:
            raise RequestError(
                f"there are {num_sequences} inputs, but the server holds {self._capacity}", param
            )
        repeated_length = query_length + len(body.instruction or "")
        if num_sequences * repeated_length > self._max_body_bytes:
            raise RequestError(
                f"each of {num_sequences} inputs repeats {repeated_length} characters of query and "
                f"instruction, but a request may hold {self._max_body_bytes}; send fewer at once",
                param,
            )


def _as_parser(
    handler: Callable[[object, RequestContext], PoolingResponseBuilder],
) -> RequestParser[PoolingResponseBuilder]:
    """A pooling request has nothing to wait for, so it is all handled in one step."""

    def parse(
        request_json: object, context: RequestContext
    ) -> ParsedRequest[PoolingResponseBuilder]:
        return ParsedRequest(lambda _images: handler(request_json, context))

    return parse


def _options(body: PoolingRequest, context: RequestContext) -> PoolingOptions:
    options = body.options()
    options["cache_salt"] = context.cache_salt(body.cache_salt)
    return options


def _as_nonempty_list(param: str, value: object) -> list[Any]:
    items = as_input_list(value)
    if not items:
        raise RequestError(f"{param} must not be empty", param)
    return items


def _as_inputs(param: str, value: object) -> list[Any]:
    """Returns texts and token ids. No object passes, since its salt would bypass the tenant's."""
    items = _as_nonempty_list(param, value)
    for item in items:
        if isinstance(item, dict):
            raise_invalid(param, "text, token ids, or a list of either", item)
    return items


def _as_document(param: str, value: object, index: int = 0) -> Json:
    """Returns an object whose "text" is ranked. Its other fields are only returned."""
    if isinstance(value, str):
        return {"text": value}
    if not (isinstance(value, dict) and isinstance(value.get("text"), str)):
        raise RequestError(f'{param}[{index}] must be text, or an object with a "text"', param)
    if "image" in value:
        raise RequestError(f"{param}[{index}] has an image, but only text is ranked", param)
    check_text(param, json.dumps(value, ensure_ascii=False))  # or the response could not be sent
    return value
