"""What every scheduler and block pool promises, under traffic that does not fit the cache."""

import gc
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from types import FunctionType, ModuleType
from typing import Any

from manyrail import sdk
from manyrail.scheduling.encoder_cache import ImageLimits
from manyrail_conformance.cases.engine.tiny_model import ModelVariant, TinyModel, generate
from manyrail_conformance.cases.scheduling.config import EngineConfig
from manyrail_conformance.cases.scheduling.simulation import Simulation
from manyrail_conformance.cases.scheduling.traffic import adapter_of, crowd_a_hit, run_traffic
from manyrail_conformance.harness.assertions import Mismatch, NotDeclared, expect
from manyrail_conformance.harness.case import Case
from manyrail_conformance.harness.context import CaseContext

FEATURES: Mapping[sdk.SchedulerFeature, Mapping[str, Any]] = {
    "speculation": {"draft_odds": 0.7},
    "lora": {"max_loras": 2},
    "images": {"image_limits": ImageLimits(6, 9, 30, needs_whole_spans=True)},
    "pooling": {"is_pooling": True},
    "sliding_window": {"groups": {None: 16, 5: 9}},
    "recurrent_state": {"state_blocks": 10},
    "host_cache": {"host_blocks": 12},
    "steps_in_flight": {"steps_in_flight": 2},
    "pipeline_parallel": {"num_micro_batches": 2},
}
"""The fields of `EngineConfig` that turn each feature on."""

_MAX_WAIT_STEPS = 2000
_NUM_RIVALS = 12
_ROUNDS_OF_REQUESTS = (64, 64, 128, 256, 512, 1024, 2048)


def cases(_capabilities: sdk.Capabilities) -> Iterator[Case]:
    promises = {
        "no_leak": _no_leak,
        "no_double_use": _no_double_use,
        "budgets": _budgets,
        "same_tokens": _same_tokens,
    }
    for name, check in promises.items():
        for variant in ("plain", "combined", *FEATURES):
            is_quick = variant not in FEATURES
            yield scheduling_case(f"{name}/{variant}", check, variant, quick=is_quick)
    yield scheduling_case("no_leak/records", _no_growing_records)
    yield scheduling_case("same_tokens/engine", _same_tokens_in_an_engine, quick=False)

    victims: dict[str, tuple[str, dict[str, Any]]] = {
        "long_prompt": ("plain", {"prompt_token_ids": [3] * 55}),  # needs the whole cache
        "long_output": ("plain", {"max_tokens": 60}),
        "other_tenant": ("plain", {"cache_salt": "other"}),
        "other_adapter": ("lora", {"adapter": adapter_of("c")}),
        "combined": ("combined", {"prompt_token_ids": [3] * 55}),
    }
    for name, (variant, victim) in victims.items():
        yield scheduling_case(f"no_starvation/{name}", _no_starvation, variant, victim)


def scheduling_case(name: str, check: Callable[..., None], *args: Any, quick: bool = True) -> Case:
    def run(ctx: CaseContext) -> None:
        try:
            check(ctx, *args)
        except sdk.PlatformError as error:
            if error.__cause__:  # the plugin crashed, and its author needs the traceback
                raise
            raise Mismatch(str(error)) from None

    run.__doc__ = check.__doc__
    return Case(f"scheduling/{name}", run, quick=quick)


def _config(ctx: CaseContext, variant: str) -> EngineConfig:
    """An engine with no feature, with one, or with all that the scheduler can combine."""
    supports = ctx.under_test.scheduling.supports
    features = [feature for feature in FEATURES if feature == variant]
    if variant == "combined":
        # One of these would leave nothing to decode, and the other nothing to overlap.
        apart = ("pooling", "pipeline_parallel")
        features = [each for each in FEATURES if supports(each) and each not in apart]
    config = EngineConfig()
    for feature in features:
        if not supports(feature):
            raise NotDeclared(f"the scheduler does not list {feature}")
        config = replace(config, **FEATURES[feature])
    if supports("steps_in_flight") and config.num_micro_batches > 1:
        config = replace(config, steps_in_flight=config.num_micro_batches)
    return config


def _simulation(ctx: CaseContext, config: EngineConfig) -> Simulation:
    """The pool is not wrapped in the engine's checks, so that only its effects count."""
    chosen = ctx.under_test.scheduling
    return Simulation(config, chosen.scheduler, chosen.block_pool or sdk.LruBlockPool)


def _seed(ctx: CaseContext) -> int:
    return int(ctx.rng.integers(2**32))


def _no_leak(ctx: CaseContext, variant: str) -> None:
    """After finishes, errors, aborts, preemptions and resets, nothing of a request is held."""
    simulation = _simulation(ctx, _config(ctx, variant))
    run_traffic(simulation, _seed(ctx), num_prompts=50, abort_odds=0.4)

    for pool in simulation.all_pools:
        num_leaked = pool.num_blocks - pool.num_free
        expect(not num_leaked, f"{num_leaked} of {pool.num_blocks} blocks never came back")
        blocks = sorted(pool.allocate(pool.num_blocks))
        expect(blocks == list(range(pool.num_blocks)), f"the idle pool has the blocks {blocks}")
    sequences = simulation.sequences
    max_kept = simulation.config.max_num_seqs  # a scheduler may remember its last step
    if len(sequences) > max_kept:
        gc.collect()
    expect(len(sequences) <= max_kept, f"{len(sequences)} sequences are kept after their end")


def _no_growing_records(ctx: CaseContext) -> None:
    """What is remembered of past requests, tenants and block hashes stops growing."""
    simulation = _simulation(ctx, _config(ctx, "plain"))
    for num_requests in _ROUNDS_OF_REQUESTS:
        num_before = _count_references(simulation.scheduler)
        for _ in range(num_requests):
            tenant = str(len(simulation.requests))
            simulation.submit(prompt_token_ids=[0] * 5, max_tokens=1, cache_salt=tenant)
            simulation.drain()
        num_added = _count_references(simulation.scheduler) - num_before
        if num_added < num_requests // 2:
            return
    raise Mismatch(
        f"after {len(simulation.requests):,} requests, the scheduler and the pool still keep "
        f"{num_added / num_requests:.1f} more references for each"
    )


def _count_references(root: object) -> int:
    """The references among all that an object holds, other than code."""
    count = 0
    seen = {id(root)}
    pending = [root]
    while pending:
        for held in gc.get_referents(pending.pop()):
            count += 1
            if id(held) not in seen and not isinstance(held, type | ModuleType | FunctionType):
                seen.add(id(held))
                pending.append(held)
    return count


def _no_double_use(ctx: CaseContext, variant: str) -> None:
    """Every slot that a step reads holds that sequence's prefix, while blocks are evicted."""
    config = replace(_config(ctx, variant), policy="priority")
    simulation = _simulation(ctx, config)
    if not config.is_pooling:
        crowd_a_hit(simulation)
    for _ in range(16):  # each round starts with hits on blocks that nobody holds
        run_traffic(simulation, _seed(ctx), num_prompts=6, abort_odds=0.1)


def _budgets(ctx: CaseContext, variant: str) -> None:
    """No step exceeds its tokens, rows, LoRA slots or image patches, when those are scarce."""
    config = _config(ctx, variant)
    config = replace(config, token_budget=7, max_num_seqs=3, max_loras=min(1, config.max_loras))
    run_traffic(_simulation(ctx, config), _seed(ctx), num_prompts=30, abort_odds=0.1)


def _same_tokens(ctx: CaseContext, variant: str) -> None:
    """Every request gets the tokens that the default scheduler and pool give it."""
    config = _config(ctx, variant)
    seed = _seed(ctx)
    simulation = _simulation(ctx, config)
    default = Simulation(config)
    for each in (simulation, default):
        run_traffic(each, seed, num_prompts=20, abort_odds=0)
    expect(simulation.outputs == default.outputs, "the outputs are not the default's")


def _same_tokens_in_an_engine(ctx: CaseContext) -> None:
    """In a small cache, a real engine gives the logprobs that the default's gives in a large."""
    with TinyModel.temporary(ctx, ModelVariant("llama", ctx.capabilities.dtypes[0])) as model:
        size = model.block_size
        requests = model.make_requests([2 * size - 1, 2 * size, 3, 2 * size - 1], max_tokens=6)
        requests = [replace(request, cache_salt="") for request in requests]
        engine = partial(model.engine, max_model_len=3 * size + 6, host_cache_bytes=0)
        with engine(scheduler_cls="default", block_pool_cls="default") as core:
            default = generate(core, requests)
        with engine(num_kv_blocks=4 + 6 // size) as core:
            model.check_equivalent(chosen=generate(core, requests), default=default)


def _no_starvation(ctx: CaseContext, variant: str, victim: Mapping[str, Any]) -> None:
    """A request ends, though short ones of its priority never stop arriving."""
    config = _config(ctx, variant)
    config = replace(config, max_loras=min(1, config.max_loras))
    simulation = _simulation(ctx, config)

    def step_with_rivals(num_rivals: int = _NUM_RIVALS) -> None:
        while simulation.num_unfinished < num_rivals:
            simulation.submit(
                prompt_token_ids=[0] * 4 + ctx.rng.integers(3, size=2).tolist(),
                max_tokens=7,
                adapter=adapter_of("a" if config.max_loras else None),
            )
        simulation.step()

    for num_rivals in range(1, _NUM_RIVALS):  # one a step, so that they never all end at once
        step_with_rivals(num_rivals)
    request_id = simulation.submit(**{"prompt_token_ids": [3] * 5, "max_tokens": 8, **victim})
    for _ in range(_MAX_WAIT_STEPS):
        step_with_rivals()
        if request_id in simulation.reasons:
            return
    raise Mismatch(
        f"a request has {len(simulation.outputs[request_id])} tokens after {_MAX_WAIT_STEPS:,} "
        f"steps, in which {len(simulation.reasons):,} others ended"
    )
