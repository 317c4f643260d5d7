"""What scripts import from `vllm.v1.engine.async_llm`."""

from manyrail.frontend.async_llm import AsyncLLM

__all__ = ["AsyncLLM"]
