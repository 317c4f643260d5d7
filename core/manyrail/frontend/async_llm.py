"""`AsyncLLM`, the streaming engine API for asyncio programs."""

import asyncio
import os
from collections.abc import AsyncGenerator, Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self, Unpack

from manyrail.config.engine_args import EngineArgs, settings_from_keywords
from manyrail.config.vllm.keywords import (
    ASYNC_GENERATE_KEYWORDS,
    FROM_ENGINE_ARGS_KEYWORDS,
    with_vllm_keywords,
)
from manyrail.frontend.engine_client import EngineClient, RequestOutputStream
from manyrail.frontend.output_snapshots import OutputDeltas, snapshot
from manyrail.frontend.outputs import RequestOutput
from manyrail.frontend.params import LoRARequest, Prompt, RequestOutputKind, SamplingParams
from manyrail.frontend.pooling.job import PoolingJob
from manyrail.frontend.pooling.outputs import (
    ClassificationRequestOutput,
    EmbeddingRequestOutput,
    ScoringRequestOutput,
)
from manyrail.frontend.pooling.params import PoolingInputs, PoolingOptions
from manyrail.frontend.pooling.tasks import require_task
from manyrail.frontend.tokenization_kwargs import Tokenization
from manyrail.frontend.transformers_tokenizer import copy_tokenizer
from manyrail.utils.logs import ensure_logging

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


@dataclass(eq=False)
class _GenerateCall:
    """What `abort` needs to know of a call to `generate`."""

    request_id: str | None
    stream: RequestOutputStream | None = None
    """None while the prompt is tokenized."""
    is_aborted: bool = False


class AsyncLLM:
    """An asyncio engine that streams outputs, with one child process for each replica.

    It takes the arguments of `LLM`, and blocks until the model is loaded. The calling process
    imports torch only for `get_tokenizer`.
    """

    def __init__(self, model: str | os.PathLike[str] | None = None, **settings: Any) -> None:
        ensure_logging()
        self._client = EngineClient(settings_from_keywords({"model": model, **settings}))
        self._calls: set[_GenerateCall] = set()

    @classmethod
    @with_vllm_keywords(FROM_ENGINE_ARGS_KEYWORDS)
    def from_engine_args(cls, engine_args: EngineArgs) -> Self:
        return cls(**vars(engine_args))

    @with_vllm_keywords(ASYNC_GENERATE_KEYWORDS)
    async def generate(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        lora_request: LoRARequest | None = None,
        priority: int = 0,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Yields the output as it grows, in the form of `output_kind`. Closing this aborts it.

        `request_id` only labels the outputs and identifies the request to `abort`. It need not
        be unique.
        """
        require_task(self._client.model_metadata.model_config, "generate")
        input_processor = self._client.input_processor
        tokenization = Tokenization.from_kwargs(tokenization_kwargs, add_special_tokens=True)
        call = _GenerateCall(request_id)
        self._calls.add(call)
        try:
            state = await asyncio.to_thread(
                input_processor.process_inputs,
                prompt,
                tokenization.apply_to(sampling_params, input_processor),
                priority,
                lora_request,
                add_special_tokens=tokenization.add_special_tokens,
            )
            if request_id is not None:
                state.output.request_id = request_id
            call.request_id = state.output.request_id

            kind = state.params.output_kind
            streaming = kind is not RequestOutputKind.FINAL_ONLY
            view = OutputDeltas().take if kind is RequestOutputKind.DELTA else snapshot
            with self._client.submit([state], streaming) as stream:
                call.stream = stream
                if call.is_aborted:
                    self._client.abort(stream)
                async for _ in stream:
                    if streaming or state.output.finished:
                        yield view(state.output)
        finally:
            self._calls.remove(call)

    async def embed(
        self, prompts: PoolingInputs, **options: Unpack[PoolingOptions]
    ) -> list[EmbeddingRequestOutput]:
        """Like `LLM.embed`. Cancelling the task aborts it."""
        job = await self._run_job(
            self._client.pooling_processor.process_texts, "embed", prompts, options
        )
        return await asyncio.to_thread(job.embeddings)

    async def classify(
        self, prompts: PoolingInputs, **options: Unpack[PoolingOptions]
    ) -> list[ClassificationRequestOutput]:
        """Like `LLM.classify`."""
        job = await self._run_job(
            self._client.pooling_processor.process_texts, "classify", prompts, options
        )
        return await asyncio.to_thread(job.classifications)

    async def score(
        self, data_1: PoolingInputs, data_2: PoolingInputs, **options: Unpack[PoolingOptions]
    ) -> list[ScoringRequestOutput]:
        """Like `LLM.score`."""
        job = await self._run_job(
            self._client.pooling_processor.process_pairs, data_1, data_2, options
        )
        return await asyncio.to_thread(job.scores)

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """Aborts every unfinished request with this id, or these. Its finish reason is "abort"."""
        is_many = isinstance(request_id, Iterable) and not isinstance(request_id, str)
        request_ids = set(request_id) if is_many else {request_id}
        for call in list(self._calls):
            if call.request_id is not None and call.request_id in request_ids:
                call.is_aborted = True
                if call.stream is not None:
                    self._client.abort(call.stream)

    def get_tokenizer(self) -> "PreTrainedTokenizerBase":
        """Like `LLM.get_tokenizer`."""
        return copy_tokenizer(self._client.model_metadata)

    async def reset_prefix_cache(self) -> bool:
        self._client.reset_prefix_cache()
        return True

    async def check_health(self) -> None:
        """Raises `EngineError` if the engine has been closed, or its last replica has died."""
        self._client.check_health()

    def close(self) -> None:
        """Stops the engine's processes. Unfinished requests raise `EngineError`."""
        self._client.close()

    shutdown = close

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_exception: object) -> None:
        await asyncio.to_thread(self.close)

    async def _run_job(self, new_job: Callable[..., PoolingJob], *args: object) -> PoolingJob:
        job = await asyncio.to_thread(new_job, *args)
        if job.request_states:
            with self._client.submit(job.request_states, streaming=False) as stream:
                await stream.wait_until_finished()
        return job
