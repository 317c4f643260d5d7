"""The recurrent layers. Their grids depend on shapes alone, so a step can be captured."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from manyrail import sdk
from manyrail_kernels_triton import conv_kernels, pool_kernels, scan_kernels
from manyrail_kernels_triton.launch import LaunchConfig, ceil_div, next_power_of_2
from manyrail_kernels_triton.layered_cache import LayeredCache
from manyrail_kernels_triton.rowwise import copy_to_device

_CONV_CONFIG = LaunchConfig(block_m=16, block_n=128, num_warps=8)
_POOL_CONFIG = LaunchConfig(block_m=32, block_n=128, num_warps=2)
_MAX_POOL_SPLITS = 32


class _StateCache(LayeredCache, sdk.StateCache):
    """One layer's state in each block of `cache[layer]`."""

    def __init__(self, context: sdk.OpContext, spec: sdk.StateSpec) -> None:
        self.spec = spec
        LayeredCache.__init__(self, context)
        self._weights: dict[int, list[Tensor]] = {}  # by layer

    def plan(self, host: sdk.StateBatch[np.ndarray], device: sdk.StateBatch[Tensor]) -> None:
        self._batch = device

    def copy_blocks(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        # A block can take a hundred megabytes, so they are not gathered into a temporary.
        for source, target in zip(sources, targets, strict=True):
            self._slabs.copy_block(source, target)

    def _keep_weights(self, layer: int, *weights: Tensor) -> None:
        self._weights[layer] = [copy_to_device(weight, self._context) for weight in weights]

    def _state_arguments(self, layer: int) -> tuple[Tensor, ...]:
        """The arguments by which a kernel finds its tokens, and their states."""
        batch = self._batch
        return self.cache[layer], batch.query_starts, batch.sources, batch.targets


class CausalConv(_StateCache, sdk.CausalConv):
    """Convolves all tokens in parallel. A second launch stores each sequence's last state."""

    spec: sdk.CausalConvSpec

    def load_weights(self, layer: int, weight: Tensor, bias: Tensor) -> None:
        self._keep_weights(layer, weight.T, bias)

    def __call__(self, layer: int, x: Tensor) -> Tensor:
        out = self._convolve(layer, x)
        self._store_last_states(layer, x)
        return out

    def _convolve(self, layer: int, x: Tensor) -> Tensor:
        spec = self.spec
        config = _CONV_CONFIG
        out = x.new_empty(x.shape)
        self.launcher.launch(
            conv_kernels.causal_conv,
            (ceil_div(len(x), config.block_m), ceil_div(spec.num_channels, config.block_n)),
            config,
            *_with_strides(x),
            *self._weights[layer],
            out,
            *self._state_arguments(layer),
            len(self._batch.sources),
            len(x),
            NUM_CHANNELS=spec.num_channels,
            KERNEL_SIZE=spec.kernel_size,
            DILATION=spec.dilation,
            ACTIVATION=spec.activation,
        )
        return out

    def _store_last_states(self, layer: int, x: Tensor) -> None:
        state_length, num_channels = self.stored_shape
        block_m = next_power_of_2(state_length)
        block_n = ceil_div(_CONV_CONFIG.tile_size, block_m)
        self.launcher.launch(
            conv_kernels.store_last_conv_states,
            (len(self._batch.sources), ceil_div(num_channels, block_n)),
            _CONV_CONFIG._replace(block_m=block_m, block_n=block_n),
            *_with_strides(x),
            *self._state_arguments(layer),
            NUM_CHANNELS=num_channels,
            STATE_LENGTH=state_length,
        )


class _Scan(_StateCache):
    """A recurrence whose state is `[heads, rows, columns]`, where each row gives one output."""

    def _scan(
        self, kernel: object, layer: int, inputs: Sequence[Tensor], **constants: object
    ) -> Tensor:
        num_heads, num_rows, num_columns = self.stored_shape
        config = self.launcher.table.scan_config(num_rows, num_columns)
        out = inputs[0].new_empty(len(inputs[0]), num_heads * num_rows)
        self.launcher.launch(
            kernel,
            (len(self._batch.sources), num_heads, ceil_div(num_rows, config.block_m)),
            config,
            *_with_strides(*inputs),
            *self._weights[layer],
            out,
            *self._state_arguments(layer),
            NUM_HEADS=num_heads,
            **constants,
        )
        return out


class GatedDeltaRule(_Scan, sdk.GatedDeltaRule):
    """Stores its states transposed, so that sums over a key's features run along a row."""

    spec: sdk.GatedDeltaRuleSpec

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return (self.spec.num_heads, self.spec.value_size, self.spec.key_size)

    def export_blocks(self, blocks: Sequence[int]) -> Tensor:
        return super().export_blocks(blocks).mT.contiguous()

    def import_blocks(self, blocks: Sequence[int], contents: Tensor) -> None:
        super().import_blocks(blocks, contents.mT)

    def load_weights(self, layer: int, a_log: Tensor, dt_bias: Tensor) -> None:
        self._keep_weights(layer, a_log, dt_bias)

    def __call__(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, a: Tensor, b: Tensor
    ) -> Tensor:
        spec = self.spec
        return self._scan(
            scan_kernels.gated_delta_rule,
            layer,
            (query, key, value, a, b),
            HEADS_PER_KEY=spec.num_heads // spec.num_key_heads,
            KEY_SIZE=spec.key_size,
            VALUE_SIZE=spec.value_size,
            DECAYS_BY_CHANNEL=spec.decays_by_channel,
            MIN_LOG_DECAY=spec.min_log_decay,
            SCALE=spec.key_size**-0.5,
        )


class Mamba2Scan(_Scan, sdk.Mamba2Scan):
    """The recurrent form of the selective scan."""

    spec: sdk.Mamba2ScanSpec

    def load_weights(self, layer: int, a_log: Tensor, dt_bias: Tensor, d: Tensor) -> None:
        self._keep_weights(layer, a_log, dt_bias, d)

    def __call__(self, layer: int, x: Tensor, dt: Tensor, b: Tensor, c: Tensor) -> Tensor:
        spec = self.spec
        return self._scan(
            scan_kernels.mamba2_scan,
            layer,
            (x, dt, b, c),
            HEADS_PER_GROUP=spec.num_heads // spec.num_groups,
            HEAD_SIZE=spec.head_size,
            STATE_SIZE=spec.state_size,
            MIN_STEP=float(spec.min_step),
            MAX_STEP=float(spec.max_step),
        )


class GatedPool(_StateCache, sdk.GatedPool):
    """Spans forget what came before, so several programs share a long prefill."""

    spec: sdk.GatedPoolSpec

    def load_weights(self, layer: int, bias: Tensor) -> None:
        self._keep_weights(layer, bias)

    def __call__(self, layer: int, x: Tensor, gate: Tensor, positions: Tensor) -> Tensor:
        spec = self.spec
        spans_per_tile = max(1 + spec.overlaps, _POOL_CONFIG.block_m // spec.span)
        config = _POOL_CONFIG._replace(block_m=spans_per_tile * spec.span)
        num_sequences = len(self._batch.sources)
        longest_prefill = max(1, len(x) - num_sequences)  # an estimate, for speed alone
        num_splits = min(_MAX_POOL_SPLITS, ceil_div(longest_prefill, config.block_m))
        out = x.new_empty(len(x), spec.size)
        self.launcher.launch(
            pool_kernels.gated_pool,
            (num_sequences, ceil_div(spec.size, config.block_n), num_splits),
            config,
            *_with_strides(x, gate),
            positions,
            *self._weights[layer],
            out,
            *self._state_arguments(layer),
            SIZE=spec.size,
            INPUT_SIZE=spec.input_size,
            SPAN=spec.span,
        )
        return out


def _with_strides(*inputs: Tensor) -> list[object]:
    """Each input, followed by its stride from token to token."""
    return [argument for x in inputs for argument in (x, x.stride(0))]
