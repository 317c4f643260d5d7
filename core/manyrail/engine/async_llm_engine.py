"""What scripts import from `vllm.engine.async_llm_engine`."""

from manyrail.frontend.async_llm import AsyncLLM as AsyncLLMEngine

__all__ = ["AsyncLLMEngine"]
