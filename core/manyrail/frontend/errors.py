"""The refusal of a prompt that the context cannot hold."""

from manyrail.sdk.errors import RequestError


class ContextLengthError(RequestError):
    """The prompt is too long. Each API words this so that its clients compact their history."""

    def __init__(self, size: str, num_tokens: int, max_model_len: int, param: str | None) -> None:
        super().__init__(f"{size}, but the maximum context length is {max_model_len} tokens", param)
        self.num_tokens = num_tokens
        """How many the request needs. For a very long prompt, an estimate."""
        self.max_model_len = max_model_len
