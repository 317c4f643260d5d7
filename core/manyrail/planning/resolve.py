"""Fits the user's settings to the model and to what the platform can do."""

from dataclasses import dataclass

from manyrail.checkpoints.model_config import ModelConfig
from manyrail.config.engine import EngineSettings
from manyrail.models.transformers.model import BACKEND_NAME, BackendModelConfig
from manyrail.sdk import Capabilities, Model, Unsupported
from manyrail.sdk.errors import SettingsError
from manyrail.sdk.model import EngineFeature

EIGHT_BIT_CACHES = ("float8_e4m3fn", "int8")


@dataclass(frozen=True)
class ResolvedConfig:
    """The settings that depend on the platform, with each `auto` and None filled in."""

    weight_dtype: str
    dtype: str
    cache_dtype: str
    block_size: int
    max_num_batched_tokens: int
    max_num_seqs: int


def check_max_model_len(settings: EngineSettings, model: ModelConfig) -> None:
    if (settings.max_model_len or 0) > model.max_position_embeddings:
        limit = f"the model has only {model.max_position_embeddings} positions"
        if isinstance(model, BackendModelConfig) and model.description.context.reason:
            limit += f" in {BACKEND_NAME}, as {model.description.context.reason}"
        raise SettingsError(f"max_model_len is {settings.max_model_len}, but {limit}")


def check_features(settings: EngineSettings, model: ModelConfig) -> None:
    """Refuses the settings that turn on what the model says that it does not support."""
    requested: dict[EngineFeature, tuple[str, bool]] = {
        "lora": ("enable_lora", settings.enable_lora),
        "tensor_parallel": ("tensor_parallel_size", settings.tensor_parallel_size > 1),
        "pipeline_parallel": ("pipeline_parallel_size", settings.pipeline_parallel_size > 1),
    }
    if model.pooling and settings.speculative_config:
        raise SettingsError(
            "speculative_config is not supported for a model that does not generate"
        )
    unsupported = dict(model.unsupported)
    if model.pooling:
        unsupported["lora"] = "it is a pooling model"
    if model.is_encoder:
        unsupported["pipeline_parallel"] = "it is an encoder"
    for feature, reason in unsupported.items():
        setting, is_on = requested[feature]
        if is_on:
            raise SettingsError(f"{setting} is not supported for this model: {reason}")
    if settings.num_mtp_drafts:
        _check_mtp(settings, model)


def _check_mtp(settings: EngineSettings, model: ModelConfig) -> None:
    method = 'speculative_config\'s method "mtp"'
    try:
        network = model.new_model()
        assert isinstance(network, Model)
        network.new_mtp_head()
    except Unsupported as reason:
        raise SettingsError(f"{method} is not supported for this model: {reason}") from None
    if settings.pipeline_parallel_size > 1:
        raise SettingsError(
            f"{method} does not work with pipeline_parallel_size above 1, "
            "as the head needs both the first stage's embedding and the last one's output"
        )


def check_parallel_sizes(settings: EngineSettings, model: ModelConfig) -> None:
    sizes = model.tensor_parallel_sizes
    if settings.tensor_parallel_size not in sizes:
        raise SettingsError(
            f"tensor_parallel_size is {settings.tensor_parallel_size}, which does not divide the "
            f"model's heads and KV heads; these do: {', '.join(map(str, sizes))}"
        )
    num_layers = model.num_layers
    if settings.pipeline_parallel_size > num_layers:
        raise SettingsError(
            f"pipeline_parallel_size is {settings.pipeline_parallel_size}, "
            f"but the model has only {num_layers} layers; give 1 to {num_layers}"
        )


def resolve_config(
    settings: EngineSettings, model: ModelConfig, weight_dtype: str, capabilities: Capabilities
) -> ResolvedConfig:
    dtype = _activation_dtype(settings, model, weight_dtype, capabilities)
    if settings.dtype == "float32":
        _require("dtype", "float32", capabilities.dtypes)
    if capabilities.head_sizes is not None:
        for head_size in sorted(model.head_sizes):
            _require("the model's head size", head_size, capabilities.head_sizes)
    block_size = settings.block_size or capabilities.block_sizes[0]
    _require("block_size", block_size, capabilities.block_sizes)
    cache_dtype = _cache_dtype(settings, model, weight_dtype, dtype, capabilities)
    # The reference's attention stands in for an 8-bit cache that the platform lacks.
    if cache_dtype not in EIGHT_BIT_CACHES or settings.attention_backend not in (None, "reference"):
        _require("kv_cache_dtype", cache_dtype, capabilities.cache_dtypes)

    budget = settings.max_num_batched_tokens or capabilities.max_num_batched_tokens
    if capabilities.static_shapes and budget > capabilities.token_buckets[-1]:
        if settings.max_num_batched_tokens:
            raise SettingsError(
                f"max_num_batched_tokens is {budget}, "
                f"but this platform's largest step is {capabilities.token_buckets[-1]} tokens"
            )
        budget = capabilities.token_buckets[-1]
    # Each running sequence needs a token of every step.
    max_num_seqs = min(settings.max_num_seqs, budget)
    return ResolvedConfig(weight_dtype, dtype, cache_dtype, block_size, budget, max_num_seqs)


def _activation_dtype(
    settings: EngineSettings, model: ModelConfig, weight_dtype: str, capabilities: Capabilities
) -> str:
    dtype = weight_dtype if weight_dtype in capabilities.dtypes else capabilities.dtypes[0]
    if dtype != "float16" or not model.overflows_float16:
        return dtype
    problem = f"the activations of a {model.family} model overflow float16"
    wider = [choice for choice in capabilities.dtypes if choice != "float16"]
    if not wider:
        raise SettingsError(f"{problem}, and this platform has no other type")
    if settings.dtype == "float16":
        raise SettingsError(f"dtype is float16, but {problem}; give auto or {' or '.join(wider)}")
    return wider[0]


def _cache_dtype(
    settings: EngineSettings,
    model: ModelConfig,
    weight_dtype: str,
    dtype: str,
    capabilities: Capabilities,
) -> str:
    if model.is_encoder:  # which has no cache
        return capabilities.cache_dtypes[0]
    if settings.kv_cache_dtype == "fp8":
        return "float8_e4m3fn"
    if settings.kv_cache_dtype != "auto":
        return settings.kv_cache_dtype
    if settings.dtype == "float32":
        return "float32"
    # Only a model that is stored in bfloat16 is known to bear it: it ruins Pythia's answers.
    # A pooling model's numbers are its answer, so they would show it too.
    is_sensitive = isinstance(model, BackendModelConfig) or model.pooling is not None
    if is_sensitive and weight_dtype != "bfloat16" and dtype in capabilities.cache_dtypes:
        return dtype
    cache_dtype = default_cache_dtype(dtype, capabilities)
    if cache_dtype == "float16" and "float16" not in (weight_dtype, dtype):
        raise SettingsError(
            f"this platform's cache is float16, which would clip a {weight_dtype} model's keys and "
            "values at 65,504; give kv_cache_dtype=float16 if they stay below that"
        )
    return cache_dtype


def default_cache_dtype(dtype: str, capabilities: Capabilities) -> str:
    """The narrowest cache that has the range of the activations, if the platform has one."""
    if capabilities.cache_follows_dtype:
        return dtype
    preferred = ["bfloat16", "float32", "float16"]
    if dtype == "float16":
        preferred.insert(0, "float16")
    return next((choice for choice in preferred if choice in capabilities.cache_dtypes), "float32")


def allows_bfloat16(
    dtype_setting: str, weight_dtype: str, quantization: str | None, capabilities: Capabilities
) -> bool:
    """`OpContext.allow_bfloat16`, for models whose weights are no more precise than that."""
    is_coarse = weight_dtype == "bfloat16" or quantization is not None
    return is_coarse and dtype_setting != "float32" and widens_bfloat16(capabilities)


def allows_int16(dtype_setting: str, model: ModelConfig, config: ResolvedConfig) -> bool:
    """`OpContext.allow_int16`, for encoders whose vectors are used only for their direction."""
    is_normalized = model.is_encoder and model.pooling is not None and model.pooling.normalize
    is_precise = config.dtype == "float32" and config.weight_dtype in ("float32", "float16")
    return is_normalized and is_precise and dtype_setting != "float32"


def widens_bfloat16(capabilities: Capabilities) -> bool:
    """Whether the platform computes a bfloat16 model in float32."""
    return "bfloat16" not in capabilities.dtypes and capabilities.dtypes[0] == "float32"


def _require(name: str, value: object, supported: tuple[object, ...]) -> None:
    if value not in supported:
        choices = ", ".join(map(str, supported))
        raise SettingsError(f"{name} is {value}, but this platform supports {choices}")
