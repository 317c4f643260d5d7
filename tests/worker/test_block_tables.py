"""The block tables stay on the device, and a step sends only what has changed."""

from collections import Counter
from random import Random
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from manyrail import LLM
from manyrail.worker.graph_runner import GraphRunner
from manyrail.worker.input_batch import InputBuilder
from manyrail.worker.shapes import StepShapes
from tests.support.compare import greedy, random_prompt, run
from tests.support.platforms import Accelerator, entry, install, plugin
from tests.support.scheduling import Harness

BLOCK_SIZE = 2
NUM_SEQS = 6
BUCKETS = (2, 8)


class RecordingCache:
    def plan(self, host, device):
        self.host, self.device = host, device


class TableChecker(Harness):
    """Gives each plan to a worker's tables, and compares what kernels get with the scheduler's."""

    def __init__(self, index_dtype, **options):
        groups = {None: 30, 5: 24}
        super().__init__(0, BLOCK_SIZE, groups, "priority", NUM_SEQS, budget=12, **options)
        shapes = StepShapes(NUM_SEQS, 42, BLOCK_SIZE, index_dtype, BUCKETS)
        self.caches = [RecordingCache() for _ in groups]
        model = SimpleNamespace(caches=self.caches, capture=True, states=None, loras=None)
        self.builder = InputBuilder(shapes, len(groups))
        self.runner = GraphRunner(model, shapes, torch.device("cpu"))
        self.addresses = {}
        self.held = []
        self.seen = Counter()

    def start(self):
        plan = super().start()
        if plan:
            inputs = self.builder.build(plan)
            for table, expected in self.held:  # a kernel may read the last step's until `plan`
                assert table.tolist() == expected
            self.runner.plan(inputs, torch.from_numpy(inputs.packed.copy()))
            self.check(plan, inputs.layout.num_tokens)
            self.seen["permuted"] += any(each.sources for each in inputs.table_updates.values())
            self.seen["unchanged"] += not inputs.table_updates
        return plan

    def check(self, plan, num_tokens):
        self.held = []
        sequences = self.scheduler._in_flight[-1].sequences
        for group, cache in enumerate(self.caches):
            host, device = cache.host.block_tables, cache.device.block_tables
            assert host.shape == device.shape
            assert host.flags.c_contiguous and device.is_contiguous()
            slots = []
            for index, (sequence, chunk) in enumerate(zip(sequences, plan.chunks, strict=True)):
                expected = sequence.block_tables[group][: -(-chunk.end // BLOCK_SIZE)]
                assert device[index, : len(expected)].tolist() == expected
                assert host[index, : len(expected)].tolist() == expected
                self.held.append((host[index, : len(expected)], expected))
                blocks, offsets = np.divmod(np.arange(chunk.start, chunk.end), BLOCK_SIZE)
                slots += (np.array(expected)[blocks] * BLOCK_SIZE + offsets).tolist()
            assert cache.device.slots.tolist() == slots + [-1] * (num_tokens - len(slots))
            if num_tokens in BUCKETS:
                addresses = [tensor.data_ptr() for tensor in cache.device]
                assert self.addresses.setdefault((group, num_tokens), addresses) == addresses
            else:
                self.seen["eager"] += 1


@pytest.mark.parametrize(
    ("index_dtype", "depth", "options"),
    [
        ("int32", 2, {}),
        ("int64", 1, {"draft_odds": 0.7, "host_blocks": 16}),
        ("int32", 3, {"num_micro_batches": 3}),
    ],
)
def test_kernels_get_the_schedulers_tables_under_random_traffic(index_dtype, depth, options):
    random = Random(0)
    checker = TableChecker(index_dtype, **options)
    for _ in range(400):
        if random.random() < 0.2:
            prompt = [2] * random.choice([0, 6]) + random.choices(
                range(3, 9), k=random.randint(1, 16)
            )
            checker.add(prompt, random.randint(1, 20), priority=random.randrange(3))
        if checker.scheduler.has_work():
            checker.step(depth)
    stats = checker.scheduler.stats()
    assert stats.num_preemptions and stats.num_cached_tokens
    assert len(checker.admitted) > 3 * NUM_SEQS  # so rows were reused
    assert checker.seen["permuted"] and checker.seen["eager"]
    assert checker.seen["unchanged"] or "num_micro_batches" in options  # which take turns


def test_what_a_step_uploads_does_not_depend_on_max_model_len(checkpoint, monkeypatch):
    def bytes_of_each_step(max_model_len):
        device = Accelerator(token_buckets=(4, 32), steps_in_flight=2)
        install(monkeypatch, plugin([entry("test", lambda: device)]))
        sizes, upload = [], device.upload
        with LLM(checkpoint("llama"), platform="test", max_model_len=max_model_len) as llm:
            device.upload = lambda arrays: (
                sizes.append(sum(a.nbytes for a in arrays)) or upload(arrays)
            )
            prompts = [random_prompt(length, seed=length) for length in (3, 9, 5)]
            run(llm, prompts, [greedy(length) for length in (4, 30, 20)])
        assert device.seen.replays == len(sizes) == 30
        return sizes

    assert bytes_of_each_step(48) == bytes_of_each_step(256)
