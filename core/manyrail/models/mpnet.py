"""MPNet: RoBERTa without token types, and with T5's relative position bias in every layer."""

from __future__ import annotations

from typing import TYPE_CHECKING

from manyrail.checkpoints.config_reader import ConfigReader
from manyrail.layers.encoder import EncoderSelfAttention
from manyrail.models.roberta import Roberta

if TYPE_CHECKING:
    from torch import Tensor

    from manyrail.layers.runtime.builder import LayerBuilder

_NUM_BUCKETS = 32
_NUM_EXACT_BUCKETS = 8
_REACH = 128  # all farther keys share the last bucket


def relative_bucket(offset: int) -> int:
    """The row of the bias for a key that is `offset` tokens after its query.

    Each direction has half of the rows: one for each short distance, and then two an octave.
    """
    half = _NUM_BUCKETS // 2
    bucket = distance = abs(offset)
    if distance >= _NUM_EXACT_BUCKETS:
        half_octaves = (distance**2 // _NUM_EXACT_BUCKETS**2).bit_length() - 1
        bucket = min(_NUM_EXACT_BUCKETS + half_octaves, half - 1)
    return bucket + half if offset > 0 else bucket


class MpnetAttention(EncoderSelfAttention):
    def relative_bias(self, builder: LayerBuilder) -> Tensor:
        table = builder.weights.load_float32(
            "encoder.relative_attention_bias.weight", _NUM_BUCKETS, self.config.num_heads
        )
        buckets = [relative_bucket(offset) for offset in range(-_REACH, _REACH + 1)]
        heads = list(self.config.query_heads.local_heads(builder.shard))
        return table[buckets].T[heads].contiguous()


class Mpnet(Roberta):
    model_types = ("mpnet",)
    architectures = ("MPNetModel", "MPNetForMaskedLM", "MPNetForSequenceClassification")
    renames = (
        (r"^mpnet\.", ""),
        (r"\.attention\.attn\.(q|k|v|o)\.", r".self_attn.\1_proj."),
        (r"\.attention\.LayerNorm\.", ".post_attention_layernorm."),
        *Roberta.renames,
    )
    has_token_types = False
    attention_class = MpnetAttention

    def __init__(self, config: ConfigReader) -> None:
        config.expect("relative_attention_num_buckets", _NUM_BUCKETS)
        super().__init__(config.with_values(pad_token_id=1))  # whatever the config says
