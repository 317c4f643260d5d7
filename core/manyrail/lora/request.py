"""What scripts import from `vllm.lora.request`."""

from manyrail.frontend.params import LoRARequest

__all__ = ["LoRARequest"]
