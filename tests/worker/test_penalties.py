"""The token counts on the device, against a plain recount of each sequence's history."""

from collections import Counter
from random import Random
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from manyrail.reference import sampler as reference
from manyrail.reference.platform import ReferencePlatform
from manyrail.sdk.step import Chunk, NewSequence, SamplingSpec, StepPlan
from manyrail.worker.last_tokens import LastSampledTokens
from manyrail.worker.sampling_penalties import PenaltyStates
from manyrail.worker.sampling_state import list_sample_positions
from manyrail.worker.shapes import StepShapes

VOCAB_SIZE = 11
NUM_ROWS = 4
SHAPES = StepShapes(NUM_ROWS, max_model_len=1 << 20, block_size=16, index_dtype="int64")


class Device:
    """Runs a plan's penalties, as the model runner does."""

    def __init__(self):
        self.platform = ReferencePlatform()
        self.last_tokens = LastSampledTokens(self.platform, SHAPES)
        kernel = reference.ApplyPenalties(context=None)
        model = SimpleNamespace(vocab_size=VOCAB_SIZE, apply_penalties=kernel)
        self.states = PenaltyStates(self.platform, model, SHAPES, self.last_tokens)
        self.uploaded_bytes = 0

    def run(self, plan, logits):
        step = self.states.prepare(plan, list_sample_positions(plan.chunks), len(logits))
        self.uploaded_bytes = sum(array.nbytes for array in step.arrays) if step else 0
        if step is None:
            return logits
        tensors = self.platform.upload(step.arrays)
        return self.states.apply(step, tensors, torch.tensor(logits)).numpy()

    def sample(self, row, token_id):
        self.last_tokens.store(torch.tensor([row]), torch.tensor([token_id]))


class Sequence:
    """A sequence to which everything happens that a scheduler can do."""

    def __init__(self, random, row):
        self.random = random
        self.row = row
        self.spec = SamplingSpec(
            repetition_penalty=random.choice([1, 1, 0.6, 1.3]),
            frequency_penalty=random.choice([0, 0.1, random.uniform(-2, 2)]),
            presence_penalty=random.choice([0, 0, -0.3]),
            logit_bias=random.choice([{}, {3: -1.5, 7: 0.7}]),
        )
        self.favourite = random.randrange(VOCAB_SIZE)
        self.token_ids = self.draw(random.randint(1, 6))
        self.num_prompt_tokens = len(self.token_ids)
        self.token_ids += self.draw(random.choice([0, 0, 240]))  # soon to outgrow its table

    def draw(self, count):
        weights = [200 if token_id == self.favourite else 1 for token_id in range(VOCAB_SIZE)]
        return self.random.choices(
            range(VOCAB_SIZE), self.random.choice([None, weights, weights]), k=count
        )

    def start(self):
        self.num_computed = self.random.randrange(len(self.token_ids))  # a prefix cache hit
        self.is_on_device = False
        return NewSequence(self.row, list(self.token_ids), self.num_prompt_tokens, self.spec)

    def next_chunk(self):
        start = self.num_computed
        if self.is_on_device and self.random.random() < 0.5:
            return Chunk(self.row, start, [], [], True, [])
        token_ids = self.token_ids[start : start + self.random.choice([1, 999])]
        is_last = start + len(token_ids) == len(self.token_ids)
        drafts = self.draw(self.random.choice([0, 0, 1, 4])) if is_last else []
        return Chunk(self.row, start, token_ids + drafts, [], is_last, [], len(drafts))

    def finish(self, chunk, device):
        (sampled,) = self.draw(1)
        device.sample(self.row, sampled)
        stands = chunk.should_sample and self.random.random() < 0.9
        if stands:
            num_accepted = self.random.randint(0, chunk.num_drafts)
            self.token_ids += [*chunk.draft_token_ids[:num_accepted], sampled]
        self.num_computed = len(self.token_ids) - 1 if chunk.should_sample else chunk.end
        self.is_on_device = stands and not chunk.num_drafts

    def recount(self, logits, drafts):
        spec = self.spec
        if not spec.has_penalties:  # the sampler adds its bias
            return logits
        logits = logits.copy()
        for token_id, bias in spec.logit_bias.items():
            logits[token_id] += np.float32(bias)
        repetition = np.float32(spec.repetition_penalty)
        for token_id in {*self.token_ids, *drafts}:
            x = logits[token_id]
            logits[token_id] = x / repetition if x > 0 else x * repetition
        for token_id, count in Counter(self.token_ids[self.num_prompt_tokens :] + drafts).items():
            logits[token_id] -= np.float32(count * spec.frequency_penalty + spec.presence_penalty)
        return logits


@pytest.mark.parametrize("seed", range(4))
def test_penalties_have_the_bits_of_a_recount(seed):
    random = Random(seed)
    rng = np.random.default_rng(seed)
    device = Device()
    running = {}
    for _ in range(400):
        new_sequences = []
        for row in range(NUM_ROWS):
            is_new = row not in running or random.random() < 0.01
            if is_new:
                running[row] = Sequence(random, row)
            if is_new or random.random() < 0.01:  # or it was preempted
                new_sequences.append(running[row].start())
        rows = random.sample(range(NUM_ROWS), random.randint(1, NUM_ROWS))
        chunks = [running[row].next_chunk() for row in rows]
        positions = list_sample_positions(chunks)

        logits = rng.standard_normal((len(positions) + 2, VOCAB_SIZE), np.float32)
        expected = logits.copy()
        for index, position in enumerate(positions):
            expected[index] = running[position.chunk.row].recount(logits[index], position.drafts)
        np.testing.assert_array_equal(device.run(StepPlan(new_sequences, chunks), logits), expected)
        for chunk in chunks:
            running[chunk.row].finish(chunk, device)


@pytest.mark.parametrize(("penalty", "num_bytes"), [(1, 0), (1.1, 20)])
@pytest.mark.parametrize("length", [3, 50_000])
def test_a_decode_uploads_no_history(length, penalty, num_bytes):
    device = Device()
    logits = np.ones((1, VOCAB_SIZE), np.float32)
    new = NewSequence(0, [1] * length, 2, SamplingSpec(repetition_penalty=penalty))
    device.run(StepPlan([new], [Chunk(0, length - 1, [1], [], True, [])]), logits)
    device.run(StepPlan([], [Chunk(0, length, [], [], True, [])]), logits)
    assert device.uploaded_bytes == num_bytes
    assert (device.states._counts is None) == (penalty == 1)
