"""RoBERTa, XLM-R and CamemBERT: BERT, with positions that start after the padding token's id."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar

from manyrail import sdk
from manyrail.checkpoints.config_reader import ConfigReader
from manyrail.layers.pooling_head import Dense
from manyrail.models.bert import Bert
from manyrail.sdk.errors import CheckpointError
from manyrail.sdk.model import EncoderInputs

if TYPE_CHECKING:
    from torch import Tensor


class Roberta(Bert):
    model_types: ClassVar[Sequence[str]] = ("roberta", "xlm-roberta", "camembert")
    architectures: ClassVar[Sequence[str]] = tuple(
        stem + suffix
        for stem in ("Roberta", "XLMRoberta", "Camembert")
        for suffix in ("Model", "ForMaskedLM", "ForSequenceClassification")
    )
    renames: ClassVar[Sequence[tuple[str, str]]] = ((r"^roberta\.", ""), *Bert.renames)
    unused_modules = ("embeddings", "pooler", "lm_head", "classifier")

    def __init__(self, config: ConfigReader) -> None:
        super().__init__(config)
        self.pad_token_id = config.count("pad_token_id", 1)
        self.max_position_embeddings -= self.pad_token_id + 1
        self.default_max_model_len = self.max_position_embeddings
        if self.max_position_embeddings < 1:
            raise CheckpointError("max_position_embeddings must exceed pad_token_id + 1")

    def classifier_layers(self, num_labels: int) -> dict[str, sdk.Module]:
        return {
            "classifier.dense": Dense(self.hidden_size, self.hidden_size, activation="tanh"),
            "classifier.out_proj": Dense(self.hidden_size, num_labels),
        }

    def encode(self, inputs: EncoderInputs) -> Tensor:
        return super().encode(inputs._replace(positions=self._positions(inputs)))

    def _positions(self, inputs: EncoderInputs) -> Tensor:
        """A padding token in the text takes no position of its own, but its id."""
        positions = inputs.positions
        dtype = positions.dtype
        is_pad = (inputs.token_ids == self.pad_token_id).to(dtype)
        num_earlier_pads = is_pad.cumsum(0, dtype=dtype) - is_pad  # in the whole batch
        indices = positions.new_ones(len(positions)).cumsum(0, dtype=dtype) - 1
        num_skipped = num_earlier_pads - num_earlier_pads.index_select(0, indices - positions)
        return (positions - num_skipped + 1) * (1 - is_pad) + self.pad_token_id
