"""A layer at given sizes, and the cases that can be made of it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from manyrail import sdk
from manyrail_conformance.cases.ops.op_runner import OpConfig
from manyrail_conformance.cases.ops.scale import checks
from manyrail_conformance.cases.ops.scale.setups import Layer, with_magnitude
from manyrail_conformance.cases.ops.scale.sizes import MAX_EDGES, Size, skip_host_reference
from manyrail_conformance.cases.ops.variant import OpSetup, OpVariant, TensorFactory
from manyrail_conformance.harness.case import Case

BUSY_STEP = 70_001
"""More tokens than 16 bits can count, or than a grid's second axis holds."""


@dataclass(frozen=True)
class ScaleVariant:
    """`layer(factory, *args)`, where each `Size` among the `args` shrinks to its declared limit."""

    contract: type[sdk.Op]
    name: str
    layer: Layer
    args: Sequence[Any]
    token_counts: Sequence[int] = (1, 19)
    """A decode and a small batch, which often take different paths through a kernel."""
    num_distinct: int = 4
    """The tokens of which each step is made."""
    quick: bool = True
    magnitude: float | None = None
    on_host_reference: bool = True

    def at(self, *token_counts: int, distinct: int = 13) -> "ScaleVariant":
        return replace(self, token_counts=token_counts, num_distinct=distinct)

    def at_every_edge(self) -> "ScaleVariant":
        """For a layer whose tokens take ids or positions from `edge_indices`."""
        return self.at(1, MAX_EDGES, distinct=MAX_EDGES)

    def crossed(self, num_tokens: int, distinct: int = 5) -> "ScaleVariant":
        """Both the layer and the step are large."""
        name = f"{self.name}-{num_tokens}-tokens"
        return replace(self.at(num_tokens, distinct=distinct), name=name)

    def busy(self) -> "ScaleVariant":
        """A small step, one that outgrows any workspace, and a small one again."""
        return replace(self.at(3, BUSY_STEP, 5), name=f"{self.name}-{BUSY_STEP}-tokens")

    def times(self, name: str, magnitude: float) -> "ScaleVariant":
        return replace(self.at(1, 13), name=f"{self.name}-{name}", magnitude=magnitude)

    def slow(self) -> "ScaleVariant":
        return replace(self, quick=False)

    def setup(self, factory: TensorFactory) -> OpSetup:
        if not self.on_host_reference:
            skip_host_reference(factory.ctx, self.contract)
        args = [factory.ctx.fit(*arg) if isinstance(arg, Size) else arg for arg in self.args]
        setup = self.layer(factory, *args)
        return with_magnitude(setup, self.magnitude) if self.magnitude else setup

    def config(self, dtype: str) -> OpConfig:
        return OpConfig(self.contract, OpVariant(self.name, self.setup), dtype, dtype)

    def steps_case(self, config: OpConfig, quick: bool) -> Case:
        check = partial(
            checks.steps, token_counts=self.token_counts, num_distinct=self.num_distinct
        )
        return scale_case("values", check, config, quick and self.quick)


def scale_case(name: str, check: Callable[..., None], config: OpConfig, quick: bool) -> Case:
    op = config.contract.name
    level = "sampler" if config.contract is sdk.Logprobs else "ops"
    case_id = f"{level}/{op}/scale/{name}/{config.variant.name}/{config.dtypes}"
    return Case(case_id, partial(check, config=config), op, quick=quick, large=True)
