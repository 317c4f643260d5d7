"""LLM inference on any hardware.

Each public name is imported on first use, so `import manyrail` does not load torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from manyrail.config.engine_args import AsyncEngineArgs, EngineArgs
    from manyrail.engine.async_llm_engine import AsyncLLMEngine
    from manyrail.frontend.async_llm import AsyncLLM
    from manyrail.frontend.llm import LLM
    from manyrail.frontend.outputs import CompletionOutput, Logprob, RequestOutput
    from manyrail.frontend.params import LoRARequest, SamplingParams, StructuredOutputsParams
    from manyrail.frontend.pooling.outputs import (
        ClassificationOutput,
        ClassificationRequestOutput,
        EmbeddingOutput,
        EmbeddingRequestOutput,
        PoolingRequestOutput,
        ScoringOutput,
        ScoringRequestOutput,
    )
    from manyrail.frontend.pooling.params import PoolingParams
    from manyrail.inputs import PromptType, TextPrompt, TokensPrompt
    from manyrail.sdk.errors import (
        CheckpointError,
        EngineError,
        ManyrailError,
        PlatformError,
        RequestError,
        SettingsError,
    )

__version__ = "0.1.0"
__all__ = [
    "LLM",
    "AsyncEngineArgs",
    "AsyncLLM",
    "AsyncLLMEngine",
    "CheckpointError",
    "ClassificationOutput",
    "ClassificationRequestOutput",
    "CompletionOutput",
    "EmbeddingOutput",
    "EmbeddingRequestOutput",
    "EngineArgs",
    "EngineError",
    "LoRARequest",
    "Logprob",
    "ManyrailError",
    "PlatformError",
    "PoolingParams",
    "PoolingRequestOutput",
    "PromptType",
    "RequestError",
    "RequestOutput",
    "SamplingParams",
    "ScoringOutput",
    "ScoringRequestOutput",
    "SettingsError",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
]

_MODULE_BY_NAME = {
    "LLM": "manyrail.frontend.llm",
    "AsyncLLM": "manyrail.frontend.async_llm",
    "AsyncLLMEngine": "manyrail.engine.async_llm_engine",
    "EngineArgs": "manyrail.config.engine_args",
    "AsyncEngineArgs": "manyrail.config.engine_args",
    "PromptType": "manyrail.inputs",
    "TextPrompt": "manyrail.inputs",
    "TokensPrompt": "manyrail.inputs",
    "CompletionOutput": "manyrail.frontend.outputs",
    "Logprob": "manyrail.frontend.outputs",
    "RequestOutput": "manyrail.frontend.outputs",
    "LoRARequest": "manyrail.frontend.params",
    "SamplingParams": "manyrail.frontend.params",
    "StructuredOutputsParams": "manyrail.frontend.params",
    "PoolingParams": "manyrail.frontend.pooling.params",
    "ClassificationOutput": "manyrail.frontend.pooling.outputs",
    "ClassificationRequestOutput": "manyrail.frontend.pooling.outputs",
    "EmbeddingOutput": "manyrail.frontend.pooling.outputs",
    "EmbeddingRequestOutput": "manyrail.frontend.pooling.outputs",
    "PoolingRequestOutput": "manyrail.frontend.pooling.outputs",
    "ScoringOutput": "manyrail.frontend.pooling.outputs",
    "ScoringRequestOutput": "manyrail.frontend.pooling.outputs",
    "CheckpointError": "manyrail.sdk.errors",
    "EngineError": "manyrail.sdk.errors",
    "ManyrailError": "manyrail.sdk.errors",
    "PlatformError": "manyrail.sdk.errors",
    "RequestError": "manyrail.sdk.errors",
    "SettingsError": "manyrail.sdk.errors",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'manyrail' has no attribute {name!r}")
    return getattr(import_module(_MODULE_BY_NAME[name]), name)


def __dir__() -> list[str]:
    return __all__
