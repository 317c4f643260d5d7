"""The conformance suite's simulation, with shorter calls and a record of its plans."""

from manyrail import sdk
from manyrail.sdk.step import SamplingSpec
from manyrail_conformance.cases.scheduling.config import EngineConfig
from manyrail_conformance.cases.scheduling.simulation import Simulation
from manyrail_conformance.cases.scheduling.traffic import adapter_of, prompt_fields


class Harness(Simulation):
    def __init__(
        self,
        num_blocks=64,
        block_size=4,
        groups=None,
        policy="fcfs",
        seqs=8,
        budget=64,
        scheduler_cls=None,
        new_pool=sdk.LruBlockPool,
        **options,
    ):
        """The `options` are further fields of `EngineConfig`."""
        config = EngineConfig(
            groups={None: num_blocks} if groups is None else groups,
            block_size=block_size,
            policy=policy,
            max_num_seqs=seqs,
            token_budget=budget,
            **options,
        )
        super().__init__(config, scheduler_cls, new_pool)
        self.pools = [group.pool for group in self.groups]
        self.admitted, self.swaps, self.copies, self.encoded = [], [], [], []
        self.num_computed = 0

    def add(self, prompt, max_tokens=1, priority=0, salt="", adapter=None, breakpoints=(), **spec):
        """`prompt` has token ids, and the names of images."""
        return self.submit(
            **prompt_fields(*prompt),
            max_tokens=max_tokens,
            sampling=SamplingSpec(**spec),
            priority=priority,
            cache_salt=salt,
            adapter=adapter_of(adapter),
            cache_breakpoints=breakpoints,
        )

    def start(self):
        plan = super().start()
        if plan:
            self.admitted += [new.request_id for new in plan.new_sequences]
        return plan

    def finish(self):
        plan = self.in_flight[0]
        self.swaps += plan.swaps
        self.copies += plan.copies
        self.encoded += [digest.decode() for digest in plan.encoder.tiles] if plan.encoder else []
        self.num_computed += sum(chunk.num_tokens for chunk in plan.chunks)
        super().finish()
