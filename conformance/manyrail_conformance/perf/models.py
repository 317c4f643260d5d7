"""The models and steps that are timed."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from manyrail_conformance.harness.context import CaseContext
from manyrail_conformance.perf.attention import CONTEXT, Attention, Rope
from manyrail_conformance.perf.matmuls import Experts, Linear, LmHead, Mlp
from manyrail_conformance.perf.rowwise import AddNorm, Embedding, Route, Sampler
from manyrail_conformance.perf.workload import Step, Workload

_DECODE_BATCH_SIZES = (1, 32)
_NUM_PREFILL_TOKENS = 512
_NUM_VOCAB_SLICES = 4  # a whole table, with the kernel's copy, would take over 2 GB


class Layer(NamedTuple):
    workload: Workload
    num_calls: int
    """In one step."""


@dataclass(frozen=True, kw_only=True)
class ModelShape:
    """A pre-norm decoder. With `num_experts`, `intermediate_size` is that of one expert."""

    num_layers: int
    hidden_size: int
    intermediate_size: int
    num_heads: int
    num_kv_heads: int
    head_size: int
    vocab_size: int
    qk_norm: bool = False
    num_experts: int = 0
    top_k: int = 0
    int4: bool = False
    """Quantizes all matrices but the embedding, the LM head and the routers."""

    def layers(self) -> dict[str, Layer]:
        """All that a step runs, by name."""
        hidden_size = self.hidden_size
        heads = (self.num_heads, self.num_kv_heads, self.head_size)
        qkv_size = (self.num_heads + 2 * self.num_kv_heads) * self.head_size
        block: dict[str, Workload] = {
            "qkv_proj": Linear(hidden_size, qkv_size, self.int4),
            "rope": Rope(*heads, self.qk_norm),
            "attention": Attention(*heads),
            "o_proj": Linear(self.num_heads * self.head_size, hidden_size, self.int4),
        }
        mlp = Mlp(hidden_size, self.intermediate_size, self.int4)
        if self.num_experts:
            block["router"] = Linear(hidden_size, self.num_experts)
            block["route"] = Route(self.num_experts, self.top_k)
            block["experts"] = Experts(mlp, self.num_experts, self.top_k)
        else:
            block["mlp"] = mlp
        vocab_slice = self.vocab_size // _NUM_VOCAB_SLICES
        return {
            "embedding": Layer(Embedding(vocab_slice, hidden_size), 1),
            "norm": Layer(AddNorm(hidden_size), 2 * self.num_layers + 1),
            **{name: Layer(workload, self.num_layers) for name, workload in block.items()},
            "lm_head": Layer(LmHead(hidden_size, vocab_slice), _NUM_VOCAB_SLICES),
            "sampler": Layer(Sampler(self.vocab_size), 1),
        }


_DENSE_8B = ModelShape(
    num_layers=32,
    hidden_size=4096,
    intermediate_size=14336,
    num_heads=32,
    num_kv_heads=8,
    head_size=128,
    vocab_size=128256,
)
_MOE_30B = ModelShape(
    num_layers=48,
    hidden_size=2048,
    intermediate_size=768,
    num_heads=32,
    num_kv_heads=4,
    head_size=128,
    vocab_size=151936,
    qk_norm=True,
    num_experts=128,
    top_k=8,
)
MODELS = {
    "dense_8b": _DENSE_8B,
    "dense_8b_int4": replace(_DENSE_8B, int4=True),
    "moe_30b": _MOE_30B,
    "moe_30b_int4": replace(_MOE_30B, int4=True),
}


def steps_for(ctx: CaseContext) -> list[Step]:
    """Two decodes and a prefill, fitted to the platform's limits and static shapes."""
    context = ctx.fit("context", CONTEXT)

    def fit(axis: str, num_tokens: int) -> int:
        return ctx.valid_num_tokens(ctx.fit("num_tokens", ctx.fit(axis, num_tokens)))

    decodes = [Step(fit("num_seqs", size), 1, context) for size in _DECODE_BATCH_SIZES]
    prefill = Step(1, min(fit("num_queries", _NUM_PREFILL_TOKENS), context), context)
    return list(dict.fromkeys([*decodes, prefill]))
