"""Validates and tokenizes user requests. Every request that the scheduler sees is built here."""

import itertools
import random
import secrets
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from manyrail.checkpoints.generation_config import GENERATION_CONFIG, sampling_defaults_error
from manyrail.config.engine import EngineSettings
from manyrail.discovery import Plugins
from manyrail.engine.parallel_sampling import expand_samples
from manyrail.frontend.cache_breakpoints import find_cache_breakpoints
from manyrail.frontend.errors import ContextLengthError
from manyrail.frontend.image_loader import ImageLoader
from manyrail.frontend.multimodal import MultimodalProcessor, PreparedImage
from manyrail.frontend.output_processor import RequestState
from manyrail.frontend.params import PromptDict, SamplingParams
from manyrail.frontend.prompt_tokenizer import PromptTokenizer
from manyrail.frontend.validation.fields import (
    check_cache_salt,
    check_integer,
    check_text,
    check_token_ids,
    raise_invalid,
)
from manyrail.frontend.validation.logits_processors import LogitsProcessorValidator
from manyrail.frontend.validation.lora import LoRAValidator
from manyrail.frontend.validation.sampling import RequestLimits, check_sampling_params
from manyrail.frontend.validation.structured_output import StructuredOutputValidator
from manyrail.frontend.validation.thinking_budget import ReplyReasoning, ThinkingBudgetValidator
from manyrail.scheduling.encoder_cache import ImageLimits
from manyrail.sdk.errors import RequestError, SettingsError
from manyrail.sdk.scheduling import Request
from manyrail.sdk.step import SamplingSpec
from manyrail.text.model_metadata import ModelMetadata


class _DefaultMinTokens(int):
    """A `min_tokens` that comes from the model's generation config, and not from the user.

    The mark is on the value, so that it survives when users copy and edit the default parameters.
    """


@dataclass(frozen=True)
class _TokenizedPrompt:
    text: str | None
    token_ids: list[int]
    cache_salt: str
    images: Sequence[PreparedImage]

    def truncated(self, truncate_to: int | None) -> "_TokenizedPrompt":
        """Keeps the last tokens of a longer prompt, and none of its text."""
        if truncate_to is None or len(self.token_ids) <= truncate_to:
            return self
        if self.images:
            name = "truncate_prompt_tokens"
            raise RequestError(f"{name} cannot cut a prompt that has images", name)
        return replace(self, text=None, token_ids=self.token_ids[-truncate_to:])


class InputProcessor:
    """Turns prompts and sampling parameters into engine requests, or raises `RequestError`.

    Arguments that come straight from the user are typed `object`, and validated here.
    """

    def __init__(
        self,
        settings: EngineSettings,
        model_metadata: ModelMetadata,
        plugins: Plugins,
        max_model_len: int,
        takes_snapshots: bool = False,
        image_limits: ImageLimits | None = None,
        no_images_reason: str = "it has no vision tower",
    ) -> None:
        self._settings = settings
        self._model_metadata = model_metadata
        self._max_model_len = max_model_len
        self._takes_snapshots = takes_snapshots
        self._limits = RequestLimits(
            vocab_size=model_metadata.model_config.vocab_size,
            max_logprobs=settings.max_logprobs,
            max_n=settings.max_n,
            max_stop_strings=settings.max_stop_strings,
            max_stop_length=settings.max_stop_length,
            max_logit_bias_or_stop_tokens=settings.max_token_rules,
        )
        self.prompt_tokenizer = PromptTokenizer(model_metadata, max_model_len)
        self.multimodal = MultimodalProcessor(
            settings, model_metadata, max_model_len, image_limits, no_images_reason
        )
        self.image_loader = ImageLoader(settings, self.multimodal)
        self.validate_lora_request = LoRAValidator(settings, model_metadata.model_config)
        self.check_structured_outputs = StructuredOutputValidator(settings, model_metadata)
        self._check_logits_processors = LogitsProcessorValidator(plugins.processors)
        self._check_thinking_budget = ThinkingBudgetValidator(settings, model_metadata)
        self._request_ids = itertools.count()
        self._seed_rng = (
            random.SystemRandom() if settings.seed is None else random.Random(settings.seed)
        )
        # A bad generation config fails at start-up, not in every request.
        try:
            self._check_params(self.make_sampling_params())
        except RequestError as error:
            if settings.override_generation_config:
                raise SettingsError(f"with override_generation_config, {error}") from None
            raise sampling_defaults_error(f"{GENERATION_CONFIG}: {error}") from None

    def process_inputs(
        self,
        prompt: object,
        params: SamplingParams | None,
        priority: object = 0,
        lora_request: object = None,
        num_turns_after_query: int = 0,
        chat_images: Sequence[PreparedImage] = (),
        chat_reasoning: ReplyReasoning | None = None,
        add_special_tokens: bool = True,
    ) -> RequestState:
        """Processes one prompt. See `process_batch`."""
        states = self.process_batch(
            [prompt],
            params,
            priority,
            lora_request,
            num_turns_after_query,
            chat_images,
            chat_reasoning,
            add_special_tokens,
        )
        return states[0]

    def process_batch(
        self,
        prompts: Iterable[object],
        params: SamplingParams | None,
        priority: object = 0,
        lora_request: object = None,
        num_turns_after_query: int = 0,
        chat_images: Sequence[PreparedImage] = (),
        chat_reasoning: ReplyReasoning | None = None,
        add_special_tokens: bool = True,
    ) -> list[RequestState]:
        """Processes prompts that share their parameters, and returns a state for each.

        A state's `requests` are ready for the engine core: one for each of its `n` completions.
        `num_turns_after_query` is for chats: see `find_cache_breakpoints`. `chat_images` are those
        that a chat's prompt has written out already. `chat_reasoning` is how its replies reason.
        """
        # Validate what the prompts share, once.
        if params is None:
            params = self.make_sampling_params()
        params = self._check_params(params)
        sampling_spec = self._build_sampling_spec(params)
        checked_priority = self.check_priority(priority)
        _check_some_token_is_allowed(sampling_spec)
        adapter = self.validate_lora_request(lora_request)
        truncate_to = self.prompt_tokenizer.resolve_truncation(
            params.truncate_prompt_tokens, params.max_tokens
        )

        # Tokenize each prompt, and build its engine requests.
        request_states = []
        for raw_prompt in prompts:
            prompt = self._parse_and_tokenize(
                raw_prompt, chat_images, add_special_tokens, truncate_to
            )
            if adapter and prompt.images:
                self.validate_lora_request.check_takes_images(adapter)
            image_spans, image_tiles = self.multimodal.locate(
                prompt.token_ids, prompt.images, prompt.cache_salt
            )
            seed = self._seed_rng.getrandbits(64) if params.seed is None else params.seed
            parent_request = Request(
                request_id=-1,  # `expand_samples` gives each of the n copies its own
                prompt_token_ids=self.multimodal.within_vocabulary(prompt.token_ids, image_spans),
                max_tokens=self._resolve_max_tokens(len(prompt.token_ids), params),
                sampling=replace(sampling_spec, seed=seed),
                priority=checked_priority,
                cache_salt=self._resolve_cache_salt(prompt.cache_salt, params.n),
                adapter=adapter,
                cache_breakpoints=self._cache_breakpoints(prompt.token_ids, num_turns_after_query),
                image_spans=image_spans,
                image_tiles=image_tiles,
                thinking_budget=self._check_thinking_budget(
                    params.thinking_token_budget, sampling_spec, prompt.token_ids, chat_reasoning
                ),
            )
            request_ids = [next(self._request_ids) for _ in range(params.n)]
            requests = expand_samples(parent_request, request_ids)
            state = RequestState(prompt.text, params, requests, self._model_metadata.tokenizer)
            state.lora_request = lora_request
            request_states.append(state)
        return request_states

    def continue_prompt(self, parent: RequestState, token_ids: Sequence[int]) -> RequestState:
        """Returns a request like `parent`, whose prompt goes on with `token_ids`."""
        (request,) = parent.requests
        request = replace(
            request,
            request_id=next(self._request_ids),
            prompt_token_ids=[*request.prompt_token_ids, *token_ids],
        )
        return RequestState(None, parent.params, [request], self._model_metadata.tokenizer)

    def validate_params(self, params: SamplingParams) -> None:
        """Raises `RequestError` if these parameters would be rejected with any prompt."""
        sampling_spec = self._build_sampling_spec(self._check_params(params))
        _check_some_token_is_allowed(sampling_spec)

    def make_sampling_params(self, **overrides: Any) -> SamplingParams:
        """Returns the sampling parameters of the model's generation config, with `overrides`."""
        defaults = dict(self._model_metadata.sampling_defaults)
        if type(defaults.get("min_tokens")) is int:
            defaults["min_tokens"] = _DefaultMinTokens(defaults["min_tokens"])
        return SamplingParams(**(defaults | overrides))

    def _check_params(self, params: object) -> SamplingParams:
        """Returns a validated and normalized copy of the sampling parameters."""
        if not isinstance(params, SamplingParams):
            raise_invalid("sampling_params", "a SamplingParams", params)
        if not isinstance(params.min_tokens, _DefaultMinTokens):
            return check_sampling_params(params, self._limits)

        # The user did not ask for this min_tokens, so a conflict lowers it and is not an error.
        min_tokens = check_integer("min_tokens", params.min_tokens, low=0)
        checked = check_sampling_params(replace(params, min_tokens=0), self._limits)
        if checked.structured_outputs is not None or checked.allowed_token_ids is not None:
            return checked  # either may allow nothing but EOS, which min_tokens would mask
        if checked.max_tokens is not None:
            min_tokens = min(min_tokens, checked.max_tokens)
        return replace(checked, min_tokens=_DefaultMinTokens(min_tokens))

    def _build_sampling_spec(self, params: SamplingParams) -> SamplingSpec:
        """Converts validated parameters to the engine's form, with bad words as token ids."""
        spec = SamplingSpec(
            temperature=params.temperature,
            min_p=params.min_p,
            top_k=params.top_k,
            top_p=params.top_p,
            presence_penalty=params.presence_penalty,
            frequency_penalty=params.frequency_penalty,
            repetition_penalty=params.repetition_penalty,
            logit_bias=params.logit_bias or {},
            allowed_token_ids=params.allowed_token_ids,
            bad_token_sequences=self._tokenize_bad_words(params.bad_words or []),
            eos_token_ids=frozenset() if params.ignore_eos else self._model_metadata.eos_token_ids,
            stop_token_ids=frozenset(params.stop_token_ids or ()),
            min_tokens=params.min_tokens,
            num_logprobs=params.logprobs,
            num_prompt_logprobs=params.prompt_logprobs,
            processors=self._check_logits_processors(params.logits_processors),
        )
        grammar = self.check_structured_outputs(params)
        if grammar is None:
            return spec
        return replace(
            spec,
            grammar=grammar.lark,
            grammar_group_id=grammar.group_id,  # the n samples share one time limit for masks
            grammar_compile_seconds=grammar.compile_seconds,
        )

    def _tokenize_bad_words(self, bad_words: list[str]) -> list[list[int]]:
        """Tokenizes each word both with and without a leading space, since the tokens differ."""
        variants = []
        for word in bad_words:
            if word.strip():
                variants += [word.lstrip(), " " + word.lstrip()]
        variants += [word for word in bad_words if not word.strip()]  # whitespace, as given

        sequences = []
        for variant in variants:
            token_ids = self.prompt_tokenizer.encode(
                variant, add_special_tokens=False, param="bad_words"
            )
            if token_ids:
                sequences.append(check_token_ids("bad_words", token_ids, self._limits.vocab_size))
        return sequences

    def check_priority(self, value: object) -> int:
        priority = check_integer("priority", value)
        if priority != 0 and self._settings.scheduling_policy == "fcfs":
            raise RequestError("priority needs scheduling_policy to be 'priority'", "priority")
        return priority

    def _parse_and_tokenize(
        self,
        prompt: object,
        chat_images: Sequence[PreparedImage],
        add_special_tokens: bool,
        truncate_to: int | None,
    ) -> _TokenizedPrompt:
        """Validates a `Prompt`, and tokenizes it unless it has token ids."""
        fields = as_prompt_dict(prompt)
        if not isinstance(fields, Mapping) or not fields.keys() & {"prompt", "prompt_token_ids"}:
            raise_invalid("prompt", 'text, token ids or {"prompt_token_ids": [...]}', prompt)
        for key in fields:
            if key not in PromptDict.__annotations__:
                raise RequestError(f"{key!r} is not supported in a prompt", "prompt")

        cache_salt = check_cache_salt(fields.get("cache_salt"))
        data = fields.get("multi_modal_data")
        images = [] if data is None else self.multimodal.prepare_data(data)

        text = fields.get("prompt")
        token_ids = fields.get("prompt_token_ids")
        if token_ids is None:
            text = check_text("prompt", text)
            expanded = self.multimodal.expand_text(text, images) if images else text
            tokenized = self.prompt_tokenizer.tokenize_prompt(
                expanded, add_special_tokens, truncate_to=None if images else truncate_to
            )
            token_ids = tokenized["prompt_token_ids"]
            if "prompt" not in tokenized:  # it was cut
                text = None
        elif text is not None:
            text = check_text("prompt", text)

        vocab_size = (
            self.multimodal.vocab_size if images or chat_images else self._limits.vocab_size
        )
        token_ids = check_token_ids("prompt", token_ids, vocab_size)
        if not token_ids:
            raise RequestError("the prompt has no tokens", "prompt")
        came_tokenized = fields.get("prompt_token_ids") is not None
        if images and came_tokenized:
            token_ids = self.multimodal.expand_token_ids(token_ids, images)
        # Token ids may be any at all, as a benchmark's are, and those of the server's completions.
        if not (images or came_tokenized):
            self.multimodal.check_no_placeholder(token_ids)
        whole = _TokenizedPrompt(text, token_ids, cache_salt, images or chat_images)
        return whole.truncated(truncate_to)

    def _resolve_max_tokens(self, num_prompt_tokens: int, params: SamplingParams) -> int:
        """Caps `max_tokens` at the end of the context. Raises if the prompt leaves too little."""
        num_available = self._max_model_len - num_prompt_tokens
        num_required = 0 if params.max_tokens == 0 else 1
        if not isinstance(params.min_tokens, _DefaultMinTokens):
            num_required = max(num_required, params.min_tokens)
        if num_available < num_required:
            detail = f" and needs room for {num_required} more" if num_available >= 0 else ""
            size = f"the prompt has {num_prompt_tokens} tokens{detail}"
            num_tokens = num_prompt_tokens + num_required
            raise ContextLengthError(size, num_tokens, self._max_model_len, "prompt")
        if params.max_tokens is None:
            return num_available
        return min(params.max_tokens, num_available)

    def _resolve_cache_salt(self, salt: str, n: int) -> str | None:
        """Returns the salt for the request's block hashes. None keeps it out of the cache."""
        if self._settings.enable_prefix_caching:
            return salt
        if n > 1:
            # With a unique salt, the n completions share their prompt's blocks with nobody else.
            return secrets.token_hex(16)
        return None

    def _cache_breakpoints(
        self, token_ids: list[int], num_turns_after_query: int
    ) -> tuple[int, ...]:
        """Only snapshots use them, and finding them takes a pass over the whole prompt."""
        if not self._takes_snapshots:
            return ()
        end_of_turn_ids = self._model_metadata.eos_token_ids
        return find_cache_breakpoints(token_ids, end_of_turn_ids, num_turns_after_query)


def as_prompt_dict(prompt: object) -> object:
    """Wraps text or token ids in a `PromptDict`, and returns anything else unchanged."""
    if isinstance(prompt, str):
        return {"prompt": prompt}
    if isinstance(prompt, list | tuple) or hasattr(prompt, "tolist"):
        return {"prompt_token_ids": prompt}
    return prompt


def _check_some_token_is_allowed(spec: SamplingSpec) -> None:
    """Rejects parameters that could mask every token of `allowed_token_ids` in some step."""
    if spec.allowed_token_ids is None:
        return
    maskable_ids = {sequence[-1] for sequence in spec.bad_token_sequences}
    if spec.min_tokens:
        maskable_ids |= spec.eos_token_ids | spec.stop_token_ids
    if maskable_ids.issuperset(spec.allowed_token_ids):
        raise RequestError(
            "bad_words or min_tokens can rule out all of allowed_token_ids", "allowed_token_ids"
        )
