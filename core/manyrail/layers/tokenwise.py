"""The modules that compute each token from its own row of their arguments, and nothing else."""

from manyrail import sdk
from manyrail.layers.activation import Activation
from manyrail.layers.linear import ColumnParallelLinear, RowParallelLinear
from manyrail.layers.mlp import Mlp
from manyrail.layers.moe import FusedExperts, GatedSharedMoE, GroupedMoE, GroupedRouter, MoE, Router
from manyrail.layers.norm import AddNorm, Norm

# Not their subclasses, which may also read what the model keeps for each of a step's tokens.
_TOKENWISE = {
    Activation,
    AddNorm,
    ColumnParallelLinear,
    FusedExperts,
    GatedSharedMoE,
    GroupedMoE,
    GroupedRouter,
    Mlp,
    MoE,
    Norm,
    Router,
    RowParallelLinear,
}


def is_tokenwise(module: object) -> bool:
    """Whether it is known to give the same results for any subset of a step's tokens."""
    if not isinstance(module, sdk.Module):
        return False
    return all(type(each) in _TOKENWISE for _, each in module.modules())
