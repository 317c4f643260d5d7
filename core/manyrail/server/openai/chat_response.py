"""Responses to `/v1/chat/completions`."""

from collections.abc import Iterator

from manyrail.frontend.outputs import CompletionOutput, PositionLogprobs
from manyrail.frontend.reply import PartDelta, PartStarted, ReplyPart
from manyrail.server.api import Json
from manyrail.server.openai.response import ChoiceDelta, ChoicesResponseBuilder, clamp_logprob
from manyrail.server.protocol import ChatCompletionRequest
from manyrail.text.tools.output_parser import ToolCall

_TEXT_KEY_BY_CALL_TYPE = {"function": "arguments", "custom": "input"}


class ChatResponseBuilder(ChoicesResponseBuilder[ChatCompletionRequest]):
    """Builds a `chat.completion`, or its stream of chunks."""

    id_prefix = "chatcmpl"
    response_object_type = "chat.completion"
    chunk_object_type = "chat.completion.chunk"

    _role_chunks_sent = False

    def chunks(self) -> Iterator[Json]:
        # Clients expect each choice to begin, in index order, with a chunk that has only its role.
        if not self._role_chunks_sent:
            for index in range(self.num_sequences):
                yield self._role_chunk(index)
            self._role_chunks_sent = True
        yield from super().chunks()

    def _role_chunk(self, index: int) -> Json:
        choice = {
            "index": index,
            "delta": {"role": "assistant", "content": ""},
            "logprobs": None,
            "finish_reason": None,
        }
        return self._with_chunk_usage(self._response(self.chunk_object_type, [choice]))

    def _usage(self) -> Json:
        replies = [reply for state in self.request_states for reply in state.replies]
        details = {"reasoning_tokens": sum(reply.num_reasoning_tokens for reply in replies)}
        return super()._usage() | {"completion_tokens_details": details}

    def _choice_content(self, delta: ChoiceDelta, streaming: bool) -> Json:
        message = self._message(delta, streaming)
        logprobs = None
        if delta.logprobs is not None:
            positions = map(delta.request_state.decode_logprobs, delta.logprobs)
            logprobs = {"content": map(self._logprobs_entry, delta.token_ids, positions)}
        return {"delta" if streaming else "message": message, "logprobs": logprobs}

    def _top_level_fields(self, delta: ChoiceDelta) -> Json:
        """Returns the prompt's fields, which chat sends once for all its choices."""
        if delta.is_first and delta.index == 0:
            return self._prompt_fields(delta.request_state)
        return {}

    def _finish_reason(self, completion: CompletionOutput) -> str | None:
        # As in OpenAI's API, a call to a tool that `tool_choice` named ends with "stop".
        choice = self.body.tool_choice
        is_named = isinstance(choice, dict) and choice.get("type") != "allowed_tools"
        if completion.tool_calls and not is_named and completion.finish_reason == "stop":
            return "tool_calls"
        return completion.finish_reason

    def _message(self, delta: ChoiceDelta, streaming: bool) -> Json:
        """Returns a choice's `message`, or its `delta` in a stream."""
        completion = delta.completion
        message: Json = {} if streaming else {"role": "assistant"}

        reasoning = delta.text_of("reasoning")
        if reasoning and self.body.include_reasoning:
            message["reasoning"] = reasoning

        if streaming:
            tool_calls = _tool_call_deltas(delta)
        else:
            tool_calls = [call.to_json() for call in completion.tool_calls]
        if tool_calls:
            message["tool_calls"] = tool_calls

        text = delta.text_of("text")
        has_only_tool_calls = completion.tool_calls and not text
        message["content"] = None if has_only_tool_calls else text
        return message

    def _logprobs_entry(self, token_id: int, position: PositionLogprobs) -> Json:
        """Returns one entry of `logprobs.content`: a sampled token and its top alternatives."""
        ranked_ids = sorted(position, key=lambda candidate_id: position[candidate_id].rank)
        top_ids = ranked_ids[: self.body.top_logprobs or 0]
        entry = self._token_logprob(token_id, position)
        entry["top_logprobs"] = [self._token_logprob(top_id, position) for top_id in top_ids]
        return entry

    def _token_logprob(self, token_id: int, position: PositionLogprobs) -> Json:
        return {
            "token": self._token_string(token_id),
            "logprob": clamp_logprob(position[token_id].logprob),
            "bytes": list(self._tokenizer.token_bytes(token_id)) if self._tokenizer else None,
        }


def _tool_call_deltas(delta: ChoiceDelta) -> list[Json]:
    """Clients concatenate the strings under one index, so a call's id and name are sent once."""
    deltas: dict[str, Json] = {}  # by the call's id

    def fields_of(call: ToolCall) -> Json:
        if call.id not in deltas:
            index = delta.completion.tool_calls.index(call)
            deltas[call.id] = {"index": index, call.type: {_TEXT_KEY_BY_CALL_TYPE[call.type]: ""}}
        fields: Json = deltas[call.id][call.type]
        return fields

    for event in delta.events:
        match event:
            case PartStarted(ReplyPart(tool_call=ToolCall() as call)):
                fields_of(call)["name"] = call.function.name
                deltas[call.id] |= {"id": call.id, "type": call.type}
            case PartDelta(ReplyPart(tool_call=ToolCall() as call), text):
                fields_of(call)[_TEXT_KEY_BY_CALL_TYPE[call.type]] += text
    return list(deltas.values())
