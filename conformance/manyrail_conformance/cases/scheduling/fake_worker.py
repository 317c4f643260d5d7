"""A worker that tracks what each cache slot holds, instead of computing it."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from manyrail.sdk import NO_STATE
from manyrail.sdk.images import EncoderPlan, overlapping
from manyrail.sdk.scheduling import Request
from manyrail.sdk.step import (
    Adapter,
    BlockCopy,
    BlockSwap,
    Chunk,
    ChunkResult,
    NewSequence,
    StepPlan,
    StepResult,
    TokenLogprobs,
)
from manyrail.utils.numbers import ceil_div
from manyrail_conformance.cases.scheduling.config import EngineConfig
from manyrail_conformance.cases.scheduling.fake_model import POISON, next_token
from manyrail_conformance.harness.assertions import Mismatch, expect

_LATE_MASK_ODDS = 0.3

_Blocks = dict[tuple[int, int], list[int | None]]
"""Each block's slots, by group and block id."""


@dataclass
class _Row:
    """A running sequence."""

    request: Request
    token_ids: list[int]
    tables: list[list[int]]
    adapter_slot: int
    sampled: int | None = None
    contents: list[int] = field(default_factory=list)
    """For each position, a hash of all that its keys and values depend on."""

    def __str__(self) -> str:
        return f"request {self.request.request_id}"

    def take_tokens(self, chunk: Chunk) -> None:
        if chunk.token_ids:
            self.token_ids[chunk.start : chunk.end] = chunk.token_ids
        elif self.sampled is None:
            raise Mismatch(f"{self} is fed a token that the device does not have")
        else:
            self.token_ids[chunk.start : chunk.end] = [self.sampled]

        request = self.request
        del self.contents[chunk.start :]
        for position in range(len(self.contents), chunk.end):
            token_id = self.token_ids[position]
            parent = self.contents[-1] if position else (request.cache_salt, request.adapter)
            is_private = request.cache_salt is None or token_id == POISON
            owner = request.request_id if is_private else None
            images = tuple(overlapping(request.image_spans, position, position + 1))
            self.contents.append(hash((parent, token_id, owner, images)))


class FakeWorker:
    """Runs plans, and fails the case if one reads a wrong slot or exceeds a limit.

    A step is checked when it is launched, and runs as late as it can, so that a block, row or
    adapter slot that was reused too early shows.
    """

    def __init__(self, config: EngineConfig, requests: Mapping[int, Request]) -> None:
        self.num_late_masks = 0
        self._config = config
        self._requests = requests
        self._random = random.Random(0)
        self._rows: dict[int, _Row] = {}
        self._device: _Blocks = {}
        self._host: _Blocks = {}
        self._adapter_in_slot: dict[int, Adapter | None] = {-1: None}
        self._adapter_slot_of_row: dict[int, int] = {}
        self._encoder_outputs: dict[bytes, int] = {}  # their tokens, by digest

    def launch(self, plan: StepPlan, in_flight: Sequence[StepPlan]) -> None:
        config = self._config
        num_tokens = sum(chunk.num_tokens for chunk in plan.chunks)
        expect(
            0 < num_tokens <= config.token_budget,
            f"a step has {num_tokens} tokens, and the budget is {config.token_budget}",
        )
        rows = {chunk.row for chunk in plan.chunks}
        expect(len(rows) == len(plan.chunks), "a sequence has two chunks in one step")
        busy_rows = {chunk.row for earlier in in_flight for chunk in earlier.chunks}
        for new in plan.new_sequences:
            expect(
                new.row in range(config.max_num_seqs),
                f"row {new.row} is used, and max_num_seqs is {config.max_num_seqs}",
            )
            expect(new.row not in busy_rows, f"row {new.row} is reused while a step has it")
            self._load_adapter(new, busy_rows)

    def run(self, plan: StepPlan) -> StepResult:
        for swap in plan.swaps:
            self._swap(swap)
        self._copy(plan.copies)
        if plan.encoder:
            self._encode(plan.encoder)
        for new in plan.new_sequences:
            tables: list[list[int]] = [[] for _ in self._config.groups]
            request = self._requests[new.request_id]
            self._rows[new.row] = _Row(request, new.token_ids, tables, new.adapter_slot)
        if self._config.state_blocks:
            _check_state_targets(plan.chunks)
        results = [self._compute(self._rows[chunk.row], chunk) for chunk in plan.chunks]
        for chunk in plan.chunks:  # after all of the writes, as they may land in any order
            self._check_slots(self._rows[chunk.row], chunk)
        return StepResult(results)

    def _load_adapter(self, new: NewSequence, busy_rows: set[int]) -> None:
        slot = self._adapter_slot_of_row[new.row] = new.adapter_slot
        valid_slots = range(self._config.max_loras) if new.adapter else [-1]
        expect(slot in valid_slots, f"request {new.request_id} has the LoRA slot {slot}")
        if self._adapter_in_slot.get(slot) != new.adapter:
            busy_slots = {self._adapter_slot_of_row[row] for row in busy_rows}
            expect(slot not in busy_slots, f"LoRA slot {slot} is reused while a step has it")
            expect(new.adapter not in self._adapter_in_slot.values(), "an adapter has two slots")
            self._adapter_in_slot[slot] = new.adapter

    def _block(self, group: int, block: int) -> list[int | None]:
        if (group, block) not in self._device:
            num_blocks = [*self._config.groups.values(), self._config.state_blocks][group]
            expect(0 <= block < num_blocks, f"block {block} is used, in a pool of {num_blocks}")
            self._device[group, block] = [None] * self._config.block_size
        return self._device[group, block]

    def _swap(self, swap: BlockSwap) -> None:
        expect(0 <= swap.slot < self._config.host_blocks, f"there is no host slot {swap.slot}")
        block = self._block(swap.group, swap.block)
        if swap.to_host:
            self._host[swap.group, swap.slot] = list(block)
        else:
            block[:] = self._host[swap.group, swap.slot]

    def _copy(self, copies: list[BlockCopy]) -> None:
        sources = {(copy.group, copy.source) for copy in copies}
        for copy in copies:
            expect(
                (copy.group, copy.target) not in sources,
                f"block {copy.target} is both read and written by one step's copies",
            )
            self._block(copy.group, copy.target)[:] = self._block(copy.group, copy.source)

    def _encode(self, plan: EncoderPlan) -> None:
        limits = self._config.image_limits
        assert limits
        expect(self._encoder_outputs.keys() >= set(plan.kept), "a dropped image is to be kept")
        self._encoder_outputs = {digest: self._encoder_outputs[digest] for digest in plan.kept}
        self._encoder_outputs |= {digest: tile.num_tokens for digest, tile in plan.tiles.items()}
        num_held = sum(self._encoder_outputs.values())
        expect(num_held <= limits.cache_tokens, f"the image cache overflows, at {num_held} tokens")
        num_patches = sum(tile.num_patches for tile in plan.tiles.values())
        expect(
            len(plan.tiles) == 1 or num_patches <= limits.patches_per_step,
            f"a step encodes {num_patches} patches, and the budget is {limits.patches_per_step}",
        )

    def _compute(self, row: _Row, chunk: Chunk) -> ChunkResult:
        self._check_inputs(row, chunk)
        row.take_tokens(chunk)
        block_size = self._config.block_size
        for group, (table, blocks) in enumerate(zip(row.tables, chunk.new_blocks, strict=True)):
            table += blocks
            num_spare = len(table) - ceil_div(chunk.end, block_size)
            may_have_spare = self._config.draft_odds is not None  # those of rejected drafts
            if num_spare < 0 or (num_spare and not may_have_spare):
                raise Mismatch(f"{row} has {len(table)} blocks for {chunk.end} tokens")
            for position in range(chunk.start, chunk.end):
                index, offset = divmod(position, block_size)
                self._block(group, table[index])[offset] = row.contents[position]
        if self._config.state_blocks:
            self._advance_state(row, chunk)
        return self._sample(row, chunk)

    def _check_inputs(self, row: _Row, chunk: Chunk) -> None:
        request = row.request
        if self._adapter_in_slot[row.adapter_slot] != request.adapter:
            raise Mismatch(f"{row} runs with another's adapter")
        needs_host = request.sampling.needs_history or self._config.num_micro_batches > 1
        if needs_host and not chunk.token_ids:
            raise Mismatch(f"{row} runs before its last token has reached the host")
        limits = self._config.image_limits
        for span in overlapping(request.image_spans, chunk.start, chunk.end):
            assert limits
            expect(span.digest in self._encoder_outputs, f"{row} reads an image that is not held")
            is_split = limits.needs_whole_spans and span.end > chunk.end
            expect(not is_split, f"a chunk of {row} ends inside an image")

    def _advance_state(self, row: _Row, chunk: Chunk) -> None:
        """A state block holds, in its first slot, the content of the last token that it saw."""
        assert chunk.states
        group = len(self._config.groups)
        source = chunk.states.source
        if chunk.start:
            is_right = self._block(group, source)[0] == row.contents[chunk.start - 1]
        else:
            is_right = source == NO_STATE
        expect(is_right, f"{row} starts position {chunk.start} from another state")
        for position, block in chunk.states.targets.items():
            expect(chunk.start < position <= chunk.end, f"{row} stores a state beyond its chunk")
            self._block(group, block)[0] = row.contents[position - 1]

    def _sample(self, row: _Row, chunk: Chunk) -> ChunkResult:
        token_ids = row.token_ids[: chunk.end]
        row.sampled = next_token(token_ids)
        if POISON in token_ids:
            return ChunkResult(error="NaN")
        scores = [TokenLogprobs(token, 0.0, 1, [], []) for token in chunk.prompt_logprob_token_ids]
        if not chunk.should_sample:
            expect(not chunk.num_drafts, f"{row} has drafts that are not verified")
            return ChunkResult(prompt_logprobs=scores)
        if row.request.pooling:
            return ChunkResult(pooled=b"vector")
        if row.request.sampling.grammar and self._random.random() < _LATE_MASK_ODDS:
            self.num_late_masks += 1
            return ChunkResult(prompt_logprobs=scores)
        if not chunk.num_drafts:
            return ChunkResult([row.sampled], prompt_logprobs=scores)

        row.sampled = None  # the device cannot tell which draw is the last that counts
        drawn = []
        for end, draft in enumerate([*chunk.draft_token_ids, None], chunk.end - chunk.num_drafts):
            drawn.append(next_token(token_ids[:end]))
            if drawn[-1] != draft:
                break
        return ChunkResult(drawn)

    def _check_slots(self, row: _Row, chunk: Chunk) -> None:
        """Every slot that the chunk attends to must hold the row's own prefix."""
        block_size = self._config.block_size
        for group, window in enumerate(self._config.groups):
            first = max(0, chunk.start + 1 - window) if window else 0
            table = row.tables[group][first // block_size : ceil_div(chunk.end, block_size)]
            slots = [content for block in table for content in self._block(group, block)]
            held = slots[first % block_size :][: chunk.end - first]
            if held != row.contents[first : chunk.end]:
                position = next(p for p, got in enumerate(held, first) if got != row.contents[p])
                block = row.tables[group][position // block_size]
                raise Mismatch(
                    f"{row} finds other content at position {position}, in block {block}"
                )


def _check_state_targets(chunks: list[Chunk]) -> None:
    """What `StateBatch` promises to kernels."""
    states_by_end = [(chunk.end, chunk.states) for chunk in chunks if chunk.states]
    sources = [states.source for _, states in states_by_end]
    targets = [block for _, states in states_by_end for block in states.targets.values()]
    expect(len(set(targets)) == len(targets), "a step writes one state block twice")
    for end, states in states_by_end:
        for position, block in states.targets.items():
            is_in_place = position == end and block == states.source
            expect(sources.count(block) == is_in_place, f"state block {block} is written too soon")
