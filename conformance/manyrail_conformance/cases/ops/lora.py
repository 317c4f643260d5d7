"""The variants of the LoRA op, and the cases that check that its slots are kept apart."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import cycle

import numpy as np
import torch
from torch import Tensor

from manyrail import sdk
from manyrail.utils.numbers import ceil_div
from manyrail_conformance.cases.ops.variant import OpSetup, OpVariant, TensorFactory
from manyrail_conformance.harness.assertions import expect
from manyrail_conformance.harness.case import Case
from manyrail_conformance.harness.context import CaseContext, torch_dtype
from manyrail_conformance.harness.guarded_input import GuardedInput
from manyrail_conformance.harness.leaks import expect_no_leak
from manyrail_conformance.oracle import ops as oracle

AdapterWeights = list[sdk.LoraWeights | None]
"""One adapter's weights for each projection of a stacked layer, such as Q, K and V."""

_SMALL_SPEC = sdk.LoraSpec(inputs=45, outputs=(40, 9), max_rank=5, num_slots=3)


def _random_adapter(
    factory: TensorFactory, spec: sdk.LoraSpec, ranks: Sequence[int]
) -> AdapterWeights:
    """The projections take the `ranks` in turn. One with a rank of 0 gets no weights."""

    def noncontiguous_matrix(num_rows: int, num_columns: int) -> Tensor:
        matrix = factory.weights(num_columns, num_rows, scale=num_columns**-0.5).float().T
        return factory.thinned(matrix)

    adapter: AdapterWeights = []
    for out_features, rank in zip(spec.outputs, cycle(ranks)):
        if rank == 0:
            adapter.append(None)
            continue
        lora_a = noncontiguous_matrix(rank, spec.inputs)
        lora_b = noncontiguous_matrix(out_features, rank)
        adapter.append(sdk.LoraWeights(lora_a, lora_b))
    return adapter


def _make_inputs(factory: TensorFactory, spec: sdk.LoraSpec, num_tokens: int) -> list[Tensor]:
    """The base layer's input and output, and each token's slot, which is -1 for no adapter."""
    x = factory.activations(num_tokens, spec.inputs, scales=(1.0, 30.0))
    # Slots come in runs, as in a prefill, and singly, as in decodes.
    slot_order = np.resize(factory.ctx.rng.permutation(spec.num_slots + 1) - 1, num_tokens)
    run_lengths = np.resize([1, 1, 2, 1, 3, 9, 70], num_tokens)
    slots = slot_order.repeat(run_lengths)[:num_tokens]
    y = factory.activations(num_tokens, sum(spec.outputs))
    return [x, y, torch.from_numpy(slots).to(factory.ctx.index_dtype)]


def _formula(
    spec: sdk.LoraSpec, adapters: list[AdapterWeights], x: Tensor, y: Tensor, slots: Tensor
) -> Tensor:
    matrices = []
    for adapter in adapters:
        matrices.append([(weights.a, weights.b) if weights else None for weights in adapter])
    return oracle.lora(x, y, slots, matrices, spec.outputs)


def adapted(
    in_features: int, out_features: tuple[int, ...], max_rank: int, num_slots: int
) -> OpVariant:
    spec = sdk.LoraSpec(in_features, out_features, max_rank, num_slots)

    def setup(factory: TensorFactory) -> OpSetup:
        ranks = [[max_rank], [ceil_div(max_rank, 2), 0], [1, max_rank]]
        adapters = [_random_adapter(factory, spec, ranks[slot % 3]) for slot in range(num_slots)]

        def load_adapters(kernel: sdk.Lora) -> None:
            for slot, adapter in enumerate(adapters):
                kernel.load(slot, adapter)

        return OpSetup(
            init_args=[spec],
            make_inputs=partial(_make_inputs, factory, spec),
            formula=lambda _, x, y, slots: _formula(spec, adapters, x, y, slots),
            may_overwrite=True,
            after_build=load_adapters,
        )

    outputs = "_".join(str(size) for size in out_features)
    return OpVariant(f"rank{max_rank}-{outputs}x{in_features}-{num_slots}-slots", setup)


def variants() -> dict[type[sdk.Op], list[OpVariant]]:
    return {
        sdk.Lora: [
            adapted(45, (40, 9), max_rank=5, num_slots=2).in_quick(),
            adapted(576, (576, 192, 192), max_rank=16, num_slots=4).with_all_checks(),
            adapted(7, (13,), max_rank=1, num_slots=1),
            adapted(72, (101, 101), max_rank=130, num_slots=3),
            adapted(64, (64,), max_rank=8, num_slots=33),
            adapted(14_336, (64,), max_rank=16, num_slots=2),
        ]
    }


def cases(capabilities: sdk.Capabilities) -> Iterator[Case]:
    checks = {"base_tokens": _base_tokens, "reload": _reload, "any_slot": _any_slot}
    for dtype in capabilities.dtypes:
        for name, check in checks.items():
            yield Case(
                f"ops/lora/{name}/{dtype}",
                partial(check, dtype=torch_dtype(dtype)),
                op=sdk.Lora.name,
                quick=dtype == capabilities.dtypes[0],
            )
    dtype = capabilities.dtypes[0]
    check = partial(_many_loads, dtype=torch_dtype(dtype))
    yield Case(f"ops/lora/scale/loads/{dtype}", check, sdk.Lora.name, large=True)


class _LoraRunner:
    """A LoRA kernel with an adapter in every slot, and the inputs of a step that uses them all."""

    def __init__(self, ctx: CaseContext, dtype: torch.dtype) -> None:
        self._ctx = ctx
        self._factory = TensorFactory(ctx, dtype, weight_dtype=dtype)
        self.kernel: sdk.Lora = ctx.build_kernel(dtype, sdk.Lora, _SMALL_SPEC)
        self.adapters: list[AdapterWeights] = [[] for _ in range(_SMALL_SPEC.num_slots)]
        num_tokens = ctx.valid_num_tokens(8)
        self.x, self.y, self.slots = _make_inputs(self._factory, _SMALL_SPEC, num_tokens)
        for slot in range(_SMALL_SPEC.num_slots):
            self.load(slot, ranks=[_SMALL_SPEC.max_rank])

    def load(self, slot: int, ranks: Sequence[int], nan: bool = False) -> None:
        """Loads a new random adapter, or one that is all NaN."""
        adapter = _random_adapter(self._factory, _SMALL_SPEC, ranks)
        for weights in adapter:
            if nan and weights is not None:
                weights.a.fill_(torch.nan)
                weights.b.fill_(torch.nan)
        self.adapters[slot] = adapter
        self.kernel.load(slot, adapter)

    def run(self) -> Tensor:
        ctx = self._ctx
        x = GuardedInput(ctx, self.x)
        result = self.kernel(x.view, ctx.to_device(self.y), ctx.to_device(self.slots))
        x.expect_unchanged()
        return ctx.to_host("the result", result, self.y.dtype, self.y.shape)

    def check(self, label: str, actual: Tensor) -> None:
        exact = _formula(_SMALL_SPEC, self.adapters, self.x.double(), self.y.double(), self.slots)
        baseline = _formula(_SMALL_SPEC, self.adapters, self.x, self.y, self.slots)
        self._ctx.expect_close(label, actual, exact, baseline)


def _base_tokens(ctx: CaseContext, dtype: torch.dtype) -> None:
    """A token without an adapter keeps its bits. NaN in a slot reaches its own tokens alone."""
    op = _LoraRunner(ctx, dtype)
    for slot in (0, _SMALL_SPEC.num_slots - 1):  # the slots that a kernel may mistake -1 for
        op.load(slot, ranks=[_SMALL_SPEC.max_rank], nan=True)
    actual = op.run()
    is_base = op.slots < 0
    ctx.expect_equal("tokens without an adapter", actual[is_base], op.y[is_base])
    expect(actual[op.slots == 0].isnan().all(), "NaN in a slot did not reach its tokens")
    op.check("beside slots of NaN", actual)


def _reload(ctx: CaseContext, dtype: torch.dtype) -> None:
    """Nothing is left of what a slot held, under a lower rank or no update, captured or not."""
    op = _LoraRunner(ctx, dtype)
    op.load(1, ranks=[_SMALL_SPEC.max_rank], nan=True)
    replay = None
    capture = ctx.platform.capture()
    if capture and ctx.capabilities.token_buckets and ctx.kernels_declare("capturable"):
        x = ctx.to_device(op.x)
        y = ctx.to_device(op.y)
        slots = ctx.to_device(op.slots)
        replay = capture(lambda: op.kernel(x, y.clone(), slots))
    op.load(1, ranks=[2, 0])
    op.load(2, ranks=[0, 3])
    op.check("after a reload", op.run())
    if replay:
        op.check("replayed after a reload", replay().cpu())


def _many_loads(ctx: CaseContext, dtype: torch.dtype) -> None:
    """Hundreds of adapters pass through the slots. Each is computed right, and none is kept."""
    op = _LoraRunner(ctx, dtype)
    for index in range(300):
        ranks = ctx.rng.integers(_SMALL_SPEC.max_rank + 1, size=2).tolist()
        op.load(index % _SMALL_SPEC.num_slots, ranks)
        if index % _SMALL_SPEC.num_slots == 0:
            op.check(f"after {index + 1} loads", op.run())
    expect_no_leak(ctx, lambda: op.load(1, ranks=[_SMALL_SPEC.max_rank]))


def _any_slot(ctx: CaseContext, dtype: torch.dtype) -> None:
    """Declared invariant: an adapter gives the same bits in any slot, beside any others."""
    op = _LoraRunner(ctx, dtype)
    ctx.require_declared("invariant")
    op.load(0, ranks=[3])
    before = op.run()
    uses_adapter = op.slots == 0

    # The adapter moves from slot 0 to slot 2, and new ones take the other slots.
    op.kernel.load(2, op.adapters[0])
    op.load(0, ranks=[1])
    op.load(1, ranks=[2, 0])
    op.slots = torch.where(uses_adapter, 2, op.slots % 2)
    ctx.expect_equal("in another slot", op.run()[uses_adapter], before[uses_adapter])
