"""The pre-norm, decoder-only transformer, of which nearly every family is a variation."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from manyrail import sdk
from manyrail.checkpoints.config_reader import FULL_ATTENTION, SLIDING_ATTENTION, ConfigReader
from manyrail.checkpoints.rope_config import RopeConfig
from manyrail.layers.norm import AddNorm, Norm, NormConfig
from manyrail.layers.rope import RotaryEmbedding
from manyrail.layers.sharding import Shard
from manyrail.layers.tokenwise import is_tokenwise

if TYPE_CHECKING:
    from torch import Tensor

    from manyrail.checkpoints.weights import Weights
    from manyrail.layers.runtime.builder import LayerBuilder

    Attention = Callable[[Tensor, Tensor], Tensor]  # of positions and hidden states
    FeedForward = Callable[[Tensor], Tensor]

_MAX_PREDICTION_LAYERS = 64  # so that a damaged config cannot make a huge list


class DecoderLayer(sdk.Module):
    """Self-attention, then an MLP or a mixture of experts, each after a norm.

    Each residual add is fused into the norm that follows it, so a layer takes and returns the
    hidden states and the residual separately. A recurrent mixer may stand in for attention, under
    its own `name`.
    """

    self_attn: Attention

    def __init__(
        self, self_attn: Attention, mlp: FeedForward, norm: NormConfig, name: str = "self_attn"
    ) -> None:
        self.input_layernorm = AddNorm(norm)
        setattr(self, name, self_attn)
        self._mixer_name = name
        self.post_attention_layernorm = AddNorm(norm)
        self.mlp = mlp

    def __call__(
        self, positions: Tensor, hidden_states: Tensor, residual: Tensor
    ) -> tuple[Tensor, Tensor]:
        return self.mlp_half(*self.attention_half(positions, hidden_states, residual))

    def attention_half(
        self, positions: Tensor, hidden_states: Tensor, residual: Tensor
    ) -> tuple[Tensor, Tensor]:
        hidden_states, residual = self.input_layernorm(hidden_states, residual)
        return self.mix(positions, hidden_states), residual

    def mlp_half(self, hidden_states: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        hidden_states, residual = self.post_attention_layernorm(hidden_states, residual)
        return self.mlp(hidden_states), residual

    def mlp_half_modules(self) -> list[object]:
        return [self.post_attention_layernorm, self.mlp]

    def mix(self, positions: Tensor, hidden_states: Tensor) -> Tensor:
        mixer: Attention = getattr(self, self._mixer_name)
        return mixer(positions, hidden_states)


class SandwichDecoderLayer(sdk.Module):
    """A `DecoderLayer` that also normalizes attention's and the MLP's outputs."""

    def __init__(
        self, self_attn: Attention, mlp: FeedForward, norm: NormConfig, output_norm: NormConfig
    ) -> None:
        self.input_layernorm = AddNorm(norm)
        self.self_attn = self_attn
        self.post_attention_layernorm = Norm(output_norm)
        self.pre_feedforward_layernorm = AddNorm(norm)
        self.mlp = mlp
        self.post_feedforward_layernorm = Norm(output_norm)

    def __call__(
        self, positions: Tensor, hidden_states: Tensor, residual: Tensor
    ) -> tuple[Tensor, Tensor]:
        return self.mlp_half(*self.attention_half(positions, hidden_states, residual))

    def attention_half(
        self, positions: Tensor, hidden_states: Tensor, residual: Tensor
    ) -> tuple[Tensor, Tensor]:
        hidden_states, residual = self.input_layernorm(hidden_states, residual)
        return self.post_attention_layernorm(self.self_attn(positions, hidden_states)), residual

    def mlp_half(self, hidden_states: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        hidden_states, residual = self.pre_feedforward_layernorm(hidden_states, residual)
        hidden_states = self.feed_forward(hidden_states, residual)
        return self.post_feedforward_layernorm(hidden_states), residual

    def mlp_half_modules(self) -> list[object]:
        return [self.pre_feedforward_layernorm, self.mlp, self.post_feedforward_layernorm]

    def feed_forward(self, hidden_states: Tensor, residual: Tensor) -> Tensor:
        return self.mlp(hidden_states)


class MixerLayer(sdk.Module):
    """Half of a `DecoderLayer`: a norm, then attention or a recurrent mixer."""

    def __init__(self, mixer: Attention, norm: NormConfig) -> None:
        self.norm = AddNorm(norm)
        self.mixer = mixer

    def __call__(
        self, positions: Tensor, hidden_states: Tensor, residual: Tensor
    ) -> tuple[Tensor, Tensor]:
        hidden_states, residual = self.norm(hidden_states, residual)
        return self.mixer(positions, hidden_states), residual


class FeedForwardLayer(sdk.Module):
    """The other half, under the same names: a norm, then an MLP or a mixture of experts."""

    def __init__(self, mixer: FeedForward, norm: NormConfig) -> None:
        self.norm = AddNorm(norm)
        self.mixer = mixer

    def __call__(
        self, positions: Tensor, hidden_states: Tensor, residual: Tensor
    ) -> tuple[Tensor, Tensor]:
        hidden_states, residual = self.norm(hidden_states, residual)
        return self.mixer(hidden_states), residual


class Decoder(sdk.Model):
    """An embedding, the layers, a final norm and an LM head.

    Each layer is called as `DecoderLayer` is. A subclass's own modules go with the embedding, on
    the first pipeline stage.
    """

    layers: list[Any]
    embedding_scale: float | None = None
    """Multiplies the token embeddings."""
    logit_soft_cap: float | None = None
    """Turns logits into `cap * tanh(logits / cap)`."""
    unused_modules: Sequence[str] = ()
    """Paths besides `mtp` that the checkpoint may have parameters under, which are not its own."""

    def __init__(
        self, config: ConfigReader, layers: Sequence[sdk.Module], norm: NormConfig
    ) -> None:
        self.vocab_size = config.size("vocab_size")
        self.hidden_size = norm.size
        self.tie_word_embeddings = config.flag("tie_word_embeddings")
        self.layers = list(layers)
        self.norm = AddNorm(norm)

        declared = config.size("max_position_embeddings")
        ropes = {each.config for _, each in self.modules() if isinstance(each, RotaryEmbedding)}
        contexts = [rope.context_lengths(declared) for rope in ropes]
        self.max_position_embeddings = max((each.longest for each in contexts), default=declared)
        self.default_max_model_len = max((each.default for each in contexts), default=declared)

    def load(self, builder: LayerBuilder, path: str) -> None:
        shard = builder.shard
        self._is_last_stage = shard.is_last_stage
        self._soft_cap = builder.soft_cap
        self._step_images = builder.step_images
        # The largest tensors load first, while there is room to hold one twice.
        self._embed_tokens, self._lm_head = builder.load_embedding_and_lm_head(
            self.vocab_size, self.hidden_size, self.tie_word_embeddings
        )

        self._local_layers = [self.layers[index] for index in shard.layer_range(len(self.layers))]
        for child_path, child in self.children():
            if not self._is_on_stage(child, shard):
                builder.weights.skip(child_path)
                continue
            child.load(builder, child_path)
            if child in self.layers:
                builder.on_layer_loaded()
        self.skip_unused(builder.weights)

    def skip_unused(self, weights: Weights) -> None:
        for unused in (*self.unused_modules, "mtp"):
            weights.skip(unused)

    def _is_on_stage(self, child: sdk.Module, shard: Shard) -> bool:
        if child in self.layers:
            return child in self._local_layers
        return shard.is_last_stage if child is self.norm else shard.is_first_stage

    def forward(self, input_ids: Tensor, positions: Tensor, intermediate: Tensor | None) -> Tensor:
        hidden_states, residual = self._run(self._local_layers, input_ids, positions, intermediate)
        if self._is_last_stage:
            return self.norm(hidden_states, residual)[0]
        # Adding them here could round differently from the fused add in the next norm.
        intermediate = hidden_states.new_empty((2, *hidden_states.shape))
        intermediate[0] = hidden_states
        intermediate[1] = residual
        return intermediate

    def forward_selected(
        self,
        input_ids: Tensor,
        positions: Tensor,
        intermediate: Tensor | None,
        select: Callable[[Tensor], Tensor],
    ) -> Tensor:
        """Selects after the last attention, so that the last MLP skips the other tokens."""
        if not self._ends_tokenwise():
            return super().forward_selected(input_ids, positions, intermediate, select)
        *layers, last_layer = self._local_layers
        hidden_states, residual = self._run(layers, input_ids, positions, intermediate)
        hidden_states, residual = last_layer.attention_half(positions, hidden_states, residual)
        hidden_states, residual = last_layer.mlp_half(select(hidden_states), select(residual))
        return self.norm(hidden_states, residual)[0]

    def _run(
        self, layers: list[Any], input_ids: Tensor, positions: Tensor, intermediate: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Runs this stage's first layers."""
        hidden_states, residual = self._stage_inputs(input_ids, positions, intermediate)
        images = self._step_images.tokens
        for index, layer in enumerate(layers):
            hidden_states, residual = layer(positions, hidden_states, residual)
            if images:
                hidden_states = images.add_deepstack(index, hidden_states)
        return hidden_states, residual

    def _ends_tokenwise(self) -> bool:
        """Whether all that follows the last attention is tokenwise. An override may not be."""
        last_layer = self.layers[-1]
        return (
            type(self).forward is Decoder.forward
            and type(last_layer) in (DecoderLayer, SandwichDecoderLayer)
            and all(map(is_tokenwise, [*last_layer.mlp_half_modules(), self.norm]))
        )

    def _stage_inputs(
        self, input_ids: Tensor, positions: Tensor, intermediate: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """The hidden states and the residual that this stage's first layer takes."""
        if intermediate is None:
            hidden_states = self.embed(input_ids, positions)
            return hidden_states, hidden_states.new_zeros(hidden_states.shape)
        # Norms overwrite their inputs, and graph capture may run the step more than once.
        hidden_states, residual = intermediate.clone()
        return hidden_states, residual

    def embed(self, input_ids: Tensor, positions: Tensor) -> Tensor:
        """The first layer's input."""
        assert self._embed_tokens is not None, "only the first stage takes tokens"
        hidden_states = self._embed_tokens(input_ids)
        if self.embedding_scale is not None:
            hidden_states = hidden_states * self.embedding_scale
        images = self._step_images.tokens
        return images.merge(hidden_states) if images else hidden_states

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        assert self._lm_head is not None, "only the last stage has logits"
        logits = self._lm_head(hidden_states)
        if self.logit_soft_cap is not None:
            logits = self._soft_cap(logits, self.logit_soft_cap)
        return logits


def layer_types(config: ConfigReader, is_sliding: Callable[[int], bool]) -> list[str]:
    """Each layer's kind of attention: by `layer_types`, or else by the family's rule."""
    indices = range(config.num_layers)
    default = [SLIDING_ATTENTION if is_sliding(index) else FULL_ATTENTION for index in indices]
    return config.per_layer("layer_types", (FULL_ATTENTION, SLIDING_ATTENTION), default)


def layer_windows(
    config: ConfigReader, window: int | None, is_sliding: Callable[[int], bool] = lambda _: True
) -> list[int | None]:
    """Each layer's sliding window, or None for full attention."""
    kinds = layer_types(config, is_sliding)
    return [window if kind == SLIDING_ATTENTION else None for kind in kinds]


def uniform_windows(config: ConfigReader, rope: RopeConfig | None) -> list[int | None]:
    """Each layer's window, in a family whose layers all have `sliding_window` if it is set."""
    window = config.size_or_none("sliding_window")
    context = config.size("max_position_embeddings")
    if rope is not None:
        context = rope.context_lengths(context).longest
    # Some configs say "no window" with one that is longer than the context.
    if window is None or window >= context:
        return [None] * config.num_layers
    return layer_windows(config, window)


def prediction_layers(config: ConfigReader) -> list[str]:
    """The paths of the multi-token-prediction layers, which follow the model's own."""
    count = config.count("num_nextn_predict_layers", config.get("num_mtp_layers", 0))
    indices = range(config.num_layers, config.num_layers + min(count, _MAX_PREDICTION_LAYERS))
    return [f"layers.{index}" for index in indices]
