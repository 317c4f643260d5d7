"""Turns calls of `embed`, `score` and `classify` into engine requests."""

import itertools
from collections.abc import Iterable
from dataclasses import replace

from manyrail.checkpoints.pooling_config import PoolingConfig
from manyrail.config.engine import EngineSettings
from manyrail.frontend.input_processor import InputProcessor
from manyrail.frontend.output_processor import RequestState
from manyrail.frontend.params import SamplingParams
from manyrail.frontend.pooling.job import Activation, PendingResult, PoolingJob
from manyrail.frontend.pooling.params import PoolingOptions
from manyrail.frontend.pooling.prompts import PromptBuilder, PromptRules, TokenizedInput
from manyrail.frontend.pooling.tasks import Task, require_task
from manyrail.frontend.pooling.validation import (
    Inputs,
    check_activations,
    check_inputs,
    check_prompt_rules,
    default_instruction,
)
from manyrail.frontend.validation.fields import check_cache_salt
from manyrail.sdk.errors import RequestError
from manyrail.sdk.scheduling import Request
from manyrail.sdk.step import SamplingSpec
from manyrail.text.model_metadata import ModelMetadata

# Every pooling request shares these, as it samples nothing.
_NO_SAMPLING_PARAMS = SamplingParams(max_tokens=0, detokenize=False)
_NO_SAMPLING_SPEC = SamplingSpec()


class PoolingProcessor:
    """Validates and tokenizes a call, or raises `RequestError`: always, if the model generates.

    Arguments that come straight from the user are typed `object`, and validated here.
    """

    def __init__(
        self,
        settings: EngineSettings,
        model_metadata: ModelMetadata,
        input_processor: InputProcessor,
        max_model_len: int,
    ) -> None:
        self._model_config = model_metadata.model_config
        self._input_processor = input_processor
        self._max_model_len = max_model_len
        self._caches_prefixes = settings.enable_prefix_caching
        self._request_ids = itertools.count()
        if config := self._model_config.pooling:
            self._prompts = PromptBuilder(config, model_metadata, max_model_len)

    def process_texts(self, task: Task, texts: object, options: PoolingOptions) -> PoolingJob:
        """Embeds or classifies each input."""
        config = self._require(task)
        rules = check_prompt_rules(options, config, self._max_model_len, for_pairs=False)
        inputs = self._check_inputs("input", texts, options)
        activations = check_activations(options.get("pooling_params"), config, len(inputs.contents))
        prompts = self._prompts.texts(inputs.contents, rules, "input")
        states = self._new_states(prompts, inputs.cache_salts, options)
        return PoolingJob(states, list(map(PendingResult, states, activations)), config.labels)

    def process_pairs(self, data_1: object, data_2: object, options: PoolingOptions) -> PoolingJob:
        """Scores each document against the one query, or against its own."""
        config = self._require("score")
        rules = check_prompt_rules(options, config, self._max_model_len, for_pairs=True)
        queries = self._check_inputs("query", data_1, options)
        documents = check_inputs("documents", data_2, self._model_config.vocab_size)
        num_pairs = len(documents.contents)
        if len(queries.contents) not in (1, num_pairs):
            raise RequestError(
                f"there are {len(queries.contents)} queries for {num_pairs} documents; "
                "give one query, or one for each",
                "query",
            )
        activations = check_activations(options.get("pooling_params"), config, num_pairs)
        if config.task == "embed":
            return self._cosine_job(queries, documents, rules, activations, options)

        prompts = self._prompts.pairs(queries.contents, documents.contents, rules)
        salts = zip(documents.cache_salts, itertools.cycle(queries.cache_salts))
        states = self._new_states(prompts, [own or shared for own, shared in salts], options)
        return PoolingJob(states, list(map(PendingResult, states, activations)), config.labels)

    def _cosine_job(
        self,
        queries: Inputs,
        documents: Inputs,
        rules: PromptRules,
        activations: list[Activation],
        options: PoolingOptions,
    ) -> PoolingJob:
        """Embeds each text once. An instruction is for the queries alone."""
        prompts = self._prompts.texts(queries.contents, rules, "query", rules.max_query_tokens)
        query_states = self._new_states(prompts, queries.cache_salts, options)
        rules = replace(rules, instruction=default_instruction(self._require("score")))
        prompts = self._prompts.texts(
            documents.contents, rules, "documents", rules.max_document_tokens
        )
        states = self._new_states(prompts, documents.cache_salts, options)
        results = [
            PendingResult(state, Activation("normalize", activation.dimensions), query)
            for state, activation, query in zip(states, activations, itertools.cycle(query_states))
        ]
        return PoolingJob(query_states + states, results, labels=())

    def _require(self, task: Task) -> PoolingConfig:
        require_task(self._model_config, task)
        assert self._model_config.pooling is not None
        return self._model_config.pooling

    def _check_inputs(self, param: str, values: object, options: PoolingOptions) -> Inputs:
        """Checks the inputs that an instruction would go before."""
        inputs = check_inputs(param, values, self._model_config.vocab_size)
        for name in ("prompt_name", "instruction"):
            if options.get(name) and any(isinstance(each, list) for each in inputs.contents):
                raise RequestError(f"{name} needs text, but {param} has token ids", name)
        return inputs

    def _new_states(
        self, prompts: Iterable[TokenizedInput], cache_salts: list[str], options: PoolingOptions
    ) -> list[RequestState]:
        priority = self._input_processor.check_priority(options.get("priority", 0))
        adapter = self._input_processor.validate_lora_request(options.get("lora_request"))
        shared_salt = check_cache_salt(options.get("cache_salt"))
        assert self._model_config.pooling is not None
        pad_token_id = self._model_config.pooling.pad_token_id
        states = []
        for index, (prompt, own_salt) in enumerate(zip(prompts, cache_salts, strict=True)):
            request = Request(
                request_id=next(self._request_ids),
                prompt_token_ids=_strip_padding(prompt.token_ids, pad_token_id),
                max_tokens=0,
                sampling=_NO_SAMPLING_SPEC,
                priority=priority,
                cache_salt=(own_salt or shared_salt) if self._caches_prefixes else None,
                adapter=adapter,
                pooling=prompt.spec,
                input_index=index,
            )
            states.append(RequestState(None, _NO_SAMPLING_PARAMS, [request], tokenizer=None))
        return states


def _strip_padding(token_ids: list[int], pad_token_id: int | None) -> list[int]:
    """A decoder is pooled at its last token, which its classifier wants to be no padding."""
    end = len(token_ids)
    while end > 1 and token_ids[end - 1] == pad_token_id:
        end -= 1
    return token_ids if end == len(token_ids) else token_ids[:end]
