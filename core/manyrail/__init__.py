"""LLM inference on any hardware.

Each public name is imported on first use, so `import manyrail` does not load torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from manyrail.frontend.async_llm import AsyncLLM
    from manyrail.frontend.llm import LLM
    from manyrail.frontend.outputs import CompletionOutput, Logprob, RequestOutput
    from manyrail.frontend.params import LoRARequest, SamplingParams, StructuredOutputsParams
    from manyrail.frontend.pooling.outputs import (
        ClassificationOutput,
        ClassificationRequestOutput,
        EmbeddingOutput,
        EmbeddingRequestOutput,
        ScoringOutput,
        ScoringRequestOutput,
    )
    from manyrail.frontend.pooling.params import PoolingParams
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
    "AsyncLLM",
    "CheckpointError",
    "ClassificationOutput",
    "ClassificationRequestOutput",
    "CompletionOutput",
    "EmbeddingOutput",
    "EmbeddingRequestOutput",
    "EngineError",
    "LoRARequest",
    "Logprob",
    "ManyrailError",
    "PlatformError",
    "PoolingParams",
    "RequestError",
    "RequestOutput",
    "SamplingParams",
    "ScoringOutput",
    "ScoringRequestOutput",
    "SettingsError",
    "StructuredOutputsParams",
]

_MODULE_BY_NAME = {
    "LLM": "manyrail.frontend.llm",
    "AsyncLLM": "manyrail.frontend.async_llm",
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
