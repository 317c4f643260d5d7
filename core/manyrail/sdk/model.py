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
"""What a model family may be unable to run with."""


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

        Args:
            next_ids: `[tokens]`, in the index dtype: the token that follows each.
            positions: `[tokens]`, in the index dtype.
            hidden_states: `[tokens, hidden_size]`, in the activation dtype: the model's, or earlier
                predictions. They must be left as they are.

        Returns:
            `[tokens, hidden_size]`, in the activation dtype.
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
    """Those of checkpoints that wrap it.

    It gets their `text_config`, and takes images only if Manyrail has that type's vision tower.
    """
    architectures: ClassVar[Sequence[str]]
    """If `config.json` lists `architectures`, one must be among these: a classifier is not."""
    renames: ClassVar[Sequence[tuple[str, str]]] = ()
    """Regular expressions and their replacements, which turn stored names into modules' paths."""
    convert: ClassVar[Callable[[str, Tensor], Tensor] | None] = None
    """A static method that converts each stored tensor as it is read, given its new name.

    The tensor is on the host, of any shape and any dtype.
    """

    vocab_size: int
    """The tokens in the vocabulary. The constructor sets this and the next four."""
    hidden_size: int
    """The features of a hidden state."""
    max_position_embeddings: int
    """The longest context that the model supports."""
    default_max_model_len: int
    """The default of the setting `max_model_len`."""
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
        """Runs a step. Graph capture may run one more than once.

        Args:
            input_ids: `[tokens]`, in the index dtype.
            positions: `[tokens]`, in the index dtype.
            intermediate: `[2, tokens, hidden_size]`, in the activation dtype: the previous pipeline
                stage's result. None on the first stage.

        Returns:
            `[tokens, hidden_size]` hidden states, in the activation dtype. A pipeline stage before
            the last returns the next one's `intermediate` instead.
        """

    def forward_selected(
        self,
        input_ids: Tensor,
        positions: Tensor,
        intermediate: Tensor | None,
        select: Callable[[Tensor], Tensor],
    ) -> Tensor:
        """`forward` on the last stage, for a step that needs only some tokens' hidden states.

        The default selects from the result of `forward`. A `layers.Decoder` selects before its last
        MLP, unless it overrides `forward` or has classes of its own from that layer on.

        Args:
            input_ids: `[tokens]`, in the index dtype.
            positions: `[tokens]`, in the index dtype.
            intermediate: `[2, tokens, hidden_size]`, in the activation dtype, as in `forward`.
            select: Picks those tokens' rows from any `[tokens, features]` in the activation dtype.
                A family may call it as soon as no layer with a cache remains. From then on, layers
                take only those rows.

        Returns:
            `[rows, hidden_size]`, in the activation dtype.
        """
        return select(self.forward(input_ids, positions, intermediate))

    @abstractmethod
    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        """Projects hidden states to logits.

        Args:
            hidden_states: `[rows, hidden_size]`, in the activation dtype.

        Returns:
            `[rows, vocab_size]`, in the activation dtype or float32.
        """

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
