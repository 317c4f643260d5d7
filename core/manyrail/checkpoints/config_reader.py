"""Typed access to a model's configuration."""

import math
from collections.abc import Sequence
from typing import Any

from manyrail.sdk import ActivationKind
from manyrail.sdk.errors import CheckpointError

FULL_ATTENTION = "full_attention"
SLIDING_ATTENTION = "sliding_attention"
LINEAR_ATTENTION = "linear_attention"

_MAX_LAYERS = 4096
_ACTIVATIONS: dict[str, ActivationKind] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}


class ConfigReader:
    """Typed access to a JSON object, with errors that name the key. A null counts as absent."""

    def __init__(self, values: object, name: str = "the configuration") -> None:
        if not isinstance(values, dict):
            raise CheckpointError(f"{name} must be an object, not {values!r}")
        self.values = values

    def with_defaults(self, **defaults: Any) -> "ConfigReader":
        """Returns a reader with defaults for absent keys. A null stays: it often means "off"."""
        return ConfigReader(defaults | self.values)

    def with_values(self, **values: Any) -> "ConfigReader":
        """Returns a reader in which these keys have these values."""
        return ConfigReader(self.values | values)

    def with_aliases(self, **aliases: str) -> "ConfigReader":
        """Returns a reader in which each key has the value of its other name, if that is set."""
        given = {key: self.get(alias) for key, alias in aliases.items()}
        return self.with_values(**{key: value for key, value in given.items() if value is not None})

    def section(self, key: str) -> "ConfigReader":
        """Reads an object, which may be absent."""
        return ConfigReader(self.get(key, {}), key)

    def get(self, key: str, default: Any = None) -> Any:
        value = self.values.get(key)
        return default if value is None else value

    def number(self, key: str, default: float | None = None) -> float:
        """Reads a positive, finite number."""
        value = self.get(key, default)
        if type(value) not in (int, float) or not 0 < value < math.inf:
            raise CheckpointError(f"{key} must be a positive number, not {value!r}")
        return float(value)

    def size(self, key: str, default: int | None = None, at_most: float = math.inf) -> int:
        """Reads a positive integer."""
        value = self.number(key, default)
        if not value.is_integer():
            raise CheckpointError(f"{key} must be a whole number, not {value!r}")
        if value > at_most:
            raise CheckpointError(f"{key} must be at most {at_most}, not {int(value)}")
        return int(value)

    def count(self, key: str, default: int | None = None) -> int:
        """Reads an integer that may be zero."""
        return 0 if self.get(key, default) == 0 else self.size(key, default)

    @property
    def num_layers(self) -> int:
        return self.size("num_hidden_layers", at_most=_MAX_LAYERS)

    def per_layer(self, key: str, choices: Sequence[Any], default: list[Any]) -> list[Any]:
        """Reads a list with one of `choices` for each layer."""
        values = self.get(key, default)
        is_list = isinstance(values, list) and len(values) == self.num_layers
        if not is_list or any(value not in choices for value in values):
            listed = ", ".join(map(str, choices))
            raise CheckpointError(f"{key} must list {self.num_layers} of {listed}")
        return list(values)

    def layer_indices(self, key: str) -> list[int]:
        """Reads a list of some of the layers, which may be absent."""
        indices = self.get(key, [])
        if not isinstance(indices, list) or any(type(index) is not int for index in indices):
            raise CheckpointError(f"{key} must list the numbers of layers, not {indices!r}")
        return indices

    def expect(self, key: str, *supported: object) -> None:
        """Refuses a key that is present, unless it has one of these values."""
        value = self.get(key)
        if value is not None and value not in supported:
            raise CheckpointError(f"{key} is {value!r}, which is not supported in this family")

    def number_or_none(self, key: str) -> float | None:
        return None if self.get(key) is None else self.number(key)

    def size_or_none(self, key: str) -> int | None:
        return None if self.get(key) is None else self.size(key)

    def numbers(self, key: str, count: int) -> tuple[float, ...]:
        """Reads a list of exactly `count` positive numbers."""
        values = self.get(key)
        if not isinstance(values, list) or len(values) != count:
            raise CheckpointError(f"{key} must list {count} numbers")
        return tuple(ConfigReader({key: value}).number(key) for value in values)

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.get(key, default)
        if not isinstance(value, bool):
            raise CheckpointError(f"{key} must be true or false, not {value!r}")
        return value

    def activation(self, key: str, default: str) -> ActivationKind:
        name = str(self.get(key, default))
        if name not in _ACTIVATIONS:
            raise CheckpointError(f"the activation {name!r} is not supported")
        return _ACTIVATIONS[name]
