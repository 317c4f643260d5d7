"""Runs a kernel as an engine would, and keeps a host copy of the states that it should hold."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from manyrail import sdk
from manyrail_conformance.cases.large_caches import Replay, allocate_sparsely
from manyrail_conformance.cases.recurrent.config import StateConfig
from manyrail_conformance.harness.assertions import expect
from manyrail_conformance.harness.context import CaseContext, torch_dtype
from manyrail_conformance.harness.guarded_input import GuardedInput
from manyrail_conformance.harness.tolerance import identical

_STALE_VALUE = 1000.0
_FIRST_POSITION = 120  # plus a block's id, which puts random states on both sides of 128
_NUM_FORGETFUL_TOKENS = 10
_EXCERPT_LENGTH = 6


class Chunk(NamedTuple):
    """The tokens of one sequence that a step computes."""

    inputs: Tensor
    """`[tokens, layers, features]`"""
    source: int
    targets: Mapping[int, int]
    """The block for the state after a token, by the token's index in the chunk."""
    excerpts: Sequence[range] | None = None
    """If set, only these tokens are checked. See `StatesUnderTest.sampled`."""

    def part(self, start: int, end: int, source: int, last_target: int) -> "Chunk":
        """Some of its tokens. The last one gets `last_target`, unless it has a target already."""
        targets = {i - start: block for i, block in self.targets.items() if start <= i < end}
        return Chunk(self.inputs[start:end], source, {end - start - 1: last_target} | targets)

    @property
    def last_target(self) -> int:
        return self.targets.get(len(self.inputs) - 1, sdk.NO_STATE)


class _Expected(NamedTuple):
    """The oracle's results for a step."""

    outputs: Tensor
    """`[checked tokens, layers, features]`"""
    tokens: list[int]
    states: dict[int, Tensor]
    """By target."""


class _StepInputs(NamedTuple):
    """All layers' arguments in a step, on the device."""

    fused: Tensor
    """`[tokens, layers, features]`"""
    positions: Tensor


class _Graph(NamedTuple):
    """A captured step, and the static buffers that it reads."""

    batch: sdk.StateBatch[Tensor]
    inputs: _StepInputs
    replay: Callable[[], Tensor]


class StatesUnderTest:
    """A kernel with a cache. Every step is checked: its outputs, its targets, and all other blocks.

    The blocks start out with stale data: large random values, or NaN if `poisoned`. They have the
    ids in `block_ids`; any other block of the cache is never touched, and so may take no memory.
    """

    def __init__(
        self,
        ctx: CaseContext,
        config: StateConfig,
        block_ids: Sequence[int] = range(24),
        poisoned: bool = False,
    ) -> None:
        self._ctx = ctx
        self._config = config
        self._dtype = torch_dtype(config.dtype)
        self._stale_value = torch.nan if poisoned else _STALE_VALUE
        self.padded_tokens: int | None = None
        """If set, steps are padded to so many tokens."""
        self.capture: sdk.Capture | None = None
        """If set, each size of step is captured once, and then replayed."""
        self.make_input: Callable[[CaseContext, Tensor], GuardedInput] = GuardedInput
        """Puts a step's fused inputs on the device."""
        self._graphs: dict[int, _Graph] = {}

        # Block 0 is used first. The last block, which an index of -1 would reach, is never used.
        *others, _ = block_ids[1:]
        self._free_blocks: list[int] = [*ctx.rng.permutation(others).tolist(), block_ids[0]]
        stale = self.random_state(len(block_ids)) * self._stale_value
        self.expected = dict(zip(block_ids, stale, strict=True))
        """What each block should hold."""
        self._num_tokens = {block: _FIRST_POSITION + block for block in block_ids}  # in its state
        self._carrier = self._free_blocks.pop(0)  # takes a state from part to part of a chunk

        self._weights = config.make_weights(ctx)
        ctx.at_scale(**config.sizes())
        self.kernel: Any = config.build(ctx)
        for layer in range(config.spec.num_layers):
            self.kernel.load_weights(layer, *(weight[layer].clone() for weight in self._weights))
        self.allocate(max(block_ids) + 1)

    def allocate(self, num_blocks: int) -> None:
        layer_bytes = num_blocks * self.kernel.bytes_per_block // self._config.spec.num_layers
        self._ctx.at_scale(num_state_slots=num_blocks, cache_bytes=layer_bytes)
        allocate_sparsely(self._ctx, self.kernel, num_blocks)
        self.write(self.expected)

    def write(self, states: Mapping[int, Tensor]) -> None:
        self.kernel.import_blocks(list(states), torch.stack(list(states.values())))
        self.expected.update(states)

    def random_state(self, *leading_shape: int) -> Tensor:
        return self._config.make_state(self._ctx, *leading_shape)

    def new_block(self) -> int:
        """An unused block, with stale contents."""
        return self._free_blocks.pop()

    def new_state(self) -> int:
        """An unused block, holding the state of some earlier tokens."""
        (block,) = self.new_states(1)
        return block

    def new_states(self, count: int) -> list[int]:
        blocks = [self.new_block() for _ in range(count)]
        self.write(dict(zip(blocks, self.random_state(count), strict=True)))
        return blocks

    def chunk(self, num_tokens: int, source: int, targets: Mapping[int, int]) -> Chunk:
        """Random tokens. An index in `targets` may count from the end."""
        targets = {index % num_tokens: block for index, block in targets.items()}
        return Chunk(self._config.make_inputs(self._ctx, num_tokens), source, targets)

    def prefill(self, num_tokens: int) -> Chunk:
        """A sequence's first tokens."""
        return self.chunk(num_tokens, sdk.NO_STATE, {-1: self.new_block()})

    def in_place(self, num_tokens: int, block: int | None = None) -> Chunk:
        """A sequence's next tokens, whose state replaces the one before them."""
        block = self.new_state() if block is None else block
        return self.chunk(num_tokens, block, {-1: block})

    def sampled(self, chunk: Chunk, tokens: Iterable[int]) -> Chunk:
        """The chunk, of which only a few tokens around each of these are to be checked.

        The tokens before such an excerpt are made to erase the state, so that the oracle can
        start there, from zeros.
        """
        excerpts: list[range] = []
        for token in sorted(tokens):
            start = token - _EXCERPT_LENGTH // 2
            end = min(start + _EXCERPT_LENGTH, len(chunk.inputs))
            if start - _NUM_FORGETFUL_TOKENS < (excerpts[-1].stop if excerpts else 0):
                start = excerpts.pop().start if excerpts else 0
            else:
                forgetful = chunk.inputs[start - _NUM_FORGETFUL_TOKENS : start]
                self._config.make_forgetful(*self._config.split(forgetful))
            excerpts.append(range(start, end))
        return chunk._replace(excerpts=excerpts)

    def replay(self, chunks: Sequence[Chunk]) -> Replay:
        """One step, none of whose sources may be a target, of it or of a step that follows."""
        batch, _, inputs = self._prepare(chunks)
        num_tokens = int(batch.query_starts[-1])

        def run() -> Tensor:
            host = sdk.StateBatch(*(array.copy() for array in batch))
            self.kernel.plan(host, self._upload(host))
            return self._forward(inputs)[:num_tokens]

        return Replay(run, partial(self._check_step, chunks))

    def run(self, chunks: Sequence[Chunk]) -> list[Tensor]:
        """Checks a step, and returns each chunk's output as `[tokens, layers, features]`."""
        outputs = [self._run_step(step) for step in self._split_into_steps(chunks)]
        return list(torch.cat(outputs).split_with_sizes([len(chunk.inputs) for chunk in chunks]))

    def check_contents(self, label: str, block_ids: Sequence[int] | None = None) -> None:
        """Fails the case unless the kernel's cache holds exactly what it should."""
        block_ids = list(self.expected if block_ids is None else block_ids)
        states = self._export(block_ids)
        expected = torch.stack([self.expected[block] for block in block_ids])
        if identical(states, expected).all():
            return
        for block, state in zip(block_ids, states, strict=True):
            self._ctx.expect_equal(f"block {block} {label}", state, self.expected[block])

    def _export(self, block_ids: list[int]) -> Tensor:
        blocks: Tensor = self.kernel.export_blocks(block_ids)
        actual = (blocks.device.type, blocks.dtype, tuple(blocks.shape))
        wanted = ("cpu", torch.float32, (len(block_ids), *self._config.spec.block_shape))
        expect(actual == wanted, f"an export has device, dtype and shape {actual}, not {wanted}")
        return blocks

    def _split_into_steps(self, chunks: Sequence[Chunk]) -> Iterator[list[Chunk]]:
        """One step, unless the chunks have more tokens than the platform's largest."""
        max_tokens = self._ctx.max_step_tokens
        if sum(len(chunk.inputs) for chunk in chunks) <= max_tokens:
            yield list(chunks)
            return
        for chunk in chunks:
            source = chunk.source
            for start in range(0, len(chunk.inputs), max_tokens):
                end = min(start + max_tokens, len(chunk.inputs))
                carrier = self._carrier if end < len(chunk.inputs) else sdk.NO_STATE
                part = chunk.part(start, end, source, carrier)
                source = part.last_target
                yield [part]

    def _build_batch(self, chunks: Sequence[Chunk]) -> sdk.StateBatch[np.ndarray]:
        lengths = [len(chunk.inputs) for chunk in chunks]
        padded_tokens = self.padded_tokens
        if padded_tokens is None and self._ctx.capabilities.static_shapes:
            padded_tokens = self._ctx.bucket_for(sum(lengths))
        num_rows = len(chunks)
        if padded_tokens is not None:  # the bucket alone decides every shape
            num_rows = min(padded_tokens, max(len(self.expected), num_rows))

        query_starts = np.cumsum([0, *lengths, *[0] * (num_rows - len(chunks))])
        sources = np.full(num_rows, sdk.NO_STATE)
        targets = np.full(padded_tokens or sum(lengths), sdk.NO_STATE)
        for row, chunk in enumerate(chunks):
            sources[row] = chunk.source
            for index, block in chunk.targets.items():
                targets[query_starts[row] + index] = block
        index_dtype = self._ctx.capabilities.index_dtype
        return sdk.StateBatch(*(x.astype(index_dtype) for x in (query_starts, sources, targets)))

    def _positions(self, chunk: Chunk) -> Tensor:
        return self._num_tokens.get(chunk.source, 0) + torch.arange(len(chunk.inputs))

    def _prepare(
        self, chunks: Sequence[Chunk]
    ) -> tuple[sdk.StateBatch[np.ndarray], GuardedInput, _StepInputs]:
        """A step's metadata, the buffer of its fused inputs, and its arguments."""
        ctx = self._ctx
        lengths = [len(chunk.inputs) for chunk in chunks]
        ctx.at_scale(num_seqs=len(chunks), num_tokens=sum(lengths), num_queries=max(lengths))
        batch = self._build_batch(chunks)
        rows = torch.cat([chunk.inputs for chunk in chunks])
        padded_rows = rows.new_full((len(batch.targets), *rows.shape[1:]), self._stale_value)
        padded_rows[: len(rows)] = rows
        buffer = self.make_input(ctx, padded_rows)
        positions = torch.zeros(len(padded_rows), dtype=ctx.index_dtype)
        positions[: len(rows)] = torch.cat([self._positions(chunk) for chunk in chunks])
        return batch, buffer, _StepInputs(buffer.view, ctx.to_device(positions))

    def _run_step(self, chunks: Sequence[Chunk]) -> Tensor:
        batch, buffer, inputs = self._prepare(chunks)
        output = self._execute(batch, inputs)
        shape = (*inputs.fused.shape[:2], self._config.output_size())
        output = self._ctx.to_host("the layers' output", output, self._dtype, shape)
        output = output[: int(batch.query_starts[-1])]
        buffer.expect_unchanged()
        self._check_step(chunks, output)
        self._num_tokens |= {
            target: self._num_tokens.get(chunk.source, 0) + index + 1
            for chunk in chunks
            for index, target in chunk.targets.items()
            if target != sdk.NO_STATE
        }
        return output

    def _check_step(self, chunks: Sequence[Chunk], output: Tensor) -> None:
        exact = self._oracle(chunks, torch.float64)
        # The contract has all arithmetic in float32, whatever the activations' dtype.
        baseline = self._oracle(chunks, torch.float32)
        lengths = [len(chunk.inputs) for chunk in chunks]
        label = f"[token, layer, feature] of chunks of {lengths}"
        if len(exact.tokens) < len(output):
            label = f"[token, layer, feature] of the step's tokens {exact.tokens}"
        baseline_outputs = baseline.outputs.to(self._dtype)
        self._ctx.expect_close(label, output[exact.tokens], exact.outputs, baseline_outputs)

        targets = list(exact.states)
        if targets:
            states = self._export(targets)
            self._ctx.expect_close(
                f"[target, layer, element] of the states in blocks {targets}",
                states.flatten(2),
                torch.stack(list(exact.states.values())).flatten(2),
                torch.stack(list(baseline.states.values())).flatten(2),
            )

        written = {target for chunk in chunks for target in chunk.targets.values()} - {sdk.NO_STATE}
        self.check_contents("was no target", [x for x in self.expected if x not in written])
        if written:
            self.expected.update(zip(written, self._export(list(written)).clone(), strict=True))

    def _oracle(self, chunks: Sequence[Chunk], dtype: torch.dtype) -> _Expected:
        config = self._config
        weights = [weight.to(dtype) for weight in self._weights]
        zeros = torch.zeros(config.spec.block_shape)
        outputs = []
        tokens: list[int] = []
        states = {}
        offset = 0
        for chunk in chunks:
            whole = [range(len(chunk.inputs))]
            for excerpt in whole if chunk.excerpts is None else chunk.excerpts:
                first = max(0, excerpt.start - _NUM_FORGETFUL_TOKENS)
                state = zeros if excerpt.start else self.expected.get(chunk.source, zeros)
                state = state.to(dtype)
                part = slice(first, excerpt.stop)
                inputs = chunk.inputs[part].to(dtype)
                arguments = config.arguments(inputs, self._positions(chunk)[part])
                for index, token in enumerate(zip(*arguments, strict=True), start=first):
                    state, output = config.formula(state, *token, *weights)
                    if index in excerpt:
                        outputs.append(output.flatten(1))
                        tokens.append(offset + index)
                        states[chunk.targets.get(index, sdk.NO_STATE)] = state
            offset += len(chunk.inputs)
        states.pop(sdk.NO_STATE, None)
        return _Expected(torch.stack(outputs), tokens, states)

    def _execute(self, batch: sdk.StateBatch[np.ndarray], inputs: _StepInputs) -> Tensor:
        """Runs a step eagerly, or replays the graph of its size, capturing it first if need be."""
        if self.capture is None:
            self.kernel.plan(batch, self._upload(batch))
            if not np.isin(batch.sources[batch.sources >= 0], batch.targets).any():
                self._ctx.benchmark(lambda: self._forward(inputs))  # it can be repeated
            return self._forward(inputs)

        num_tokens = len(batch.targets)
        if num_tokens not in self._graphs:
            self._graphs[num_tokens] = self._record(self.capture, batch, inputs)
        graph = self._graphs[num_tokens]
        buffers = (*graph.batch, *graph.inputs)
        for buffer, tensor in zip(buffers, (*self._upload(batch), *inputs), strict=True):
            buffer.copy_(tensor)
        self.kernel.plan(batch, graph.batch)
        return graph.replay()

    def _record(
        self, capture: sdk.Capture, batch: sdk.StateBatch[np.ndarray], inputs: _StepInputs
    ) -> _Graph:
        """Captures a step with no sources and no targets, since it may be run many times."""
        dummy = batch._replace(
            sources=np.full_like(batch.sources, sdk.NO_STATE),
            targets=np.full_like(batch.targets, sdk.NO_STATE),
        )
        device_batch = self._upload(dummy)
        buffers = _StepInputs(*(torch.zeros_like(x) for x in inputs))
        self.kernel.plan(dummy, device_batch)
        return _Graph(device_batch, buffers, capture(lambda: self._forward(buffers)))

    def _upload(self, batch: sdk.StateBatch[np.ndarray]) -> sdk.StateBatch[Tensor]:
        return sdk.StateBatch(*self._ctx.platform.upload(list(batch)))

    def _forward(self, step: _StepInputs) -> Tensor:
        outputs = []
        for layer in range(self._config.spec.num_layers):
            inputs = self._config.arguments(step.fused[:, layer], step.positions)
            if layer % 2:  # so that neighbouring arguments differ in their strides
                inputs[::2] = [x.contiguous() for x in inputs[::2]]
            outputs.append(self.kernel(layer, *inputs))
        return torch.stack(outputs, dim=1)
