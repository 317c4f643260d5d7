"""Bugs in paged attention."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from manyrail import sdk
from manyrail_conformance.faults.correct import Attention
from manyrail_conformance.faults.fault import Fault, make_caught_by

FAULTS: list[Fault] = []
caught_by = make_caught_by(FAULTS)


@caught_by("attention/lengths/prefill-256/bfloat16")
class SeesAhead(Attention):
    """The causal mask lets one more key through."""

    def is_visible(self, queries: Tensor, keys: Tensor) -> Tensor:
        return keys <= queries + 1


@caught_by("attention/lengths/decode-2048/bfloat16")
class MissesOwnKey(Attention):
    """A query does not see its own key."""

    def is_visible(self, queries: Tensor, keys: Tensor) -> Tensor:
        return keys < queries.clamp(min=1)


@caught_by("attention/lengths/decode-128")
class DropsPartialTile(Attention):
    """A last tile of one key is dropped."""

    def key_positions(self, length: int) -> Tensor:
        ends_in_lone_key = length > 1 and length % 64 == 1
        return torch.arange(length - 1 if ends_in_lone_key else length)


@caught_by("attention/lengths/chunk-16")
class MaskFromZero(Attention):
    """A later chunk is masked as if it began the sequence."""

    def query_positions(self, length: int, num_queries: int) -> Tensor:
        if num_queries > 1:
            return torch.arange(num_queries)
        return super().query_positions(length, num_queries)


@caught_by("attention/lengths/decode-256")
class NoRescale(Attention):
    """The online softmax does not rescale earlier tiles."""

    def rescale_factor(self, old_max: Tensor, new_max: Tensor) -> Tensor:
        return torch.ones_like(new_max)


@caught_by("attention/scale/sharp")
class NoMaximum(Attention):
    """The softmax does not subtract its maximum."""

    def running_max(self, row_max: Tensor, scores: Tensor) -> Tensor:
        return torch.zeros_like(row_max)


@caught_by("attention/scale/flat")
class UsualScale(Attention):
    """The scale is taken from the head size, not from the spec."""

    def scores(self, products: Tensor) -> Tensor:
        return products * float(self.spec.head_size**-0.5)


@caught_by("attention/mixed/few")
class ConsecutiveBlocks(Attention):
    """The block table is ignored after its first entry."""

    def block_table(self, row: int) -> Tensor:
        table = super().block_table(row)
        return (table[0] + torch.arange(len(table))) % self.blocks.shape[2]


@caught_by("attention/heads/6-over-2")
class InterleavedHeads(Attention):
    """Query heads are grouped by remainder."""

    def kv_heads(self) -> Tensor:
        return torch.arange(self.spec.num_heads) % self.spec.num_kv_heads


@caught_by("attention/window/100/bfloat16")
class WideWindow(Attention):
    """The sliding window is one key too wide."""

    def is_visible(self, queries: Tensor, keys: Tensor) -> Tensor:
        return (keys <= queries) & (queries - keys <= (self.spec.sliding_window or 2**31))


@caught_by("attention/soft_cap/plain")
class CapBeforeScale(Attention):
    """The soft cap is applied before the scale."""

    def scores(self, products: Tensor) -> Tensor:
        return super().scores(products / self.spec.scale) * self.spec.scale


@caught_by("attention/nan_in_unused_slots")
class ReadsStaleSlots(Attention):
    """Stale slots are read, and only then given no weight."""

    def key_positions(self, length: int) -> Tensor:
        num_blocks = math.ceil(length / self.spec.block_size)
        return torch.arange(num_blocks * self.spec.block_size)


@caught_by("attention/freed_blocks/17/float32")
class ReadsFreedBlocks(Attention):
    """Blocks before the window are read, and only then given no weight."""

    def oldest_key(self, first_query: int) -> int:
        return 0


class _CascadeAttention(Attention):
    def first_sharer(self, row: int) -> int:
        """The first sequence of the batch that begins with the same block."""
        first_blocks = self.batch.block_tables[:, 0].tolist()
        return int(first_blocks.index(first_blocks[row]))


@caught_by("attention/shared_decodes/full/bfloat16")
class SharesTooMuch(_CascadeAttention):
    """Sequences that begin with one block are taken to share 256 keys."""

    def block_table(self, row: int) -> Tensor:
        table = super().block_table(row).clone()
        num_shared = 256 // self.spec.block_size
        table[:num_shared] = super().block_table(self.first_sharer(row))[:num_shared]
        return table


@caught_by("attention/shared_decodes/full/float32")
class FoldsSharedKeysLast(_CascadeAttention):
    """Declared invariant, but a prefix that the batch shares is summed last."""

    invariant = True

    def _attend_row(self, layer: int, row: int, query: Tensor, key_ends: Tensor) -> Tensor:
        self._num_shared_keys = 0 if self.first_sharer(row) == row else 256
        return super()._attend_row(layer, row, query, key_ends)

    def key_positions(self, length: int) -> Tensor:
        return torch.arange(length).roll(-self._num_shared_keys)


@caught_by("attention/writes/head32-block16/float32-int8")
class TruncatesCodes(Attention):
    """An int8 cache rounds towards zero."""

    def to_integers(self, values: Tensor) -> Tensor:
        return values.trunc()


@caught_by("attention/writes/head32-block16/bfloat16-int8")
class OneScaleForAllHeads(Attention):
    """A token's heads share one int8 scale."""

    def scales(self, heads: Tensor) -> Tensor:
        own = super().scales(heads)
        return own.maximum(own.amax(-2, keepdim=True))


@caught_by("attention/extreme_heads/float32-int8")
class CachesNanAsZero(Attention):
    """An int8 scale passes over NaN."""

    def scales(self, heads: Tensor) -> Tensor:
        return super().scales(heads.nan_to_num(0.0))


@caught_by("attention/declared/head32-block16/float32-int8")
class NarrowCacheScales(Attention):
    """An int8 head is decoded in float16."""

    def decode(self, rows: Tensor) -> Tensor:
        return super().decode(rows).half().float()


@caught_by("attention/extreme_heads/bfloat16-float8_e4m3fn")
class SaturatesEarly(Attention):
    """A float8 cache saturates at 240, as another float8 type does."""

    def encode(self, heads: Tensor) -> Tensor:
        return super().encode(heads.clamp(-240, 240))


@caught_by("engine/batched/qwen3/float32-int8")
class ScalesByTheStep(Attention):
    """An int8 scale is shared by all tokens of a step, and is far too coarse."""

    def scales(self, heads: Tensor) -> Tensor:
        own = super().scales(heads)
        return own.maximum(4 * own.nan_to_num(0.0).max())


@caught_by("attention/declared/head80-block16/float32")
class PowerOfTwoHeads(Attention):
    """Features beyond a power of two are lost from a head."""

    def attend(self, layer: int, query: Tensor) -> Tensor:
        kept = 1 << (self.spec.head_size.bit_length() - 1)
        return super().attend(layer, query * (torch.arange(self.spec.head_size) < kept))


@caught_by("attention/declared/head32-block16/float32")
class NarrowScores(Attention):
    """Float32 scores pass through float16."""

    def scores(self, products: Tensor) -> Tensor:
        return super().scores(products.half().float())


@caught_by("attention/padding/float32")
class PaddingWrites(Attention):
    """Padding tokens are written to the last slot."""

    def is_real_token(self, slots: Tensor) -> Tensor:
        return slots >= -1


@caught_by("attention/writes")
class WritesOutOfPlace(Attention):
    """A write also clears a slot of an untouched block."""

    def write(self, layer: int, key: Tensor, value: Tensor) -> None:
        self.layer_cache(layer)[:, 0] = 0
        super().write(layer, key, value)


@caught_by("attention/steps")
class OneLayer(Attention):
    """All layers share the first layer's cache."""

    def layer_cache(self, layer: int) -> Tensor:
        return super().layer_cache(0)


@caught_by("attention/export")
class SortedExport(Attention):
    """Blocks are exported in ascending order."""

    def export_blocks(self, blocks: Sequence[int]) -> Tensor:
        return super().export_blocks(sorted(blocks))


@caught_by("attention/copy")
class CopiesKeysOnly(Attention):
    """A block's copy leaves out its values."""

    def copy_blocks(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        self.blocks[:, 0, list(targets)] = self.blocks[:, 0, list(sources)]


@caught_by("attention/invariance")
class DecodesBackwards(Attention):
    """Declared invariant, but long sequences are summed in another order."""

    invariant = True

    def key_positions(self, length: int) -> Tensor:
        return torch.arange(length).flip(0) if length > 300 else torch.arange(length)


@caught_by("attention/capture")
class PlansOnce(Attention):
    """Declared capturable, but a bucket keeps the lengths of its first step."""

    def allocate(self, num_blocks: int) -> None:
        super().allocate(num_blocks)
        self._lengths: dict[int, Tensor] = {}

    def plan(
        self, host: sdk.AttentionBatch[np.ndarray], device: sdk.AttentionBatch[Tensor]
    ) -> None:
        lengths = self._lengths.setdefault(len(host.slots), device.sequence_lengths.clone())
        self.batch = device._replace(sequence_lengths=lengths)


@caught_by("engine/batched/qwen3/float32")
class FirstTableForAll(Attention):
    """Every sequence of a batch reads the first one's blocks."""

    def block_table(self, row: int) -> Tensor:
        return super().block_table(0)


@caught_by("engine/chunked/qwen3/float32")
class IgnoresEarlierChunks(Attention):
    """A prompt's chunk does not see the chunks before it."""

    def is_visible(self, queries: Tensor, keys: Tensor) -> Tensor:
        visible = super().is_visible(queries, keys)
        return visible & (keys >= queries[0]) if len(queries) > 1 else visible


@caught_by("engine/preempted/qwen3/float32")
class AddsToSlots(Attention):
    """A write adds to its slot, which is right only until a block is used again."""

    def write(self, layer: int, key: Tensor, value: Tensor) -> None:
        old_key, old_value = self.layer_cache(layer)[:, self.batch.slots].to(key.dtype)
        super().write(layer, key + old_key, value + old_value)


@caught_by("engine/cached/qwen3/float32")
class ClearsPromptBlocks(Attention):
    """A prompt's blocks are cleared when it starts, those from the prefix cache too."""

    def plan(
        self, host: sdk.AttentionBatch[np.ndarray], device: sdk.AttentionBatch[Tensor]
    ) -> None:
        super().plan(host, device)
        for row, num_queries in enumerate(np.diff(host.query_starts)):
            if num_queries > 1:
                num_blocks = math.ceil(host.sequence_lengths[row] / self.spec.block_size)
                self.blocks[:, :, host.block_tables[row, :num_blocks].tolist()] = 0


@caught_by("contract/bytes_per_block")
class HalfTheBytes(Attention):
    """A block's size counts its keys alone."""

    @property
    def bytes_per_block(self) -> int:
        return super().bytes_per_block // 2
