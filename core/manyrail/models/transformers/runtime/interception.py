"""Reads or changes what a multimodal model gives its language model."""

from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from typing import Any

from torch import Tensor, nn

from manyrail import sdk

Arguments = dict[str, Any]


class _StopForwardError(Exception):
    """Ends a forward pass that has given all that was wanted of it."""


def intercepting(
    language_model: nn.Module, change: Callable[[Arguments], Arguments]
) -> AbstractContextManager[object]:
    """Within the block, the language model is called with what `change` makes of its arguments."""

    def hook(module: nn.Module, args: tuple[Any, ...], kwargs: Arguments) -> Any:
        if args:
            raise sdk.Unsupported("it gives its language model arguments without names")
        return args, change(kwargs)

    return language_model.register_forward_pre_hook(hook, with_kwargs=True)


def run_up_to(language_model: nn.Module, model: nn.Module, inputs: dict[str, Tensor]) -> Arguments:
    """Runs a model until it calls its language model, and returns that call's arguments."""
    arguments: Arguments = {}

    def stop(given: Arguments) -> Arguments:
        arguments.update(given)
        raise _StopForwardError

    with suppress(_StopForwardError), intercepting(language_model, stop):
        model(**inputs, use_cache=False)
    return arguments
