"""The engine's settings. Each is a keyword, a flag and a YAML key. Imports no torch."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from manyrail.config.options import read_options
from manyrail.config.parsing import from_values, secret_setting, setting, settings_of
from manyrail.config.readers import (
    read_class_name,
    read_dtype,
    read_json_object,
    read_max_model_len,
    read_model_impl,
    read_quantization,
    read_token,
)
from manyrail.config.speculative import SpeculativeConfig
from manyrail.sdk.errors import SettingsError

ContentFormat = Literal["auto", "string", "openai"]
ModelImpl = Literal["auto", "manyrail", "transformers"]
Runner = Literal["auto", "generate", "pooling"]

_HOST = re.compile(r"[\w.-]+|\[?[\da-fA-F]*(:[\da-fA-F.]*){2,}\]?")  # a name, IPv4 or IPv6


@dataclass(frozen=True)
class MediaCounts:
    """`limit_mm_per_prompt`. Only images are served."""

    image: int = setting(16, "Images.", low=0)


@dataclass(frozen=True)
class ReasoningConfig:
    """`reasoning_config`. A field that is empty means the model's own marker."""

    reasoning_start_str: str = setting("", "What begins reasoning.")
    reasoning_end_str: str = setting("", "Last words for the model, and then what ends reasoning.")


@dataclass(frozen=True, kw_only=True)
class EngineSettings:
    """The engine's settings as the user gave them, like vLLM's `EngineArgs`."""

    model: str
    tokenizer: str | None = setting(None, "A hub name or folder; by default the model's.")
    revision: str | None = setting(None, "The model's branch, tag or commit on the hub.")
    tokenizer_revision: str | None = setting(
        None, "The tokenizer's; by default `revision`, if the tokenizer is the model's."
    )
    download_dir: str | None = setting(None, "Where downloads go; by default the hub's cache.")
    hf_token: str | None = secret_setting(
        "The hub's token; by default HF_TOKEN, or the login's.", read=read_token
    )
    hf_overrides: dict[str, Any] | None = setting(
        None, "Values to change in config.json, as JSON.", read=read_json_object
    )
    trust_remote_code: bool = setting(False, "Run the code that comes with a model or tokenizer.")
    model_impl: ModelImpl = setting(
        "auto",
        "Whose model code runs; `auto` is ours if we have the family, else transformers'.",
        read=read_model_impl,
    )
    runner: Runner = setting(
        "auto", "Whether the model generates text or pools; `auto` goes by its files."
    )
    skip_tokenizer_init: bool = setting(False, "Load no tokenizer, and work in token ids.")
    chat_template: str | None = setting(None, "A Jinja template, or its file.")
    chat_template_content_format: ContentFormat = setting(
        "auto", "Whether the template gets a message's text whole, or (`openai`) as parts."
    )
    default_chat_template_kwargs: dict[str, Any] | None = setting(
        None,
        'Variables for the template, such as {"enable_thinking": false}; a request\'s win.',
        read=read_json_object,
    )
    enable_auto_tool_choice: bool = setting(
        False, "Fail at start-up if no tool parser is named or found."
    )
    tool_call_parser: str | None = setting(
        None, "vLLM's name for it, or a plugin's; by default found from the checkpoint."
    )
    reasoning_parser: str | None = setting(
        None, "vLLM's name for it, or `none`; by default found from the checkpoint."
    )
    reasoning_config: ReasoningConfig = setting(
        ReasoningConfig(),
        'What ends a spent thinking budget, as in {"reasoning_end_str": "Enough.</think>"}.',
    )
    generation_config: str = setting(
        "auto", "Sampling defaults: `auto` (the model's), `vllm` (none), or a folder."
    )
    override_generation_config: dict[str, Any] | None = setting(
        None,
        'Changes to those, such as {"temperature": 0.6}; max_new_tokens is a server\'s limit.',
        read=read_json_object,
    )
    load_format: Literal["auto", "safetensors", "pt", "gguf", "dummy"] = setting(
        "auto", "Which weight files to read; `dummy` makes up random weights."
    )
    dtype: Literal["auto", "float32", "float16", "bfloat16"] = setting(
        "auto", "The weights' type; `auto` keeps the checkpoint's.", read=read_dtype
    )
    quantization: str | None = setting(
        None,
        "`int8`, `int4` or `fp8` quantizes a model on load; by default the checkpoint's own.",
        read=read_quantization,
    )
    kv_cache_dtype: Literal["auto", "float32", "float16", "bfloat16", "fp8", "int8"] = setting(
        "auto",
        "The cache's type; `auto` is usually 16-bit, unless dtype is float32.",
        read=read_dtype,
    )
    seed: int | None = setting(None, "Makes requests without a seed repeatable, in order.")

    limit_mm_per_prompt: MediaCounts = setting(
        MediaCounts(), 'The most images in a request, as in {"image": 4}; 0 loads no vision tower.'
    )
    language_model_only: bool = setting(False, "Load no vision tower, and take no images.")
    mm_processor_kwargs: dict[str, Any] | None = setting(
        None,
        'Options of the image processor, such as {"max_pixels": 1048576}.',
        read=read_json_object,
    )
    max_image_bytes: int = setting(20 << 20, "The largest image file.", low=1)
    max_image_pixels: int = setting(  # Pillow opens nothing above the upper bound
        1 << 26, "The most pixels in an image, before resizing.", low=1, high=178_956_970
    )
    allowed_media_domains: tuple[str, ...] = setting(
        (), "Fetch images from these hosts alone, public or not; by default from any public one."
    )
    allowed_local_media_path: str | None = setting(
        None, "A folder whose images a request may name; by default no file is read."
    )
    media_fetch_timeout: float = setting(10.0, "Seconds to fetch an image in.", low=0.001)

    platform: str | None = setting(None, "By default the best usable; see `manyrail platforms`.")
    platform_options: dict[str, Any] = setting({}, "A plugin's option, such as cpu.threads=4.")
    attention_backend: str | None = setting(None, "Take attention from this supplier.")
    enforce_eager: bool = setting(False, "Never capture graphs.")
    warm_up: bool = setting(True, "On a GPU, compile and capture at start-up, not on first use.")

    max_model_len: int | None = setting(
        None,
        "The longest prompt plus output; by default fitted to the cache.",
        low=1,
        read=read_max_model_len,
    )
    max_num_seqs: int = setting(256, "Sequences that run at once.", low=1, high=65536)
    max_num_batched_tokens: int | None = setting(
        None, "Tokens in one step; by default the platform's choice.", low=1
    )
    scheduling_policy: str = setting("fcfs", "`fcfs`, `priority`, or a plugin's.")
    scheduler_cls: str | None = setting(
        None,
        "A plugin's scheduler, `module.Class` or `default`; by default the platform's choice.",
        read=read_class_name,
    )
    block_pool_cls: str | None = setting(
        None, "The same, for the block pool.", read=read_class_name
    )
    max_logprobs: int = setting(20, "The most top tokens that a request may ask for.", low=0)
    max_n: int = setting(1024, "The most samples that a request may ask for.", low=1)
    max_stop_strings: int = setting(
        256, "The most stop strings, or bad words, in a request.", low=0
    )
    max_stop_length: int = setting(1024, "The most characters in each of those.", low=1)
    max_token_rules: int = setting(4096, "The most logit_bias entries, or stop tokens.", low=0)
    max_grammar_length: int = setting(1 << 18, "The most characters in a schema or grammar.", low=1)
    grammar_timeout: float = setting(10.0, "Seconds that a grammar may take to compile.", low=0.001)
    grammar_mask_timeout: float = setting(
        10.0, "Seconds that a request's slow masks may take, over all its sequences.", low=0.001
    )
    grammar_memory_bytes: int = setting(
        1 << 30, "The memory for compiled grammars in the engine, such as 2G.", low=1
    )

    enable_prefix_caching: bool = setting(True, "Reuse the cache between requests.")
    block_size: int | None = setting(None, "Tokens in a cache block.", low=1)
    gpu_memory_utilization: float | None = setting(
        None, "The share of the device's memory for model and cache.", low=0.01, high=1
    )
    kv_cache_memory_bytes: int | None = setting(None, "The cache's size, such as 4G.", low=1)
    num_kv_blocks: int | None = setting(None, "The cache's size in blocks.", low=1)
    num_state_blocks: int | None = setting(
        None, "Recurrent states to keep; by default half of the cache's memory.", low=3
    )
    host_cache_bytes: int | None = setting(
        None,
        "Each rank's host memory for evicted blocks; by default the platform's choice.",
        low=0,
    )

    speculative_config: SpeculativeConfig | None = setting(
        None, 'Speculative decoding, as in {"method": "ngram", "num_speculative_tokens": 8}.'
    )
    enable_lora: bool = setting(False, "Let requests choose a LoRA adapter.")
    max_loras: int = setting(4, "Adapters that run at once.", low=1, high=1024)
    max_lora_rank: int = setting(16, "The highest rank of an adapter.", low=1, high=1024)

    tensor_parallel_size: int = setting(1, "Devices that share each layer.", low=1, high=1024)
    pipeline_parallel_size: int = setting(1, "Stages to split the layers into.", low=1, high=1024)
    data_parallel_size: int = setting(1, "Replicas of the whole engine.", low=1, high=1024)
    data_parallel_routing: Literal["prefix", "round_robin"] = setting(
        "prefix", "How requests are spread over replicas."
    )
    distributed_executor_backend: Literal["uni", "mp", "ray"] | None = setting(
        None, "Where ranks run; by default in this process if there is one, else `mp`."
    )
    ray_address: str | None = setting(
        None, "The Ray cluster to join, as HOST:PORT; by default RAY_ADDRESS, or this machine's."
    )
    rank_timeout: float = setting(
        10.0, "Seconds until a silent or hung rank counts as lost.", low=0.5
    )
    step_timeout: float = setting(
        300.0, "Seconds until ranks that answer but make no progress count as stuck.", low=0.5
    )

    def __post_init__(self) -> None:
        if self.kv_cache_memory_bytes and self.num_kv_blocks:
            raise SettingsError("give kv_cache_memory_bytes or num_kv_blocks, not both")
        backend = self.distributed_executor_backend
        if backend == "uni" and self.num_ranks > 1:
            raise SettingsError(f"the uni executor has one rank, but {self.num_ranks} are needed")
        if self.ray_address is not None and backend in ("uni", "mp"):
            raise SettingsError(f"ray_address is for the ray executor, not for {backend}")
        for host in self.allowed_media_domains:
            if not _HOST.fullmatch(host):
                raise SettingsError(
                    f"allowed_media_domains takes hosts such as images.example.com, not {host!r}"
                )

    @property
    def max_images(self) -> int:
        """The most images in a request. With 0, no vision tower is loaded."""
        return 0 if self.language_model_only else self.limit_mm_per_prompt.image

    @property
    def num_mtp_drafts(self) -> int:
        """The most drafts in a row from the model's MTP head; 0 if that is not loaded."""
        config = self.speculative_config
        return config.num_speculative_tokens if config and config.is_mtp else 0

    @property
    def num_ranks(self) -> int:
        """The workers in one replica: its world size."""
        return self.tensor_parallel_size * self.pipeline_parallel_size

    @staticmethod
    def from_values(given: Mapping[str, Any]) -> "EngineSettings":
        """Reads keywords, ours or vLLM's, over the YAML file that `config` may name."""
        return read_options(given, settings_of(EngineSettings), EngineSettings.build)

    @staticmethod
    def build(values: Mapping[str, Any]) -> "EngineSettings":
        """Builds the settings from their own values alone, with no file and no variable."""
        if not values.get("model"):
            raise SettingsError("a model is needed: a name on the Hugging Face hub, or a folder")
        return from_values(EngineSettings, values)
