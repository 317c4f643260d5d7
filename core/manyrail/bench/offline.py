"""`bench throughput` and `bench latency`: the engine in this process, with no HTTP."""

import dataclasses
import sys
import time
from collections.abc import Mapping, Sequence
from typing import Any

from tqdm import trange

import manyrail
from manyrail.bench.datasets import Dataset, SampleRequest, load_dataset, resolve_seed
from manyrail.bench.metrics import Metrics, summary_statistics, throughput_metrics, to_milliseconds
from manyrail.bench.settings import DatasetSettings, LatencySettings, parse_percentiles
from manyrail.config.engine import EngineSettings
from manyrail.discovery import discover
from manyrail.frontend.outputs import RequestOutput
from manyrail.frontend.params import Prompt, SamplingParams
from manyrail.sdk.errors import SettingsError
from manyrail.text.model_metadata import load_model_metadata, open_model

_NUM_WARMUP_TOKENS = 4


def measure_throughput(
    settings: DatasetSettings, engine_args: Mapping[str, Any]
) -> tuple[dict[str, Any], Metrics]:
    """Submits every prompt at once. Returns the settings to report, and the metrics."""
    dataset, engine_report = _prepare_dataset(settings, engine_args)
    requests = dataset.sample(settings.num_prompts)
    with manyrail.LLM(**engine_args) as llm:
        warmup = dataclasses.replace(requests[0], max_tokens=_NUM_WARMUP_TOKENS)
        _timed_generate(llm, [warmup])
        llm.reset_prefix_cache()
        duration, outputs = _timed_generate(llm, requests, use_tqdm=sys.stderr.isatty())
    return dataclasses.asdict(settings) | engine_report, _output_metrics(duration, outputs)


def measure_latency(
    settings: LatencySettings, engine_args: Mapping[str, Any]
) -> tuple[dict[str, Any], Metrics]:
    """Runs one batch after another. Returns the settings to report, and the metrics."""
    percentiles = parse_percentiles(settings.metric_percentiles)
    dataset_settings = DatasetSettings(
        random_input_len=settings.input_len, random_output_len=settings.output_len
    )
    dataset, engine_report = _prepare_dataset(dataset_settings, engine_args)
    durations = []
    outputs = []
    with manyrail.LLM(**engine_args) as llm:
        num_iters = settings.num_iters_warmup + settings.num_iters
        for iteration in trange(num_iters, leave=False, disable=None):
            duration, batch_outputs = _timed_generate(llm, dataset.sample(settings.batch_size))
            if iteration >= settings.num_iters_warmup:
                durations.append(duration)
                outputs += batch_outputs
    metrics = _output_metrics(sum(durations), outputs)
    metrics["latency_ms"] = {"batch": summary_statistics(to_milliseconds(durations), percentiles)}
    return dataclasses.asdict(settings) | engine_report, metrics


def _prepare_dataset(
    settings: DatasetSettings, engine_args: Mapping[str, Any]
) -> tuple[Dataset, dict[str, Any]]:
    """Loads the dataset, and lists the engine's settings for the report.

    It loads no weights, so a mistake in a flag shows at once.
    """
    engine = EngineSettings.from_values(engine_args)
    model_metadata = load_model_metadata(engine, open_model(engine), discover())
    if model_metadata.model_config.pooling:
        raise SettingsError(f"bench measures generation, but {engine.model} is a pooling model")
    tokenizer = model_metadata.tokenizer
    if tokenizer is None:
        raise SettingsError("prompts need a tokenizer; leave out --skip-tokenizer-init")
    seed = resolve_seed(engine.seed)
    public = dataclasses.asdict(dataclasses.replace(engine, hf_token=None))
    engine_report = {"model": engine.model, "seed": seed, "engine": public}
    return load_dataset(settings, tokenizer, seed), engine_report


def _timed_generate(
    llm: "manyrail.LLM", requests: Sequence[SampleRequest], use_tqdm: bool = False
) -> tuple[float, list[RequestOutput]]:
    """Runs the requests together. Returns the seconds taken, and the outputs."""
    prompts: list[Prompt] = [{"prompt_token_ids": request.prompt_token_ids} for request in requests]
    params = [
        SamplingParams(temperature=0, ignore_eos=True, max_tokens=request.max_tokens)
        for request in requests
    ]
    start_time = time.perf_counter()
    outputs = llm.generate(prompts, params, use_tqdm=use_tqdm)
    return time.perf_counter() - start_time, outputs


def _output_metrics(duration: float, outputs: Sequence[RequestOutput]) -> Metrics:
    input_lens = []
    output_lens = []
    errors = []
    num_cached_tokens = 0
    for output in outputs:
        (completion,) = output.outputs
        if completion.finish_reason == "error":
            errors.append(str(completion.stop_reason))
        else:
            input_lens.append(len(output.prompt_token_ids))
            output_lens.append(len(completion.token_ids))
            num_cached_tokens += output.num_cached_tokens
    metrics = throughput_metrics(duration, input_lens, output_lens, errors)
    return metrics | {"total_cached_tokens": num_cached_tokens}
