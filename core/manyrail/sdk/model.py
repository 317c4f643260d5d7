"""The contract for a model family. `manyrail.sdk.layers` has the layers to build one from."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, ClassVar, Literal, NamedTuple

from manyrail.sdk.encoder_attention import PackedSequences
from manyrail.sdk.op import Unsupported

if TYPE_CHECKING:
    from torch import Tensor

    from manyrail.sdk.layers import ConfigReader, LayerBuilder

EngineFeature = Literal["lora", "tensor_parallel", "pipeline_parallel"]


class Module:
    """A part of a model. Like a torch module on the meta device, it is made from sizes alone.

    It can be called once `load` has given it weights and kernels. Its children are the modules in
    its public attributes, or in lists, tuples and dicts there. Their names are also those of their
    parameters.
    """

    activation_size: int = 0
    """A bound on the values that it holds for each token, without its children's."""

    def children(self, path: str = "") -> Iterator[tuple[str, Module]]:
        """Each child, with its path: its dotted name in the model. `path` is this module's."""
        public = {name: value for name, value in vars(self).items() if not name.startswith("_")}
        return modules_in(public, path)

    def modules(self, path: str = "") -> Iterator[tuple[str, Module]]:
        """This module and all below it, with their paths."""
        yield path, self
        for child_path, child in self.children(path):
            yield from child.modules(child_path)

    def load(self, builder: LayerBuilder, path: str) -> None:
        """Loads this rank's shard of the weights, and builds the kernels."""
        for child_path, child in self.children(path):
            child.load(builder, child_path)


class MtpHead(Module, ABC):
    """A model's multi-token-prediction head, which drafts tokens for speculative decoding.

    Its caches join the model's cache groups. It has no recurrent layer, and takes no adapter.
    """

    @abstractmethod
    def forward(self, next_ids: Tensor, positions: Tensor, hidden_states: Tensor) -> Tensor:
        """Predicts the hidden states that the model would give the tokens that follow a step's.

        `hidden_states` are the model's, or earlier predictions, and must be left as they are.
        """


class PoolingHead(Module, ABC):
    """What follows a pooling model's pooling: a classifier, dense layers, or nothing."""

    @abstractmethod
    def forward(self, pooled: Tensor) -> Tensor:
        """Takes and returns a row for each sequence."""


def _is_strings(value: object) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(item, str) for item in value)


class Network(Module, ABC):
    """A model family. The engine learns its caches, shards and LoRA targets from its modules.

    The server makes one too, which it never loads, so the constructor must not import torch.
    """

    model_types: ClassVar[Sequence[str]]
    """The values of `model_type` in `config.json` that it serves."""
    multimodal_types: ClassVar[Sequence[str]] = ()
    """Those of checkpoints that wrap it. It gets their `text_config`."""
    architectures: ClassVar[Sequence[str]]
    """If `config.json` lists `architectures`, one must be among these: a classifier is not."""
    renames: ClassVar[Sequence[tuple[str, str]]] = ()
    """Regular expressions and their replacements, which turn stored names into modules' paths."""
    convert: ClassVar[Callable[[str, Tensor], Tensor] | None] = None
    """A static method that converts each stored tensor as it is read, given its new name."""

    vocab_size: int
    hidden_size: int
    max_position_embeddings: int
    default_max_model_len: int
    layers: Sequence[Module]
    """What pipeline stages divide among them. Every layer with a cache is inside one."""
    overflows_float16: bool = False
    """Whether the residual overflows float16. Weights, keys and values still fit."""
    unsupported: Mapping[EngineFeature, str] = {}
    """What the engine must refuse at start-up, and why."""

    def __init_subclass__(cls) -> None:
        """A family that named its checkpoints wrongly would just never be chosen."""
        super().__init_subclass__()
        for name in ("model_types", "multimodal_types", "architectures"):
            if not _is_strings(getattr(cls, name, ())):
                raise TypeError(f"{cls.__name__}.{name} must be a tuple of strings")
        if hasattr(cls, "model_types") and not hasattr(cls, "architectures"):
            raise TypeError(f"{cls.__name__} has model_types, so it needs architectures too")
        if not all(_is_strings(pair) and len(pair) == 2 for pair in cls.renames):
            raise TypeError(f"{cls.__name__}.renames must be a tuple of (pattern, replacement)")

    @abstractmethod
    def __init__(self, config: ConfigReader) -> None:
        """Makes the modules, or raises `Unsupported`."""


class Model(Network):
    """A causal language model."""

    @abstractmethod
    def forward(self, input_ids: Tensor, positions: Tensor, intermediate: Tensor | None) -> Tensor:
        """Runs a step's `[tokens]`, and returns their `[tokens, hidden_size]` hidden states.

        A pipeline stage before the last returns the next one's `intermediate` instead, which is
        `[2, tokens, hidden_size]`. Graph capture may run a step more than once.
        """

    def forward_selected(
        self,
        input_ids: Tensor,
        positions: Tensor,
        intermediate: Tensor | None,
        select: Callable[[Tensor], Tensor],
    ) -> Tensor:
        """`forward` on the last stage, for a step that needs only some tokens' hidden states.

        `select` picks their rows from any `[tokens, features]` activations. A family may call it
        as soon as no layer with a cache remains. From then on, layers take only those rows.
        """
        return select(self.forward(input_ids, positions, intermediate))

    @abstractmethod
    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        """Projects hidden states to logits of shape `[rows, vocab_size]`."""

    def new_mtp_head(self) -> MtpHead:
        """Makes its head, or raises `Unsupported`. The engine loads it, with an empty path."""
        raise Unsupported("its family has no multi-token-prediction head in Manyrail")


class EncoderInputs(NamedTuple):
    """Whole prompts, end to end. Each tensor is `[tokens]`."""

    sequences: PackedSequences
    token_ids: Tensor
    positions: Tensor
    token_types: Tensor


class EncoderModel(Network):
    """A bidirectional text encoder, which has no cache."""

    num_token_types: int = 1

    @abstractmethod
    def encode(self, inputs: EncoderInputs) -> Tensor:
        """Returns `[tokens, hidden_size]` hidden states."""


def modules_in(value: object, path: str) -> Iterator[tuple[str, Module]]:
    """The modules that a value is or contains, with their paths, and without their children."""
    if isinstance(value, Module):
        yield path, value
    elif isinstance(value, Mapping | list | tuple):
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        for key, item in items:
            yield from modules_in(item, f"{path}.{key}" if path else str(key))
