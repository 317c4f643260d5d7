"""`torch.inference_mode`, for the functions that run in every step."""

from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

import torch

Params = ParamSpec("Params")
Result = TypeVar("Result")


def inference_mode(function: Callable[Params, Result]) -> Callable[Params, Result]:
    """Takes torch's own guard. Its decorator wraps that in Python that is slow when cold."""

    @wraps(function)
    def guarded(*args: Params.args, **kwargs: Params.kwargs) -> Result:
        with torch._C._InferenceMode(True):
            return function(*args, **kwargs)

    return guarded
