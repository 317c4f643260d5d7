"""An encoder's attention, which has no cache."""

import torch
from torch import Tensor

from manyrail import sdk
from manyrail_kernels_cpu.native import (
    Float32Vector,
    checked_data_ptr,
    empty_float32,
    get_runtime,
    strided_heads,
)

_BIAS_MARGIN = 16  # `RelativeBias::kMargin` in csrc/encoder_attention.cpp


class EncoderAttention(sdk.EncoderAttention):
    """Bidirectional attention with an online softmax, and a query in each vector lane."""

    invariant = True

    def __init__(
        self,
        context: sdk.OpContext,
        spec: sdk.EncoderAttentionSpec,
        relative_bias: Tensor | None = None,
    ) -> None:
        if spec.num_kv_heads < 1 or spec.num_heads % spec.num_kv_heads:
            raise ValueError(f"{spec.num_heads} heads cannot share {spec.num_kv_heads} KV heads")
        self._runtime = get_runtime(context)
        self._spec = spec
        self._allow_bfloat16 = context.allow_bfloat16
        self._bias_reach = 0 if relative_bias is None else relative_bias.shape[-1] // 2
        table = None if relative_bias is None else _bias_table(relative_bias, spec.num_heads)
        self._bias = Float32Vector(table, 0 if table is None else len(table))

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, sequences: sdk.PackedSequences
    ) -> Tensor:
        spec = self._spec
        num_tokens = len(query)
        if not len(key) == len(value) == num_tokens:
            raise ValueError(
                f"{len(key)} keys and {len(value)} values were given for {num_tokens} queries"
            )
        num_sequences = max(len(sequences.device) - 1, 0)
        out = empty_float32(num_tokens, spec.num_heads * spec.head_size)
        in_range = self._runtime.library.attend_encoder(
            self._runtime.num_threads,
            *strided_heads(query, spec.num_heads, spec.head_size),
            *strided_heads(key, spec.num_kv_heads, spec.head_size),
            *strided_heads(value, spec.num_kv_heads, spec.head_size),
            num_tokens,
            spec.num_heads,
            spec.num_kv_heads,
            spec.head_size,
            spec.scale,
            -1 if spec.max_distance is None else spec.max_distance,
            self._bias.data_ptr,
            self._bias_reach,
            self._allow_bfloat16,
            checked_data_ptr(sequences.device, torch.int32, num_sequences + 1),
            num_sequences,
            out.data_ptr(),
        )
        if not in_range:
            raise IndexError(f"the sequences' starts must ascend within {num_tokens} tokens")
        return out


def _bias_table(bias: Tensor, num_heads: int) -> Tensor:
    """Reverses each head's entries and repeats the outermost, so a vector is a run of them."""
    if bias.ndim != 2 or len(bias) != num_heads or bias.shape[1] % 2 == 0:
        raise ValueError(
            f"expected a relative bias of [{num_heads}, 2 * reach + 1], got {list(bias.shape)}"
        )
    last = bias.shape[1] - 1
    entries = torch.arange(last + _BIAS_MARGIN, -_BIAS_MARGIN - 1, -1, device=bias.device)
    return bias[:, entries.clamp(0, last)].flatten()
