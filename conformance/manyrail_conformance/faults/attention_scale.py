"""Bugs in the ops that attend, which show only in long contexts, large steps or large caches."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from manyrail import sdk
from manyrail.reference.attention import Attention
from manyrail.reference.encoder_attention import EncoderAttention
from manyrail.reference.latent_attention import LatentAttention
from manyrail.reference.multi_query_attention import MultiQueryAttention
from manyrail.reference.paged_cache import QueryTile, TorchCache
from manyrail.utils.numbers import ceil_div
from manyrail_conformance.faults.fault import Fault, make_caught_by

FAULTS: list[Fault] = []
caught_by = make_caught_by(FAULTS)

HostBatch = sdk.AttentionBatch[np.ndarray]

_CASES = "attention/large"


def _only_keys(tile: QueryTile, keys: slice) -> QueryTile:
    return tile._replace(
        key_positions=tile.key_positions[keys],
        key_slots=tile.key_slots[keys],
        is_masked=tile.is_masked[:, keys],
    )


class _EditsBatch(TorchCache):
    def plan(self, host: HostBatch, device: sdk.AttentionBatch[Tensor]) -> None:
        batch = self.edit_batch(sdk.AttentionBatch(*(array.copy() for array in host)))
        super().plan(batch, sdk.AttentionBatch(*map(torch.from_numpy, batch)))

    def edit_batch(self, batch: HostBatch) -> HostBatch:
        raise NotImplementedError


class _EditsBlockIds(TorchCache):
    """It is consistent in steps and transfers, so only blocks that collide can show it."""

    def edit_ids(self, block_ids: Tensor) -> Tensor:
        raise NotImplementedError

    def _key_slots(self, block_ids: Tensor, positions: Tensor) -> Tensor:
        return super()._key_slots(self.edit_ids(block_ids), positions)

    def _to_device(self, indices: Sequence[int]) -> Tensor:
        return self.edit_ids(super()._to_device(indices))


class _EditsSpec(Attention):
    def __init__(self, context: sdk.OpContext, spec: sdk.AttentionSpec) -> None:
        super().__init__(context, self.edit_spec(spec))

    def edit_spec(self, spec: sdk.AttentionSpec) -> sdk.AttentionSpec:
        raise NotImplementedError


class _HidesKeys(Attention):
    def _attend_tile(self, layer: int, query: Tensor, tile: QueryTile, is_masked: Tensor) -> Tensor:
        return super()._attend_tile(layer, query, tile, is_masked | self.is_hidden(tile))

    def is_hidden(self, tile: QueryTile) -> Tensor:
        raise NotImplementedError


class _SkipsTiles(TorchCache):
    def plan(self, host: HostBatch, device: sdk.AttentionBatch[Tensor]) -> None:
        super().plan(host, device)
        self._tiles = [tile for tile in self._tiles if self.is_launched(host, tile.tokens.start)]

    def is_launched(self, batch: HostBatch, first_token: int) -> bool:
        raise NotImplementedError


# Contexts and windows


@caught_by(f"{_CASES}/window/1024/bfloat16")
class IgnoresLargeWindows(_EditsSpec):
    """A sliding window above 512 is ignored."""

    def edit_spec(self, spec: sdk.AttentionSpec) -> sdk.AttentionSpec:
        return replace(spec, sliding_window=None) if (spec.sliding_window or 0) > 512 else spec


@caught_by(f"{_CASES}/window/32768/bfloat16")
class WindowInInt16(_EditsSpec):
    """A sliding window is at most 32,767."""

    def edit_spec(self, spec: sdk.AttentionSpec) -> sdk.AttentionSpec:
        return replace(spec, sliding_window=spec.sliding_window and min(spec.sliding_window, 32767))


@caught_by(f"{_CASES}/window/4099/bfloat16")
class WindowInWholeTiles(_EditsSpec):
    """A sliding window above 2,048 is rounded down to whole tiles."""

    def edit_spec(self, spec: sdk.AttentionSpec) -> sdk.AttentionSpec:
        window = spec.sliding_window or 0
        return replace(spec, sliding_window=window // 64 * 64) if window > 2048 else spec


@caught_by(f"{_CASES}/context/chunks/bfloat16")
class TableWraps(_EditsBatch, Attention):
    """A block table wraps at 8,192 keys."""

    def edit_batch(self, batch: HostBatch) -> HostBatch:
        columns = np.arange(batch.block_tables.shape[1]) % (8192 // self._block_size)
        return batch._replace(block_tables=batch.block_tables[:, columns])


@caught_by(f"{_CASES}/context/1M/bfloat16")
class TooFewSplits(_HidesKeys):
    """Keys are lost between the first 512 splits of 1,024 and the last."""

    def is_hidden(self, tile: QueryTile) -> Tensor:
        splits = tile.key_positions // 1024
        return (splits >= 512) & (splits < splits[-1])


@caught_by(f"{_CASES}/context/flat/float32-bfloat16")
class LosesOneKey(_HidesKeys):
    """One key in 50,000 is lost."""

    def is_hidden(self, tile: QueryTile) -> Tensor:
        return tile.key_positions % 50_000 == 49_999


@caught_by(f"{_CASES}/context/chunks/bfloat16")
class MasksInUint16(_HidesKeys):
    """The causal mask compares positions in 16 bits."""

    def is_hidden(self, tile: QueryTile) -> Tensor:
        return tile.key_positions % 2**16 > tile.query_positions[:, None] % 2**16


@caught_by(f"{_CASES}/context/soft_cap/float32-bfloat16")
class SplitsAreNotCapped(Attention):
    """The path for more than 8,192 keys has no soft cap."""

    def _attend_tile(self, layer: int, query: Tensor, tile: QueryTile, is_masked: Tensor) -> Tensor:
        if len(tile.key_positions) > 8192:
            self.spec = replace(self.spec, soft_cap=None)
        return super()._attend_tile(layer, query, tile, is_masked)


@caught_by("attention/sinks/large/context/chunks/bfloat16")
class SinkInEverySplit(Attention):
    """A sink is counted once for every 8,192 keys."""

    def _attend_tile(self, layer: int, query: Tensor, tile: QueryTile, is_masked: Tensor) -> Tensor:
        sinks = self._sinks[layer]
        self._sinks[layer] = sinks + np.log1p(len(tile.key_positions) // 8192)
        output = super()._attend_tile(layer, query, tile, is_masked)
        self._sinks[layer] = sinks
        return output


@caught_by(f"{_CASES}/invariance/float32-bfloat16")
class SplitsOnlySmallBatches(Attention):
    """Declared invariant, but a long decode has other last bits when it is alone."""

    invariant = True

    def attend(self, layer: int, query: Tensor) -> Tensor:
        is_split = len(query) == 1 and len(self._tiles[0].key_positions) > 8192
        return super().attend(layer, query) * (1 + is_split * 2**-23)


@caught_by(f"{_CASES}/context/1M/bfloat16")
class PartitionScratchFills(Attention):
    """A step's decodes share 1,024 partitions of 256 keys, and the rest keep only their last."""

    def plan(self, host: HostBatch, device: sdk.AttentionBatch[Tensor]) -> None:
        super().plan(host, device)
        num_free = 1024
        for index, tile in enumerate(self._tiles):
            if len(tile.query_positions) == 1:
                num_partitions = ceil_div(len(tile.key_slots), 256)
                num_lost = max(0, num_partitions - max(1, num_free))
                num_free -= num_partitions
                self._tiles[index] = _only_keys(tile, slice(num_lost * 256, None))


@caught_by("attention/sinks/large/context/chunks/bfloat16")
class SinkInEveryDecodeSplit(Attention):
    """A decode is split every 4,096 keys, and each split adds the sink to the softmax."""

    def _attend_tile(self, layer: int, query: Tensor, tile: QueryTile, is_masked: Tensor) -> Tensor:
        if not self.spec.has_sinks or len(tile.query_positions) > 1:
            return super()._attend_tile(layer, query, tile, is_masked)
        sinks = self._sinks[layer]
        self._sinks[layer] = sinks + math.log(ceil_div(len(tile.key_slots), 4096))
        output = super()._attend_tile(layer, query, tile, is_masked)
        self._sinks[layer] = sinks
        return output


@caught_by(f"{_CASES}/window/4096/bfloat16")
class WindowAndChunkOverflow(Attention):
    """A windowed prefill stages 3,072 keys, and the chunk's own push out the oldest cached ones."""

    def plan(self, host: HostBatch, device: sdk.AttentionBatch[Tensor]) -> None:
        super().plan(host, device)
        if self.spec.sliding_window is None:
            return
        for index, tile in enumerate(self._tiles):
            row = int(np.searchsorted(host.query_starts, tile.tokens.start, side="right")) - 1
            num_queries = int(host.query_starts[row + 1] - host.query_starts[row])
            oldest = int(host.sequence_lengths[row]) - max(3072, num_queries)
            if num_queries > 1:
                is_masked = tile.is_masked | (tile.key_positions < oldest)
                self._tiles[index] = tile._replace(is_masked=is_masked)


@caught_by("attention/latent/large/context/1M/bfloat16")
class PassesMergeByLength(LatentAttention):
    """A decode takes 32,768 keys a pass, and weighs the passes by length, not by softmax mass."""

    def _attend_tile(self, layer: int, query: Tensor, tile: QueryTile, is_masked: Tensor) -> Tensor:
        attend = super()._attend_tile
        num_keys = len(tile.key_slots)
        if num_keys <= 32768 or len(tile.query_positions) > 1 or self.spec.is_sparse:
            return attend(layer, query, tile, is_masked)
        passes = [_only_keys(tile, slice(at, at + 32768)) for at in range(0, num_keys, 32768)]
        outputs = [attend(layer, query, one, one.is_masked) * len(one.key_slots) for one in passes]
        return torch.stack(outputs).sum(0) / num_keys


# Block ids and offsets


@caught_by(f"{_CASES}/offsets/2GiB/bfloat16")
class BlockIdsOf15Bits(_EditsBlockIds, Attention):
    """Block ids have 15 bits."""

    def edit_ids(self, block_ids: Tensor) -> Tensor:
        return block_ids % 2**15


@caught_by(f"{_CASES}/window/4096/bfloat16")
class WindowedBlockIdsOf16Bits(_EditsBlockIds, Attention):
    """With a sliding window, block ids have 16 bits."""

    def edit_ids(self, block_ids: Tensor) -> Tensor:
        return block_ids % 2**16 if self.spec.sliding_window else block_ids


@caught_by(f"{_CASES}/offsets/4GiB/bfloat16")
class SlotsInFloat32(_EditsBatch, Attention):
    """Slots pass through float32."""

    def edit_batch(self, batch: HostBatch) -> HostBatch:
        slots = batch.slots.astype(np.float32).astype(batch.slots.dtype)
        return batch._replace(slots=slots.clip(max=batch.slots.max()))


@caught_by(f"{_CASES}/offsets/16GiB/bfloat16")
class ElementOffsetsInUint32(_EditsBlockIds, Attention):
    """An element's offset among a layer's keys has 32 bits."""

    def edit_ids(self, block_ids: Tensor) -> Tensor:
        return block_ids % (2**32 // self._blocks[0, 0, 0].numel())


@caught_by("attention/latent/large/offsets/8GiB/bfloat16")
class LatentByteOffsetsInUint32(_EditsBatch, LatentAttention):
    """A latent block's offset in bytes has 32 bits when it is read."""

    def edit_batch(self, batch: HostBatch) -> HostBatch:
        offsets = batch.block_tables * self.bytes_per_block % 2**32
        return batch._replace(block_tables=offsets // self.bytes_per_block)


@caught_by("attention/multi_query/pooled/large/offsets/2GiB/bfloat16")
class BlockIdsInFloat32(_EditsBlockIds, MultiQueryAttention):
    """Block ids pass through float32."""

    def edit_ids(self, block_ids: Tensor) -> Tensor:
        return block_ids.float().long().clamp(max=self._blocks.shape[1] - 1)


@caught_by(f"{_CASES}/offsets/5x2GiB/bfloat16")
class LayerOffsetsInUint32(Attention):
    """A layer's offset in the whole cache has 32 bits in a step."""

    def _wrapped(self, layer: int) -> int:
        return layer % max(1, 2**32 // self._blocks[0].numel())

    def write(self, layer: int, key: Tensor, value: Tensor) -> None:
        super().write(self._wrapped(layer), key, value)

    def attend(self, layer: int, query: Tensor) -> Tensor:
        return super().attend(self._wrapped(layer), query)


@caught_by(f"{_CASES}/layers/130/bfloat16")
class LayersOf7Bits(LayerOffsetsInUint32):
    """A layer's index has 7 bits."""

    def _wrapped(self, layer: int) -> int:
        return layer % 128


@caught_by(f"{_CASES}/far_rows/bfloat16")
class QueryOffsetsInInt32(Attention):
    """A query's offset in its tensor has 31 bits."""

    def attend(self, layer: int, query: Tensor) -> Tensor:
        tokens = torch.arange(len(query)) * query.stride(0) % 2**31 // query.stride(0)
        return super().attend(layer, query[tokens])


@caught_by(f"{_CASES}/transfers/4200/bfloat16")
class CopiesOneBufferful(Attention):
    """One call copies at most 4,096 blocks."""

    def copy_blocks(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        super().copy_blocks(sources[:4096], targets[:4096])


@caught_by(f"{_CASES}/offsets/8GiB/bfloat16")
class ByteOffsetWraps(Attention):
    """Reads address a layer's cache by an unsigned 32-bit byte offset, which wraps at 4 GiB."""

    def _gather(self, slots: Tensor, tile: QueryTile) -> Tensor:
        slot_bytes = 2 * slots.stride(0) * slots.element_size()  # a key and a value
        wrapped = tile.key_slots * slot_bytes % 2**32 // slot_bytes
        return super()._gather(slots, tile._replace(key_slots=wrapped))


# Steps and heads


@caught_by(f"{_CASES}/sequences/1100/bfloat16")
class AtMost1024Sequences(_SkipsTiles, Attention):
    """Sequences after the first 1,024 get no output."""

    def is_launched(self, batch: HostBatch, first_token: int) -> bool:
        return len(batch.query_starts) <= 1024 or first_token < batch.query_starts[1024]


@caught_by(f"{_CASES}/tokens/66k/bfloat16")
class GridOf65535Tokens(_SkipsTiles, Attention):
    """Tokens after a step's first 65,535 get no output."""

    def is_launched(self, batch: HostBatch, first_token: int) -> bool:
        return first_token < 2**16


@caught_by(f"{_CASES}/tokens/4200-in-one/bfloat16")
class AtMost4096Queries(_SkipsTiles, Attention):
    """A sequence's queries after its first 4,096 get no output."""

    def is_launched(self, batch: HostBatch, first_token: int) -> bool:
        return bool(first_token - batch.query_starts[batch.query_starts <= first_token][-1] < 4096)


@caught_by(f"{_CASES}/sequences/270-long/bfloat16")
class TableOffsetsOf20Bits(_EditsBatch, Attention):
    """An offset into all of a step's block tables has 20 bits."""

    def edit_batch(self, batch: HostBatch) -> HostBatch:
        tables = batch.block_tables
        return batch._replace(block_tables=np.resize(tables.ravel()[: 2**20], tables.shape))


@caught_by(f"{_CASES}/heads/71-over-1x*/bfloat16")
class AtMost64HeadsInAGroup(Attention):
    """Only 64 of a KV head's query heads get an output."""

    def attend(self, layer: int, query: Tensor) -> Tensor:
        spec = self.spec
        output = super().attend(layer, query)
        output.view(len(query), spec.num_kv_heads, -1, spec.head_size)[:, :, 64:] = 0
        return output


@caught_by(f"{_CASES}/heads/40-over-40x32/bfloat16")
class WritesAtMost32Heads(Attention):
    """Only a token's first 32 KV heads are written."""

    def _store(self, slots: Tensor, rows: Tensor) -> None:
        super()._store(slots[:, :32], rows[:, :32])


@caught_by(f"{_CASES}/heads/96-over-8x*/bfloat16")
class HeadTileTail(Attention):
    """A decode takes a KV head's query heads in tiles of 8, and drops a partial tile after one."""

    def _attend_tile(self, layer: int, query: Tensor, tile: QueryTile, is_masked: Tensor) -> Tensor:
        output = super()._attend_tile(layer, query, tile, is_masked)
        if len(output) > 1:
            return output
        heads = output.unflatten(1, (self.spec.num_kv_heads, -1, self.spec.head_size))
        heads[:, :, max(1, heads.shape[2] // 8) * 8 :] = 0
        return output


# Many steps


@caught_by(f"{_CASES}/serving/1100/bfloat16")
class MemoizesPlans(_EditsBatch, Attention):
    """A step with the lengths of the one before reuses its block tables."""

    _previous: HostBatch | None = None

    def edit_batch(self, batch: HostBatch) -> HostBatch:
        previous = self._previous or batch
        self._previous = batch
        if np.array_equal(previous.sequence_lengths, batch.sequence_lengths):
            return batch._replace(block_tables=previous.block_tables)
        return batch


@caught_by(f"{_CASES}/serving/1100/bfloat16")
class StepCounterWraps(Attention):
    """Every 1,024th step is not planned."""

    _num_steps = 0

    def plan(self, host: HostBatch, device: sdk.AttentionBatch[Tensor]) -> None:
        self._num_steps += 1
        super().plan(host, device)
        if self._num_steps % 1024 == 0:
            self._tiles = []


@caught_by(f"{_CASES}/serving/1100/bfloat16")
class StaleSplits(Attention):
    """What a longer sequence left in scratch space is merged into a shorter one's output."""

    _scratch = torch.zeros(())

    def _attend_tile(self, layer: int, query: Tensor, tile: QueryTile, is_masked: Tensor) -> Tensor:
        output = super()._attend_tile(layer, query, tile, is_masked)
        if len(tile.key_positions) > 1024:
            self._scratch = output[0]
        elif len(query) == 2:
            return output + self._scratch
        return output


@caught_by("attention/latent/large/serving/300/bfloat16")
class KeepsEveryPlan(LatentAttention):
    """Every step's plan is kept for ever."""

    _plans: tuple[Any, ...] = ()

    def plan(self, host: HostBatch, device: sdk.AttentionBatch[Tensor]) -> None:
        super().plan(host, device)
        self._plans = (self._plans, self._tiles)


@caught_by(f"{_CASES}/capture/bfloat16")
class CapturesItsSplits(_HidesKeys):
    """Declared capturable, but a bucket keeps its first step's number of splits of 4,096 keys."""

    capturable = True

    def allocate(self, num_blocks: int) -> None:
        super().allocate(num_blocks)
        self._num_splits: dict[int, int] = {}

    def plan(self, host: HostBatch, device: sdk.AttentionBatch[Tensor]) -> None:
        super().plan(host, device)
        needed = int(host.sequence_lengths.max()) // 4096 + 1
        self._max_keys = 4096 * self._num_splits.setdefault(len(host.slots), needed)

    def is_hidden(self, tile: QueryTile) -> Tensor:
        return tile.key_positions >= self._max_keys


@caught_by(f"{_CASES}/handovers/full/float32-bfloat16")
class StaleLongBlockTable(Attention):
    """A row's first 128 block ids are not uploaded again while its first block stays the same."""

    def allocate(self, num_blocks: int) -> None:
        super().allocate(num_blocks)
        self._uploaded: dict[int, tuple[int, Tensor]] = {}  # by row: the first id, and all 128

    def plan(self, host: HostBatch, device: sdk.AttentionBatch[Tensor]) -> None:
        tables = device.block_tables.clone()
        previous, self._uploaded = self._uploaded, {}
        for row, length in enumerate(host.sequence_lengths.tolist()):
            if length > 128 * self.spec.block_size and self.spec.sliding_window is None:
                first = int(host.block_tables[row, 0])
                if row in previous and previous[row][0] == first:
                    tables[row, :128] = previous[row][1]
                self._uploaded[row] = first, tables[row, :128]
        super().plan(host, device._replace(block_tables=tables))


@caught_by("attention/latent/large/handovers/float32-bfloat16")
class ComparesTheEndsOfTables(_EditsBatch, LatentAttention):
    """A long block table is not uploaded again while its first and last 8 ids stay the same."""

    _uploaded: Sequence[np.ndarray] = ()

    def edit_batch(self, batch: HostBatch) -> HostBatch:
        rows = zip(batch.block_tables, batch.sequence_lengths.tolist(), strict=True)
        tables = [table[: ceil_div(length, self._block_size)] for table, length in rows]
        ends = np.arange(-8, 8)
        for table, old in zip(tables, self._uploaded, strict=False):
            if len(table) == len(old) > 128 and np.array_equal(table[ends], old[ends]):
                table[:] = old
        self._uploaded = tables
        return batch


# Bidirectional attention, and encoders


@caught_by("attention/bidirectional/large/spans/2300/bfloat16")
class LooksAhead1024Keys(_HidesKeys):
    """A query of a bidirectional span sees at most 1,024 later keys."""

    def is_hidden(self, tile: QueryTile) -> Tensor:
        return tile.key_positions > tile.query_positions[:, None] + 1024


@caught_by("attention/encoder/large/tokens/8300-in-one/bfloat16")
class EncodesAtMost8192Keys(EncoderAttention):
    """An encoder's query sees at most 8,192 keys."""

    def _scores(self, query: Tensor, key: Tensor, first_distance: int) -> Tensor:
        scores = super()._scores(query, key, first_distance)
        scores[..., 8192:] = -torch.inf
        return scores


@caught_by("attention/encoder/large/sequences/1100/bfloat16")
class EncodesAtMost1024Sequences(EncoderAttention):
    """An encoder's sequences after the first 1,024 get no output."""

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, sequences: sdk.PackedSequences
    ) -> Tensor:
        first = sdk.PackedSequences(sequences.host[:1025], sequences.device[:1025])
        return super().__call__(query, key, value, first)
