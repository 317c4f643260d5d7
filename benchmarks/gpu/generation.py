"""Whole models with random weights: Manyrail, and transformers. Greedy; EOS is ignored."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.gpu.attention import record_copy_bandwidth
from benchmarks.gpu.context import BenchmarkContext
from benchmarks.gpu.engine import Engine
from benchmarks.gpu.job import Job
from benchmarks.gpu.profiles import record_profile
from benchmarks.gpu.shapes import Request

# Not cuDNN's, which plans again for each new length, and so would slow transformers unfairly.
_SDPA_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def run_engine(job: Job) -> None:
    ctx = BenchmarkContext.described(job)
    record_copy_bandwidth(ctx)
    with Engine(ctx, "first") as engine:
        _time_and_profile(engine, suffix="")


def run_vendor_matmul(job: Job) -> None:
    with Engine(BenchmarkContext.described(job), "vendor_matmul", matmul="vendor") as engine:
        _time_and_profile(engine, suffix="_vendor_matmul")


def _time_and_profile(engine: Engine, suffix: str) -> None:
    ctx = engine.ctx
    ctx.job.record("speeds", {f"single_stream{suffix}": single_stream_speed(engine)})

    mixed = ctx.config.mixed_workload()
    if not ctx.job.emulated:
        engine.generate(mixed)  # in case the start-up left anything to compile or capture
    seconds = ctx.time_once(partial(engine.generate, mixed))
    ctx.job.record("speeds", {f"mixed_requests{suffix}": _output_tokens(mixed) / seconds})

    workloads = {"single_stream": [ctx.config.single_request()], "mixed_requests": mixed}
    for name, requests in workloads.items():
        work = partial(engine.generate, requests)
        record_profile(ctx, name + suffix, work, count_steps=lambda: len(engine.plans))


def single_stream_speed(engine: Engine) -> float:
    """One request's decode speed, in tokens a second after the first."""
    request = engine.ctx.config.single_request()
    first_token_seconds, total_seconds = (
        engine.ctx.median_seconds(partial(engine.generate, [each]))
        for each in (request._replace(output_tokens=1), request)
    )
    return (request.output_tokens - 1) / (total_seconds - first_token_seconds)


def _output_tokens(requests: Sequence[Request]) -> int:
    return sum(request.output_tokens for request in requests)


def run_transformers(job: Job) -> None:
    """Times transformers' `generate`, on the largest padded batches that the device can hold."""
    from transformers import AutoConfig, AutoModelForCausalLM

    ctx = BenchmarkContext.described(job)
    config = AutoConfig.for_model(**ctx.config.hf_config(), eos_token_id=None, pad_token_id=0)
    with ctx.device:
        model = AutoModelForCausalLM.from_config(config, attn_implementation="sdpa").eval()
    requests = sorted(ctx.config.mixed_workload(), key=lambda request: -len(request.prompt))
    warmup = [Request(request.prompt, output_tokens=2) for request in (requests[0], requests[-1])]
    _generate_padded(model, warmup, batch_size=2)
    batch_size = len(requests)
    while True:
        try:
            seconds = ctx.time_once(partial(_generate_padded, model, requests, batch_size))
            break
        except torch.OutOfMemoryError:
            batch_size //= 2
            if batch_size == 0:
                raise
    speed = _output_tokens(requests) / seconds
    job.record("speeds", {"transformers": speed})
    job.record("shape", {"transformers_batch_size": batch_size})


def _generate_padded(model: Any, requests: Sequence[Request], batch_size: int) -> None:
    for start in range(0, len(requests), batch_size):
        batch = requests[start : start + batch_size]
        width = max(len(request.prompt) for request in batch)
        num_tokens = max(request.output_tokens for request in batch)
        padded = [[-1] * (width - len(request.prompt)) + request.prompt for request in batch]
        ids = torch.tensor(padded, device=model.device)
        with sdpa_kernel(_SDPA_BACKENDS):
            output = model.generate(
                ids.clamp(min=0),
                attention_mask=(ids >= 0).long(),
                max_new_tokens=num_tokens,
                do_sample=False,
            )
        if output.shape[1] != width + num_tokens:
            raise RuntimeError(
                f"transformers gave {output.shape[1] - width} of {num_tokens} tokens"
            )
