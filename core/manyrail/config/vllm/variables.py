"""vLLM's environment variables.

A variable outlives the command that it was set for, so only one that would change the model or
its prompt is refused. After a change, run `make docs`.
"""

import os
import re
from typing import Any

from manyrail.config.vllm.flags import OWN_KERNELS
from manyrail.config.vllm.rules import AS_ASKED, Becomes, ByValue, Ignored, Refused, Row, Table

OTHER_VARIABLES = Ignored("Manyrail does not read it")

# What Kubernetes defines for a Service whose name begins with `vllm`.
_SERVICE_LINK = re.compile(r".*_(SERVICE_(HOST|PORT(_\w+)?)|PORT_\d+_(TCP|UDP|SCTP)(_\w+)?)")
_READ_BY_THE_SERVER = ("VLLM_API_KEY",)
_WHERE_NAMES_LEAD = "VLLM_USE_MODELSCOPE"

VARIABLES = Table(
    Row(
        "VLLM_CPU_OMP_THREADS_BIND",
        ByValue(
            {"all": Becomes("platform_options.cpu.bind", "nobind")},
            Becomes("platform_options.cpu.bind"),
        ),
    ),
    Row(
        "VLLM_ALLOW_RUNTIME_LORA_UPDATING",
        ByValue({"1 true": Becomes("allow_runtime_lora_updating", True)}, AS_ASKED),
    ),
    Row(
        "VLLM_ENABLE_RESPONSES_API_STORE",
        ByValue({"0": Becomes("response_store_bytes", 0)}, AS_ASKED),
    ),
    Row("VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS", Becomes("step_timeout")),
    Row("VLLM_HTTP_MAX_REQUEST_BODY_SIZE", Becomes("max_body_bytes")),
    Row("VLLM_IMAGE_FETCH_TIMEOUT", Becomes("media_fetch_timeout")),
    Row("VLLM_LOG_STATS_INTERVAL", Becomes("log_stats_interval")),
    Row("VLLM_LOGGING_LEVEL", Becomes("log_level")),
    Row("VLLM_MAX_IMAGE_PIXELS", Becomes("max_image_pixels")),
    Row("VLLM_MAX_MEDIA_DOWNLOAD_SIZE_MB", Becomes("max_image_bytes", convert="{}M".format)),
    Row("VLLM_MAX_N_SEQUENCES", Becomes("max_n")),
    Row("VLLM_MAX_STOP_STRINGS", Becomes("max_stop_strings")),
    Row("VLLM_MAX_STOP_TOKEN_IDS", Becomes("max_token_rules")),
    Row("VLLM_ATTENTION_BACKEND", OWN_KERNELS),
    Row("VLLM_BATCH_INVARIANT", Ignored("kernels are batch-invariant by default")),
    Row("VLLM_ENFORCE_STRICT_TOOL_CALLING", Ignored("a `strict` tool's schema is always enforced")),
    Row("VLLM_REGEX_COMPILATION_TIMEOUT_S", Ignored("`--grammar-timeout` bounds every grammar")),
    Row("VLLM_CACHE_ROOT", Ignored("compiled kernels are kept in `TRITON_CACHE_DIR`")),
    Row("VLLM_CPU_KVCACHE_SPACE", Ignored("`--kv-cache-memory-bytes` sizes the cache")),
    Row(
        "VLLM_ALLOW_LONG_MAX_MODEL_LEN",
        Ignored("to pass the model's context, scale its RoPE with `--hf-overrides`"),
    ),
    Row(
        "VLLM_MEDIA_URL_ALLOW_REDIRECTS",
        Ignored("a redirect is followed only to a host that the request could have named"),
    ),
    Row(
        "VLLM_MAX_COMPLETION_PROMPTS VLLM_MAX_TOKENIZE_TOKENS",
        Ignored("`--max-queue-length` and `--max-body-bytes` bound a request"),
    ),
    Row(
        "VLLM_MAX_NUM_BAD_WORDS VLLM_MAX_BAD_WORDS_TOTAL_TOKENS",
        Ignored("`--max-stop-strings` and `--max-stop-length` bound the bad words"),
    ),
    Row(
        "VLLM_CONFIGURE_LOGGING VLLM_LOGGING_CONFIG_PATH VLLM_LOGGING_STREAM",
        Ignored("logs go to standard error, as `--log-level` and `--log-format` say"),
    ),
    Row("VLLM_SERVER_DEV_MODE", Ignored("`--enable-reset-prefix-cache` adds the one such route")),
    Row("VLLM_SKIP_MODEL_NAME_VALIDATION", Ignored("list each name in `--served-model-name`")),
    Row(
        "VLLM_PLUGINS VLLM_LORA_RESOLVER_CACHE_DIR VLLM_LORA_RESOLVER_HF_REPO_LIST",
        Ignored("vLLM's plugins are not loaded"),
    ),
    Row(
        _WHERE_NAMES_LEAD,
        Refused("a name would be looked up on Hugging Face: name a folder instead", unless="0"),
    ),
    Row("VLLM_MODEL_REDIRECT_PATH", Refused("name the folder itself, and unset this")),
    Row(
        "VLLM_SYSTEM_START_DATE VLLM_GPT_OSS_HARMONY_SYSTEM_INSTRUCTIONS",
        Refused("the template writes the system message: give `--chat-template`", unless="0"),
    ),
)


def read_variables(model: Any) -> dict[str, str]:
    """The `VLLM_*` variables that are meant for an engine that serves `model`."""
    variables = {
        name: value
        for name, value in sorted(os.environ.items())
        if name.startswith("VLLM_") and name not in _READ_BY_THE_SERVER
        if value and not value.startswith("tcp://") and not _SERVICE_LINK.fullmatch(name)
    }
    if not model or os.path.exists(os.path.expanduser(str(model))):  # noqa: PTH110, PTH111
        variables.pop(_WHERE_NAMES_LEAD, None)
    if os.environ.get("MANYRAIL_LOG_LEVEL"):
        variables.pop("VLLM_LOGGING_LEVEL", None)
    return variables
