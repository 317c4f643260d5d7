"""A request to `/v1/responses` as a chat request, whose errors name the fields that were sent."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from manyrail.frontend.errors import ContextLengthError
from manyrail.frontend.multimodal import PreparedImage
from manyrail.frontend.output_processor import RequestState
from manyrail.sdk.errors import RequestError
from manyrail.server.agents.places import rename_places
from manyrail.server.context import RequestContext
from manyrail.server.generation import GenerationProcessor
from manyrail.server.protocol import ChatCompletionRequest
from manyrail.server.responses.conversation import Turn, drop_earlier_reasoning, to_turns
from manyrail.server.responses.history import HistoryReader
from manyrail.server.responses.items import AdditionalTools, ToolSearchOutput
from manyrail.server.responses.protocol import ResponsesRequest
from manyrail.server.responses.tools import ToolSet
from manyrail.server.responses.truncation import truncate
from manyrail.server.structured_output import may_need_grammar
from manyrail.text.chat.image_parts import ImagePart


class Translation:
    """One request's items and tools, ready to go through the chat layer."""

    def __init__(
        self, body: ResponsesRequest, history: HistoryReader, processor: GenerationProcessor
    ) -> None:
        self._body = body
        self._processor = processor

        items = history.earlier_items(body)
        placed_input = history.input_items(body)
        items += placed_input
        self.input_items = [placed.item for placed in placed_input]

        loaded_tools = [
            (where, item.tools)
            for where, item in items
            if isinstance(item, AdditionalTools | ToolSearchOutput)
        ]
        self.tools = ToolSet(body.tools or [], loaded_tools)
        self._chat_tools = self.tools.chat_tools()
        self._chat_tool_choice = self.tools.chat_tool_choice(body.tool_choice)

        self._turns = to_turns(body.instructions, items, self.tools, processor.max_images)
        if body.reasoning.context == "current_turn":
            drop_earlier_reasoning(self._turns)
        self._image_places = [place for turn in self._turns for place in turn.image_places]

    def needs_grammar(self) -> bool:
        return may_need_grammar(self._as_chat(self._turns))

    def find_images(self) -> list[ImagePart]:
        with self._own_field_names(self._turns):
            parts = self._processor.find_images(self._as_chat(self._turns))
        placed_parts = zip(self._image_places, parts, strict=True)
        return [part._replace(where=place) for place, part in placed_parts]

    def process(self, context: RequestContext, images: Sequence[PreparedImage]) -> RequestState:
        turns = self._kept_turns(images)
        with self._own_field_names(turns):
            chat = self._as_chat(turns)
            return self._processor.process_chat(chat, context, self._images_of(turns, images))

    def count_tokens(self, images: Sequence[PreparedImage]) -> int:
        return self._count_tokens(self._kept_turns(images), images)

    def _kept_turns(self, images: Sequence[PreparedImage]) -> Sequence[Turn]:
        if self._body.truncation == "disabled":
            return self._turns
        max_model_len = self._processor.max_model_len
        num_reply_tokens = self._body.max_output_tokens or max_model_len // 8
        max_prompt_tokens = max_model_len - min(num_reply_tokens, max_model_len // 2)

        def fits(turns: Sequence[Turn]) -> bool:
            return self._count_tokens(turns, images) <= max_prompt_tokens

        return truncate(self._turns, fits, step_chars=max_model_len // 2)

    def _count_tokens(self, turns: Sequence[Turn], images: Sequence[PreparedImage]) -> int:
        with self._own_field_names(turns):
            chat = self._as_chat(turns)
            return len(self._processor.tokenize_chat(chat, self._images_of(turns, images)))

    def _as_chat(self, turns: Sequence[Turn]) -> ChatCompletionRequest:
        messages = [turn.message for turn in turns]
        return self._body.as_chat(messages, self._chat_tools, self._chat_tool_choice)

    def _images_of(
        self, turns: Sequence[Turn], all_images: Sequence[PreparedImage]
    ) -> list[PreparedImage]:
        image_by_place = dict(zip(self._image_places, all_images, strict=True))
        return [image_by_place[place] for turn in turns for place in turn.image_places]

    @contextmanager
    def _own_field_names(self, turns: Sequence[Turn]) -> Iterator[None]:
        """Rewrites the chat layer's errors, which name the fields of a chat request."""
        try:
            yield
        except ContextLengthError:
            raise
        except RequestError as error:
            raise self._rename_fields(error, turns) from None

    def _rename_fields(self, error: RequestError, turns: Sequence[Turn]) -> RequestError:
        own_names = {"messages": "input", "prompt": "input", "max_tokens": "max_output_tokens"}
        if self._body.max_output_tokens is not None:
            own_names["max_completion_tokens"] = "max_output_tokens"
        if self._body.text.format is not None:
            own_names["response_format"] = "text.format"

        places = [turn.where for turn in turns]
        message = rename_places(str(error), messages=places, tools=self.tools.places)
        if error.param not in own_names:
            return RequestError(message, error.param)
        own_name = own_names[error.param]
        message = re.sub(rf"^{error.param}\b", own_name, message)
        return RequestError(message, own_name.partition(".")[0])
