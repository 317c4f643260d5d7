"""Loads what the frontend needs of a model: everything but the weights. Imports no torch."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from manyrail.checkpoints.generation_config import (
    GENERATION_CONFIG,
    eos_token_ids,
    sampling_defaults,
)
from manyrail.checkpoints.hub_access import HubAccess
from manyrail.checkpoints.model_config import ModelConfig
from manyrail.checkpoints.source import ModelSource
from manyrail.config.engine import EngineSettings
from manyrail.discovery import Plugins
from manyrail.models.registry import read_model_config
from manyrail.sdk.errors import RequestError, SettingsError
from manyrail.text.chat.template import (
    ChatTemplate,
    read_model_template,
    read_user_template,
    sanitize_template_kwargs,
)
from manyrail.text.tokenizer import Tokenizer
from manyrail.text.tokenizer_loader import load_tokenizer
from manyrail.text.tools.detection import detect_formats

if TYPE_CHECKING:
    from manyrail.text.grammar.compiler import Vocabulary


_PAIR_ROLES = ("query", "document")

TemplateFactory = Callable[[str], ChatTemplate]


@dataclass(frozen=True)
class ModelMetadata:
    """A model's config, tokenizer, chat template and generation defaults."""

    model_config: ModelConfig
    tokenizer: Tokenizer | None
    chat_template: ChatTemplate | None
    eos_token_ids: frozenset[int]
    sampling_defaults: dict[str, Any]
    new_chat_template: TemplateFactory
    """Makes a template from Jinja text, with the special tokens and the settings' variables."""
    response_template: object = None
    """The tokenizer config's description of the model's replies, unvalidated, if it has one."""

    def require_tokenizer(self, param: str) -> Tokenizer:
        """Returns the tokenizer, or rejects the request field `param`, which needs one."""
        if self.tokenizer is None:
            raise RequestError(f"{param} needs a tokenizer, but skip_tokenizer_init is set", param)
        return self.tokenizer

    def vocabulary(self) -> "Vocabulary":
        """Builds the vocabulary that grammars are compiled for. It is slow, and not cached."""
        from manyrail.text.grammar.compiler import Vocabulary

        tokenizer = self.require_tokenizer("structured_outputs")
        return Vocabulary.from_tokenizer(
            tokenizer, self.model_config.vocab_size, self.eos_token_ids
        )

    def get_chat_template(self, override: str | None = None) -> ChatTemplate:
        """Returns the chat template: `override` (Jinja text or a path), or else the model's."""
        self.require_tokenizer("messages")
        if override is not None:
            return self.new_chat_template(read_user_template(override))
        if self.chat_template is None:
            raise RequestError(
                "this model has no chat template; set chat_template (--chat-template) to a Jinja "
                "file, or send a plain prompt",
                "messages",
            )
        return self.chat_template


def open_model(settings: EngineSettings) -> ModelSource:
    """Locates the model's files: a local path, or a repository on the Hugging Face Hub."""
    return _open(settings, settings.model, settings.revision).as_model_of(settings)


def open_tokenizer(settings: EngineSettings, model: ModelSource) -> ModelSource:
    """Locates the tokenizer's files. They are read as they are stored, without `hf_overrides`."""
    name = settings.model if settings.tokenizer is None else settings.tokenizer
    if name != settings.model or settings.tokenizer_revision not in (None, settings.revision):
        return _open(settings, name, settings.tokenizer_revision)
    return replace(model, config_overrides={}) if model.config_overrides else model


def _open(settings: EngineSettings, name: str, revision: str | None) -> ModelSource:
    return ModelSource.open(name, revision, settings.trust_remote_code, HubAccess.of(settings))


def load_model_metadata(
    settings: EngineSettings, source: ModelSource, plugins: Plugins
) -> ModelMetadata:
    model_config = read_model_config(
        source, plugins, settings.model_impl, settings.trust_remote_code, settings.runner
    )
    generates = model_config.pooling is None
    eos_ids = eos_token_ids(source) if generates else set()
    generation_source = _generation_config_source(settings, source) if generates else None
    defaults = sampling_defaults(generation_source, settings.override_generation_config or {})
    if generation_source is not None:
        eos_ids |= eos_token_ids(generation_source, (GENERATION_CONFIG,))
    tokenizer = None
    template = None
    response_template = None
    new_template = _template_factory(settings, None)
    if settings.skip_tokenizer_init:
        defaults.pop("stop", None)  # stop strings need a detokenizer
    else:
        tokenizer_source = open_tokenizer(settings, source)
        tokenizer = load_tokenizer(tokenizer_source, settings.trust_remote_code)
        new_template = _template_factory(settings, tokenizer)
        template = _load_chat_template(settings, tokenizer_source, new_template)
        model_config = _with_pair_template(model_config, settings, template)
        tokenizer_config = tokenizer_source.read_json("tokenizer_config.json") or {}
        response_template = tokenizer_config.get("response_template")
        if tokenizer.eos_token_id is not None:
            eos_ids.add(tokenizer.eos_token_id)
    vocab_size = model_config.vocab_size
    valid_eos_ids = frozenset(token_id for token_id in eos_ids if 0 <= token_id < vocab_size)
    _check_auto_tool_choice(settings, template, response_template)
    return ModelMetadata(
        model_config, tokenizer, template, valid_eos_ids, defaults, new_template, response_template
    )


def _template_factory(settings: EngineSettings, tokenizer: Tokenizer | None) -> TemplateFactory:
    try:
        defaults = sanitize_template_kwargs(settings.default_chat_template_kwargs)
    except RequestError as error:
        raise SettingsError(f"default_chat_template_kwargs: {error}") from None
    special_tokens = tokenizer.special_tokens if tokenizer else {}
    return partial(
        ChatTemplate,
        variables={**special_tokens, **defaults},
        content_format=settings.chat_template_content_format,
    )


def _check_auto_tool_choice(
    settings: EngineSettings, template: ChatTemplate | None, response_template: object
) -> None:
    """With `enable_auto_tool_choice`, a missing parser fails at start-up and not in a request."""
    if not settings.enable_auto_tool_choice or settings.tool_call_parser is not None:
        return
    if template is None or detect_formats(template, response_template).tool_parser is None:
        raise SettingsError(
            "enable_auto_tool_choice needs a tool_call_parser: the checkpoint shows no known "
            "syntax of tool calls"
        )


def _load_chat_template(
    settings: EngineSettings, source: ModelSource, new_template: TemplateFactory
) -> ChatTemplate | None:
    if settings.chat_template is None:
        text = read_model_template(source)
        return None if text is None else new_template(text)
    template = new_template(read_user_template(settings.chat_template))
    try:
        template.compile()
    except RequestError as error:
        raise SettingsError(str(error)) from None
    return template


def _with_pair_template(
    model: ModelConfig, settings: EngineSettings, template: ChatTemplate | None
) -> ModelConfig:
    """A classifier often inherits a chat model's template, which knows no query or document."""
    pooling = model.pooling
    if pooling is None:
        return model
    if pooling.task != "classify" or pooling.output_size != 1:
        if settings.chat_template is not None:
            raise SettingsError(
                "chat_template is given, but among pooling models only rerankers use it"
            )
        return model
    if template is None:
        if pooling.needs_pair_template:
            raise SettingsError("this cross-encoder's chat template is missing; set chat_template")
        return model
    has_roles = all(re.search(f"['\"]{role}['\"]", template.source) for role in _PAIR_ROLES)
    if has_roles or pooling.needs_pair_template or settings.chat_template is not None:
        return replace(model, pooling=replace(pooling, pair_template=template.source))
    return model


def _generation_config_source(settings: EngineSettings, model: ModelSource) -> ModelSource | None:
    """Returns where to read the generation config from, or None to use no model defaults."""
    if settings.generation_config == "vllm":
        return None
    if settings.generation_config == "auto":
        return model
    folder = Path(os.path.expanduser(settings.generation_config))  # noqa: PTH111 - never raises
    if not (folder / GENERATION_CONFIG).is_file():
        raise SettingsError(
            f"generation_config must be auto, vllm, or a folder with a {GENERATION_CONFIG}, "
            f"not {settings.generation_config!r}"
        )
    return ModelSource(folder)
