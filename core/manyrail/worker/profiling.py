"""The profile run: how much memory to keep back from the KV cache, for a step's activations."""

from dataclasses import replace

import torch

from manyrail import sdk
from manyrail.checkpoints.model_config import ModelConfig
from manyrail.planning.kv_cache import estimate_activation_bytes
from manyrail.planning.resolve import ResolvedConfig
from manyrail.sdk.step import Chunk, ChunkStates, NewSequence, SamplingSpec, StepPlan
from manyrail.utils.numbers import ceil_div
from manyrail.worker import prompt_logprobs
from manyrail.worker.model_loader import LoadedModel
from manyrail.worker.model_runner import ModelRunner
from manyrail.worker.mtp import mtp_bytes
from manyrail.worker.sampling_penalties import token_count_bytes
from manyrail.worker.shapes import StepShapes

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
    peak = platform.peak_bytes(lambda: _run_largest_step(platform, model, shapes, num_tokens))
    if peak is not None:
        return peak + peak // 4  # captured graphs keep memory of their own
    num_logit_rows = shapes.padded(shapes.max_num_seqs)
    num_logit_rows += shapes.padded(prompt_logprobs.TOKENS_PER_SLICE)
    estimate = estimate_activation_bytes(model_config, config, num_logit_rows)
    estimate += token_count_bytes(model, shapes)
    return estimate + (mtp_bytes(model, shapes, num_tokens) if model.mtp_head else 0)


def _run_largest_step(
    platform: sdk.Platform, model: LoadedModel, shapes: StepShapes, num_tokens: int
) -> None:
    """Its results mean nothing: every sequence lies in the one block of a throwaway cache."""
    with torch.inference_mode():
        for cache in model.all_caches:
            cache.allocate(1)
    new_sequences = []
    chunks = []
    for row in range(shapes.max_num_seqs):
        share = (num_tokens + row) // shapes.max_num_seqs  # these add up to the budget
        token_ids = [0] * min(share, shapes.max_model_len)
        block_table = [0] * ceil_div(len(token_ids), shapes.block_size)
        new_sequences.append(NewSequence(row, token_ids, len(token_ids), _COSTLIEST))
        chunks.append(
            Chunk(
                row=row,
                start=0,
                token_ids=token_ids,
                new_blocks=[block_table] * len(model.caches),
                should_sample=True,
                prompt_logprob_token_ids=token_ids[1:],
                states=ChunkStates(sdk.NO_STATE, {}),
            )
        )
    runner = ModelRunner(platform, replace(model, capture=None), shapes)
    if step := runner.forward(StepPlan(new_sequences, chunks)):
        wait = runner.sample(step)
        wait()
