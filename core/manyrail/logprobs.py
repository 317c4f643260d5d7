"""What scripts import from `vllm.logprobs`."""

from manyrail.frontend.outputs import Logprob

__all__ = ["Logprob"]
