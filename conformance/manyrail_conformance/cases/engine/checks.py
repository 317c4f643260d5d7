"""The checks of a whole engine: its output is right, and does not depend on the scheduling."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import wraps
from typing import Any, get_args

import torch

from manyrail import sdk
from manyrail.planning.resolve import EIGHT_BIT_CACHES, widens_bfloat16
from manyrail.utils.numbers import ceil_div
from manyrail_conformance.cases.engine.checkpoints import FAMILIES
from manyrail_conformance.cases.engine.encoder_checkpoints import NUM_IMAGE_TOKENS
from manyrail_conformance.cases.engine.recurrent_checkpoints import RECURRENT_FAMILIES
from manyrail_conformance.cases.engine.tiny_encoders import TinyEncoder, TinyVisionModel
from manyrail_conformance.cases.engine.tiny_model import (
    ModelVariant,
    TinyCheckpoint,
    TinyModel,
    generate,
    generate_one_by_one,
)
from manyrail_conformance.harness.assertions import Mismatch, NotDeclared, expect
from manyrail_conformance.harness.case import Case
from manyrail_conformance.harness.context import CaseContext


def cases(capabilities: sdk.Capabilities) -> Iterator[Case]:
    yield Case("engine/any_family", _any_family)
    yield from _oracle_cases(capabilities)
    yield from _scheduling_cases(capabilities)
    for dtype in capabilities.dtypes:
        for family in ("qwen3", *RECURRENT_FAMILIES):
            yield _case("speculative", _speculative, ModelVariant(family, dtype), quick=False)
        yield _case("adapters", _adapters, ModelVariant("llama", dtype), quick=False)
        yield _case("adapters", _adapters, ModelVariant("llama", dtype, "int8"), quick=False)
    yield from _encoder_cases(capabilities)


def _oracle_cases(capabilities: sdk.Capabilities) -> Iterator[Case]:
    default_dtype = capabilities.dtypes[0]
    # Any checkpoint can be loaded, whether or not the platform computes in its dtype.
    quick_oracle_variants = {ModelVariant("qwen3", dtype) for dtype in get_args(sdk.DType)}
    quick_oracle_variants |= {ModelVariant(family, default_dtype) for family in ("llama", "gpt2")}
    for weight_dtype in get_args(sdk.DType):
        for variant in _variants(capabilities, weight_dtype):
            case = _case("oracle", _oracle, variant, quick=variant in quick_oracle_variants)
            yield replace(case, mandatory=True)


def _scheduling_cases(capabilities: sdk.Capabilities) -> Iterator[Case]:
    quick_variant = ModelVariant("qwen3", capabilities.dtypes[0])
    scheduling_checks = {
        "batched": _batched,
        "chunked": _chunked,
        "cached": _cached,
        "preempted": _preempted,
        "captured": _captured,
    }
    for name, check in scheduling_checks.items():
        for weight_dtype in capabilities.dtypes:
            for variant in _variants(capabilities, weight_dtype):
                # States do not grow, so only a model with keys and values runs out of blocks.
                if (check, variant.family) != (_preempted, "mamba2"):
                    yield _case(name, check, variant, quick=variant == quick_variant)
        if widens_bfloat16(capabilities):  # other kernels may run a bfloat16 checkpoint
            for family in ("qwen3", "qwen3_moe"):
                yield _case(name, check, ModelVariant(family, "bfloat16"), quick=False)


def _encoder_cases(capabilities: sdk.Capabilities) -> Iterator[Case]:
    widened = ["bfloat16"] if widens_bfloat16(capabilities) else []
    for dtype in (*capabilities.dtypes, *widened):
        yield _case(
            "pooled", _pooled, ModelVariant("bert", dtype), quick=False, model_class=TinyEncoder
        )
        yield _case(
            "images",
            _images,
            ModelVariant("smolvlm", dtype),
            quick=False,
            model_class=TinyVisionModel,
        )


def _variants(capabilities: sdk.Capabilities, weight_dtype: str) -> Iterator[ModelVariant]:
    for family in (*FAMILIES, *RECURRENT_FAMILIES):
        yield ModelVariant(family, weight_dtype)
    for family in ("llama", "qwen3_moe"):
        yield ModelVariant(family, weight_dtype, quantization="int8")
    if weight_dtype in capabilities.dtypes:
        for cache_dtype in EIGHT_BIT_CACHES:
            if cache_dtype in capabilities.cache_dtypes:
                yield ModelVariant("qwen3", weight_dtype, cache_dtype=cache_dtype)


def _case(
    name: str,
    check: Callable[[CaseContext, Any], None],
    variant: ModelVariant,
    quick: bool,
    model_class: type[TinyCheckpoint] = TinyModel,
) -> Case:
    @wraps(check)  # its docstring describes the case
    def check_on_model(ctx: CaseContext) -> None:
        with model_class.temporary(ctx, variant) as model:
            check(ctx, model)

    return Case(f"engine/{name}/{variant}", check_on_model, quick=quick)


def _any_family(ctx: CaseContext) -> None:
    """Some family runs, so that a platform cannot pass by refusing every model."""
    refusals = []
    for family in (*FAMILIES, *RECURRENT_FAMILIES):
        variant = ModelVariant(family, ctx.capabilities.dtypes[0])
        try:
            with TinyModel.temporary(ctx, variant) as model:
                return _oracle(ctx, model)
        except NotDeclared as refusal:
            refusals.append(f"{family}: {refusal}")
    raise Mismatch(f"no family runs ({'; '.join(refusals)})")


def _oracle(_ctx: CaseContext, model: TinyModel) -> None:
    """Prompt logprobs, and greedy and seeded tokens, are those of the float64 model."""
    model.use_full_precision()
    prompt_lengths = [model.block_size + 30, model.block_size - 2, 1, 9]
    requests = model.make_requests(prompt_lengths, max_tokens=6, num_prompt_logprobs=4)
    with model.engine() as core:
        model.check("generated", generate(core, requests))


def _batched(_ctx: CaseContext, model: TinyModel) -> None:
    """Requests that run together get what each gets alone."""
    prompt_lengths = [1, 35, model.block_size, 7, 2 * model.block_size + 3]
    requests = model.make_requests(prompt_lengths, max_tokens=4)
    with model.engine() as core:
        alone = generate_one_by_one(core, requests)
        model.check_equivalent(batched=generate(core, requests), alone=alone)


def _chunked(ctx: CaseContext, model: TinyModel) -> None:
    """A prompt that is computed in chunks gives what it gives in one step."""
    requests = model.make_requests([model.block_size + 40, 30], max_tokens=4)
    with model.engine() as core:
        whole = generate_one_by_one(core, requests)
    with model.engine(max_num_batched_tokens=min(13, ctx.max_step_tokens)) as core:
        model.check_equivalent(chunked=generate(core, requests), whole=whole)


def _cached(_ctx: CaseContext, model: TinyModel) -> None:
    """A prompt whose beginning is in the prefix cache gives what it gives cold."""
    block_size = model.block_size
    requests = model.make_requests([2 * block_size + 9, block_size + 1], max_tokens=4)
    requests = [replace(request, cache_salt="") for request in requests]  # uses the prefix cache
    with model.engine() as core:
        cold = generate(core, requests)
        cached = generate(core, requests)
    cache_hits = [completion.num_cached_tokens for completion in cached]
    expect(cache_hits == [2 * block_size, block_size], f"{cache_hits} tokens came from the cache")
    model.check_equivalent(cached=cached, cold=cold)


def _preempted(_ctx: CaseContext, model: TinyModel) -> None:
    """A request that loses its blocks and is recomputed gives what it gives uninterrupted."""
    two_blocks = 2 * model.block_size
    requests = model.make_requests([two_blocks - 1, two_blocks, two_blocks - 1], max_tokens=6)
    max_model_len = two_blocks + 6
    with model.engine(max_model_len=max_model_len) as core:
        uninterrupted = generate(core, requests)
    # Two prompts fit, but their outputs do not.
    num_blocks = max(4, ceil_div(max_model_len, model.block_size))
    with model.engine(max_model_len=max_model_len, num_kv_blocks=num_blocks) as core:
        preempted = generate(core, requests)
        expect(core.scheduler.stats().num_preemptions, "no request was preempted")
    model.check_equivalent(preempted=preempted, uninterrupted=uninterrupted)


def _captured(ctx: CaseContext, model: TinyModel) -> None:
    """Steps that are captured and replayed give what they give eagerly."""
    ctx.require_capture()
    uncapturable = model.uncapturable_kernels()
    if uncapturable:
        raise NotDeclared(f"these are not declared capturable: {', '.join(uncapturable)}")
    requests = model.make_requests([model.block_size - 3, 2, 11], max_tokens=8)
    requests[0] = replace(requests[0], max_tokens=14)  # the batch shrinks, under the same buckets
    with model.engine(enforce_eager=True) as core:
        eager = generate(core, requests)
    with model.engine() as core:
        model.check_equivalent(captured=generate(core, requests), eager=eager)


def _speculative(_ctx: CaseContext, model: TinyModel) -> None:
    """With some draft tokens accepted and others rejected, requests get what they get without."""
    requests = model.make_requests([model.block_size - 3, 2, 11], max_tokens=24)
    with model.engine() as core:
        plain = generate(core, requests)
    # In 4 bits, the model agrees with itself only some of the time.
    draft = {"model": str(model.folder), "quantization": "int4", "num_speculative_tokens": 3}
    with model.engine(speculative_config=draft) as core:
        speculative = generate(core, requests)
        stats = core.scheduler.stats()
    model.check_equivalent(speculative=speculative, plain=plain)
    expect(
        0 < stats.num_accepted_tokens < stats.num_draft_tokens,
        f"{stats.num_accepted_tokens} of {stats.num_draft_tokens} draft tokens were accepted",
    )


def _adapters(_ctx: CaseContext, model: TinyModel) -> None:
    """Three adapters in two slots, beside the base model, give together what each gives alone."""
    adapters = [model.make_adapter(rank) if rank else None for rank in (4, 0, 1, 7)]
    base_requests = model.make_requests([model.block_size + 3, 5, 1, 11], max_tokens=3)
    requests = [
        replace(request, adapter=adapter)
        for request, adapter in zip(base_requests, adapters, strict=True)
    ]
    with model.engine(enable_lora=True, max_loras=2) as core:
        alone = generate_one_by_one(core, requests)
        model.check_equivalent(batched=generate(core, requests), alone=alone)


def _pooled(ctx: CaseContext, model: TinyEncoder) -> None:
    """An encoder's vectors are those of the float64 model, alone and in a batch."""
    requests = model.make_pairs([35, 1, 70, 7, 16])
    with model.engine() as core:
        alone = torch.cat([model.embed(core, [request]) for request in requests])
        batched = model.embed(core, requests)
    if model.is_invariant:
        ctx.expect_equal("every kernel is declared invariant, but in a batch", batched, alone)


def _images(ctx: CaseContext, model: TinyVisionModel) -> None:
    """Images give the same whole, chunked or cached, and two images share no block."""
    model.use_full_precision()
    block_size = model.block_size
    second_start = max(block_size, 5 + NUM_IMAGE_TOKENS) + 3
    length = second_start + NUM_IMAGE_TOKENS + block_size
    (text,) = model.make_requests([length], max_tokens=3)
    text = replace(text, cache_salt="")  # uses the prefix cache
    first, second, other = (model.make_tile() for _ in range(3))
    requests = [
        model.with_images(replace(text, request_id=index), {5: pair[0], second_start: pair[1]})
        for index, pair in enumerate(
            [(first, second), (first, other), (other, second), (first, second)]
        )
    ]
    with model.engine() as core:
        if sdk.WholeModel.name in core.info.suppliers:
            raise NotDeclared(core.info.no_images_reason)
        whole = generate_one_by_one(core, requests)
    cache_hits = [completion.num_cached_tokens for completion in whole]
    expected = [shared // block_size * block_size for shared in (0, second_start, 5, length - 1)]
    expect(cache_hits == expected, f"{cache_hits} tokens came from the cache, not {expected}")

    uncached = [replace(request, cache_salt=None) for request in requests]
    with model.engine(max_num_batched_tokens=min(13, ctx.max_step_tokens)) as core:
        model.check_equivalent(chunked=generate(core, uncached), whole=whole)
