"""Chooses each op's kernel: a kernel plugin's, the platform's, or the reference."""

import copy
import inspect
import logging
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, get_args

import torch

from manyrail import sdk
from manyrail.checkpoints.quantized.streaming import read_whole
from manyrail.planning.limits import KernelUse
from manyrail.reference.collectives import Collectives
from manyrail.reference.kernels import REFERENCE_KERNELS
from manyrail.sdk.errors import PlatformError, SettingsError
from manyrail.sdk.limits import declared_limits
from manyrail.sdk.op import BuiltKernel
from manyrail.sdk.sampler import SamplerStage
from manyrail.worker.layer_sizes import layer_sizes

logger = logging.getLogger(__name__)

REFERENCE = "reference"
_FALLBACKS = REFERENCE_KERNELS | {sdk.Collectives: Collectives}  # one rank alone never needs those


class LayerNeeds(NamedTuple):
    """What a layer asks of its kernel."""

    features: set[sdk.Feature]
    sizes: dict[str, int]

    @classmethod
    def of(cls, contract: type[sdk.Op], /, *args: Any, **kwargs: Any) -> "LayerNeeds":
        """Takes a kernel's arguments, after the context."""
        features = contract.required_features(*args, **kwargs)
        if kwargs:
            args = inspect.signature(contract).bind(None, *args, **kwargs).args[1:]
        return cls(features, layer_sizes(contract, args))


class Candidate(NamedTuple):
    """A kernel class that implements an op."""

    supplier: str
    kernel_class: Any
    shared: Any
    """The state that its supplier's kernels share."""
    features: Collection[sdk.Feature]
    streams_weights: bool = False
    limits: sdk.Limits = sdk.Limits()

    def refusal(self, layer: LayerNeeds) -> str | None:
        """Why its declarations rule it out for a layer, if they do."""
        if missing := layer.features.difference(self.features):
            return f"it does not declare {', '.join(sorted(missing))}"
        for axis, limit in self.limits.exceeded(layer.sizes).items():
            return f"{axis} is {layer.sizes[axis]:,}, and it declares a limit of {limit:,}"
        return None


@dataclass(frozen=True)
class Suppliers:
    """Those that supply kernels, by name, in the order in which they are asked.

    The reference, which implements every op, comes last.
    """

    sets: Mapping[str, sdk.KernelSet]

    def __post_init__(self) -> None:
        for name, kernel_set in self.sets.items():
            for kernel in kernel_set.kernels:
                if not (isinstance(kernel, type) and issubclass(kernel, tuple(_FALLBACKS))):
                    raise PlatformError(f"{name} offers {kernel!r}, which implements no contract")
                declared_limits(kernel)  # which raises if they are malformed

    def candidates(self, contract: type[sdk.Op]) -> Iterator[Candidate]:
        """The kernels that implement an op, in order of preference."""
        for name, kernel_set in self.sets.items():
            for kernel in kernel_set.kernels:
                if issubclass(kernel, contract):
                    yield Candidate(
                        name,
                        kernel,
                        kernel_set.shared,
                        kernel.features,
                        _streams_weights(kernel),
                        declared_limits(kernel),
                    )
            has_stages = any(issubclass(kernel, SamplerStage) for kernel in kernel_set.kernels)
            if contract is sdk.Sampler and has_stages:
                break  # a later supplier's whole sampler would bypass these stages
        yield Candidate(REFERENCE, _FALLBACKS[contract], None, get_args(sdk.Feature))

    def first_choices(self) -> dict[str, str]:
        """By op name, the supplier that is asked first."""
        first = {op: next(self.candidates(op)).supplier for op in REFERENCE_KERNELS}
        sampler = first[sdk.Sampler]
        if sampler != REFERENCE:  # with a whole sampler, its stages are never built
            first |= {op: sampler for op in first if issubclass(op, SamplerStage)}
        return {op.name: supplier for op, supplier in first.items()}


def _streams_weights(kernel: type[sdk.Op]) -> bool:
    """A subclass's constructor may read whole weights, whatever its base class declares."""
    nearest = next(
        attributes
        for attributes in map(vars, kernel.__mro__)
        if "streams_weights" in attributes or "__init__" in attributes
    )
    return bool(nearest.get("streams_weights"))


class KernelBuilder:
    """Builds each op from the first supplier that does not decline, and records who that was."""

    def __init__(
        self,
        platform: sdk.Platform,
        suppliers: Suppliers,
        dtype: torch.dtype,
        attention_backend: str | None = None,
        allow_bfloat16: bool = False,
        allow_int16: bool = False,
    ) -> None:
        self.built: set[BuiltKernel] = set()
        self.uses: list[KernelUse] = []
        self._suppliers = suppliers
        self._attention_backend = attention_backend
        self._declined: set[tuple[str, str, str]] = set()
        index_dtype = getattr(torch, platform.capabilities.index_dtype)
        self._context = partial(
            sdk.OpContext,
            platform.device,
            dtype,
            index_dtype,
            allow_bfloat16=allow_bfloat16,
            allow_int16=allow_int16,
            limits=platform.capabilities.limits,
        )
        backends = [candidate.supplier for candidate in suppliers.candidates(sdk.Attention)]
        if attention_backend not in (None, *backends):
            raise SettingsError(
                f"attention_backend is {attention_backend!r}, "
                f"but this platform has {', '.join(backends)}"
            )

    def __call__(self, contract: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        is_cache = isinstance(contract, type) and issubclass(contract, sdk.PagedCache)
        only = self._attention_backend if is_cache else None
        return self._build(only, contract, *args, **kwargs)

    def anew(self, only_reference: bool) -> "KernelBuilder":
        """A builder like this one that has built nothing, and may have no other supplier."""
        other = copy.copy(self)
        other.built = set()
        other.uses = []
        if only_reference:
            other._suppliers = Suppliers({})
        return other

    def _build(self, only: str | None, contract: Any, /, *args: Any, **kwargs: Any) -> Any:
        """`only` names the one supplier to ask. None asks each in turn."""
        fallback = partial(self._build, REFERENCE)
        layer = LayerNeeds.of(contract, *args, **kwargs)
        for candidate in self._suppliers.candidates(contract):
            supplier = candidate.supplier
            if only not in (None, supplier):
                continue
            if reason := candidate.refusal(layer):
                self._log_declined(supplier, contract.name, reason)
                continue
            if not candidate.streams_weights:
                args = tuple(map(read_whole, args))
                kwargs = {name: read_whole(value) for name, value in kwargs.items()}
            context = self._context(candidate.shared, build=self, fallback=fallback)
            try:
                kernel = candidate.kernel_class(context, *args, **kwargs)
            except sdk.Unsupported as error:
                self._log_declined(supplier, contract.name, str(error))
                continue
            self.built.add(
                BuiltKernel(contract.name, supplier, kernel.invariant, kernel.capturable)
            )
            self._record_use(contract, supplier, kernel, layer, args)
            return kernel
        reasons = "; ".join(why for _, op, why in self._declined if op == contract.name)
        raise PlatformError(f"{only} has no {contract.name} kernel for this model: {reasons}")

    def _record_use(
        self, contract: Any, supplier: str, kernel: object, layer: LayerNeeds, args: Sequence[Any]
    ) -> None:
        block_bytes = 0
        if issubclass(contract, sdk.Cache) and args:
            spec = args[0]
            block_bytes = math.prod(spec.block_shape) * spec.cache_dtype.itemsize // spec.num_layers
        use = KernelUse(
            op=contract.name,
            supplier=supplier,
            limits=declared_limits(kernel),
            sizes=layer.sizes,
            block_bytes=block_bytes,
            is_recurrent=issubclass(contract, sdk.StateCache),
        )
        if use not in self.uses:
            self.uses.append(use)

    def _log_declined(self, supplier: str, op: str, reason: str) -> None:
        refusal = (supplier, op, reason)
        if refusal not in self._declined:  # once, not once a layer
            self._declined.add(refusal)
            expected = op == sdk.Collectives.name  # which depend on where the ranks are
            log = logger.info if expected else logger.warning
            log("%s declined %s, which falls to the next supplier: %s", *refusal)
