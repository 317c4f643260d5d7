"""Steps whose results mean nothing, for profiling and warm-up."""

from dataclasses import dataclass

from manyrail.sdk.recurrent import NO_STATE
from manyrail.sdk.step import Chunk, ChunkStates, NewSequence, SamplingSpec, StepPlan
from manyrail.utils.numbers import ceil_div
from manyrail.worker.shapes import StepShapes

GREEDY = SamplingSpec()


@dataclass(frozen=True)
class DummySteps:
    """Makes plans that fit any cache: every sequence lies in block 0, and keeps no state."""

    shapes: StepShapes
    num_groups: int
    max_num_tokens: int

    def prefill(
        self,
        num_tokens: int,
        num_seqs: int = 1,
        spec: SamplingSpec = GREEDY,
        num_cached: int = 0,
    ) -> StepPlan:
        """New sequences that share the tokens evenly. Each size is cut to the engine's limits."""
        shapes = self.shapes
        num_tokens = min(num_tokens, self.max_num_tokens)
        num_seqs = min(num_seqs, num_tokens, shapes.max_num_seqs)
        new_sequences = []
        chunks = []
        for row in range(num_seqs):
            share = (num_tokens + row) // num_seqs  # these add up to `num_tokens`
            token_ids = [0] * min(share, shapes.max_model_len)
            end = min(num_cached + len(token_ids), shapes.max_model_len)
            new_sequences.append(NewSequence(row, [0] * end, end, spec))
            scores_prompt = spec.num_prompt_logprobs is not None
            chunks.append(
                Chunk(
                    row=row,
                    start=end - len(token_ids),
                    token_ids=token_ids,
                    new_blocks=self._new_blocks(0, end),
                    should_sample=True,
                    prompt_logprob_token_ids=token_ids[1:] if scores_prompt else [],
                    states=ChunkStates(NO_STATE, {}),
                )
            )
        return StepPlan(new_sequences, chunks)

    def decodes(self, previous: list[Chunk], token_ids: list[int]) -> list[Chunk]:
        """The chunks that follow these. Any tokens after the first are drafts."""
        return [
            Chunk(
                row=chunk.row,
                start=chunk.end,
                token_ids=token_ids,
                new_blocks=self._new_blocks(chunk.end, chunk.end + (len(token_ids) or 1)),
                should_sample=True,
                prompt_logprob_token_ids=[],
                num_drafts=len(token_ids[1:]),
                states=chunk.states,
            )
            for chunk in previous
        ]

    def for_each_bucket(self) -> list[StepPlan]:
        """The largest comes first, so that the other graphs can reuse its graph's memory."""
        largest = self.shapes.padded(self.max_num_tokens)
        return [self.prefill(size, size) for size in self.shapes.buckets[::-1] if size <= largest]

    def _new_blocks(self, start: int, end: int) -> list[list[int]]:
        block_size = self.shapes.block_size
        num_blocks = ceil_div(end, block_size) - ceil_div(start, block_size)
        return [[0] * num_blocks] * self.num_groups
