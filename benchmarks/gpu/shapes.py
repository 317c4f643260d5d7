"""The model and the workloads: the real ones, and tiny ones for `--emulate`."""

import random
from dataclasses import dataclass
from typing import Any, NamedTuple


class Request(NamedTuple):
    prompt: list[int]
    output_tokens: int


class AttentionShape(NamedTuple):
    sequences: int
    length: int
    queries: int
    """For each sequence: 1 in a decode, and its length in a prefill."""

    def __str__(self) -> str:
        return f"{'decode' if self.queries == 1 else 'prefill'} {self.sequences}x{self.length}"


@dataclass(frozen=True, kw_only=True)
class BenchmarkConfig:
    """A model's sizes, and those of the workloads. The fields are keys of the lane's report."""

    layers: int
    hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    vocab_size: int
    context: int

    copy_bytes: int
    decode_batch: AttentionShape
    prefill_batch: AttentionShape
    single_stream: tuple[int, int]
    """Prompt tokens, and output tokens."""
    mixed_requests: int
    mixed_prompt_tokens: tuple[int, int]
    """The least and the most."""
    mixed_output_tokens: tuple[int, int]
    repeats: int
    engine_settings: dict[str, int]

    probe_prompt_tokens: tuple[int, ...]
    probe_output_tokens: int
    crowd_requests: int

    sweep_attention: tuple[AttentionShape, ...]
    sweep_matmul_tokens: tuple[int, ...]

    @property
    def head_size(self) -> int:
        return self.hidden_size // self.heads

    def hf_config(self) -> dict[str, Any]:
        return {
            "architectures": ["LlamaForCausalLM"],
            "model_type": "llama",
            "dtype": "bfloat16",
            "num_hidden_layers": self.layers,
            "hidden_size": self.hidden_size,
            "intermediate_size": self.intermediate_size,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "vocab_size": self.vocab_size,
            "max_position_embeddings": self.context,
            "rope_theta": 500_000.0,
            "rms_norm_eps": 1e-5,
            "tie_word_embeddings": False,
        }

    def projections(self) -> list[tuple[int, int]]:
        """The outputs and inputs of a layer's four matmuls."""
        hidden = self.hidden_size
        qkv = hidden + 2 * self.kv_heads * self.head_size
        mlp = self.intermediate_size
        return [(qkv, hidden), (hidden, hidden), (2 * mlp, hidden), (hidden, mlp)]

    def bytes_per_decode(self) -> int:
        """What a step of the single stream reads on average: every matrix, and its cache."""
        kv_size = 2 * self.kv_heads * self.head_size
        layer_weights = sum(outputs * inputs for outputs, inputs in self.projections())
        prompt_tokens, output_tokens = self.single_stream
        kv_cache = kv_size * (prompt_tokens + output_tokens // 2)
        return 2 * (self.layers * (layer_weights + kv_cache) + self.vocab_size * self.hidden_size)

    def single_request(self) -> Request:
        prompt_tokens, output_tokens = self.single_stream
        return Request(list(range(prompt_tokens)), output_tokens)

    def probes(self) -> list[Request]:
        """The requests whose answers are compared."""
        rng = random.Random(1)
        return [
            Request(rng.choices(range(self.vocab_size), k=length), self.probe_output_tokens)
            for length in self.probe_prompt_tokens
        ]

    def crowd(self) -> list[Request]:
        """Requests that end at different times, some before the probes and some after."""
        return [
            request._replace(output_tokens=1 + index % (2 * self.probe_output_tokens))
            for index, request in enumerate(self.mixed_workload()[: self.crowd_requests])
        ]

    def mixed_workload(self) -> list[Request]:
        """Requests of random lengths, the same for every engine."""
        rng = random.Random(0)
        return [
            Request(
                rng.choices(range(self.vocab_size), k=rng.randint(*self.mixed_prompt_tokens)),
                rng.randint(*self.mixed_output_tokens),
            )
            for _ in range(self.mixed_requests)
        ]


LLAMA_3_8B = BenchmarkConfig(
    layers=32,
    hidden_size=4096,
    intermediate_size=14336,
    heads=32,
    kv_heads=8,
    vocab_size=128256,
    context=8192,
    copy_bytes=1 << 30,  # far beyond any cache, as are the decodes' keys and values
    decode_batch=AttentionShape(64, 4096, 1),
    prefill_batch=AttentionShape(2, 4096, 4096),
    single_stream=(128, 256),
    mixed_requests=256,
    mixed_prompt_tokens=(32, 512),
    mixed_output_tokens=(16, 256),
    repeats=3,
    engine_settings={},
    probe_prompt_tokens=(7, 100, 505, 2100),  # the third crosses a segment of keys as it decodes
    probe_output_tokens=16,
    crowd_requests=96,
    sweep_attention=(
        AttentionShape(1, 16384, 1),  # more keys and values than an H100's cache holds
        AttentionShape(64, 1024, 1),
        AttentionShape(1, 4096, 4096),
    ),
    sweep_matmul_tokens=(1, 32, 256, 2048),
)

TINY = BenchmarkConfig(
    layers=1,
    hidden_size=64,
    intermediate_size=64,
    heads=2,
    kv_heads=1,
    vocab_size=64,
    context=128,
    copy_bytes=1 << 16,
    decode_batch=AttentionShape(2, 128, 1),
    prefill_batch=AttentionShape(1, 128, 128),
    single_stream=(4, 2),
    mixed_requests=2,
    mixed_prompt_tokens=(2, 12),
    mixed_output_tokens=(2, 2),
    repeats=1,
    engine_settings={"max_num_seqs": 4, "max_num_batched_tokens": 72, "num_kv_blocks": 32},
    probe_prompt_tokens=(66,),  # more than any platform's block
    probe_output_tokens=2,
    crowd_requests=2,
    sweep_attention=(AttentionShape(1, 64, 1), AttentionShape(1, 64, 64)),
    sweep_matmul_tokens=(1, 3),
)
