"""Records whose kernels a case really ran.

A supplier is whoever provides a kernel: the platform, a kernel plugin, or core's reference ops.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from manyrail import sdk
from manyrail.reference.kernels import REFERENCE_KERNELS
from manyrail.worker.kernel_selector import REFERENCE, Candidate, LayerNeeds, Suppliers

SAMPLER_STAGES = frozenset(op.name for op in (sdk.EditLogits, sdk.FilterLogits, sdk.DrawTokens))

_COMPUTE_METHODS = (
    "__call__",
    "attend",
    "attend_bidirectional",
    "attend_sparse",
    "select",
    "embed",
    "project",
)


def _related_ops(op: str) -> set[str]:
    """The ops whose kernels may do an op's work: a fused sampler's and its stages' overlap."""
    if op in SAMPLER_STAGES:
        return {op, sdk.Sampler.name}
    return {op, *SAMPLER_STAGES} if op == sdk.Sampler.name else {op}


@dataclass(frozen=True)
class RecordingSuppliers(Suppliers):
    """`Suppliers` that records who built each op, who declined it, and each call of the reference.

    Calls are recorded because a kernel may pass its work to the fallback at any time.
    """

    built_by: dict[str, str] = field(default_factory=dict)
    """The supplier of each op."""
    declined: dict[str, str] = field(default_factory=dict)
    """For each op, a message that says who declined it and why."""
    ran_on_reference: set[str] = field(default_factory=set)

    def candidates(self, contract: type[sdk.Op]) -> Iterator[Candidate]:
        earlier: list[Candidate] = []
        for candidate in super().candidates(contract):
            construct = partial(self._construct, contract, candidate, tuple(earlier))
            yield candidate._replace(kernel_class=construct)
            earlier.append(candidate)

    def limits_of(self, op: str | None) -> dict[str, sdk.Limits]:
        """What the kernels that will be asked first for an op's work declare, by their own op."""
        related_ops = _related_ops(op) if op else set()
        contracts = [contract for contract in REFERENCE_KERNELS if contract.name in related_ops]
        return {each.name: next(self.candidates(each)).limits for each in contracts}

    def supplier_of(self, op: str) -> str:
        """The supplier to report for an op, or "" if it was not built.

        A fused sampler counts for each of its stages, and the stages count for the sampler.
        """
        if op in SAMPLER_STAGES and op not in self.built_by:
            op = sdk.Sampler.name
        if op == sdk.Sampler.name and self.built_by.get(op) == REFERENCE:
            stages = SAMPLER_STAGES & self.built_by.keys()
            if stages:
                return " + ".join(sorted({self.built_by[stage] for stage in stages}))
        return self.built_by.get(op, "")

    def fallback_reason(self, op: str) -> str | None:
        """Why an op ran on a fallback, or None if the preferred supplier did all of the work."""
        if op in SAMPLER_STAGES:
            on_reference = self.ran_on_reference & {op}
        else:
            # The reference's sampler does no more than call the stages.
            on_reference = self.ran_on_reference - {sdk.Sampler.name}

        related_ops = _related_ops(op)
        refusals = [message for name, message in self.declined.items() if name in related_ops]
        if refusals:
            return "; ".join(refusals)
        if on_reference:
            return f"the reference supplied {', '.join(sorted(on_reference))}"
        if self.supplier_of(op) == REFERENCE:
            return f"the reference supplied {op}"
        return None

    def _construct(
        self,
        contract: type[sdk.Op],
        candidate: Candidate,
        earlier: Sequence[Candidate],
        context: sdk.OpContext,
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """Builds a kernel for `contract`, which is named because one class may implement two."""
        op = contract.name
        # Core passes over a kernel that its declarations rule out without constructing it.
        layer = LayerNeeds.of(contract, *args, **kwargs)
        for other in earlier:
            refusal = other.refusal(layer)
            if refusal and other.supplier != candidate.supplier:
                self._record_declined(op, other.supplier, refusal)

        kernel_class = candidate.kernel_class
        if candidate.supplier == REFERENCE:
            kernel_class = self._with_recorded_calls(kernel_class)
        try:
            kernel = kernel_class(context, *args, **kwargs)
        except sdk.Unsupported as reason:
            self._record_declined(op, candidate.supplier, str(reason))
            raise
        # A constructor that builds its own fallback returns last, and so is the one recorded.
        self.built_by[op] = candidate.supplier
        return kernel

    def _record_declined(self, op: str, supplier: str, reason: str) -> None:
        self.declined.setdefault(op, f"{supplier} declined {op}: {reason}")

    def _with_recorded_calls(self, kernel_class: type[sdk.Op]) -> type:
        """A subclass of a reference kernel that adds its op to `ran_on_reference` when called."""

        def record_calls(method: Callable[..., Any]) -> Callable[..., Any]:
            def wrapper(*args: Any, **kwargs: Any) -> Any:
                self.ran_on_reference.add(kernel_class.name)
                return method(*args, **kwargs)

            return wrapper

        names = [name for name in _COMPUTE_METHODS if name in dir(kernel_class)]
        methods = {name: record_calls(getattr(kernel_class, name)) for name in names}
        return type(kernel_class.__name__, (kernel_class,), methods)
