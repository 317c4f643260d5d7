"""The product under the reference's linear layers."""

from torch import Tensor
from torch.nn import functional

_TILE_DEPTH = 64  # a multiple of every matrix unit's


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`functional.linear`, in which no row of `x` can reach another row's result.

    A 16-bit matmul may fill a row's last tile from the next row, and count on zero weights to
    cancel that: oneDNN does on AMX. Zero times NaN is NaN, so such depths run in float32.
    """
    if x.shape[-1] % _TILE_DEPTH == 0:
        return functional.linear(x, weight, bias)
    wide_bias = None if bias is None else bias.float()
    return functional.linear(x.float(), weight.float(), wide_bias).to(x.dtype)
