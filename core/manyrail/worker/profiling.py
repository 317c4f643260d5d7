"""The profile run: how much memory to keep back from the KV cache, for activations and graphs."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from manyrail import sdk
from manyrail.checkpoints.model_config import ModelConfig
from manyrail.planning.kv_cache import estimate_activation_bytes
from manyrail.planning.resolve import ResolvedConfig
from manyrail.sdk.step import SamplingSpec, StepPlan
from manyrail.worker import prompt_logprobs
from manyrail.worker.dummy_steps import DummySteps
from manyrail.worker.model_loader import LoadedModel
from manyrail.worker.model_runner import ModelRunner
from manyrail.worker.mtp import mtp_bytes
from manyrail.worker.pooling_runner import PoolingRunner
from manyrail.worker.sampling_penalties import token_count_bytes
from manyrail.worker.shapes import StepShapes

RunnerFactory = Callable[[LoadedModel, StepShapes], ModelRunner | PoolingRunner]

# Prompt logprobs also make the last layer compute every token.
_COSTLIEST = SamplingSpec(
    temperature=1.0, top_p=0.9, repetition_penalty=1.1, num_logprobs=1, num_prompt_logprobs=1
)


def activation_bytes(
    platform: sdk.Platform,
    model_config: ModelConfig,
    model: LoadedModel,
    config: ResolvedConfig,
    shapes: StepShapes,
) -> int:
    """Measured where the platform can do that, and otherwise estimated."""
    num_tokens = config.max_num_batched_tokens
    if model_config.pooling:
        return estimate_activation_bytes(model_config, config, num_logit_rows=0)
    dummy = DummySteps(shapes, len(model.caches), num_tokens)
    largest_step = dummy.prefill(num_tokens, shapes.max_num_seqs, _COSTLIEST)
    new_runner = partial(ModelRunner, platform)
    peak = platform.peak_bytes(lambda: _run_eagerly([largest_step], model, shapes, new_runner))
    if peak is not None:
        return peak + peak // 4  # for fragmentation, and the driver's copies of kernels and graphs
    num_logit_rows = shapes.padded(shapes.max_num_seqs)
    num_logit_rows += shapes.padded(prompt_logprobs.TOKENS_PER_SLICE)
    estimate = estimate_activation_bytes(model_config, config, num_logit_rows)
    estimate += token_count_bytes(model, shapes)
    return estimate + (mtp_bytes(model, shapes, num_tokens) if model.mtp_head else 0)


def graph_bytes(
    platform: sdk.Platform,
    model: LoadedModel,
    config: ResolvedConfig,
    shapes: StepShapes,
    new_runner: RunnerFactory,
) -> int:
    """The memory that graphs keep to themselves, where the platform can measure it.

    They share one pool, which grows as it would if the same steps ran eagerly, in the same order.
    """
    plans = DummySteps(shapes, len(model.caches), config.max_num_batched_tokens).for_each_bucket()
    if not (model.capture and plans):
        return 0
    return platform.peak_bytes(lambda: _run_eagerly(plans, model, shapes, new_runner)) or 0


def _run_eagerly(
    plans: list[StepPlan], model: LoadedModel, shapes: StepShapes, new_runner: RunnerFactory
) -> None:
    """On a throwaway cache of one block."""
    with torch.inference_mode():
        for cache in model.all_caches:
            cache.allocate(1)
    runner: Any = new_runner(replace(model, capture=None), shapes)
    for plan in plans:
        if step := runner.forward(plan):
            wait = runner.sample(step)
            wait()
