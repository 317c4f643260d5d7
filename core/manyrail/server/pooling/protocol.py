"""The request bodies of the pooling routes, in the shapes of OpenAI, Cohere, Jina and vLLM.

Only types are checked here. Values, and the fields typed `Any`, are validated by the frontend.
"""

from typing import Any, ClassVar, Literal

from manyrail.frontend.pooling.params import PoolingOptions, PoolingParams, TokenizationOptions
from manyrail.sdk.errors import RequestError
from manyrail.server.protocol import OpenAIRequest

_PAIR_FIELDS = (
    ("queries", "documents"),
    ("queries", "items"),
    ("text_1", "text_2"),
    ("data_1", "data_2"),
)


class PoolingRequest(OpenAIRequest):
    """The fields that every pooling route takes."""

    unsupported_fields: ClassVar[dict[str, tuple[object, ...]]] = {
        "stream": (False,),
        "messages": (),
        "chat_template": (),
        "chat_template_kwargs": ({},),
        "mm_processor_kwargs": ({},),
        "lora_request": (),
        "lora_path": (),
        "truncation_side": ("right",),
        "embed_dtype": ("float32",),
        "endianness": ("native", "little"),
        # Cohere's
        "input_type": (),
        "rank_fields": (["text"],),
        "max_chunks_per_doc": (1,),
        "relevant_spans": (),
        # Jina's
        "task": (),
        "embedding_type": ("float",),
        "late_chunking": (False,),
        "return_embeddings": (False,),
        "return_multivector": (False,),
        # Voyage's
        "top_k": (),
        "output_dimension": (),
        "output_dtype": ("float",),
    }

    truncate_prompt_tokens: int | None = None
    truncate: bool = False
    truncation: bool = False
    """These two stand for a `truncate_prompt_tokens` of -1."""
    add_special_tokens: bool = True
    max_tokens_per_query: int | None = None
    max_tokens_per_doc: int | None = None
    prompt_name: str | None = None
    instruction: str | None = None

    dimensions: int | None = None
    use_activation: bool | None = None
    normalize: bool | None = None
    normalized: bool | None = None
    activation: bool | None = None
    softmax: bool | None = None
    """These four are other names of `use_activation`."""

    priority: int = 0
    cache_salt: str | None = None

    def options(self) -> PoolingOptions:
        """Returns the frontend's keyword arguments, but for the salt, which needs the tenant."""
        truncate_to = self.truncate_prompt_tokens
        if truncate_to is None and (self.truncate or self.truncation):
            truncate_to = -1
        return PoolingOptions(
            pooling_params=PoolingParams(
                dimensions=self.dimensions, use_activation=self._use_activation()
            ),
            truncate_prompt_tokens=truncate_to,
            tokenization_kwargs=TokenizationOptions(
                add_special_tokens=self.add_special_tokens,
                max_tokens_per_query=self.max_tokens_per_query,
                max_tokens_per_doc=self.max_tokens_per_doc,
            ),
            prompt_name=self.prompt_name,
            instruction=self.instruction,
            priority=self.priority,
        )

    def _use_activation(self) -> bool | None:
        names = ("use_activation", "normalize", "normalized", "activation", "softmax")
        given = {name: getattr(self, name) for name in names if name in self.model_fields_set}
        if len(set(given.values())) > 1:
            raise RequestError(f"{' and '.join(given)} mean the same, but differ", "use_activation")
        return next(iter(given.values()), None)


class ClassificationRequest(PoolingRequest):
    """The body of `/classify`."""

    input: Any


class EmbeddingRequest(PoolingRequest):
    """The body of `/v1/embeddings`."""

    input: Any
    encoding_format: Literal["float", "base64"] = "float"


class RerankRequest(PoolingRequest):
    """The body of `/rerank`, `/v1/rerank` and `/v2/rerank`."""

    query: Any
    documents: Any
    top_n: int = 0
    return_documents: bool = True


class ScoreRequest(PoolingRequest):
    """The body of `/score` and `/v1/score`, whose two lists go by several names."""

    queries: Any = None
    documents: Any = None
    items: Any = None
    text_1: Any = None
    text_2: Any = None
    data_1: Any = None
    data_2: Any = None

    def queries_and_documents(self) -> tuple[object, object]:
        given = {name for pair in _PAIR_FIELDS for name in pair} & self.model_fields_set
        for first, second in _PAIR_FIELDS:
            if given == {first, second}:
                return getattr(self, first), getattr(self, second)
        raise RequestError("give either queries and documents, or text_1 and text_2", "queries")
