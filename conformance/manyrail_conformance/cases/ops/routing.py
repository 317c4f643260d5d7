"""The variants of the MoE routers."""

from collections.abc import Iterator
from dataclasses import asdict, replace
from functools import partial

import torch
from torch import Tensor

from manyrail import sdk
from manyrail_conformance.cases.ops.variant import OpSetup, OpVariant, TensorFactory
from manyrail_conformance.harness.assertions import expect
from manyrail_conformance.harness.case import Case
from manyrail_conformance.harness.context import CaseContext, torch_dtype
from manyrail_conformance.oracle import ops as oracle

# Pairs of `num_experts` and `top_k`.
_COMMON_ROUTERS = ((8, 2), (128, 8))
_UNUSUAL_ROUTERS = ((60, 4), (3, 3), (5, 1))

_SMALL = sdk.GroupedRouteSpec(3, num_groups=4, top_groups=2, scale=2.5, num_shared_experts=1)
_DEEPSEEK_V3 = sdk.GroupedRouteSpec(8, num_groups=8, top_groups=4, scale=2.5)
_ONE_GROUP = sdk.GroupedRouteSpec(8, scale=2.827, num_shared_experts=1)
_DEEPSEEK_V4 = sdk.GroupedRouteSpec(6, scale=1.5, score="sqrt_softplus")
_COMMON_GROUPED_ROUTERS = (
    (12, _SMALL),
    (256, _DEEPSEEK_V3),
    (384, _ONE_GROUP),
    (256, _DEEPSEEK_V4),
)
_MIN_SCORE_GAP = 2e-5  # far more than two float32 scores differ by, even with a bias added


def router(num_experts: int, top_k: int, renormalize: bool, ties: bool = False) -> OpVariant:
    def setup(factory: TensorFactory) -> OpSetup:
        def make_inputs(num_tokens: int) -> list[Tensor]:
            # The last scale overflows `exp`.
            logits = factory.activations(num_tokens, num_experts, scales=(1.0, 4.0, 60.0))
            if ties:
                logits = logits.round().clamp(-1, 1) + 2
                logits[1::5] = -3.0
                logits[2::5, :-1] = -torch.inf
            return [logits]

        def formula(_: torch.dtype, logits: Tensor) -> tuple[Tensor, Tensor]:
            topk_ids, topk_weights = oracle.route(logits, top_k, renormalize)
            return topk_ids.to(factory.ctx.index_dtype), topk_weights

        sizes = {"num_experts": num_experts}
        return OpSetup([top_k, renormalize], make_inputs, formula, sizes=sizes)

    name = f"{top_k}-of-{num_experts}"
    if renormalize:
        name += "-renormalized"
    if ties:
        name += "-ties"
    return OpVariant(name, setup)


def _router_variants() -> list[OpVariant]:
    result = [
        router(8, 2, renormalize=True).with_all_checks().in_quick(),
        router(128, 8, renormalize=False).with_all_checks(),
        router(8, 2, renormalize=False, ties=True).in_quick(),
        router(8, 2, renormalize=False),
        router(128, 8, renormalize=True),
        router(128, 8, renormalize=True, ties=True),
    ]
    for num_experts, top_k in _UNUSUAL_ROUTERS:
        result.append(router(num_experts, top_k, renormalize=False))
        result.append(router(num_experts, top_k, renormalize=True))
    return result


def grouped_router(
    num_experts: int, spec: sdk.GroupedRouteSpec, mean_bias: float = 0.0, ties: bool = False
) -> OpVariant:
    def setup(factory: TensorFactory) -> OpSetup:
        bias = factory.ctx.randn(num_experts, dtype=torch.float32, scale=0.2) + mean_bias
        if ties:
            bias = (bias * 2).round() / 2

        def make_inputs(num_tokens: int) -> list[Tensor]:
            if ties:
                return [_tied_logits(factory, num_tokens, num_experts)]
            return [_decisive_logits(factory, num_tokens, spec, bias)]

        def formula(_: torch.dtype, logits: Tensor) -> tuple[Tensor, Tensor]:
            topk_ids, topk_weights = oracle.grouped_route(logits, bias, **asdict(spec))
            return topk_ids.to(factory.ctx.index_dtype), topk_weights

        return OpSetup([spec, bias], make_inputs, formula)

    name = _grouped_name(num_experts, spec)
    if mean_bias:
        name += "-high_bias" if mean_bias > 0 else "-negative_bias"
    if ties:
        name += "-ties"
    return OpVariant(name, setup)


def _grouped_name(num_experts: int, spec: sdk.GroupedRouteSpec) -> str:
    name = f"{spec.top_k}-of-{num_experts}"
    if spec.num_groups > 1:
        name += f"-{spec.top_groups}-of-{spec.num_groups}-groups"
    if spec.num_shared_experts:
        name += f"-{spec.num_shared_experts}-shared"
    if spec.renormalize:
        name += "-renormalized"
    if spec.score != "sigmoid":
        name += f"-{spec.score}"
    return name


def _tied_logits(factory: TensorFactory, num_tokens: int, num_experts: int) -> Tensor:
    """Three values, whose sigmoids are exactly 0.5 or 1 in float32, however they are computed."""
    shape = (num_tokens, num_experts)
    logits = factory.ctx.rng.choice([0.0, 20.0, 30.0], shape, p=[0.8, 0.1, 0.1])
    logits[1::5] = 0.0
    return torch.from_numpy(logits).to(factory.dtype)


def _decisive_logits(
    factory: TensorFactory, num_tokens: int, spec: sdk.GroupedRouteSpec, bias: Tensor
) -> Tensor:
    """Random logits, without the rows in which a score's last bits would decide the experts."""
    logits = factory.activations(2 * num_tokens + 8, len(bias), scales=(1.0, 4.0, 60.0, 0.3))
    logits = logits.clamp(min=-30)  # or all the chosen scores might underflow
    logits[2::4, 0] = -torch.inf
    logits[3::4] -= 43  # scores so small that the 1e-20 shows
    group_scores, expert_scores = oracle.selection_scores(
        logits, bias, spec.num_groups, spec.top_groups, spec.score
    )
    is_decisive = _has_gap(group_scores, spec.top_groups) & _has_gap(expert_scores, spec.top_k)
    return logits[is_decisive][:num_tokens]


def _has_gap(scores: Tensor, k: int) -> Tensor:
    """For each row, whether its `k` best scores are clearly above the others."""
    kth_best = scores.topk(k).values[:, -1:]
    return (scores > kth_best - _MIN_SCORE_GAP).sum(1) == k


def _grouped_router_variants() -> list[OpVariant]:
    unnormalized = partial(sdk.GroupedRouteSpec, renormalize=False)
    return [
        grouped_router(12, _SMALL).once_in_quick(),
        grouped_router(12, _SMALL, ties=True),
        grouped_router(256, _DEEPSEEK_V3).with_all_checks(),
        grouped_router(256, _DEEPSEEK_V3, ties=True),
        # A trained bias may be far from zero. Below it, a group that is masked with 0 would win.
        grouped_router(256, replace(_DEEPSEEK_V3, num_shared_experts=1), mean_bias=-2.0),
        grouped_router(160, _ONE_GROUP, mean_bias=6.0),
        grouped_router(384, _ONE_GROUP),
        grouped_router(384, _ONE_GROUP, ties=True),
        grouped_router(160, unnormalized(6, 8, 3, scale=16.0, num_shared_experts=2)),
        grouped_router(60, unnormalized(4, num_groups=3, top_groups=3)),
        grouped_router(10, sdk.GroupedRouteSpec(4, num_groups=5, top_groups=2)),  # whole groups
        grouped_router(3, unnormalized(3)),
        grouped_router(5, sdk.GroupedRouteSpec(1)),
        grouped_router(6, _DEEPSEEK_V4).once_in_quick(),  # as after hash routing
        grouped_router(256, _DEEPSEEK_V4).with_all_checks(),
        grouped_router(384, _DEEPSEEK_V4, ties=True),
        grouped_router(12, replace(_SMALL, renormalize=False, score="sqrt_softplus")),
    ]


def variants() -> dict[type[sdk.Op], list[OpVariant]]:
    return {sdk.Route: _router_variants(), sdk.GroupedRoute: _grouped_router_variants()}


def cases(capabilities: sdk.Capabilities) -> Iterator[Case]:
    """The routers' cases that have no single right answer, and so no formula."""
    for dtype in capabilities.dtypes:
        for num_experts, top_k in (*_COMMON_ROUTERS, *_UNUSUAL_ROUTERS):
            yield Case(
                f"ops/route/nan_rows/{top_k}-of-{num_experts}/{dtype}",
                partial(_nan_rows, dtype=torch_dtype(dtype), num_experts=num_experts, top_k=top_k),
                op=sdk.Route.name,
                quick=dtype == capabilities.dtypes[0] and num_experts == 8,
            )
        for num_experts, spec in _COMMON_GROUPED_ROUTERS:
            yield Case(
                f"ops/grouped_route/nan_rows/{_grouped_name(num_experts, spec)}/{dtype}",
                partial(
                    _grouped_nan_rows, dtype=torch_dtype(dtype), num_experts=num_experts, spec=spec
                ),
                op=sdk.GroupedRoute.name,
                quick=False,
            )


def _nan_rows(ctx: CaseContext, dtype: torch.dtype, num_experts: int, top_k: int) -> None:
    """Rows with NaN or infinities get experts that exist and are distinct."""
    logits = _non_finite_logits(ctx, dtype, num_experts)
    for renormalize in (False, True):
        kernel = ctx.build_kernel(dtype, sdk.Route, top_k, renormalize)
        topk_ids, _ = kernel(ctx.to_device(logits))
        topk_ids = ctx.to_host("the ids", topk_ids, ctx.index_dtype, (len(logits), top_k))
        _expect_valid_and_distinct(topk_ids, num_experts)


def _grouped_nan_rows(
    ctx: CaseContext, dtype: torch.dtype, num_experts: int, spec: sdk.GroupedRouteSpec
) -> None:
    """Rows with NaN or infinities get experts that exist and are distinct, and the shared ones."""
    logits = _non_finite_logits(ctx, dtype, num_experts)
    bias = ctx.randn(num_experts, dtype=torch.float32, scale=0.2)
    kernel = ctx.build_kernel(dtype, sdk.GroupedRoute, spec, bias)
    ids, _ = kernel(ctx.to_device(logits))
    shape = (len(logits), spec.top_k + spec.num_shared_experts)
    ids = ctx.to_host("the ids", ids, ctx.index_dtype, shape)
    _expect_valid_and_distinct(ids[:, : spec.top_k], num_experts)
    shared_ids = num_experts + torch.arange(spec.num_shared_experts)
    ctx.expect_equal("the shared ids", ids[:, spec.top_k :], shared_ids.expand(len(ids), -1))


def _non_finite_logits(ctx: CaseContext, dtype: torch.dtype, num_experts: int) -> Tensor:
    logits = ctx.randn(ctx.valid_num_tokens(6), num_experts, dtype=dtype)
    logits[0::6] = torch.nan
    logits[1::6, 0] = torch.nan
    logits[2::6, 1:] = torch.nan
    logits[3::6] = -torch.inf
    logits[4::6] = torch.inf
    logits[5::6, ::2] = -torch.nan
    return logits


def _expect_valid_and_distinct(topk_ids: Tensor, num_experts: int) -> None:
    for row, ids in enumerate(topk_ids.tolist()):
        valid = set(ids) & set(range(num_experts))
        expect(len(valid) == len(ids), f"row {row} is sent to {ids} of {num_experts} experts")
