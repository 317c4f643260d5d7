"""Reads float8_e4m3fn on any device, since few of them know the type."""

import torch
from torch import Tensor


class Fp8Decoder:
    def __init__(self, device: torch.device) -> None:
        every_byte = torch.arange(-128, 128, dtype=torch.int8)
        self._values = every_byte.view(torch.float8_e4m3fn).float().to(device)

    def __call__(self, codes: Tensor) -> Tensor:
        """From the codes' bytes, as int8, to float32."""
        return self._values.index_select(0, codes.flatten().int() + 128).view(codes.shape)
