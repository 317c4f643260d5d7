"""An encoder's attention, for every GPU."""

from torch import Tensor

from manyrail import sdk
from manyrail_kernels_triton.encoder_attention_kernels import attend_packed
from manyrail_kernels_triton.launch import get_launcher, next_power_of_2
from manyrail_kernels_triton.rowwise import copy_to_device
from manyrail_kernels_triton.tiles import MAX_HEAD_SIZE, MIN_DOT_SIZE, Tiling, attention_config


def _split_head(head_size: int) -> tuple[int, int]:
    """The widths of the two tiles that cover a head. The second is 0 if it would save nothing.

    A tile's width is a power of two, so a head of 72 or 80 takes 64 + 16 in place of 128.
    """
    padded_size = max(MIN_DOT_SIZE, next_power_of_2(head_size))
    main_size = padded_size // 2
    tail_size = max(MIN_DOT_SIZE, next_power_of_2(head_size - main_size))
    return (main_size, tail_size) if tail_size < main_size else (padded_size, 0)


class EncoderAttention(sdk.EncoderAttention):
    """Flash attention over packed sequences.

    Tiles lie at fixed distances from their sequence's start, so the batch changes no sum's order.
    """

    invariant = True
    limits = sdk.Limits(head_size=MAX_HEAD_SIZE)

    def __init__(
        self,
        context: sdk.OpContext,
        spec: sdk.EncoderAttentionSpec,
        relative_bias: Tensor | None = None,
    ) -> None:
        self._launcher = get_launcher(context)
        self._spec = spec
        self._bias = None if relative_bias is None else copy_to_device(relative_bias, context)
        table = self._launcher.table
        configs = {**table.attention, **table.encoder_attention}
        config = attention_config(configs, context.dtype.itemsize, spec.head_size)
        self._tiling = Tiling(config, spec.num_kv_heads, spec.num_heads // spec.num_kv_heads)
        main_size, tail_size = _split_head(spec.head_size)
        self._constants = {
            "NUM_KV_HEADS": spec.num_kv_heads,
            "QUERIES_PER_KV": self._tiling.queries_per_kv,
            "HEAD_SIZE": spec.head_size,
            "MAIN_SIZE": main_size,
            "TAIL_SIZE": tail_size,
            "MAX_DISTANCE": spec.max_distance,
            "BIAS_REACH": None if relative_bias is None else relative_bias.shape[1] // 2,
            "BLOCK_K": config.block_k,
        }

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, sequences: sdk.PackedSequences
    ) -> Tensor:
        out = query.new_empty(len(query), self._spec.num_heads * self._spec.head_size)
        num_tokens = int(sequences.host[-1])  # without the padding
        if num_tokens == 0:
            return out
        num_sequences = len(sequences.host) - 1
        self._launcher.launch(
            attend_packed,
            self._tiling.grid(num_tokens, num_sequences),
            self._tiling.config,
            query,
            query.stride(0),
            key,
            key.stride(0),
            value,
            value.stride(0),
            sequences.device,
            num_sequences,
            self._spec.scale,
            self._bias,
            out,
            **self._constants,
        )
        return out
