"""`AsyncLLM`, the streaming engine API for asyncio programs."""

import asyncio
import copy
import os
from collections.abc import AsyncGenerator, Callable
from dataclasses import replace
from typing import Any, Self, Unpack

from manyrail.config.engine import EngineSettings
from manyrail.frontend.engine_client import EngineClient, RequestOutputStream
from manyrail.frontend.outputs import RequestOutput
from manyrail.frontend.params import LoRARequest, Prompt, SamplingParams
from manyrail.frontend.pooling.job import PoolingJob
from manyrail.frontend.pooling.outputs import (
    ClassificationRequestOutput,
    EmbeddingRequestOutput,
    ScoringRequestOutput,
)
from manyrail.frontend.pooling.params import PoolingInputs, PoolingOptions
from manyrail.frontend.pooling.tasks import require_task
from manyrail.utils.logs import ensure_logging


class AsyncLLM:
    """An asyncio engine that streams outputs, with one child process for each replica.

    It takes the arguments of `LLM`, and blocks until the model is loaded. The calling process
    never imports torch.
    """

    def __init__(self, model: str | os.PathLike[str] | None = None, **settings: Any) -> None:
        ensure_logging()
        self._client = EngineClient(EngineSettings.from_values({"model": model, **settings}))
        self._request_id_by_stream: dict[RequestOutputStream, str] = {}

    async def generate(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        lora_request: LoRARequest | None = None,
        priority: int = 0,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Yields the cumulative output each time it grows. Closing the generator aborts it.

        `request_id` only labels the outputs and identifies the request to `abort`. It need not
        be unique.
        """
        require_task(self._client.model_metadata.model_config, "generate")
        state = await asyncio.to_thread(
            self._client.input_processor.process_inputs,
            prompt,
            sampling_params,
            priority,
            lora_request,
        )
        if request_id is not None:
            state.output.request_id = request_id
        with self._client.submit([state], streaming=True) as stream:
            self._request_id_by_stream[stream] = state.output.request_id
            try:
                async for _ in stream:
                    yield _snapshot(state.output)
            finally:
                del self._request_id_by_stream[stream]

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

    async def abort(self, request_id: str) -> None:
        """Aborts every running request with this id. Its last finish reason is "abort"."""
        for stream, stream_request_id in self._request_id_by_stream.items():
            if stream_request_id == request_id:
                self._client.abort(stream)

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


def _snapshot(output: RequestOutput) -> RequestOutput:
    """Returns a copy that later updates leave unchanged."""
    completions = [
        replace(
            completion,
            token_ids=list(completion.token_ids),
            logprobs=copy.copy(completion.logprobs),
        )
        for completion in output.outputs
    ]
    return replace(output, outputs=completions, metrics=replace(output.metrics))
