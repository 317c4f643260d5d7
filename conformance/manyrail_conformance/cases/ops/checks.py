"""The checks that every op gets, and the cases that pair them with its variants and dtypes."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import get_args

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
from manyrail_conformance.cases.ops.op_runner import OpConfig, OpRunner
from manyrail_conformance.cases.ops.variant import OpVariant
from manyrail_conformance.harness.assertions import expect
from manyrail_conformance.harness.case import Case
from manyrail_conformance.harness.context import CaseContext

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
                OpConfig(contract, variant, dtype, weight_dtype, is_default_dtype=is_default_dtype)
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
            OpConfig(contract, variant, "float32", "bfloat16", allow_bfloat16=True)
            for variant in variants
        ]
        yield from _op_cases(configs, all_checks=True)


def _allow_int16_cases() -> Iterator[Case]:
    for contract, variants in dense.int16_variants().items():
        configs = [
            OpConfig(contract, variant, "float32", "float32", allow_int16=True)
            for variant in variants
        ]
        yield from _op_cases(configs, all_checks=True)
        yield _case("values", _values, replace(configs[0], weight_dtype="float16"))


def _op_cases(configs: Sequence[OpConfig], all_checks: bool) -> Iterator[Case]:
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


def _case(name: str, check: Callable[..., None], config: OpConfig) -> Case:
    return Case(
        f"ops/{config.contract.name}/{name}/{config.variant.name}/{config.dtypes}",
        partial(check, config=config),
        op=config.contract.name,
        quick=config.variant.quick,
    )


def _values(ctx: CaseContext, config: OpConfig) -> None:
    """Agrees with the oracle on dense and strided rows, and leaves its inputs as it should."""
    op = OpRunner(ctx, config)
    for index, num_tokens in enumerate(_TOKEN_COUNTS):
        inputs = op.make_inputs(num_tokens)
        strided = index % 2 == 1
        label = f"a {'strided' if strided else 'dense'} batch of {len(inputs[0])}"
        op.check(label, op.run(inputs, strided), inputs)


def _full_step(ctx: CaseContext, config: OpConfig) -> None:
    """Agrees with the oracle on as many tokens as a step has by default."""
    op = OpRunner(ctx, config)
    inputs = op.make_inputs(ctx.capabilities.max_num_batched_tokens)
    op.check(f"{len(inputs[0])} tokens", op.run(inputs), inputs)


def _memory(ctx: CaseContext, config: OpConfig) -> None:
    """Weights stay quantized: once used, a layer keeps little more memory than it was given."""
    # Memory that two layers share, such as a workspace, is not counted against one of them.
    other = OpRunner(ctx, config)
    op = OpRunner(ctx, config)
    for runner in (other, op):
        runner.run(runner.make_inputs(1))
    weight_bytes = bytes_held(op.setup.init_args)
    kept_bytes = bytes_held(op.kernel, excluding=[other.kernel, op.setup.init_args])
    expect(
        kept_bytes <= _MAX_MEMORY_GROWTH * weight_bytes,
        f"it keeps {kept_bytes:,} bytes for weights of {weight_bytes:,}",
    )


def _isolation(ctx: CaseContext, config: OpConfig) -> None:
    """A token of NaN, as padding or a failed request may be, affects no other token."""
    op = OpRunner(ctx, config)
    inputs = op.make_inputs(19)
    is_valid = torch.arange(len(inputs[0])) % 3 != 1
    for x in inputs:
        if x.is_floating_point():
            x[~is_valid] = torch.nan
    results = op.run(inputs)
    op.check("beside NaN", [x[is_valid] for x in results], [x[is_valid] for x in inputs])


def _invariance(ctx: CaseContext, config: OpConfig) -> None:
    """Declared invariant: a token has the same bits wherever it is, in a batch of any size."""
    op = OpRunner(ctx, config)
    ctx.require_declared("invariant")
    inputs = op.make_inputs(300)
    full_results = op.run(inputs)
    for num_tokens in (1, 2, 3, 5, 8, 17, 64, 129):
        batch_size = ctx.valid_num_tokens(num_tokens)
        rows = torch.from_numpy(ctx.rng.integers(len(inputs[0]), size=batch_size))
        results = op.run([x[rows] for x in inputs])
        for result, full in zip(results, full_results, strict=True):
            ctx.expect_equal(f"{len(rows)} tokens out of {len(full)}", result, full[rows])


def _capture(ctx: CaseContext, config: OpConfig) -> None:
    """Declared capturable: each replay computes from what the buffers hold by then."""
    op = OpRunner(ctx, config)
    capture = ctx.require_capture()
    ctx.require_declared("capturable")
    num_tokens = ctx.bucket_for(min(7, ctx.capabilities.token_buckets[-1]))
    buffers = [ctx.to_device(x) for x in op.make_inputs(num_tokens)]
    outputs: list[Tensor] = []

    def step() -> Tensor:
        # On copies, since a step may be run many times while it is captured.
        outputs[:] = op.forward(*(buffer.clone() for buffer in buffers))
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
