"""`LLM`, the engine API for offline batch inference."""

from __future__ import annotations

import functools
import logging
import os
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn, Self, Unpack, get_args

from msgspec.structs import replace
from tqdm.auto import tqdm

from manyrail.config.engine import ContentFormat
from manyrail.config.engine_args import EngineArgs, settings_from_keywords
from manyrail.config.vllm.keywords import CHAT_KEYWORDS, GENERATE_KEYWORDS, with_vllm_keywords
from manyrail.discovery import discover
from manyrail.engine.core import EngineCore
from manyrail.frontend.beam_search import (
    BeamSearch,
    check_beam_search_params,
    run_beam_searches,
    step_params,
)
from manyrail.frontend.chat import ChatOptions, ChatProcessor
from manyrail.frontend.input_processor import InputProcessor, as_prompt_dict
from manyrail.frontend.metric_records import Metric
from manyrail.frontend.metrics import EngineMetrics, ReplicaStatus
from manyrail.frontend.output_processor import RequestState
from manyrail.frontend.outputs import BeamSearchOutput, RequestOutput
from manyrail.frontend.params import BeamSearchParams, LoRARequest, Prompt, SamplingParams
from manyrail.frontend.pooling.job import PoolingJob
from manyrail.frontend.pooling.outputs import (
    ClassificationRequestOutput,
    EmbeddingRequestOutput,
    ScoringRequestOutput,
)
from manyrail.frontend.pooling.params import PoolingInputs, PoolingOptions
from manyrail.frontend.pooling.processor import PoolingProcessor
from manyrail.frontend.pooling.tasks import require_task
from manyrail.frontend.tokenization_kwargs import Tokenization
from manyrail.frontend.transformers_tokenizer import copy_tokenizer
from manyrail.frontend.validation.fields import as_input_list, check_integer, raise_invalid
from manyrail.frontend.validation.parsers import check_parsers
from manyrail.models.unread_overrides import warn_of_unread_overrides
from manyrail.scheduling.stats import sum_stats
from manyrail.sdk.errors import EngineError, RequestError, SettingsError
from manyrail.sdk.scheduling import SchedulerStats
from manyrail.text.chat.image_parts import find_image_parts
from manyrail.text.chat.messages import Message
from manyrail.text.chat.template import ChatTemplate
from manyrail.text.model_metadata import load_model_metadata, open_model
from manyrail.utils.logs import ensure_logging

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _RequestInputs:
    """One request of a batch, as the user gave it. Nothing here has been validated."""

    prompt: Any
    """A prompt, or the messages of a conversation."""
    params: Any
    priority: object
    lora_request: object


class LLM:
    """An engine for offline inference, which loads the model in this process.

    `model` is a Hugging Face hub id or a folder. Every engine setting is a keyword argument, and
    `config` names a YAML file of them. Calls from several threads run one at a time.
    """

    def __init__(self, model: str | os.PathLike[str] | None = None, **settings: Any) -> None:
        ensure_logging()
        engine_settings = settings_from_keywords({"model": model, **settings})
        if engine_settings.data_parallel_size > 1:
            raise SettingsError("data_parallel_size is for AsyncLLM and the server, not for LLM")
        plugins = discover()
        check_parsers(engine_settings, plugins)  # before the model loads, to fail early

        source = open_model(engine_settings)
        self._model_metadata = load_model_metadata(engine_settings, source, plugins)
        model_config = self._model_metadata.model_config
        warn_of_unread_overrides(engine_settings, source, model_config, plugins)
        core = EngineCore(engine_settings, source, model_config, plugins)
        self._core: EngineCore | None = core
        info = core.info
        self._input_processor = InputProcessor(
            engine_settings,
            self._model_metadata,
            plugins,
            info.max_model_len,
            info.takes_snapshots,
            info.image_limits,
            info.no_images_reason,
        )
        self._chat_processor = ChatProcessor(
            engine_settings, self._model_metadata, plugins, self._input_processor
        )
        self._pooling_processor = PoolingProcessor(
            engine_settings, self._model_metadata, self._input_processor, info.max_model_len
        )
        self._settings = engine_settings
        self._metrics = EngineMetrics(engine_settings, model_name=engine_settings.model)
        self._stats_before_reset = SchedulerStats()  # a reset starts a new scheduler
        self._lock = threading.Lock()

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> Self:
        return cls(**vars(engine_args))

    @with_vllm_keywords(GENERATE_KEYWORDS)
    def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: bool = True,
        lora_request: LoRARequest | Sequence[LoRARequest | None] | None = None,
        priority: int | Sequence[int] | None = None,
        multi_modal_data: Mapping[str, Any] | Sequence[Mapping[str, Any] | None] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Generates completions for a batch of prompts, and returns them in the same order.

        `sampling_params`, `lora_request`, `priority` and `multi_modal_data` are each a single value
        for all prompts, or a list with one per prompt. Without `sampling_params`, the model's
        generation config applies. If any prompt is rejected, none runs.
        """
        require_task(self._model_metadata.model_config, "generate")
        tokenization = Tokenization.from_kwargs(tokenization_kwargs, add_special_tokens=True)

        def process(inputs: _RequestInputs) -> RequestState:
            return self._input_processor.process_inputs(
                inputs.prompt,
                tokenization.apply_to(inputs.params, self._input_processor),
                inputs.priority,
                inputs.lora_request,
                add_special_tokens=tokenization.add_special_tokens,
            )

        prompt_list = as_input_list(prompts)
        all_data = _broadcast("multi_modal_data", multi_modal_data, len(prompt_list))
        prompt_list = list(map(_with_multi_modal_data, prompt_list, all_data))
        batch = _zip_inputs(prompt_list, sampling_params, priority, lora_request)
        request_states = _process_each(batch, process, noun="prompt")
        return self._run_engine(request_states, use_tqdm)

    @with_vllm_keywords(CHAT_KEYWORDS)
    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: bool = True,
        lora_request: LoRARequest | Sequence[LoRARequest | None] | None = None,
        priority: int | Sequence[int] | None = None,
        chat_template: str | None = None,
        chat_template_content_format: ContentFormat = "auto",
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        parallel_tool_calls: bool = True,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Generates responses to one conversation or a list of them. Otherwise like `generate`.

        With a `tool_choice`, as in OpenAI's API, tool calls are parsed into each output's
        `tool_calls`. Without one, `tools` are only rendered into the prompt.
        """
        require_task(self._model_metadata.model_config, "generate")
        tokenization = Tokenization.from_kwargs(tokenization_kwargs, add_special_tokens=False)
        options = ChatOptions(
            template=self._chat_template(chat_template, chat_template_content_format),
            tools=tools,
            tool_choice=tool_choice,
            parallel_tool_calls=parallel_tool_calls,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            chat_template_kwargs=chat_template_kwargs,
        )

        def process(inputs: _RequestInputs) -> RequestState:
            parts = find_image_parts(inputs.prompt)
            images = self._input_processor.image_loader.load_blocking(parts)
            rendered = self._chat_processor.render(inputs.prompt, options, images)
            params = tokenization.apply_to(inputs.params, self._input_processor)
            tokenizer = self._input_processor.prompt_tokenizer
            truncate_to = tokenizer.resolve_truncation(
                params.truncate_prompt_tokens, params.max_tokens
            )
            prompt = tokenizer.tokenize_prompt(
                rendered.prompt, tokenization.add_special_tokens, "messages", truncate_to
            )
            return self._chat_processor.process_inputs(
                rendered, prompt, params, inputs.priority, inputs.lora_request
            )

        conversations = _as_conversation_list(messages)
        batch = _zip_inputs(conversations, sampling_params, priority, lora_request)
        request_states = _process_each(batch, process, noun="conversation")
        return self._run_engine(request_states, use_tqdm)

    def beam_search(
        self,
        prompts: Prompt | Iterable[Prompt],
        params: BeamSearchParams,
        lora_request: LoRARequest | Sequence[LoRARequest | None] | None = None,
        use_tqdm: bool = False,
        concurrency_limit: int | None = None,
        priority: int | Sequence[int] | None = None,
    ) -> list[BeamSearchOutput]:
        """Returns the `beam_width` best continuations of each prompt, in order.

        At most `concurrency_limit` prompts are searched at once. Otherwise like `generate`.
        """
        model_config = self._model_metadata.model_config
        require_task(model_config, "generate")
        params = check_beam_search_params(params)
        scoring = step_params(
            params.beam_width, model_config.vocab_size, self._settings.max_logprobs
        )
        if concurrency_limit is not None:
            check_integer("concurrency_limit", concurrency_limit, low=1)

        def process(inputs: _RequestInputs) -> RequestState:
            return self._input_processor.process_inputs(
                inputs.prompt, inputs.params, inputs.priority, inputs.lora_request
            )

        batch = _zip_inputs(as_input_list(prompts), scoring, priority, lora_request)
        max_model_len = self._require_core().info.max_model_len
        searches = [
            BeamSearch(prompt, params, self._model_metadata, max_model_len)
            for prompt in _process_each(batch, process, noun="prompt")
        ]

        run_requests = functools.partial(self._run_engine, use_tqdm=False)
        group_size = concurrency_limit or max(len(searches), 1)
        with _progress_bar(len(searches), "Searching", use_tqdm) as progress_bar:
            for start in range(0, len(searches), group_size):
                group = searches[start : start + group_size]
                for num_ended in run_beam_searches(group, self._input_processor, run_requests):
                    progress_bar.update(num_ended)
        return [search.output() for search in searches]

    def embed(
        self, prompts: PoolingInputs, *, use_tqdm: bool = True, **options: Unpack[PoolingOptions]
    ) -> list[EmbeddingRequestOutput]:
        """Returns an embedding for each input, in order. If any input is rejected, none runs."""
        job = self._pooling_processor.process_texts("embed", prompts, options)
        return self._run_job(job, use_tqdm).embeddings()

    def classify(
        self, prompts: PoolingInputs, *, use_tqdm: bool = True, **options: Unpack[PoolingOptions]
    ) -> list[ClassificationRequestOutput]:
        """Returns the probabilities of the classes for each input. Otherwise like `embed`."""
        job = self._pooling_processor.process_texts("classify", prompts, options)
        return self._run_job(job, use_tqdm).classifications()

    def score(
        self,
        data_1: PoolingInputs,
        data_2: PoolingInputs,
        *,
        use_tqdm: bool = True,
        **options: Unpack[PoolingOptions],
    ) -> list[ScoringRequestOutput]:
        """Scores each document in `data_2` against the one query in `data_1`, or against its own.

        A reranker reads the two together. An embedding model gives their cosine similarity.
        """
        job = self._pooling_processor.process_pairs(data_1, data_2, options)
        return self._run_job(job, use_tqdm).scores()

    def get_default_sampling_params(self) -> SamplingParams:
        """Returns the sampling parameters of the model's generation config."""
        return self._input_processor.make_sampling_params()

    def get_tokenizer(self) -> PreTrainedTokenizerBase:
        """Returns a copy of the engine's tokenizer, as a transformers tokenizer."""
        return copy_tokenizer(self._model_metadata)

    def get_metrics(self) -> list[Metric]:
        """Returns the metrics that a server would have at `/metrics`."""
        with self._lock:
            core = self._require_core()
            return self._metrics.snapshot([ReplicaStatus(core.info, self._total_stats(core))])

    def reset_prefix_cache(self) -> bool:
        with self._lock:
            self._require_core().scheduler.reset_prefix_cache()
        return True

    def close(self) -> None:
        """Frees the weights and the KV cache. Closing twice is harmless."""
        with self._lock:
            core = self._core
            self._core = None
        if core is not None:
            core.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    def _require_core(self) -> EngineCore:
        if self._core is None:
            raise EngineError("this LLM has been closed")
        return self._core

    def _chat_template(self, override: str | None, content_format: ContentFormat) -> ChatTemplate:
        if content_format not in get_args(ContentFormat):
            expected = f"one of {', '.join(get_args(ContentFormat))}"
            raise_invalid("chat_template_content_format", expected, content_format)
        template = self._model_metadata.get_chat_template(override)
        if content_format == "auto":  # the engine's setting applies
            return template
        return template.with_content_format(content_format)

    def _total_stats(self, core: EngineCore) -> SchedulerStats:
        return sum_stats([self._stats_before_reset, core.stats()])

    def _reset_core(self, core: EngineCore, request_states: list[RequestState]) -> None:
        """Drops the requests of a call that was interrupted, and keeps the metrics."""
        stats = self._total_stats(core)
        core.reset()
        self._stats_before_reset = replace(stats, num_running=0, num_waiting=0, cache_usage=0.0)
        self._metrics.by_replica[0].record_dropped(
            sum(not each.finished() for state in request_states for each in state.output.outputs)
        )

    def _run_job(self, job: PoolingJob, use_tqdm: bool) -> PoolingJob:
        self._run_engine(job.request_states, use_tqdm, activity="Pooling")
        return job

    def _run_engine(
        self, request_states: list[RequestState], use_tqdm: bool, activity: str = "Generating"
    ) -> list[RequestOutput]:
        """Adds the requests to the engine core, and steps it until all have finished."""
        with self._lock:
            core = self._require_core()
            state_by_id = {}
            try:
                for state in request_states:
                    for request in state.requests:
                        state_by_id[request.request_id] = state
                        core.add_request(request)
                with _progress_bar(len(state_by_id), activity, use_tqdm) as progress_bar:
                    while core.has_work():
                        num_finished = _step(core, state_by_id, self._metrics)
                        progress_bar.update(num_finished)
            except BaseException:  # Ctrl-C too: the next call must not inherit half a step
                self._reset_core(core, request_states)
                raise
        return [state.output for state in request_states]


def _progress_bar(total: int, activity: str, use_tqdm: bool) -> tqdm[NoReturn]:
    disable = None if use_tqdm else True  # None: shown only on a terminal
    return tqdm(total=total, desc=activity, unit="seq", disable=disable)


def _step(core: EngineCore, state_by_id: Mapping[int, RequestState], metrics: EngineMetrics) -> int:
    """Runs one engine step and applies its updates. Returns how many completions finished."""
    num_finished = 0
    for update in core.step():
        state = state_by_id[update.request_id]
        processed = state.apply(update)
        metrics.record(processed)
        completion = processed.completion
        if completion.finish_reason == "error":
            logger.warning("Request %s failed: %s", state.output.request_id, completion.stop_reason)
        if completion.finished():
            # After a stop string, the core is still running it.
            core.abort_request(update.request_id)
            num_finished += 1
    return num_finished


def _with_multi_modal_data(prompt: object, data: object) -> object:
    name = "multi_modal_data"
    fields = as_prompt_dict(prompt)
    if data is None or not isinstance(fields, Mapping):
        return prompt
    if fields.get(name) is not None:
        raise RequestError(f"give {name} in the prompt or as a keyword, not both", name)
    return {**fields, name: data}


def _as_conversation_list(messages: object) -> Sequence[object]:
    if isinstance(messages, list | tuple) and messages and isinstance(messages[0], list | tuple):
        return messages
    return [messages]


def _zip_inputs(
    prompts: Sequence[object], params: object, priority: object, lora_request: object
) -> list[_RequestInputs]:
    """Pairs each prompt with its sampling parameters, priority and LoRA request."""
    all_params = _broadcast("sampling_params", params, len(prompts))
    priorities = _broadcast("priority", 0 if priority is None else priority, len(prompts))
    lora_requests = _broadcast("lora_request", lora_request, len(prompts))
    return list(map(_RequestInputs, prompts, all_params, priorities, lora_requests))


def _broadcast(name: str, value: object, num_prompts: int) -> list[object]:
    """Returns one value per prompt, from a single value or from a list of the right length."""
    if not isinstance(value, list | tuple):
        return [value for _ in range(num_prompts)]
    if len(value) != num_prompts:
        raise RequestError(
            f"there are {num_prompts} prompts, but {name} has {len(value)} entries", name
        )
    return list(value)


def _process_each(
    batch: Sequence[_RequestInputs], process: Callable[[_RequestInputs], RequestState], noun: str
) -> list[RequestState]:
    """Processes every request. In a batch, an error says which one it is about: "prompt 3: "."""
    request_states = []
    for index, inputs in enumerate(batch):
        try:
            request_states.append(process(inputs))
        except RequestError as error:
            prefix = f"{noun} {index}: " if len(batch) > 1 else ""
            raise RequestError(f"{prefix}{error}", error.param) from None
    return request_states
