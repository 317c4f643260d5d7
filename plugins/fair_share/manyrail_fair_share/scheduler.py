"""A scheduler that shares the engine's tokens evenly among tenants."""

from collections import Counter, deque

from manyrail import sdk

Tenant = str | None


def tenant_of(sequence: sdk.Sequence) -> Tenant:
    """Its cache salt, which a server with several API keys makes different for each."""
    return sequence.request.cache_salt


class FairShareScheduler(sdk.Scheduler):
    """Admits the next request of the tenant that has had the fewest tokens computed."""

    features = frozenset(
        {
            "speculation",
            "lora",
            "images",
            "pooling",
            "sliding_window",
            "recurrent_state",
            "host_cache",
            "steps_in_flight",
        }
    )  # not pipeline_parallel: it would put all sequences in one step, and leave stages idle

    def __init__(self, manager: sdk.SequenceManager) -> None:
        super().__init__(manager)
        self._num_sequences: Counter[Tenant] = Counter()
        self._num_served_tokens: dict[Tenant, int] = {}

    def add(self, sequence: sdk.Sequence) -> None:
        tenant = tenant_of(sequence)
        if tenant not in self._num_served_tokens:  # it gets no credit for the time that it was idle
            self._num_served_tokens[tenant] = min(self._num_served_tokens.values(), default=0)
        self._num_sequences[tenant] += 1

    def remove(self, sequence: sdk.Sequence) -> None:
        tenant = tenant_of(sequence)
        self._num_sequences[tenant] -= 1
        if not self._num_sequences[tenant]:
            del self._num_sequences[tenant]
            del self._num_served_tokens[tenant]

    def schedule(self) -> None:
        self.manager.propose_drafts()
        has_preempted = self._make_room_and_extend()
        if not has_preempted:  # or the newcomers would be the next to go
            self._admit()

    def _make_room_and_extend(self) -> bool:
        """Returns whether it preempted. The first in line is the last to go, so it always ends."""
        manager = self.manager
        has_preempted = False
        for sequence in manager.running():
            while manager.lacks_blocks(sequence):
                manager.preempt(manager.running()[-1])
                has_preempted = True
            self._num_served_tokens[tenant_of(sequence)] += manager.extend(sequence)
        return has_preempted

    def _admit(self) -> None:
        queues: dict[Tenant, deque[sdk.Sequence]] = {}
        for sequence in self.manager.waiting():
            queues.setdefault(tenant_of(sequence), deque()).append(sequence)

        while queues:
            tenant = min(queues, key=self._num_served_tokens.__getitem__)
            num_tokens = self.manager.admit(queues[tenant].popleft())
            if not num_tokens:  # to admit a smaller one instead could starve this one
                return
            self._num_served_tokens[tenant] += num_tokens
            if not queues[tenant]:
                del queues[tenant]
