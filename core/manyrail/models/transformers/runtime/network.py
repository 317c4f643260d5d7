"""Runs a transformers model on the engine's steps."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from manyrail.models.transformers.description import Description
from manyrail.models.transformers.runtime.attention import PAGED, route_attention
from manyrail.models.transformers.runtime.interception import Arguments, intercepting

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Caches keys and values and attends, like `PagedAttention`."""
Merge = Callable[[Tensor], Tensor]
"""Puts image features into a step's embeddings, like `ImageTokens.merge`."""


class Network:
    """Takes over a model, and runs its decoder and its LM head apart.

    Each token is a row of transformers' batch, as in a decode step. So tokens meet only in
    attention, and no module can carry one request's state into another's.
    """

    def __init__(self, model: nn.Module, description: Description) -> None:
        self._model = model
        self._decoder = model.get_submodule(description.decoder)
        self._language_model: Any = model.get_submodule(description.language_model)
        self._pending_layers: Iterator[Attend] = iter(())
        route_attention(model, PAGED, self._attend)

    def forward(
        self,
        input_ids: Tensor,
        positions: Tensor,
        layers: Sequence[Attend],
        merge: Merge | None = None,
    ) -> Tensor:
        """Returns `[tokens, hidden_size]`. Each attention call goes to the next of `layers`."""
        self._pending_layers = iter(layers)
        with self._merging(merge) if merge else nullcontext():
            output = self._decoder(
                input_ids=input_ids.long()[:, None],
                position_ids=positions.long()[:, None],
                use_cache=False,
            )
        if next(self._pending_layers, None) is not None:
            raise RuntimeError("the model attended less often than when it was traced")
        hidden_states: Tensor = output.last_hidden_state
        return hidden_states.squeeze(1)

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        """Runs the whole model but its decoder, so that any scale or soft cap applies."""
        batch = hidden_states[:, None]
        overrides = vars(self._decoder)
        overrides["forward"] = lambda *args, **kwargs: _DecoderOutput(batch)
        try:
            logits: Tensor = self._model(inputs_embeds=batch, use_cache=False).logits
        finally:
            del overrides["forward"]
        return logits.squeeze(1).contiguous()

    def _merging(self, merge: Merge) -> AbstractContextManager[object]:
        """Merges as late as it can, so the model scales and makes per-layer inputs as for text."""

        def change(arguments: Arguments) -> Arguments:
            embeddings = arguments.get("inputs_embeds")
            if embeddings is None:  # the decoder is the language model
                embeddings = self._language_model.get_input_embeddings()(arguments.pop("input_ids"))
            merged = merge(embeddings.squeeze(1)).to(embeddings.dtype)
            return arguments | {"inputs_embeds": merged[:, None]}

        return intercepting(self._language_model, change)

    def _attend(
        self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any
    ) -> Tensor:
        """Takes `[tokens, heads, 1, size]`. The trace has accounted for the other arguments."""
        layer = next(self._pending_layers, None)
        if layer is None:
            raise RuntimeError("the model attended more often than when it was traced")
        num_tokens, num_heads, _length, key_size = query.shape
        value_size = value.shape[-1]
        head_size = max(key_size, value_size)
        output = layer(_heads(query, head_size), _heads(key, head_size), _heads(value, head_size))
        output = output.view(num_tokens, 1, num_heads, head_size)
        return output if value_size == head_size else output[..., :value_size].contiguous()


def _heads(states: Tensor, head_size: int) -> Tensor:
    """Returns `[tokens, heads, head_size]`, padded with zeros."""
    states = states.squeeze(2)
    if padding := head_size - states.shape[-1]:
        states = functional.pad(states, (0, padding))
    return states.contiguous()


class _DecoderOutput:
    """Stands in for any decoder's output class: it has hidden states, and all else is None."""

    def __init__(self, last_hidden_state: Tensor) -> None:
        self.last_hidden_state = last_hidden_state

    def __getitem__(self, index: int) -> Tensor:
        return (self.last_hidden_state,)[index]

    def __getattr__(self, name: str) -> None:
        return None
