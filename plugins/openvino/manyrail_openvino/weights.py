"""Reads a Llama-like checkpoint into the records that its graph is built from."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from manyrail import sdk
from manyrail.sdk import layers

FAMILIES = ("llama", "mistral", "phi3", "qwen2", "qwen3")

Linear = sdk.LinearWeights | sdk.QuantizedWeights


@dataclass(frozen=True)
class LayerWeights:
    """One decoder layer."""

    attention: layers.AttentionConfig
    input_norm: sdk.NormWeights
    qkv: list[Linear]
    """Three projections, or one that the checkpoint stores them in."""
    query_norm: sdk.NormWeights | None
    key_norm: sdk.NormWeights | None
    output: Linear
    mlp_norm: sdk.NormWeights
    intermediate_size: int
    gate_up: list[Linear]
    """Two projections, or one."""
    down: Linear


class DecoderWeights:
    """A whole model. Raises `Unsupported` for one that the graph would compute wrongly."""

    def __init__(self, checkpoint: sdk.Checkpoint) -> None:
        network = checkpoint.network
        # A plugin's family may have one of these `model_type`s, and compute something else.
        is_built_in = type(network).__module__.startswith("manyrail.")
        if not (is_built_in and isinstance(network, layers.Decoder)):
            raise sdk.Unsupported("it compiles only decoders that Manyrail itself implements")
        if checkpoint.family not in FAMILIES:
            raise sdk.Unsupported(
                f"its family is {checkpoint.family}, and not one of {', '.join(FAMILIES)}"
            )
        self._checkpoint = checkpoint
        self.num_bytes = 0
        self.dense_matrices: list[Tensor] = []
        self.round_inputs = False
        """Whether quantized layers may quantize their inputs."""
        self.vocab_size = network.vocab_size
        self.hidden_size = network.hidden_size
        self.embedding, self.lm_head = self._tables(network.tie_word_embeddings)
        self.layers = [
            self._layer(layer, f"layers.{index}") for index, layer in enumerate(network.layers)
        ]
        self.final_norm = self._norm(network.norm.config, "norm")
        checkpoint.check_all_loaded()

        rope = self.layers[0].attention.rope  # in these families, every layer's
        assert rope is not None
        self.cos_sin = checkpoint.rope_table(rope)
        self.feature_order = rope.feature_order
        del self._checkpoint

    def _tables(self, is_tied: bool) -> tuple[Linear, Linear]:
        paths = ["embed_tokens", "lm_head"]
        if is_tied:
            paths = [path for path in paths if self._checkpoint.has(f"{path}.weight")] or paths
        tables = [self._linear(path, self.vocab_size, self.hidden_size) for path in paths]
        return tables[0], tables[-1]

    def _layer(self, layer: Any, path: str) -> LayerWeights:
        attention: layers.AttentionConfig = layer.self_attn.config
        mlp: layers.MlpConfig = layer.mlp.config
        if mlp.activation != "silu":
            raise sdk.Unsupported(f"its activation is {mlp.activation}, and not silu")

        query_size = attention.num_heads * attention.head_size
        key_size = attention.num_kv_heads * attention.head_size
        qkv = {"q_proj": query_size, "k_proj": key_size, "v_proj": key_size}
        if attention.stored_fused:
            qkv = {"qkv_proj": sum(qkv.values())}
        gate_up = dict.fromkeys(["gate_proj", "up_proj"], mlp.intermediate_size)
        if mlp.stored_fused:
            gate_up = {"gate_up_proj": sum(gate_up.values())}

        qk_norm = attention.qk_norm
        return LayerWeights(
            attention=attention,
            input_norm=self._norm(layer.input_layernorm.config, f"{path}.input_layernorm"),
            qkv=self._projections(f"{path}.self_attn", qkv, attention.qkv_bias),
            query_norm=self._norm(qk_norm, f"{path}.self_attn.q_norm") if qk_norm else None,
            key_norm=self._norm(qk_norm, f"{path}.self_attn.k_norm") if qk_norm else None,
            output=self._linear(
                f"{path}.self_attn.o_proj", self.hidden_size, query_size, attention.output_bias
            ),
            mlp_norm=self._norm(
                layer.post_attention_layernorm.config, f"{path}.post_attention_layernorm"
            ),
            intermediate_size=mlp.intermediate_size,
            gate_up=self._projections(f"{path}.mlp", gate_up, mlp.bias),
            down=self._linear(
                f"{path}.mlp.down_proj", self.hidden_size, mlp.intermediate_size, mlp.bias
            ),
        )

    def _projections(self, path: str, sizes: Mapping[str, int], bias: bool) -> list[Linear]:
        return [
            self._linear(f"{path}.{name}", size, self.hidden_size, bias)
            for name, size in sizes.items()
        ]

    def _linear(self, path: str, output_size: int, input_size: int, bias: bool = False) -> Linear:
        linear = self._checkpoint.load_linear(
            path, output_size, input_size, bias, layouts=("int8", "int4")
        )
        if isinstance(linear, sdk.LinearWeights):  # the graph shares its memory
            linear = replace(linear, weight=linear.weight.contiguous())
            self.dense_matrices.append(linear.weight)
        else:
            self.round_inputs = linear.round_inputs
        self.num_bytes += sum(
            value.nbytes for value in vars(linear).values() if isinstance(value, Tensor)
        )
        return linear

    def _norm(self, config: layers.NormConfig, path: str) -> sdk.NormWeights:
        weight = self._checkpoint.load(f"{path}.weight", config.size)
        self.num_bytes += weight.nbytes
        return sdk.NormWeights("rms", config.eps, weight)
