"""transformers 5 can save a layer's experts as it holds them: in two tensors, expert by expert."""

import re

from torch import Tensor

from manyrail.sdk.errors import CheckpointError

_EXPERT = re.compile(r"\.experts\.(\d+)\.(gate_proj|up_proj|down_proj|w[123])\.weight$")
_HALF = {"gate_proj": 0, "w1": 0, "up_proj": 1, "w3": 1}


def key(name: str) -> str:
    """The tensor that holds this parameter in such a checkpoint."""
    name = name.replace(".block_sparse_moe.", ".mlp.")
    return _EXPERT.sub(lambda m: f".experts.{'gate_up' if m[2] in _HALF else 'down'}_proj", name)


def cut(name: str, tensor: Tensor) -> Tensor:
    """The parameter, out of the tensor that `key` names."""
    if (found := _EXPERT.search(name)) is None:
        return tensor
    index, projection = int(found[1]), found[2]
    if tensor.ndim != 3 or index >= len(tensor):
        raise CheckpointError(f"{key(name)} has the shape {tuple(tensor.shape)}: no expert {index}")
    expert = tensor[index]
    return expert.tensor_split(2)[_HALF[projection]] if projection in _HALF else expert
