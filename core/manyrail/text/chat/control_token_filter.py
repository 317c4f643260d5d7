"""Prevents control-token injection: text in a message must not become a token like `<|im_end|>`.

Searching the client's text is not enough: a token can be split over two fields, or be completed by
what the template adds or removes. So a random sentinel is inserted wherever the text could be part
of a control token. If there is any such place, the conversation is rendered again, and the control
tokens that are still intact in that rendering are the template's own.
"""

import re
import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any

from manyrail.sdk.errors import RequestError
from manyrail.text.chat.messages import REASONING_KEYS, ChatMessages
from manyrail.text.chat.template import ChatTemplate
from manyrail.text.control_tokens import ChatPrompt, ControlTokens, compile_any_of, token_spans
from manyrail.text.tokenizer import Tokenizer
from manyrail.text.tools.reasoning import THINK

# A template may build a token from one of these, as in `<|user|>`.
_ROLES = {"system", "developer", "user", "assistant", "tool", "ipython", "observation"}
_MESSAGE_FIELDS = (
    "role",
    "content",
    "name",
    "tool_calls",
    "tool_call_id",
    "id",
    "function",
    "arguments",
)
_SCHEMA_KEYS = "type properties required description items enum const default format title nullable"
_SCHEMA_TYPES = "object array string number integer boolean null"
# The template keywords inside these fields, whose other strings are the client's own data.
_TEMPLATE_KEYWORDS_UNDER_KEY: dict[object, Set[str]] = {
    "arguments": set(),
    "parameters": {*_SCHEMA_KEYS.split(), *_SCHEMA_TYPES.split()},
}
_MODEL_OUTPUT_FIELDS = ("content", *REASONING_KEYS)
_SLICE_CHARS = 1 << 16
# Recognizes the control tokens that a model writes around its reasoning and tool calls.
_OUTPUT_MARKER_NAME = re.compile(
    r"(?i)think|thought|reasoning|(tool|function).?(call|sep)|arg_(key|val)"
)


@dataclass(frozen=True)
class ChatInputs:
    """The messages, tools and `chat_template_kwargs` of a request, as built-in types."""

    messages: ChatMessages
    tools: Sequence[Mapping[str, Any]] | None
    template_kwargs: Mapping[str, Any]


class ControlTokenFilter:
    """Renders conversations so that only the template writes control tokens.

    There are two exceptions. An assistant message may contain reasoning and tool-call `markers`,
    since the model wrote them. A string in `chat_template_kwargs` may contain reasoning tags.
    """

    def __init__(
        self, template: ChatTemplate, tokenizer: Tokenizer, markers: Iterable[str]
    ) -> None:
        markers = set(markers)
        template_text = "\0".join([*template.template_text(), *markers])
        self._control_tokens = ControlTokens(tokenizer, template_text)
        token_texts = self._control_tokens.ids.keys()
        # Digits survive escaping and changes of case. Only the first is a 9, so that two sentinels
        # can never overlap.
        self._sentinel = "9" + "".join(secrets.choice("012345678") for _ in range(11))

        # A delimiter is punctuation at either end of a control token, such as `<` or `]`.
        self._opening_delimiters = {token[0] for token in token_texts if _is_delimiter(token[0])}
        self._closing_delimiters = {token[-1] for token in token_texts if _is_delimiter(token[-1])}
        self._undelimited_tokens = compile_any_of(
            token for token in token_texts if not _is_delimiter(token[0])
        )
        self._token_substrings: set[str] = set()
        for token in token_texts:
            self._token_substrings |= _substrings(token.lower())

        # A template keyword is a word that the template may compare with, such as "content". A
        # sentinel in one would make the second rendering take another branch.
        literals = template.literals_and_attribute_names()
        self._template_keywords = {*literals, *_MESSAGE_FIELDS, *REASONING_KEYS}
        # Such as `<tools>`: the template looks for it, but it is ordinary text to the tokenizer.
        non_control_tags = set(filter(self._is_non_control_tag, literals))
        markers.update(filter(_OUTPUT_MARKER_NAME.search, token_texts))
        self._non_control_tags = compile_any_of(non_control_tags)
        self._allowed_in_template_kwargs = compile_any_of(non_control_tags | set(THINK.markers))
        self._allowed_in_assistant_text = compile_any_of(non_control_tags | markers)

    def render(self, inputs: ChatInputs, render_text: Callable[[ChatInputs], str]) -> ChatPrompt:
        """Renders a prompt with `render_text`, and locates the template's own control tokens."""
        text = render_text(inputs)
        segments = self._control_tokens.pattern.split(text)
        try:
            with_sentinels = self._add_sentinels_to_inputs(inputs)
            is_changed = with_sentinels != inputs
        except RecursionError:
            raise RequestError("the conversation is nested too deeply", "messages") from None
        if is_changed:
            safe_segments = self._split_and_strip_sentinels(render_text(with_sentinels))
            if safe_segments[1::2] != segments[1::2]:  # the client's text formed a control token
                segments = safe_segments
                text = "".join(safe_segments)
        return ChatPrompt(text, token_spans(segments), self._control_tokens)

    def _split_and_strip_sentinels(self, text: str) -> list[str]:
        """Splits a rendering into alternating text and control tokens, without the sentinels."""
        segments = []
        plain_text = []  # the text since the last token
        for part in self._slices(text):
            start = 0
            for token in self._control_tokens.pattern.finditer(part):
                # A token of one character cannot be broken, so its sentinel follows it.
                if len(token[0]) > 1 or not part.startswith(self._sentinel, token.end()):
                    plain_text.append(part[start : token.start()].replace(self._sentinel, ""))
                    segments += ["".join(plain_text), token[0]]
                    plain_text = []
                    start = token.end()
            plain_text.append(part[start:].replace(self._sentinel, ""))
        return [*segments, "".join(plain_text)]

    def _slices(self, text: str) -> Iterator[str]:
        """Splits a long text after sentinels, so that no regex search holds the GIL for long."""
        start = 0
        while True:
            position = text.find(self._sentinel, start + _SLICE_CHARS)
            if position < 0:
                break
            end = position + len(self._sentinel)
            yield text[start:end]
            start = end
        yield text[start:]

    def _add_sentinels_to_inputs(self, inputs: ChatInputs) -> ChatInputs:
        """Returns a copy with sentinels wherever the text could be part of a control token."""
        messages = [self._add_sentinels_to_message(message) for message in inputs.messages]
        tools = self._add_sentinels_to_data(inputs.tools, self._template_keywords)
        template_kwargs = {
            name: self._add_sentinels_to_template_kwarg(value)
            for name, value in inputs.template_kwargs.items()
        }
        return ChatInputs(messages, tools, template_kwargs)

    def _add_sentinels_to_template_kwarg(self, value: object) -> object:
        if isinstance(value, str):
            return self._add_sentinels_to_text(
                value, self._allowed_in_template_kwargs, self._template_keywords
            )
        return self._add_sentinels_to_data(value, self._template_keywords)

    def _add_sentinels_to_message(self, message: dict[str, Any]) -> dict[str, Any]:
        is_from_model = message["role"] == "assistant"
        with_sentinels = {}
        for key, value in message.items():
            if key == "role":
                with_sentinels[key] = self._add_sentinels_to_text(
                    value, self._non_control_tags, _ROLES
                )
            elif is_from_model and key in _MODEL_OUTPUT_FIELDS and isinstance(value, str):
                with_sentinels[key] = self._add_sentinels_to_text(
                    value, self._allowed_in_assistant_text, self._template_keywords
                )
            else:
                with_sentinels |= self._add_sentinels_to_data({key: value}, self._template_keywords)
        return with_sentinels

    def _add_sentinels_to_data(self, value: Any, template_keywords: Set[str]) -> Any:
        if isinstance(value, str):
            return self._add_sentinels_to_text(value, self._non_control_tags, template_keywords)
        if isinstance(value, list | tuple):
            return type(value)(
                [self._add_sentinels_to_data(item, template_keywords) for item in value]
            )
        if not isinstance(value, dict):
            return value
        with_sentinels = {}
        for key, item in value.items():
            item_words = template_keywords
            if template_keywords is self._template_keywords:  # not yet inside client-defined data
                item_words = _TEMPLATE_KEYWORDS_UNDER_KEY.get(key, template_keywords)
            with_sentinels[self._add_sentinels_to_data(key, template_keywords)] = (
                self._add_sentinels_to_data(item, item_words)
            )
        return with_sentinels

    def _add_sentinels_to_text(
        self, text: str, allowed_tags: re.Pattern[str], template_keywords: Set[str]
    ) -> str:
        """Inserts sentinels at a string's delimiters, except those of `allowed_tags`.

        A string that could be the middle of a control token gets one too, unless it is a keyword.
        """
        segments = allowed_tags.split(text)
        segments[::2] = map(self._add_sentinels_at_delimiters, segments[::2])
        with_sentinels = "".join(segments)
        stripped = text.strip()
        is_untouched = len(segments) == 1 and with_sentinels == text
        if not is_untouched or text in template_keywords:
            return with_sentinels
        if stripped.lower() in self._token_substrings:  # the template may supply both delimiters
            return text.replace(stripped, stripped + self._sentinel, 1)
        return with_sentinels

    def _add_sentinels_at_delimiters(self, text: str) -> str:
        def break_token(match: re.Match[str]) -> str:
            token = match[0]
            return token[0] + self._sentinel + token[1:]

        text = self._undelimited_tokens.sub(break_token, text)
        for delimiter in self._closing_delimiters:
            text = text.replace(delimiter, self._sentinel + delimiter)
        for delimiter in self._opening_delimiters:
            text = text.replace(delimiter, delimiter + self._sentinel)
        return text

    def _is_non_control_tag(self, text: str) -> bool:
        """Whether `text` has delimiters only at its ends, and is no part of any control token."""
        delimiters = self._opening_delimiters | self._closing_delimiters
        return (
            text[:1] in self._opening_delimiters - self._closing_delimiters
            and text[-1:] in self._closing_delimiters - self._opening_delimiters
            and delimiters.isdisjoint(text[1:-1])
            and text.lower() not in self._token_substrings
        )


def _is_delimiter(character: str) -> bool:
    return not (character.isalnum() or character.isspace() or character == "_")


def _substrings(text: str) -> set[str]:
    return {text[start:end] for end in range(len(text) + 1) for start in range(end)}
