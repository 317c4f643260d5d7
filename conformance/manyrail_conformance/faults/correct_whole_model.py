"""A small correct platform that supplies the whole model, in plain torch."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from manyrail import sdk
from manyrail_conformance.faults import correct
from manyrail_conformance.oracle import ops


class Llama(sdk.WholeModel):
    """A dense Llama with no bias, and with an LM head of its own."""

    def __init__(self, checkpoint: sdk.Checkpoint) -> None:
        network: Any = checkpoint.network
        first = network.layers[0]
        config = first.self_attn.config
        self._num_layers = len(network.layers)
        self._head_size = config.head_size
        self._eps = first.input_layernorm.config.eps
        self._cos_sin = checkpoint.rope_table(config.rope)

        width = config.hidden_size
        queries = config.num_heads * config.head_size
        keys = config.num_kv_heads * config.head_size
        intermediate = first.mlp.config.intermediate_size
        matrices = dict.fromkeys(["embed_tokens", "lm_head"], (network.vocab_size, width))
        norms = ["norm"]
        for index in range(self._num_layers):
            path = f"layers.{index}"
            norms += [f"{path}.input_layernorm", f"{path}.post_attention_layernorm"]
            matrices |= {
                f"{path}.self_attn.q_proj": (queries, width),
                f"{path}.self_attn.k_proj": (keys, width),
                f"{path}.self_attn.v_proj": (keys, width),
                f"{path}.self_attn.o_proj": (width, queries),
                f"{path}.mlp.gate_proj": (intermediate, width),
                f"{path}.mlp.up_proj": (intermediate, width),
                f"{path}.mlp.down_proj": (width, intermediate),
            }
        self._weights = {path: checkpoint.load(f"{path}.weight", width) for path in norms}
        for path, shape in matrices.items():
            linear = checkpoint.load_linear(path, *shape)
            assert isinstance(linear, sdk.LinearWeights)
            self._weights[path] = linear.weight
        checkpoint.check_all_loaded()
        self.weight_bytes = sum(weight.nbytes for weight in self._weights.values())

        spec = sdk.AttentionSpec(
            num_layers=self._num_layers,
            num_heads=config.num_heads,
            num_kv_heads=config.num_kv_heads,
            head_size=config.head_size,
            scale=config.scale,
            block_size=checkpoint.block_size,
            cache_dtype=checkpoint.cache_dtype,
        )
        no_context: Any = None
        self.attention = correct.Attention(no_context, spec)
        self.caches = [self.attention]

    def compile(self) -> None:
        self._weights = {path: weight.float() for path, weight in self._weights.items()}

    def forward(self, token_ids: Tensor, positions: Tensor) -> Tensor:
        x = self._weights["embed_tokens"][token_ids]
        for index in range(self._num_layers):
            path = f"layers.{index}"
            x = x + self._attend(self._norm(x, f"{path}.input_layernorm"), index, positions)
            x = x + self._mlp(self._norm(x, f"{path}.post_attention_layernorm"), f"{path}.mlp")
        return self._norm(x, "norm")

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        return self._linear(hidden_states, "lm_head")

    def _attend(self, x: Tensor, layer: int, positions: Tensor) -> Tensor:
        path = f"layers.{layer}.self_attn"
        query, key, value = (
            self._linear(x, f"{path}.{name}_proj").unflatten(1, (-1, self._head_size))
            for name in "qkv"
        )
        self.attention.write(layer, ops.rope(key, self._cos_sin, positions), value)
        output = self.attention.attend(layer, ops.rope(query, self._cos_sin, positions))
        return self._linear(output, f"{path}.o_proj")

    def _mlp(self, x: Tensor, path: str) -> Tensor:
        gate = functional.silu(self._linear(x, f"{path}.gate_proj"))
        return self._linear(gate * self._linear(x, f"{path}.up_proj"), f"{path}.down_proj")

    def _norm(self, x: Tensor, path: str) -> Tensor:
        return torch.rms_norm(x, x.shape[1:], self._weights[path], self._eps)

    def _linear(self, x: Tensor, path: str) -> Tensor:
        return functional.linear(x, self._weights[path])


class WholeModelPlatform(correct.Platform):
    """Runs Llama whole, and refuses every other family."""

    capabilities = sdk.Capabilities(dtypes=("float32",), cache_dtypes=("float32",))
    Model: type[Llama] = Llama

    def load_model(self, checkpoint: sdk.Checkpoint) -> sdk.WholeModel:
        if checkpoint.family != "llama":
            raise sdk.Unsupported(f"it has no graph for {checkpoint.family}")
        return self.Model(checkpoint)
