"""The highest speed that a workload could reach, given the model's shape and the machine's peaks.

Only matmuls count, and reads of the weights, the KV cache and recurrent states. Quantization scales
are ignored, as are the recurrences' arithmetic and writes. The last layer's MLP or experts count
only for the tokens that are sampled from, whether or not an engine skips the others.
"""

from dataclasses import dataclass, replace
from typing import Self

from benchmarks.versus.peaks import Peaks
from benchmarks.workloads import Workload
from manyrail import sdk
from manyrail.checkpoints.model_config import ModelConfig
from manyrail.layers.attention import PagedAttention
from manyrail.layers.cache import CacheLayer
from manyrail.layers.decoder import Decoder
from manyrail.layers.linear import ParallelLinear
from manyrail.layers.moe import FusedExperts
from manyrail.layers.recurrent import GatedDeltaRule, Mamba2Scan

_CACHE_VALUE_BYTES = 2
_STATE_VALUE_BYTES = 4


@dataclass(frozen=True)
class ModelShape:
    """The sizes of a decoder that determine its FLOPs and memory reads."""

    layer_weights: int
    """The number of weights in all layers' matrices, except the experts'."""
    head_weights: int
    """The number of weights in the LM head."""
    tie_word_embeddings: bool
    query_width: int
    key_width: int
    windows: tuple[int | None, ...]
    """Each attention layer's sliding window, or None for full attention."""
    expert_weights: int = 0
    """The number of weights in one expert, summed over the MoE layers."""
    num_experts: int = 1
    top_k: int = 1
    state_bytes: int = 0
    """The size of one sequence's recurrent states."""
    last_mlp_weights: int = 0
    """The part of `layer_weights` in the last layer's MLP or router."""
    last_expert_weights: int = 0
    """The part of `expert_weights` in the last layer."""

    @classmethod
    def from_config(cls, model: ModelConfig) -> Self:
        """For a model whose attention layers differ only in their windows."""
        network = model.new_model()
        assert isinstance(network, Decoder)
        modules = [module for _, module in network.modules()]
        last_mlp = _modules_without_a_cache(network.layers[-1])
        attentions = [each.config for each in modules if isinstance(each, PagedAttention)]
        moes = [each.config for each in modules if isinstance(each, FusedExperts)]
        dense = cls(
            layer_weights=sum(map(_dense_weights, modules)),
            head_weights=model.vocab_size * model.hidden_size,
            tie_word_embeddings=network.tie_word_embeddings,
            query_width=attentions[0].query_heads.size,
            key_width=attentions[0].key_heads.size,
            windows=tuple(attention.sliding_window for attention in attentions),
            state_bytes=sum(map(_state_values, modules)) * _STATE_VALUE_BYTES,
            last_mlp_weights=sum(map(_dense_weights, last_mlp)),
        )
        if not moes:
            return dense
        return replace(
            dense,
            expert_weights=sum(map(_expert_weights, modules)),
            last_expert_weights=sum(map(_expert_weights, last_mlp)),
            num_experts=moes[0].num_experts,
            top_k=moes[0].top_k,
        )

    def weight_bytes(self, bits: float) -> float:
        embedding_weights = (1 if self.tie_word_embeddings else 2) * self.head_weights
        all_expert_weights = self.num_experts * self.expert_weights
        return (self.layer_weights + all_expert_weights + embedding_weights) * bits / 8

    def weights_per_token(self) -> int:
        """The number of weights that one token is multiplied by, before the LM head."""
        return self.layer_weights + self.top_k * self.expert_weights

    def weights_per_unsampled_token(self) -> int:
        """The same for a token that is not sampled from, which needs no last MLP."""
        skipped = self.last_mlp_weights + self.top_k * self.last_expert_weights
        return self.weights_per_token() - skipped

    def active_experts(self, num_tokens: int) -> float:
        """The share of the experts that one step reads, if its tokens choose them at random."""
        return 1 - (1 - self.top_k / self.num_experts) ** num_tokens

    def weights_read(self, num_tokens: int, num_sampled: int = 1) -> float:
        """The number of weights that one step reads."""
        earlier = self.active_experts(num_tokens) * (self.expert_weights - self.last_expert_weights)
        last = self.active_experts(num_sampled) * self.last_expert_weights
        return self.layer_weights + self.num_experts * (earlier + last) + self.head_weights

    def cache_bytes(self, num_tokens: int) -> int:
        return num_tokens * len(self.windows) * 2 * self.key_width * _CACHE_VALUE_BYTES

    def keys_attended(self, context_len: int) -> int:
        """The number of keys that one token attends to, summed over the layers."""
        return sum(min(context_len, window or context_len) for window in self.windows)


def _modules_without_a_cache(layer: sdk.Module) -> list[sdk.Module]:
    """All modules in those of a layer's children that keep nothing for later tokens."""
    found = []
    for _, child in layer.children():
        modules = [module for _, module in child.modules()]
        if not any(isinstance(module, CacheLayer) for module in modules):
            found += modules
    return found


def _dense_weights(module: object) -> int:
    """The number of weights in a linear layer, or in the router of a layer's experts."""
    if isinstance(module, FusedExperts):
        return module.config.expert.hidden_size * module.config.num_experts
    if isinstance(module, ParallelLinear):
        targets = module.lora_targets("").values()
        return sum(target.input_size * sum(target.output_sizes.values()) for target in targets)
    return 0


def _expert_weights(module: object) -> int:
    if isinstance(module, FusedExperts):
        return 3 * module.config.expert.hidden_size * module.config.expert.intermediate_size
    return 0


def _state_values(module: object) -> int:
    if isinstance(module, GatedDeltaRule):
        return module.config.value_heads.size * module.config.key_size
    if isinstance(module, Mamba2Scan):
        return module.config.heads.size * module.config.state_size
    return 0


def roofline_speed(workload: Workload, shape: ModelShape, bits: float, peaks: Peaks) -> float:
    """The workload's speed with one prefill step for all prompts, and then batched decode steps.

    A step lasts as long as its reads or its arithmetic, whichever is longer. A shared prefix is
    computed once, and read once per step. Matmuls with quantized weights run at the int8 peak, and
    all others at the 16-bit peak.
    """
    num_requests = workload.requests
    prefix_len = workload.shared_tokens
    prompt_len = prefix_len + workload.prompt_tokens
    matmul_peak = peaks.sixteen_bit_ops if bits >= 16 else peaks.int8_ops

    def step_seconds(
        num_tokens: int, num_keys_attended: int, num_keys_read: int, state_bytes: int = 0
    ) -> float:
        sampled_ops = 2 * num_requests * (shape.weights_per_token() + shape.head_weights)
        unsampled_ops = 2 * (num_tokens - num_requests) * shape.weights_per_unsampled_token()
        attention_ops = 4 * shape.query_width * num_keys_attended
        matmul_seconds = (sampled_ops + unsampled_ops) / matmul_peak
        compute_seconds = matmul_seconds + attention_ops / peaks.sixteen_bit_ops
        weight_bytes = shape.weights_read(num_tokens, num_requests) * bits / 8
        cache_bytes = num_keys_read * 2 * shape.key_width * _CACHE_VALUE_BYTES
        return max(compute_seconds, (weight_bytes + cache_bytes + state_bytes) / peaks.read_bytes)

    keys_by_position = [shape.keys_attended(position + 1) for position in range(prompt_len)]
    prefix_keys = sum(keys_by_position[:prefix_len])
    suffix_keys = sum(keys_by_position[prefix_len:])
    seconds = step_seconds(
        num_tokens=prefix_len + num_requests * workload.prompt_tokens,
        num_keys_attended=prefix_keys + num_requests * suffix_keys,
        num_keys_read=0,
    )

    for context_len in range(prompt_len + 1, workload.sequence_length):
        all_keys = shape.keys_attended(context_len)
        unshared_keys = shape.keys_attended(context_len - prefix_len)
        seconds += step_seconds(
            num_tokens=num_requests,
            num_keys_attended=num_requests * all_keys,
            num_keys_read=all_keys + (num_requests - 1) * unshared_keys,
            state_bytes=num_requests * shape.state_bytes,
        )
    return workload.speed(seconds)
