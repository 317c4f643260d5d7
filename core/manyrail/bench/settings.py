"""The benchmarks' settings. Each is a flag."""

import dataclasses
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from manyrail.config.parsing import from_values, setting
from manyrail.sdk.errors import SettingsError

T = TypeVar("T")

_PERCENTILE_METRICS = ("ttft", "tpot", "itl", "e2el")
_SLO_NAMES = ("ttft", "tpot", "e2el")


@dataclass(frozen=True, kw_only=True)
class DatasetSettings:
    """Which requests to send."""

    dataset_name: Literal["random", "sharegpt"] = setting("random", "Where prompts come from.")
    dataset_path: str | None = setting(None, "The ShareGPT file: a JSON list, or JSON Lines.")
    num_prompts: int = setting(1000, "Requests in each run.", low=1)
    random_input_len: int = setting(1024, "Tokens in a prompt, after the prefix.", low=1)
    random_output_len: int = setting(128, "Tokens to ask for.", low=1)
    random_prefix_len: int = setting(0, "Tokens that all of a run's prompts begin with.", low=0)
    sharegpt_output_len: int | None = setting(
        None, "Tokens to ask for; by default as many as the recorded answer has.", low=1
    )

    @staticmethod
    def pop_from(values: dict[str, Any]) -> "DatasetSettings":
        """Like `pop_settings`, but refuses flags that belong to the other dataset."""
        given = list(values)
        settings = pop_settings(DatasetSettings, values)
        is_random = settings.dataset_name == "random"
        other_prefixes = ("sharegpt_", "dataset_path") if is_random else ("random_",)
        for name in given:
            if name.startswith(other_prefixes):
                flag = name.replace("_", "-")
                raise SettingsError(f"--{flag} is not for --dataset-name {settings.dataset_name}")
        if not (is_random or settings.dataset_path):
            raise SettingsError("--dataset-name sharegpt needs --dataset-path")
        return settings


@dataclass(frozen=True, kw_only=True)
class EndpointSettings:
    """Which server, route and model to send them to."""

    backend: Literal["openai", "openai-chat", "vllm"] | None = setting(
        None, "Completions, unless this or the endpoint says chat."
    )
    base_url: str | None = setting(None, "The server's URL, in place of host and port.")
    host: str = setting("127.0.0.1", "The server's address.")
    port: int = setting(8000, "The server's port.", low=1, high=65535)
    endpoint: str | None = setting(None, "By default /v1/completions or /v1/chat/completions.")
    model: str | None = setting(None, "By default the first that the server lists.")
    served_model_name: str | None = setting(None, "The model's name in the API, if it differs.")
    tokenizer: str | None = setting(None, "A hub name or folder; by default the model's.")
    trust_remote_code: bool = setting(False, "Let a tokenizer run the code that comes with it.")

    @staticmethod
    def pop_from(values: dict[str, Any]) -> "EndpointSettings":
        """Like `pop_settings`, but refuses a server that is named in both ways."""
        if "base_url" in values and values.keys() & {"host", "port"}:
            raise SettingsError("give --base-url, or --host and --port, not both")
        return pop_settings(EndpointSettings, values)

    @property
    def url(self) -> str:
        is_bare_ipv6 = ":" in self.host and not self.host.startswith("[")
        host = f"[{self.host}]" if is_bare_ipv6 else self.host
        return self.base_url or f"http://{host}:{self.port}"

    @property
    def is_chat(self) -> bool:
        return self.backend == "openai-chat" or "chat/completions" in (self.endpoint or "")

    @property
    def path(self) -> str:
        return self.endpoint or ("/v1/chat/completions" if self.is_chat else "/v1/completions")


@dataclass(frozen=True, kw_only=True)
class LoadSettings:
    """How fast to send them, and what to report."""

    request_rate: tuple[str, ...] = setting(
        (), "Requests a second; by default `inf`, all at once. Several, as in 1,2,4, make a sweep."
    )
    max_concurrency: int | None = setting(None, "The most requests in flight.", low=1)
    ignore_eos: bool = setting(False, "Ask the server to generate every token asked for.")
    temperature: float | None = setting(None, "By default the server's.", low=0)
    num_warmups: int = setting(1, "Requests to send first, unmeasured.", low=0)
    request_timeout: float = setting(600.0, "Seconds of silence that fail a request.", low=0.01)
    seed: int | None = setting(None, "Repeats a run's prompts and arrivals.", low=0)
    metric_percentiles: str = setting("90,99", "The percentiles to show beside the median.")
    percentile_metrics: tuple[str, ...] = setting(
        (), "The latencies to show, among ttft,tpot,itl,e2el; by default all. The JSON has all."
    )
    goodput: tuple[str, ...] = setting(
        (), "Limits in ms that a good request meets, as in ttft:500 tpot:50 e2el:9000."
    )


@dataclass(frozen=True, kw_only=True)
class LatencySettings:
    """The batch that `bench latency` times."""

    input_len: int = setting(32, "Tokens in a prompt.", low=1)
    output_len: int = setting(128, "Tokens to generate for each.", low=1)
    batch_size: int = setting(8, "Prompts in a batch.", low=1)
    num_iters_warmup: int = setting(2, "Batches to run first, unmeasured.", low=0)
    num_iters: int = setting(10, "Batches to measure.", low=1)
    metric_percentiles: str = setting("90,99", "The percentiles to show beside the median.")


def pop_settings(cls: type[T], values: dict[str, Any]) -> T:
    """Builds the settings from their own entries in `values`, and removes those."""
    names = [field.name for field in dataclasses.fields(cls)]  # type: ignore[arg-type]
    return from_values(cls, {name: values.pop(name) for name in names if name in values})


def parse_request_rates(texts: Iterable[str]) -> list[float]:
    """Parses --request-rate, as in `1,2,inf`."""
    rates = []
    for item in _split_items(texts) or ["inf"]:
        rate = _float_or_nan(item)
        if not rate > 0:
            raise SettingsError(f"--request-rate takes positive numbers or inf, not {item!r}")
        rates.append(rate)
    return rates


def parse_percentiles(text: str) -> list[float]:
    """Parses --metric-percentiles, as in `90,99`."""
    percentiles = set()
    for item in _split_items([text]):
        percentile = _float_or_nan(item)
        if not 0 <= percentile <= 100:
            raise SettingsError(f"--metric-percentiles takes numbers from 0 to 100, not {item!r}")
        percentiles.add(percentile)
    return sorted(percentiles)


def parse_percentile_metrics(texts: Iterable[str]) -> list[str]:
    """Parses --percentile-metrics, as in `ttft,e2el`."""
    names = _split_items(texts)
    for name in names:
        if name not in _PERCENTILE_METRICS:
            choices = ", ".join(_PERCENTILE_METRICS)
            raise SettingsError(f"--percentile-metrics takes {choices}; not {name!r}")
    return names


def parse_goodput_slos(texts: Iterable[str]) -> dict[str, float]:
    """Parses --goodput, as in `ttft:500 tpot:50`, into each latency's limit in milliseconds."""
    slos_ms = {}
    for item in _split_items(texts):
        name, _, limit = item.partition(":")
        limit_ms = _float_or_nan(limit)
        if name not in _SLO_NAMES or not 0 <= limit_ms < math.inf:
            raise SettingsError(
                f"--goodput takes NAME:MILLISECONDS, where NAME is one of {', '.join(_SLO_NAMES)}; "
                f"not {item!r}"
            )
        if name in slos_ms:
            raise SettingsError(f"--goodput gives {name} twice")
        slos_ms[name] = limit_ms
    return slos_ms


def _split_items(texts: Iterable[str]) -> list[str]:
    """Splits at commas and spaces."""
    return " ".join(texts).replace(",", " ").split()


def _float_or_nan(text: str) -> float:
    """The number in the text, or else NaN, which fails every range check."""
    try:
        return float(text)
    except ValueError:
        return math.nan
