"""What scripts import from `vllm.pooling_params`."""

from manyrail.frontend.pooling.params import PoolingParams

__all__ = ["PoolingParams"]
