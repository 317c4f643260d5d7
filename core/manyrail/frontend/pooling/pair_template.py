"""Writes a query and a document into a reranker's chat template."""

from itertools import takewhile

from manyrail.sdk.errors import CheckpointError, RequestError
from manyrail.text.chat.control_token_filter import ChatInputs, ControlTokenFilter
from manyrail.text.chat.template import ChatTemplate
from manyrail.text.tokenizer import Tokenizer

_ROLES = ("system", "query", "document")


class PairTemplate:
    """Only the template writes control tokens: one that is spelled in a text stays text."""

    def __init__(self, source: str, tokenizer: Tokenizer) -> None:
        self._special_tokens = tokenizer.special_tokens
        template = ChatTemplate(source, tokenizer.special_tokens)
        try:
            self._template = template.compile()
            self._filter = ControlTokenFilter(template, tokenizer, markers=())
            samples = [self.encode("", *pair) for pair in (("a", "a"), ("1 2", "a"), ("a", "1 2"))]
        except RequestError as error:
            raise CheckpointError(f"the reranker's template cannot be used: {error}") from None
        if samples[0] in samples[1:]:
            raise CheckpointError("the reranker's template leaves out the query or the document")
        columns = zip(*map(reversed, samples), strict=False)
        shared = takewhile(lambda column: len(set(column)) == 1, columns)
        self.suffix = [column[0] for column in shared][::-1]
        """The tokens after the last text. The score is read there, so truncation keeps them."""

    def encode(self, instruction: str, query: str, document: str) -> list[int]:
        texts = [instruction, query, document] if instruction else [query, document]
        # The filter knows only the roles of a chat, so ours are put in after it.
        messages = [{"role": "user", "content": text} for text in texts]
        prompt = self._filter.render(ChatInputs(messages, None, {}), self._render)
        return prompt.encode(0, len(prompt.text), add_special_tokens=False)

    def _render(self, inputs: ChatInputs) -> str:
        roles = _ROLES[-len(inputs.messages) :]
        messages = [
            message | {"role": role} for message, role in zip(inputs.messages, roles, strict=True)
        ]
        try:
            return self._template.render(
                self._special_tokens,
                messages=messages,
                tools=None,
                documents=None,
                add_generation_prompt=False,
            )
        except Exception as error:  # a template is a program, and can fail in any way
            raise RequestError(f"failed in the template: {error}") from None
