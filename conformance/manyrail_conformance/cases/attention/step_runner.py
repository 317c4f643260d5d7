"""Calls a kernel with a paged cache as an engine would: padded or not, eager or captured."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from manyrail import sdk
from manyrail.utils.numbers import ceil_div
from manyrail_conformance.cases.attention.config import CacheConfig, LayerInputs
from manyrail_conformance.cases.attention.sequences import TokenSequence
from manyrail_conformance.cases.large_caches import allocate_sparsely
from manyrail_conformance.harness.assertions import expect
from manyrail_conformance.harness.context import CaseContext, torch_dtype
from manyrail_conformance.harness.guarded_input import GuardedInput

_STALE_SELECTIONS = (2**30, -7, 0)  # for the rows of padding tokens


class Row(NamedTuple):
    """One sequence of a step: its blocks, and the positions of its new tokens."""

    block_table: np.ndarray
    start: int
    end: int

    def slots(self, block_size: int) -> np.ndarray:
        indices, offsets = np.divmod(np.arange(self.start, self.end), block_size)
        slots: np.ndarray = self.block_table[indices] * block_size + offsets
        return slots


class StepArguments(NamedTuple):
    """A step on the host, without padding."""

    rows: Sequence[Row]
    fused: Tensor
    """`[tokens, layers, features]`"""
    selection: Tensor | None
    """`[layers, tokens, ...]`"""
    key_ends: np.ndarray | None

    def last_decode(self) -> "StepArguments":
        """A step of its last token alone."""
        row = self.rows[-1]
        return StepArguments(
            [row._replace(start=row.end - 1)],
            self.fused[-1:],
            None if self.selection is None else self.selection[:, -1:],
            None if self.key_ends is None else self.key_ends[-1:],
        )


class Step(NamedTuple):
    """A step whose inputs are on the device."""

    batch: sdk.AttentionBatch[np.ndarray]
    fused: GuardedInput
    selection: GuardedInput | None
    key_ends: sdk.KeyEnds | None

    @property
    def num_tokens(self) -> int:
        """Without padding."""
        return int(self.batch.query_starts[-1])


class _StepInputs(NamedTuple):
    """All layers' arguments in a step, on the device."""

    fused: Tensor
    """`[tokens, layers, features]`"""
    selection: Tensor | None
    key_ends: sdk.KeyEnds | None
    """A step that has them is never captured."""

    @classmethod
    def of(cls, step: Step) -> "_StepInputs":
        return cls(step.fused.view, step.selection.view if step.selection else None, step.key_ends)


class _Graph(NamedTuple):
    """A captured step, and the static buffers that it reads."""

    batch: sdk.AttentionBatch[Tensor]
    inputs: _StepInputs
    replay: Callable[[], Tensor]


class StepRunner:
    """Builds a kernel and runs its steps, whose inputs are shaped like those of `example`.

    `padded_shape` is that of the block tables in a padded step.
    """

    def __init__(
        self,
        ctx: CaseContext,
        config: CacheConfig,
        example: TokenSequence,
        padded_shape: tuple[int, int],
        padding_value: float,
    ) -> None:
        self._ctx = ctx
        self._config = config
        self._spec = config.spec()
        self._query_shapes = [x.shape[2:] for x in example.queries]
        self._written_shapes = [x.shape[2:] for x in example.written]
        self._padded_shape = padded_shape
        self._padding_value = padding_value
        self.padded = ctx.capabilities.static_shapes
        """Whether steps are padded to a token bucket."""
        self.capture: sdk.Capture | None = None
        """If set, each size of step is captured once, and then replayed."""
        self.make_input: Callable[[CaseContext, Tensor], GuardedInput] = GuardedInput
        """Puts a step's fused inputs on the device."""
        self._graphs: dict[int, _Graph] = {}
        ctx.at_scale(**config.head_sizes())
        self.kernel: sdk.PagedCache = config.build(ctx)

    def allocate(self, num_blocks: int) -> None:
        layer_bytes = num_blocks * self.kernel.bytes_per_block // self._config.num_layers
        self._ctx.at_scale(num_blocks=num_blocks, cache_bytes=layer_bytes)
        allocate_sparsely(self._ctx, self.kernel, num_blocks)

    def export(self, block_ids: list[int]) -> Tensor:
        """The kernel's `export_blocks`, once its device, dtype and shape have been checked."""
        blocks = self.kernel.export_blocks(block_ids)
        expect(
            blocks.device.type == "cpu" and blocks.dtype == self._spec.cache_dtype,
            f"exported blocks are {blocks.dtype} on {blocks.device}, not a host copy of the cache",
        )
        shape = (len(block_ids), *self._spec.block_shape)
        expect(blocks.shape == shape, f"exported blocks are {tuple(blocks.shape)}, not {shape}")
        return blocks

    def prepare(self, arguments: StepArguments) -> Step:
        """Pads a step if need be, and uploads its inputs."""
        rows, fused, selection, key_ends = arguments
        self._state_sizes(rows)
        batch = self._build_batch(rows)
        num_padded_tokens = len(batch.slots)
        shape = (num_padded_tokens, *fused.shape[1:])
        padded = torch.full(shape, self._padding_value, dtype=torch_dtype(self._config.dtype))
        padded[: len(fused)] = fused
        return Step(
            batch,
            self.make_input(self._ctx, padded),
            None if selection is None else self._upload_selection(selection, num_padded_tokens),
            None if key_ends is None else self._upload_key_ends(key_ends, num_padded_tokens),
        )

    def run(self, step: Step) -> Tensor:
        """The output on the host, as `[layers, tokens, ...]`. The inputs must stay as they are."""
        ctx = self._ctx
        config = self._config
        shape = (config.num_layers, len(step.batch.slots), *config.output_shape())
        output = self.execute(step)
        output = ctx.to_host("the layers' output", output, config.output_dtype(ctx), shape)
        step.fused.expect_unchanged()
        if step.selection:
            step.selection.expect_unchanged()
        return output[:, : step.num_tokens]

    def benchmark(self, step: Step) -> None:
        """Times the step that was run last, unless that was captured."""
        if self.capture is None:
            self._ctx.benchmark(lambda: self._forward(_StepInputs.of(step)))

    def execute(self, step: Step) -> Tensor:
        """Runs a step eagerly, or replays the graph of its size, capturing it first if need be."""
        host_batch = sdk.AttentionBatch(*(array.copy() for array in step.batch))
        device_batch = sdk.AttentionBatch(*self._ctx.platform.upload(list(host_batch)))
        inputs = _StepInputs.of(step)
        graph = self._graphs.get(len(inputs.fused))
        if graph is not None:
            buffers = (*graph.batch, *graph.inputs)
            for buffer, tensor in zip(buffers, (*device_batch, *inputs), strict=True):
                if isinstance(buffer, Tensor) and isinstance(tensor, Tensor):
                    buffer.copy_(tensor)
            self.kernel.plan(host_batch, graph.batch)
            return graph.replay()

        self.kernel.plan(host_batch, device_batch)
        if self.capture is None:
            return self._forward(inputs)
        replay = self.capture(lambda: self._forward(inputs))
        self._graphs[len(inputs.fused)] = _Graph(device_batch, inputs, replay)
        return replay()

    def _state_sizes(self, rows: Sequence[Row]) -> None:
        query_lengths = [row.end - row.start for row in rows]
        context = max(row.end for row in rows)
        self._ctx.at_scale(
            context=context,
            num_seqs=len(rows),
            num_tokens=sum(query_lengths),
            num_queries=max(query_lengths),
        )
        if window := self._spec.sliding_window:
            self._ctx.at_scale(window=min(window, context))

    def _build_batch(self, rows: Sequence[Row]) -> sdk.AttentionBatch[np.ndarray]:
        """A step's attention metadata."""
        block_size = self._config.block_size
        query_lengths = [row.end - row.start for row in rows]
        num_tokens = sum(query_lengths)
        if self.padded:  # the bucket alone decides every shape
            num_padded_tokens = self._ctx.bucket_for(num_tokens)
            max_rows, table_width = self._padded_shape
            num_rows = min(num_padded_tokens, max_rows)
        else:
            num_padded_tokens = num_tokens
            num_rows = len(rows)
            table_width = ceil_div(max(row.end for row in rows), block_size)

        index_dtype = self._ctx.capabilities.index_dtype
        block_tables = np.zeros((num_rows, table_width), index_dtype)
        for index, row in enumerate(rows):
            # An engine has freed the blocks that lie wholly before the window.
            oldest_key = max(0, row.start + 1 - (self._spec.sliding_window or row.end))
            in_use = slice(oldest_key // block_size, ceil_div(row.end, block_size))
            block_tables[index, in_use] = row.block_table[in_use]

        padding_rows = [0] * (num_rows - len(rows))
        padding_slots = np.full(num_padded_tokens - num_tokens, -1)
        slots = [row.slots(block_size) for row in rows]
        return sdk.AttentionBatch(
            query_starts=np.cumsum([0, *query_lengths, *padding_rows]).astype(index_dtype),
            sequence_lengths=np.array([row.end for row in rows] + padding_rows, index_dtype),
            block_tables=block_tables,
            slots=np.concatenate([*slots, padding_slots]).astype(index_dtype),
        )

    def _upload_selection(self, selection: Tensor, num_padded_tokens: int) -> GuardedInput:
        num_layers, num_tokens, *row_shape = selection.shape
        padding_shape = (num_layers, num_padded_tokens - num_tokens, *row_shape)
        padding = torch.from_numpy(self._ctx.rng.choice(_STALE_SELECTIONS, padding_shape))
        padded = torch.cat([selection, padding], dim=1).to(self._ctx.index_dtype)
        return GuardedInput(self._ctx, padded, strided=False)

    def _upload_key_ends(self, key_ends: np.ndarray, num_padded_tokens: int) -> sdk.KeyEnds:
        padded = np.pad(key_ends, (0, num_padded_tokens - len(key_ends)))
        host = padded.astype(self._ctx.capabilities.index_dtype)
        return sdk.KeyEnds(host, *self._ctx.platform.upload([host]))

    def _forward(self, inputs: _StepInputs) -> Tensor:
        layers = [self._layer_inputs(inputs, layer) for layer in range(self._config.num_layers)]
        return torch.stack(self._config.forward(self.kernel, layers))

    def _layer_inputs(self, inputs: _StepInputs, layer: int) -> LayerInputs:
        """Views into the fused rows, which leave gaps between one token and the next."""
        shapes = [*self._query_shapes, *self._written_shapes]
        parts = inputs.fused[:, layer].split_with_sizes([shape.numel() for shape in shapes], dim=1)
        views = [part.view(len(part), *shape) for part, shape in zip(parts, shapes, strict=True)]
        num_queries = len(self._query_shapes)
        selection = None if inputs.selection is None else inputs.selection[layer]
        return LayerInputs(views[:num_queries], views[num_queries:], selection, inputs.key_ends)
