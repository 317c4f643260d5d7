"""Fingerprints of batch responses: digests of the request, the model and the settings.

A rerun keeps a stored response only if its fingerprint still matches.
"""

import dataclasses
import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from manyrail.checkpoints.gguf.locating import split_file_names
from manyrail.checkpoints.sentence_modules import sentence_file_names
from manyrail.checkpoints.source import ModelSource
from manyrail.checkpoints.weight_files import weight_file_names
from manyrail.frontend.engine_client import EngineClient
from manyrail.frontend.output_processor import RequestState
from manyrail.frontend.outputs import RequestOutput
from manyrail.frontend.params import LoRARequest
from manyrail.models.transformers.model import BackendModelConfig
from manyrail.sdk.errors import CheckpointError, RequestError
from manyrail.server.settings import ServerSettings
from manyrail.text.chat.image_parts import names_images
from manyrail.text.chat.template import read_user_template
from manyrail.text.model_metadata import open_tokenizer

# Settings that cannot change a response. Any other one is hashed, so a new one is safe by default.
_IGNORED_SETTINGS = {
    "max_num_seqs",
    "max_num_batched_tokens",
    "scheduling_policy",
    "scheduler_cls",
    "block_pool_cls",
    "enforce_eager",
    "warm_up",
    "enable_prefix_caching",
    "block_size",
    "gpu_memory_utilization",
    "kv_cache_memory_bytes",
    "num_kv_blocks",
    "num_state_blocks",
    "host_cache_bytes",
    "speculative_config",
    "enable_lora",
    "max_loras",
    "max_lora_rank",
    "max_logprobs",
    "max_n",
    "max_stop_strings",
    "max_stop_length",
    "max_token_rules",
    "max_grammar_length",
    "grammar_timeout",
    "grammar_mask_timeout",
    "grammar_memory_bytes",
    "pipeline_parallel_size",
    "data_parallel_size",
    "data_parallel_routing",
    "distributed_executor_backend",
    "ray_address",
    "rank_timeout",
    "step_timeout",
    "download_dir",
    "hf_token",
    "limit_mm_per_prompt",
    "language_model_only",
    "max_image_bytes",
    "max_image_pixels",
    "allowed_media_domains",
    "allowed_local_media_path",
    "media_fetch_timeout",
}
# Settings that are hashed by what they lead to, such as a file's content, and not by their value.
_INDIRECT_SETTINGS = {
    "model",
    "revision",
    "tokenizer",
    "tokenizer_revision",
    "chat_template",
    "generation_config",
    "seed",
    "platform",
    "platform_options",
}
# Files are chosen by name, since a model's folder may also hold logs, or these very results.
_CONFIG_FILES = ("config.json", "generation_config.json", "*quant*_config.json")
_IMAGE_PROCESSOR_FILES = ["preprocessor_config.json", "processor_config.json"]
_TOKENIZER_FILES = (
    "config.json",
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.*",
    "merges.txt",
    "tekken.json",
    "*.model",
    "*.tiktoken",
    "chat_template.*",
    "additional_chat_templates/*",
)


@dataclasses.dataclass(frozen=True)
class Fingerprint:
    """Digests of everything that a response depends on."""

    request: str
    model: str
    adapter: str | None
    settings: str
    max_model_len: int | None = None
    """Set only if it cut the prompt or output short, since it can vary with free memory."""


class Fingerprinter:
    """Fingerprints the responses of a loaded engine, and checks those of an earlier run."""

    def __init__(self, client: EngineClient, settings: ServerSettings) -> None:
        self._client = client
        self._model_names = settings.model_names()
        self._adapters = {
            module.name: LoRARequest(module.name, lora_id, module.path)
            for lora_id, module in enumerate(settings.lora_modules, 1)
        }
        self._model_digest = _digest(_describe_model(client))
        takes_images = client.input_processor.multimodal.takes_images
        # Apart, so that text keeps the responses that were stored before these files were read.
        image_files = [
            client.source.read_json(name) for name in _IMAGE_PROCESSOR_FILES if takes_images
        ]
        self._image_model_digest = _digest([self._model_digest, image_files])
        self._settings_digest = _digest(_describe_settings(client))

    def fingerprint(
        self, url: str, body: Mapping[str, Any], request_states: Sequence[RequestState]
    ) -> Fingerprint:
        """The fingerprint of the response to a request that has just finished."""
        max_model_len = self._client.info.max_model_len
        longest = max(_longest_sequence_len(state.output) for state in request_states)
        hit_max_model_len = longest >= max_model_len or body.get("truncate_prompt_tokens") == -1
        adapter = request_states[0].requests[0].adapter  # its files may change in mid-run
        return Fingerprint(
            request=_digest_request(url, body),
            model=self._model_digest_for(body),
            adapter=adapter.digest if adapter else None,
            settings=self._settings_digest,
            max_model_len=max_model_len if hit_max_model_len else None,
        )

    def find_mismatch(self, stored: Fingerprint, url: str, body: object) -> str | None:
        """What has changed since the stored response was made; None if nothing has."""
        if not isinstance(body, dict) or stored.request != _digest_request(url, body):
            return "another request"
        name = body.get("model") or self._model_names[0]
        if stored.model != self._model_digest_for(body) or name not in self._model_names:
            return "another model"
        try:
            adapter = self._client.input_processor.validate_lora_request(self._adapters.get(name))
        except RequestError:
            return "another adapter"
        if stored.adapter != (adapter.digest if adapter else None):
            return "another adapter"
        if stored.settings != self._settings_digest:
            return "other settings"
        if stored.max_model_len not in (None, self._client.info.max_model_len):
            return "another context length"
        return None

    def _model_digest_for(self, body: Mapping[str, Any]) -> str:
        return (
            self._image_model_digest if names_images(body.get("messages")) else self._model_digest
        )


def _longest_sequence_len(output: RequestOutput) -> int:
    num_output_tokens = max(len(completion.token_ids) for completion in output.outputs)
    return len(output.prompt_token_ids) + num_output_tokens


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, default=repr).encode()).hexdigest()[:32]


def _digest_request(url: str, body: Mapping[str, Any]) -> str:
    # Only the outer keys are sorted: the order within a schema or a tool changes the output.
    return _digest([url, sorted(body.items())])


def _describe_settings(client: EngineClient) -> object:
    """The settings that can change a response, in a form to hash."""
    settings = client.settings
    info = client.info
    model_metadata = client.model_metadata
    values: dict[str, Any] = {}
    for field in dataclasses.fields(settings):
        if field.name in _IGNORED_SETTINGS or field.name in _INDIRECT_SETTINGS:
            continue
        value = getattr(settings, field.name)
        if value != field.default:  # so that a release that adds a setting keeps old responses
            values[field.name] = value
    values["platform"] = info.platform
    platform_options = _normalize_platform_options(settings.platform_options)
    values["platform_options"] = sorted(platform_options.items())
    values["dtypes"] = [info.weight_dtype, info.dtype, info.cache_dtype]
    if model_metadata.model_config.is_encoder:  # whose products float32 keeps from being rounded
        values["is_float32"] = settings.dtype == "float32"
    values["sampling_defaults"] = sorted(model_metadata.sampling_defaults.items())
    values["eos_token_ids"] = sorted(model_metadata.eos_token_ids)
    if settings.chat_template is not None and model_metadata.tokenizer is not None:
        values["chat_template"] = read_user_template(settings.chat_template)
    return sorted(values.items())


def _normalize_platform_options(given: Mapping[str, Any]) -> dict[str, str]:
    """Flattens the options to `plugin.option`, and drops thread counts, which change no result."""
    options: dict[str, Any] = {}
    for key, value in given.items():
        if isinstance(value, Mapping) and "." not in key:
            options |= {f"{key}.{name}": option for name, option in value.items()}
        else:
            options[key] = value
    changes_no_answer = (".threads", ".memory_share", "cpu.bind")
    return {
        key: str(value) for key, value in options.items() if not key.endswith(changes_no_answer)
    }


def _describe_model(client: EngineClient) -> object:
    """The contents of the model's and the tokenizer's files, in a form to hash."""
    source = client.source
    settings = client.settings
    tokenizer_source = source if settings.skip_tokenizer_init else open_tokenizer(settings, source)
    tokenizer_patterns = list(_TOKENIZER_FILES)
    if settings.trust_remote_code:
        tokenizer_patterns.append("*.py")
    model_files = [*_glob(source, _CONFIG_FILES), *weight_file_names(source, settings.load_format)]
    if client.model_metadata.model_config.pooling:
        model_files += sentence_file_names(source)
    is_backend = isinstance(client.model_metadata.model_config, BackendModelConfig)
    if is_backend and settings.trust_remote_code:
        model_files += _glob(source, ["*.py"])
    tokenizer = _describe_files(tokenizer_source, [*_glob(tokenizer_source, tokenizer_patterns)])
    if tokenizer_source is source and source.gguf is not None:
        return tokenizer  # the GGUF file holds the weights too, so it is hashed only once
    return [_describe_files(source, model_files), tokenizer]


def _describe_files(source: ModelSource, names: list[str]) -> object:
    """Digests of local files; for a model on the hub, its commit."""
    if source.repo_id is not None:  # the files may be on the workers' machines alone
        commit = source.folder.name
        gguf_name = str(source.gguf.relative_to(source.folder)) if source.gguf else None
        return [commit, gguf_name]
    if source.gguf is not None:
        return _digest_files([source.folder / name for name in split_file_names(source.gguf.name)])
    names = sorted(name for name in set(names) if (source.folder / name).is_file())
    return [names, _digest_files([source.folder / name for name in names])]


def _glob(source: ModelSource, patterns: Sequence[str]) -> Iterator[str]:
    for pattern in patterns:
        yield from (str(path.relative_to(source.folder)) for path in source.folder.glob(pattern))


def _digest_files(paths: list[Path]) -> list[str]:
    with ThreadPoolExecutor() as pool:
        return list(pool.map(_digest_file, paths))


def _digest_file(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}") from None
