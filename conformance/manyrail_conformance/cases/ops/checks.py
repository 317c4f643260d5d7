"""The checks that every op gets, and the cases that pair them with its variants and dtypes."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, get_args

import torch
from torch import Tensor

from manyrail import sdk
from manyrail.planning.resolve import widens_bfloat16
from manyrail_conformance.cases.ops import (
    dense,
    experts,
    hyper_connection,
    lora,
    quantized,
    routing,
)
from manyrail_conformance.cases.ops.memory_usage import bytes_held
from manyrail_conformance.cases.ops.variant import OpVariant, TensorFactory
from manyrail_conformance.harness.assertions import expect
from manyrail_conformance.harness.case import Case
from manyrail_conformance.harness.context import CaseContext, torch_dtype
from manyrail_conformance.harness.guarded_input import GuardedInput

_TOKEN_COUNTS = (1, 2, 7, 33, 130)
_MAX_MEMORY_GROWTH = 1.5  # room for padding and wider scales, but not for wider quantized values
_OPS_WITHOUT_DENSE_WEIGHTS = (
    sdk.Activation,
    sdk.Rope,
    sdk.HyperConnection,
    sdk.Route,
    sdk.GroupedRoute,
    sdk.Lora,
    sdk.QuantizedLinear,
    sdk.QuantizedGatedMlp,
    sdk.QuantizedTable,
    sdk.QuantizedExperts,
)
_OPS_THAT_MAY_ROUND = (
    sdk.Linear,
    sdk.BatchedLinear,
    sdk.GatedMlp,
    sdk.Embedding,
    sdk.TiedEmbedding,
    sdk.Experts,
)


@dataclass(frozen=True)
class _OpConfig:
    """The kernel that a case builds."""

    contract: type[sdk.Op]
    variant: OpVariant
    dtype: str
    weight_dtype: str
    allow_bfloat16: bool = False
    allow_int16: bool = False
    is_default_dtype: bool = False


def cases(capabilities: sdk.Capabilities) -> Iterator[Case]:
    default_dtype = capabilities.dtypes[0]
    dense_ops = dense.variants(capabilities)
    moe_ops = routing.variants() | experts.variants()
    all_ops = dense_ops | quantized.variants() | moe_ops | lora.variants()
    all_ops |= hyper_connection.variants()
    for contract, variants in all_ops.items():
        for weight_dtype in get_args(sdk.DType):
            # Like an engine, compute in the weights' dtype if the platform can.
            dtype = weight_dtype if weight_dtype in capabilities.dtypes else default_dtype
            if contract in _OPS_WITHOUT_DENSE_WEIGHTS and weight_dtype != dtype:
                continue
            is_default_dtype = weight_dtype == default_dtype
            configs = [
                _OpConfig(contract, variant, dtype, weight_dtype, is_default_dtype=is_default_dtype)
                for variant in variants
            ]
            quick = contract in dense_ops or is_default_dtype
            for case in _op_cases(configs, all_checks=weight_dtype == dtype):
                yield replace(case, quick=case.quick and quick)
    if widens_bfloat16(capabilities):
        yield from _allow_bfloat16_cases(all_ops)
    if "float32" in capabilities.dtypes:
        yield from _allow_int16_cases()
    yield from routing.cases(capabilities)
    yield from lora.cases(capabilities)


def _allow_bfloat16_cases(all_ops: Mapping[type[sdk.Op], Sequence[OpVariant]]) -> Iterator[Case]:
    """Cases with `allow_bfloat16`, which may select other kernels and another weight layout."""
    for contract in _OPS_THAT_MAY_ROUND:
        variants = list(all_ops[contract])
        if contract is sdk.Linear:
            variants += dense.exact_input_variants()
        configs = [
            _OpConfig(contract, variant, "float32", "bfloat16", allow_bfloat16=True)
            for variant in variants
        ]
        yield from _op_cases(configs, all_checks=True)


def _allow_int16_cases() -> Iterator[Case]:
    for contract, variants in dense.int16_variants().items():
        configs = [
            _OpConfig(contract, variant, "float32", "float32", allow_int16=True)
            for variant in variants
        ]
        yield from _op_cases(configs, all_checks=True)
        yield _case("values", _values, replace(configs[0], weight_dtype="float16"))


def _op_cases(configs: Sequence[_OpConfig], all_checks: bool) -> Iterator[Case]:
    """The cases for one op in one pair of dtypes."""
    for config in configs:
        case = _case("values", _values, config)
        is_quick_once = config.variant.quick_once and config.is_default_dtype
        yield replace(case, quick=case.quick or is_quick_once)
    for config in configs:
        if config.variant.memory_check:
            yield _case("memory", _memory, config)
    if not all_checks:
        return
    for index, config in enumerate(configs):
        if index == 0 or config.variant.all_checks:
            yield replace(_case("full_step", _full_step, config), quick=False)
            yield _case("isolation", _isolation, config)
            yield _case("invariance", _invariance, config)
            yield _case("capture", _capture, config)


def _case(name: str, check: Callable[..., None], config: _OpConfig) -> Case:
    dtypes = config.dtype
    if config.weight_dtype != config.dtype:
        dtypes += f"-{config.weight_dtype}"
    if config.allow_bfloat16:
        dtypes += "-rounded"
    if config.allow_int16:
        dtypes += "-int16"
    return Case(
        f"ops/{config.contract.name}/{name}/{config.variant.name}/{dtypes}",
        partial(check, config=config),
        op=config.contract.name,
        quick=config.variant.quick,
    )


class _OpRunner:
    """Builds a kernel, runs it, and compares its results with the oracle's."""

    def __init__(self, ctx: CaseContext, config: _OpConfig) -> None:
        self._ctx = ctx
        self._dtype = torch_dtype(config.dtype)
        weight_dtype = torch_dtype(config.weight_dtype)
        factory = TensorFactory(
            ctx, self._dtype, weight_dtype, config.allow_bfloat16, config.allow_int16
        )
        self.setup = config.variant.setup(factory)
        self.kernel = ctx.build_kernel(
            self._dtype,
            config.contract,
            *self.setup.init_args,
            allow_bfloat16=config.allow_bfloat16,
            allow_int16=config.allow_int16,
        )
        self.setup.after_build(self.kernel)
        self.forward = getattr(self.kernel, self.setup.method)

    def make_inputs(self, num_tokens: int) -> Sequence[Tensor]:
        return self.setup.make_inputs(self._ctx.valid_num_tokens(num_tokens))

    def run(self, inputs: Sequence[Tensor], strided: bool = False) -> list[Tensor]:
        """The kernel's results, on the host. Fails the case if it wrote where it may not."""
        contiguous = self.setup.contiguous_inputs if strided else range(len(inputs))
        guarded = [
            GuardedInput(self._ctx, x, strided=index not in contiguous and x.is_floating_point())
            for index, x in enumerate(inputs)
        ]
        views = [x.view for x in guarded]
        results = self._to_host(self.forward(*views), inputs)
        for x in guarded:
            x.expect_unchanged(self.setup.may_overwrite and x.view.is_floating_point())
        self._ctx.benchmark(lambda: _as_list(self.forward(*views))[0])
        return results

    def check(self, label: str, results: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
        exact = self._formula(inputs, torch.float64)
        baseline = self._formula(inputs, self._dtype)
        for index, (result, expected) in enumerate(zip(results, exact, strict=True)):
            name = f"{label}, result {index}"
            if result.is_floating_point():
                self._ctx.expect_close(name, result, expected, baseline[index])
            else:
                self._ctx.expect_equal(name, result, expected)

    def _formula(self, inputs: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
        converted = [x.to(dtype) if x.is_floating_point() else x for x in inputs]
        return _as_list(self.setup.formula(dtype, *converted))

    def _to_host(self, returned: Any, inputs: Sequence[Tensor]) -> list[Tensor]:
        results = _as_list(returned)
        # The formula on one token gives each result's dtype and shape.
        examples = self._formula([x[:1] for x in inputs], self._dtype)
        expect(
            len(results) == len(examples), f"there are {len(results)} results, not {len(examples)}"
        )
        num_tokens = len(inputs[0])
        return [
            self._ctx.to_host("the result", result, example.dtype, (num_tokens, *example.shape[1:]))
            for result, example in zip(results, examples, strict=True)
        ]


def _as_list(returned: Any) -> list[Tensor]:
    return list(returned) if isinstance(returned, tuple | list) else [returned]


def _values(ctx: CaseContext, config: _OpConfig) -> None:
    """Agrees with the oracle on dense and strided rows, and leaves its inputs as it should."""
    op = _OpRunner(ctx, config)
    for index, num_tokens in enumerate(_TOKEN_COUNTS):
        inputs = op.make_inputs(num_tokens)
        strided = index % 2 == 1
        label = f"a {'strided' if strided else 'dense'} batch of {len(inputs[0])}"
        op.check(label, op.run(inputs, strided), inputs)


def _full_step(ctx: CaseContext, config: _OpConfig) -> None:
    """Agrees with the oracle on as many tokens as a step has by default."""
    op = _OpRunner(ctx, config)
    inputs = op.make_inputs(ctx.capabilities.max_num_batched_tokens)
    op.check(f"{len(inputs[0])} tokens", op.run(inputs), inputs)


def _memory(ctx: CaseContext, config: _OpConfig) -> None:
    """Weights stay quantized: once used, a layer keeps little more memory than it was given."""
    # Memory that two layers share, such as a workspace, is not counted against one of them.
    other = _OpRunner(ctx, config)
    op = _OpRunner(ctx, config)
    for runner in (other, op):
        runner.run(runner.make_inputs(1))
    weight_bytes = bytes_held(op.setup.init_args)
    kept_bytes = bytes_held(op.kernel, excluding=[other.kernel, op.setup.init_args])
    expect(
        kept_bytes <= _MAX_MEMORY_GROWTH * weight_bytes,
        f"it keeps {kept_bytes:,} bytes for weights of {weight_bytes:,}",
    )


def _isolation(ctx: CaseContext, config: _OpConfig) -> None:
    """A token of NaN, as padding or a failed request may be, affects no other token."""
    op = _OpRunner(ctx, config)
    inputs = op.make_inputs(19)
    is_valid = torch.arange(len(inputs[0])) % 3 != 1
    for x in inputs:
        if x.is_floating_point():
            x[~is_valid] = torch.nan
    results = op.run(inputs)
    op.check("beside NaN", [x[is_valid] for x in results], [x[is_valid] for x in inputs])


def _invariance(ctx: CaseContext, config: _OpConfig) -> None:
    """Declared invariant: a token has the same bits wherever it is, in a batch of any size."""
    op = _OpRunner(ctx, config)
    ctx.require_declared("invariant")
    inputs = op.make_inputs(300)
    full_results = op.run(inputs)
    for num_tokens in (1, 2, 3, 5, 8, 17, 64, 129):
        batch_size = ctx.valid_num_tokens(num_tokens)
        rows = torch.from_numpy(ctx.rng.integers(len(inputs[0]), size=batch_size))
        results = op.run([x[rows] for x in inputs])
        for result, full in zip(results, full_results, strict=True):
            ctx.expect_equal(f"{len(rows)} tokens out of {len(full)}", result, full[rows])


def _capture(ctx: CaseContext, config: _OpConfig) -> None:
    """Declared capturable: each replay computes from what the buffers hold by then."""
    op = _OpRunner(ctx, config)
    capture = ctx.require_capture()
    ctx.require_declared("capturable")
    num_tokens = ctx.bucket_for(min(7, ctx.capabilities.token_buckets[-1]))
    buffers = [ctx.to_device(x) for x in op.make_inputs(num_tokens)]
    outputs: list[Tensor] = []

    def step() -> Tensor:
        # On copies, since a step may be run many times while it is captured.
        outputs[:] = _as_list(op.forward(*(buffer.clone() for buffer in buffers)))
        # A captured step returns one tensor.
        return torch.cat([output.flatten(1).float() for output in outputs], dim=1)

    replay = capture(step)
    for index in range(2):
        inputs = op.make_inputs(num_tokens)
        for buffer, x in zip(buffers, inputs, strict=True):
            buffer.copy_(ctx.to_device(x))
        concatenated = replay().cpu()
        widths = [output.shape[1:].numel() for output in outputs]
        results = [
            part.reshape(output.shape).to(output.dtype)
            for part, output in zip(concatenated.split(widths, dim=1), outputs, strict=True)
        ]
        op.check(f"replay {index}", results, inputs)
