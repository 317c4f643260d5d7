"""Tokenizes prompts in bounded memory, however long they are."""

from manyrail.frontend.errors import ContextLengthError
from manyrail.frontend.params import PromptDict
from manyrail.frontend.validation.fields import check_integer, check_text, check_truncation
from manyrail.sdk.errors import RequestError
from manyrail.text import tokenizer_slices
from manyrail.text.control_tokens import ChatPrompt
from manyrail.text.model_metadata import ModelMetadata

_CHARS_PER_SLICE = 1 << 16


class PromptTokenizer:
    """Turns text, or a rendered chat template, into token ids.

    In each method, `param` is the request field that an error names.
    """

    def __init__(self, model_metadata: ModelMetadata, max_model_len: int) -> None:
        self._model_metadata = model_metadata
        self._max_model_len = max_model_len

    def encode(self, prompt: object, add_special_tokens: bool, param: str = "prompt") -> list[int]:
        """Returns the token ids of a text, even one that is longer than the context."""
        text, encode_span = self._span_encoder(prompt, add_special_tokens, param)
        return tokenizer_slices.encode_whole(encode_span, len(text))

    def tokenize_prompt(
        self,
        prompt: str | ChatPrompt,
        add_special_tokens: bool,
        param: str = "prompt",
        truncate_to: int | None = None,
    ) -> PromptDict:
        """Returns a prompt's text and token ids.

        A prompt of more than `truncate_to` tokens keeps only that many of its last ones, and no
        text. Chat templates write their own BOS, so pass `add_special_tokens=False` for them.
        """
        text, encode_span = self._span_encoder(prompt, add_special_tokens, param)
        # Truncating to more than the context length cannot make a prompt fit.
        if truncate_to is None or truncate_to > self._max_model_len:
            self._reject_if_far_too_long(encode_span, len(text), param)
            return {"prompt": text, "prompt_token_ids": encode_span(0, len(text))}

        # One extra token shows whether anything was cut off.
        token_ids = tokenizer_slices.encode_tail(encode_span, len(text), truncate_to + 1)
        if len(token_ids) > truncate_to:
            if isinstance(prompt, ChatPrompt):
                _check_images_are_kept(prompt, truncate_to)
            return {"prompt_token_ids": token_ids[1:]}
        return {"prompt": text, "prompt_token_ids": token_ids}

    def resolve_truncation(self, truncate_prompt_tokens: object, max_tokens: object) -> int | None:
        """Returns how many prompt tokens to keep. -1 asks for as many as fit beside the output."""
        truncate_to = check_truncation(truncate_prompt_tokens)
        if truncate_to != -1:
            return truncate_to
        if max_tokens is not None:
            room = self._max_model_len - check_integer("max_tokens", max_tokens, low=0, high=None)
            if room > 0:
                return room
        return self._max_model_len - 1  # the output has no limit, so reserve only one token for it

    def _span_encoder(
        self, prompt: object, add_special_tokens: bool, param: str
    ) -> tuple[str, tokenizer_slices.EncodeSpan]:
        """Returns the prompt's text, and a function that tokenizes `text[start:end]`."""
        if isinstance(prompt, ChatPrompt):
            text = check_text(param, prompt.text)
            return text, lambda start, end: prompt.encode(start, end, add_special_tokens)
        text = check_text(param, prompt)
        tokenizer = self._model_metadata.require_tokenizer(param)
        return text, lambda start, end: tokenizer.encode(text[start:end], add_special_tokens)

    def _reject_if_far_too_long(
        self, encode_span: tokenizer_slices.EncodeSpan, num_chars: int, param: str
    ) -> None:
        """Rejects a text of over twice the context length, without tokenizing it all at once.

        Tokenizing takes about 250 bytes of memory per character, so the tokens are counted slice
        by slice. Slicing adds a few tokens, but cannot double their number.
        """
        num_tokens = 0
        for end in range(_CHARS_PER_SLICE, num_chars, _CHARS_PER_SLICE):
            num_special_tokens = len(encode_span(0, 0))  # such as BOS, added to every slice
            num_tokens += len(encode_span(end - _CHARS_PER_SLICE, end)) - num_special_tokens
            if num_tokens > 2 * self._max_model_len:
                estimate = num_tokens * num_chars // end
                size = f"the prompt has about {estimate} tokens"
                raise ContextLengthError(size, estimate, self._max_model_len, param)


def _check_images_are_kept(prompt: ChatPrompt, truncate_to: int) -> None:
    offset = prompt.images_start
    if offset is None:
        return

    def encode_span(start: int, end: int) -> list[int]:
        return prompt.encode(offset + start, offset + end, add_special_tokens=False)

    tail = tokenizer_slices.encode_tail(encode_span, len(prompt.text) - offset, truncate_to + 1)
    if len(tail) > truncate_to:
        raise RequestError(
            f"keeping only the last {truncate_to} tokens would cut an image; leave the image out, "
            "or keep more",
            "truncate_prompt_tokens",
        )
