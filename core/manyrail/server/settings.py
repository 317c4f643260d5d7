"""The API server's settings, and the parsing of `manyrail serve` options."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import urlsplit

from manyrail.config.engine import EngineSettings
from manyrail.config.options import read_options
from manyrail.config.parsing import from_values, setting, settings_of
from manyrail.config.readers import read_json_list, read_log_level
from manyrail.config.report import Report
from manyrail.sdk.errors import SettingsError
from manyrail.server.lora_modules import LoRAModule, check_lora_modules, normalize_lora_modules
from manyrail.utils.logs import LogFormat, LogLevel

# vLLM's variable counts too: ignoring it would leave open a server that was meant to need a key.
_API_KEY_ENV_VARS = ("MANYRAIL_API_KEY", "VLLM_API_KEY")


def _read_api_keys(value: Any, name: str) -> list[str]:
    """Validates the keys, so that no other error quotes one.

    A blank key is an error, since it must not turn authentication off.
    """
    keys = value if isinstance(value, list | tuple) else [value]
    if not keys or not all(isinstance(key, str) and key.strip() for key in keys):
        raise SettingsError(
            f"{name}, {' and '.join(_API_KEY_ENV_VARS)} must be keys, and none of them blank"
        )
    return [key.strip() for key in keys]


@dataclass(frozen=True, kw_only=True, repr=False)  # no repr, so that no log can show the keys
class ServerSettings:
    """The settings of the HTTP server. Each is a flag of `manyrail serve`."""

    host: str = setting("127.0.0.1", "The address to listen on; 0.0.0.0 for every one.")
    port: int = setting(8000, "0 takes any free port.", low=0, high=65535)
    uds: str | None = setting(None, "Listen on this Unix socket, and not on a host and port.")
    root_path: str = setting("", "The path under which a proxy serves the routes, such as /llm.")
    ssl_certfile: str | None = setting(None, "Serve HTTPS with this PEM certificate chain.")
    ssl_keyfile: str | None = setting(None, "Its private key, unless the same file holds that.")
    ssl_ca_certs: str | None = setting(None, "The authorities that sign clients' certificates.")
    ssl_cert_reqs: int = setting(
        0, "A client's certificate is ignored (0), optional (1) or required (2).", low=0, high=2
    )
    ssl_ciphers: str | None = setting(None, "An OpenSSL cipher list, for TLS 1.2.")
    served_model_name: tuple[str, ...] = setting((), "The model's names in the API.")
    lora_modules: tuple[LoRAModule, ...] = setting(
        (),
        "Adapters to serve, each as NAME=PATH.",
        read=lambda value, _: normalize_lora_modules(value),
    )
    allow_runtime_lora_updating: bool = setting(
        False, "Offer POST /v1/load_lora_adapter and /v1/unload_lora_adapter."
    )
    max_runtime_loras: int = setting(128, "Adapters that may be loaded over HTTP at once.", low=1)
    api_key: tuple[str, ...] = setting(
        (), "Require one of these keys; or set MANYRAIL_API_KEY.", read=_read_api_keys
    )
    share_prefix_cache_across_keys: bool = setting(
        False, "Let each API key find the prompts that the others have cached."
    )
    allowed_hosts: tuple[str, ...] = setting(
        (), "Names that the server answers to, beside localhost and addresses; * is a wildcard."
    )
    allowed_origins: tuple[str, ...] = setting(
        (), "Origins that browsers may call from (CORS).", read=read_json_list
    )
    allowed_methods: tuple[str, ...] = setting(
        ("GET", "POST", "DELETE"), "Their methods (CORS).", read=read_json_list
    )
    allowed_headers: tuple[str, ...] = setting(
        ("*",), "Their request headers (CORS).", read=read_json_list
    )
    allow_credentials: bool = setting(False, "Let them send cookies (CORS).")
    enable_reset_prefix_cache: bool = setting(False, "Offer POST /reset_prefix_cache.")
    enable_prompt_tokens_details: bool = setting(
        False, "No effect: cached tokens are always shown."
    )

    max_body_bytes: int | None = setting(
        None, "The largest request body; by default 8M, or 32M if the model takes images.", low=1
    )
    max_reply_logprobs: int = setting(4_000_000, "The most logprobs in one reply.", low=0)
    response_store_bytes: int = setting(
        256 << 20, "Memory for the responses that /v1/responses stores; 0 for none.", low=0
    )
    max_json_depth: int = setting(64, "The deepest nesting in a request.", low=2, high=512)
    max_queue_length: int = setting(4096, "Sequences that may wait for their turn.", low=0)
    max_num_queued_reqs: int | None = setting(
        None, "In place of that, a limit on the running and waiting sequences together.", low=1
    )
    client_timeout: float = setting(
        60.0, "Seconds that a client may go without sending or reading.", low=0.1, high=86400
    )
    sse_keep_alive_interval: float | None = setting(
        None,
        "Seconds of silence until a stream is sent a keep-alive; 0 for none. "
        "By default 15, but none for completions and chat completions.",
        low=0,
    )
    engine_timeout: float = setting(120.0, "Seconds without a step until /health fails.", low=1)
    shutdown_timeout: float = setting(60.0, "Seconds to drain for after SIGTERM.", low=0)

    metrics_prefix: str = setting("vllm:", "What the metrics' names begin with.")
    log_stats_interval: float = setting(10.0, "Seconds between load lines; 0 for none.", low=0)
    log_level: LogLevel | None = setting(
        None, "By default MANYRAIL_LOG_LEVEL, or info.", read=read_log_level
    )
    log_format: LogFormat | None = setting(None, "By default MANYRAIL_LOG_FORMAT, or text.")
    request_log: bool = setting(True, "Log each request's tokens and latencies, never its text.")
    access_log: bool = setting(False, "Also log each client's address and URL, even for probes.")
    otlp_traces_endpoint: str | None = setting(
        None, "Send a span for each request to this OpenTelemetry collector."
    )

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[\w.~/@:+=-]*", self.root_path, re.ASCII) or "//" in self.root_path:
            raise SettingsError(f"root_path must be a path such as /llm, not {self.root_path!r}")

    @property
    def path_prefix(self) -> str:
        """`root_path` with a slash before it and none after it, or empty."""
        return f"/{self.root_path.strip('/')}".rstrip("/")

    def model_names(self) -> list[str]:
        """Returns every valid value of a request's `model`, with the default first."""
        return [*self.served_model_name, *(module.name for module in self.lora_modules)]

    def body_limit(self, takes_images: bool) -> int:
        """Returns `max_body_bytes`, whose default has room for a large photo in base64."""
        return self.max_body_bytes or (32 << 20 if takes_images else 8 << 20)

    def capacity(self, max_num_seqs: int) -> int:
        """Returns the most sequences that the server holds at once, running or waiting."""
        return self.max_num_queued_reqs or max_num_seqs + self.max_queue_length


def read_settings(
    options: Mapping[str, Any], report: Report | None = None
) -> tuple[ServerSettings, EngineSettings]:
    """Reads options, ours or vLLM's, as server and engine settings, and validates both.

    The options override the YAML file that `config` names. See `read_options` for `report`.
    """
    return read_options(options, settings_of(ServerSettings, EngineSettings), _build, report)


def _build(values: dict[str, Any]) -> tuple[ServerSettings, EngineSettings]:
    server_values = {
        name: values.pop(name) for name in settings_of(ServerSettings) if name in values
    }
    from_environment = [os.environ[name] for name in _API_KEY_ENV_VARS if name in os.environ]
    if "api_key" in server_values or from_environment:
        keys = server_values.get("api_key", from_environment)
        server_values["api_key"] = _read_api_keys(keys, "api_key")
    server = from_values(ServerSettings, server_values)
    engine = EngineSettings.build(values)

    if not re.fullmatch(r"([a-zA-Z_:][a-zA-Z0-9_:]*)?", server.metrics_prefix):
        raise SettingsError(
            f"metrics_prefix {server.metrics_prefix!r} cannot begin a metric's name"
        )
    server = replace(
        server,
        served_model_name=server.served_model_name or (engine.model,),
        allowed_hosts=tuple(map(_check_allowed_host, server.allowed_hosts)),
    )
    check_lora_modules(server.lora_modules, server.served_model_name, engine.enable_lora)
    return server, engine


def host_name(authority: str) -> str | None:
    """Returns the lowercase host of `HOST[:PORT]`, or None if the text has another form."""
    try:
        parts = urlsplit(f"//{authority}")
    except ValueError:
        return None
    if parts.netloc != authority or "@" in authority or not parts.hostname:
        return None
    return parts.hostname.removesuffix(".")


def _check_allowed_host(value: str) -> str:
    name = host_name(value)
    if name is None or not re.fullmatch(r"[\w.*:-]+", name, re.ASCII):
        raise SettingsError(f"allowed_hosts takes names such as llm.example.com, not {value!r}")
    return name
