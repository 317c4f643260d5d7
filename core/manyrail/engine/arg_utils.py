"""What scripts import from `vllm.engine.arg_utils`."""

from manyrail.config.engine_args import AsyncEngineArgs, EngineArgs

__all__ = ["AsyncEngineArgs", "EngineArgs"]
