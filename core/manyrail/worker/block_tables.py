"""A cache group's block tables, which stay on the device. A step sends only what has changed.

Kernels read the tables in the order of the batch, so that is how both sides store them. While the
same sequences run, a step just appends their new blocks. When the batch changes, the host lays its
tables out again, and the device permutes its own.
"""

from array import array

import numpy as np
import torch
from msgspec import Struct
from torch import Tensor

from manyrail.sdk.step import Chunk
from manyrail.utils.numbers import ceil_div
from manyrail.worker.shapes import StepShapes


class TableUpdate(Struct):
    """What brings the device's tables level with the host's.

    Its sizes are rounded up to powers of two, for platforms that compile each shape.
    """

    sources: list[int]
    """Table `i` first takes the leading `width` entries of table `sources[i]`."""
    width: int
    indices: list[int]
    """Where the `blocks` then go, in the flattened tables."""
    blocks: list[int]

    @property
    def words(self) -> list[int]:
        """What to upload."""
        return self.sources + self.indices + self.blocks

    @property
    def num_words(self) -> int:
        return len(self.sources) + len(self.indices) + len(self.blocks)


class HostBlockTables:
    """Follows each row's blocks, so that a plan need only say which are new."""

    def __init__(self, shapes: StepShapes, group: int) -> None:
        self._group = group
        self._block_size = shapes.block_size
        self._max_blocks = shapes.max_blocks
        typecode = np.dtype(shapes.index_dtype).char
        self._blocks_of_row = [array(typecode) for _ in range(shapes.max_num_seqs)]

        # A kernel may still hold the last step's, so a new layout goes to the spare.
        shape = (shapes.max_num_seqs, shapes.max_blocks)
        self.tables = np.zeros(shape, shapes.index_dtype)
        """In the order of the last batch. Entries that no sequence uses hold stale block ids."""
        self._spare_tables = np.zeros(shape, shapes.index_dtype)
        self._laid_out_rows: list[int] = []
        self._device_rows = list(range(shapes.max_num_seqs))  # whose table is at each index

    def advance(self, chunks: list[Chunk], rows: list[int]) -> TableUpdate | None:
        """Makes `tables` those of the chunks, which have these rows. None if nothing changed."""
        group = self._group
        grown = [index for index, chunk in enumerate(chunks) if chunk.new_blocks[group]]
        is_laid_out = rows == self._laid_out_rows[: len(rows)]
        if is_laid_out and not grown:
            return None

        update = TableUpdate(sources=[], width=0, indices=[], blocks=[])
        self._reorder_on_device(rows, update)
        for index in grown:
            chunk = chunks[index]
            blocks = self._blocks_of_row[chunk.row]
            new_blocks = chunk.new_blocks[group]
            end = ceil_div(chunk.end, self._block_size)
            start = end - len(new_blocks)
            if start < len(blocks):  # the row has passed to another sequence
                del blocks[start:]
                is_laid_out = False
            blocks.extend(new_blocks)
            if is_laid_out:
                self.tables[index, start:end] = new_blocks
            first = index * self._max_blocks
            update.indices += range(first + start, first + end)
            update.blocks += new_blocks
        if not is_laid_out:
            self._lay_out(rows)

        num_repeats = _next_power_of_2(len(update.blocks)) - len(update.blocks)
        update.indices += update.indices[-1:] * num_repeats
        update.blocks += update.blocks[-1:] * num_repeats
        return update

    def slots_of_decodes(self, rows: list[int], positions: list[int]) -> list[int]:
        """The cache slot of one token of each row."""
        size = self._block_size
        blocks_of_row = self._blocks_of_row
        return [
            blocks_of_row[row][position // size] * size + position % size
            for row, position in zip(rows, positions, strict=True)
        ]

    def slots_of_chunks(self, chunks: list[Chunk]) -> list[int]:
        """The cache slot of each of the chunks' tokens."""
        size = self._block_size
        slots: list[int] = []
        for chunk in chunks:
            blocks = self._blocks_of_row[chunk.row]
            position = chunk.start
            end = chunk.end
            while position < end:
                index, offset = divmod(position, size)
                first_slot = blocks[index] * size + offset
                count = min(size - offset, end - position)
                slots += range(first_slot, first_slot + count)
                position += count
        return slots

    def _lay_out(self, rows: list[int]) -> None:
        tables = self._spare_tables
        self._spare_tables = self.tables
        self.tables = tables
        self._laid_out_rows = rows
        entries = tables.reshape(-1).data  # a memoryview, whose slices cost less than numpy's
        for index, row in enumerate(rows):
            blocks = self._blocks_of_row[row]
            first = index * self._max_blocks
            entries[first : first + len(blocks)] = blocks

    def _reorder_on_device(self, rows: list[int], update: TableUpdate) -> None:
        """Brings these rows' tables to the front. The others keep theirs, and their order."""
        old_rows = self._device_rows
        if rows == old_rows[: len(rows)]:
            return
        old_index = {row: index for index, row in enumerate(old_rows)}
        sources = [old_index[row] for row in rows]
        num_moved = min(_next_power_of_2(max(sources) + 1), len(old_rows))
        sources += sorted(set(range(num_moved)).difference(sources))
        moved_rows = [old_rows[source] for source in sources]
        old_rows[:num_moved] = moved_rows

        max_length = max([len(self._blocks_of_row[row]) for row in moved_rows])
        if max_length:
            update.sources = sources
            update.width = min(_next_power_of_2(max_length), self._max_blocks)


class DeviceBlockTables:
    """The device's side. Its memory never moves, so every captured graph can read it."""

    def __init__(self, shapes: StepShapes, device: torch.device) -> None:
        dtype = getattr(torch, shapes.index_dtype)
        self.tables = torch.zeros(
            shapes.max_num_seqs, shapes.max_blocks, dtype=dtype, device=device
        )
        self._entries = self.tables.view(-1)

    def apply(self, update: TableUpdate, words: Tensor) -> None:
        """`words` are the update's, on the device. It follows the earlier steps in the stream."""
        num_blocks = len(update.blocks)
        sizes = (len(update.sources), num_blocks, num_blocks)
        sources, indices, blocks = words.split_with_sizes(sizes)
        if update.sources:
            moved = self.tables[: len(update.sources), : update.width]
            moved.copy_(moved.index_select(0, sources))
        if update.blocks:
            self._entries.index_put_((indices,), blocks)


def _next_power_of_2(count: int) -> int:
    """The least that is not below `count`, but 0 for 0."""
    return 1 << (count - 1).bit_length() if count else 0
