"""Replies to `/v1/chat/completions`."""

from collections.abc import Iterator

from manyrail.engine.outputs import PositionLogprobs
from manyrail.server.reply import Delta, Json, Reply, finite
from manyrail.server.schemas import ChatBody


class ChatReply(Reply[ChatBody]):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    _opened = False

    def chunks(self) -> Iterator[Json]:
        """Clients expect each choice to open, in order, with a chunk that has only its role."""
        for index in range(0 if self._opened else self.num_sequences):
            opening = {"role": "assistant", "content": ""}
            choice = {"index": index, "delta": opening, "logprobs": None, "finish_reason": None}
            yield self._with_usage(
                self._envelope(self.chunk_object, [], True) | {"choices": [choice]}
            )
        self._opened = True
        yield from super().chunks()

    def _content(self, delta: Delta, streamed: bool) -> Json:
        message = ({} if streamed else {"role": "assistant"}) | {"content": delta.text}
        logprobs = None
        if delta.logprobs is not None:
            logprobs = {"content": list(map(self._position, delta.token_ids, delta.logprobs))}
        return {"delta" if streamed else "message": message, "logprobs": logprobs}

    def _envelope(self, kind: str, deltas: list[Delta], streamed: bool) -> Json:
        envelope = super()._envelope(kind, deltas, streamed)
        if deltas and deltas[0].is_first and deltas[0].index == 0:
            envelope |= self._prompt_fields(deltas[0].request)
        return envelope

    def _position(self, token_id: int, position: PositionLogprobs) -> Json:
        ranked = sorted(position, key=lambda i: position[i].rank)[: self.body.top_logprobs or 0]
        likeliest = [self._token(i, position) for i in ranked]
        return self._token(token_id, position) | {"top_logprobs": likeliest}

    def _token(self, token_id: int, position: PositionLogprobs) -> Json:
        return {
            "token": self._token_name(token_id),
            "logprob": finite(position[token_id]),
            "bytes": self._tokenizer and list(self._tokenizer.token_bytes(token_id)),
        }
