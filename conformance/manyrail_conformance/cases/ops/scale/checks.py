"""The checks of scale that every op gets: large steps, large offsets and long runs of calls."""

from collections.abc import Iterator, Sequence
from dataclasses import is_dataclass

import torch
from torch import Tensor

from manyrail_conformance.cases.ops.op_runner import OpConfig
from manyrail_conformance.cases.ops.scale.sizes import claim_huge_tensor
from manyrail_conformance.cases.ops.scale.token_pool import TokenPool
from manyrail_conformance.harness.assertions import NotDeclared
from manyrail_conformance.harness.context import CaseContext
from manyrail_conformance.harness.leaks import expect_no_leak
from manyrail_conformance.harness.memory import device_zeros

_NUM_FAR_ROWS = 8300
_FAR_ROW_STRIDE = 2**18 + 64
_MAX_CHANGING_TOKENS = 70
_NUM_LAYERS = 520
_LONG_STAY = 520


def steps(
    ctx: CaseContext, config: OpConfig, token_counts: Sequence[int], num_distinct: int
) -> None:
    """Agrees with the oracle on every row and column of a large layer or a large step."""
    pool = TokenPool(ctx, config, num_distinct)
    for num_tokens in token_counts:
        pool.run_and_check("", num_tokens)


def far_rows(ctx: CaseContext, config: OpConfig) -> None:
    """Reads rows that are slices of a wide tensor, more than 2^31 elements from its start."""
    pool = TokenPool(ctx, config)
    picks = pool.pick(_NUM_FAR_ROWS)
    if len(picks) < _NUM_FAR_ROWS:
        raise NotDeclared(f"a step has at most {len(picks)} tokens")
    inputs = pool.device_inputs(picks)
    dtype = inputs[0].dtype
    claim_huge_tensor(ctx, len(picks) * _FAR_ROW_STRIDE, dtype.itemsize)
    unused = device_zeros(ctx, (len(picks), _FAR_ROW_STRIDE), dtype)
    for index, x in enumerate(inputs):
        if pool.op.setup.may_be_strided(index, x):
            width = x[0].numel()
            inputs[index] = unused[:, :width].view(x.shape).copy_(x)
            unused = unused[:, width:]
    pool.check_calls(f"rows {_FAR_ROW_STRIDE} apart", [picks], [pool.op.forward(*inputs)])


def repeats(ctx: CaseContext, config: OpConfig, num_calls: int) -> None:
    """No call depends on an earlier one, changes its result, or leaks memory."""
    first = TokenPool(ctx, config)
    second = TokenPool(ctx, config)
    _take_turns(ctx, [first, second])
    _refill_buffers(ctx, first, num_calls)
    picks = first.pick(33)
    expect_no_leak(ctx, lambda: first.op.forward(*first.device_inputs(picks)))

    # A loader frees each layer's host tensors, so the next layer's may have the same addresses.
    del first.op.kernel
    old_args = first.op.setup.init_args
    for old, new in zip(_tensors(old_args), _tensors(second.op.setup.init_args), strict=True):
        old.copy_(new)
    second.op.build(old_args)
    second.run_and_check("with new weights where the old ones were, ", 5)


def handovers(ctx: CaseContext, config: OpConfig) -> None:
    """A row's earlier adapter or experts do not come back while its next request stays on."""
    pool = TokenPool(ctx, config)
    before = torch.arange(len(pool.pick(4))) % 4
    after = (before + 1) % 4
    picks = [before, *[after] * _LONG_STAY, before]
    results = [pool.op.forward(*pool.device_inputs(step)) for step in picks]
    pool.check_calls(f"{_LONG_STAY} calls after rows changed hands", picks, results)


def layers(ctx: CaseContext, config: OpConfig) -> None:
    """Each of a deep model's hundreds of layers computes with its own weights."""
    pools = [TokenPool(ctx, config) for _ in range(7)]
    kernels = []
    for index in range(_NUM_LAYERS):
        op = pools[index % len(pools)].op
        op.build(op.setup.init_args)
        kernels.append(op.kernel)
    for index, pool in enumerate(pools):
        picks = pool.pick(3)
        results = []
        for pool.op.kernel in kernels[index :: len(pools)]:
            results.append(pool.op.forward(*pool.device_inputs(picks)))
        pool.check_calls(f"among {_NUM_LAYERS} layers", [picks] * len(results), results)


def _take_turns(ctx: CaseContext, pools: Sequence[TokenPool]) -> None:
    """Layers of one shape run steps of every size, some of NaN. All results are read at the end."""
    picks: list[list[Tensor]] = [[] for _ in pools]
    results: list[list[list[Tensor]]] = [[] for _ in pools]
    for step, num_tokens in enumerate(ctx.rng.permutation(_MAX_CHANGING_TOKENS) + 1):
        for index, pool in enumerate(pools):
            if step % 8 == index:
                inputs = pool.device_inputs(pool.pick(_MAX_CHANGING_TOKENS))
                if inputs[0].is_floating_point():
                    pool.op.forward(inputs[0].fill_(torch.nan), *inputs[1:])
            picks[index].append(pool.pick(int(num_tokens)))
            results[index].append(pool.op.forward(*pool.device_inputs(picks[index][-1])))
    for pool, own_picks, own_results in zip(pools, picks, results, strict=True):
        pool.check_calls("results that were kept during later calls", own_picks, own_results)


def _refill_buffers(ctx: CaseContext, pool: TokenPool, num_calls: int) -> None:
    """As in a long decode, the same tensors hold other values in each call."""
    choices = [pool.pick(2) for _ in range(7)]
    contents = [pool.device_inputs(picks) for picks in choices]
    buffers = pool.device_inputs(choices[0])
    order = ctx.rng.integers(len(choices), size=num_calls).tolist()
    results = []
    for choice in order:
        for buffer, x in zip(buffers, contents[choice], strict=True):
            buffer.copy_(x)
        results.append([result.clone() for result in pool.op.forward(*buffers)])
    label = f"{num_calls} calls on the same buffers"
    pool.check_calls(label, [choices[choice] for choice in order], results)


def _tensors(value: object) -> Iterator[Tensor]:
    """The tensors within a constructor's arguments."""
    if isinstance(value, Tensor):
        yield value
    elif is_dataclass(value):
        yield from _tensors(list(vars(value).values()))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _tensors(item)
