"""Attention alone: decodes beside a plain copy, and prefills beside torch's flash attention."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from benchmarks.gpu.context import DTYPE, BenchmarkContext, require_close, require_same_bits
from benchmarks.gpu.job import Job
from benchmarks.gpu.profiles import record_profile
from benchmarks.gpu.shapes import AttentionShape
from manyrail import sdk

_NUM_CALLS = 50


@torch.inference_mode()
def run(job: Job) -> None:
    ctx = BenchmarkContext.described(job)
    torch.manual_seed(0)
    record_copy_bandwidth(ctx)
    kernels = ctx.platform.kernels()

    decode = AttentionWorkload(ctx, kernels, ctx.config.head_size, ctx.config.decode_batch)
    decode.check()
    seconds = ctx.median_seconds(decode.run_kernel, _NUM_CALLS)
    job.record("speeds", {"decode_attention": decode.cache_bytes / seconds / 1e9})

    prefill = AttentionWorkload(ctx, kernels, ctx.config.head_size, ctx.config.prefill_batch)
    prefill.check()
    teraflops = 2 * prefill.query.numel() * ctx.config.prefill_batch.length / 1e12  # it is causal
    seconds = ctx.median_seconds(prefill.run_kernel, _NUM_CALLS)
    job.record("speeds", {"prefill_attention": teraflops / seconds})
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        seconds = ctx.median_seconds(prefill.run_sdpa, _NUM_CALLS)
    job.record("speeds", {"flash_sdpa": teraflops / seconds})

    record_profile(ctx, "decode_attention", decode.run_kernel)
    record_profile(ctx, "prefill_attention", prefill.run_kernel)


def record_copy_bandwidth(ctx: BenchmarkContext) -> None:
    """Also the single stream's speed if reading its bytes at that rate were all that it did."""
    source = torch.randn(ctx.config.copy_bytes // 4, device=ctx.device)
    target = torch.empty_like(source)
    speed = 2 * source.nbytes / ctx.median_seconds(lambda: target.copy_(source), _NUM_CALLS)
    limit = speed / ctx.config.bytes_per_decode()
    ctx.job.record("speeds", {"copy_bandwidth": speed / 1e9, "bandwidth_limit": limit})


class AttentionWorkload:
    """Sequences of one length in scattered blocks, whose last token or every token is a query."""

    def __init__(
        self, ctx: BenchmarkContext, kernels: sdk.KernelSet, head_size: int, shape: AttentionShape
    ) -> None:
        def randn(tokens: int, heads: int) -> Tensor:
            return torch.randn(
                shape.sequences, tokens, heads, head_size, dtype=DTYPE, device=device
            )

        config = ctx.config
        device = ctx.device
        self._platform = ctx.platform
        self._shape = shape
        self.query = randn(shape.queries, config.heads)
        self._key = randn(shape.length, config.kv_heads)
        self._value = randn(shape.length, config.kv_heads)
        self.cache_bytes = self._key.nbytes + self._value.nbytes

        spec = sdk.AttentionSpec(
            num_layers=1,
            num_heads=config.heads,
            num_kv_heads=config.kv_heads,
            head_size=head_size,
            scale=head_size**-0.5,
            block_size=ctx.platform.capabilities.block_sizes[0],
            cache_dtype=DTYPE,
        )
        self._kernel: sdk.Attention = ctx.build(kernels, sdk.Attention, spec)
        num_blocks = shape.sequences * shape.length // spec.block_size
        blocks = np.random.default_rng(0).permutation(num_blocks)
        self._block_tables = blocks.reshape(shape.sequences, -1)
        self._kernel.allocate(num_blocks)
        self._plan(shape.length)
        self._kernel.write(0, self._key.flatten(0, 1), self._value.flatten(0, 1))
        self._plan(shape.queries)

    def run_kernel(self) -> Tensor:
        return self._kernel.attend(0, self.query.flatten(0, 1))

    def run_sdpa(self, sequences: slice = slice(None)) -> Tensor:
        query, key, value = (
            x[sequences].transpose(1, 2) for x in (self.query, self._key, self._value)
        )
        is_causal = self._shape.queries > 1
        out = scaled_dot_product_attention(query, key, value, is_causal=is_causal, enable_gqa=True)
        return out.transpose(1, 2)

    def check(self) -> None:
        """Compares the kernel with SDPA, and a prefill's last token with a decode of it."""
        actual = self.run_kernel().view_as(self.query)
        for index in range(len(actual)):  # one at a time, since SDPA may take much memory
            one = slice(index, index + 1)
            require_close(actual[one], self.run_sdpa(one), "attention")
        if self._shape.queries > 1:
            self._plan(1)
            last = self.query[:, -1].contiguous()
            decoded = self._kernel.attend(0, last).view_as(last)
            self._plan(self._shape.queries)
            require_same_bits(decoded, actual[:, -1], "attention")

    def _plan(self, num_queries: int) -> None:
        block_size = self._kernel.spec.block_size
        num_seqs, length, _ = self._shape
        blocks, offsets = np.divmod(np.arange(length - num_queries, length), block_size)
        arrays = sdk.AttentionBatch(
            np.arange(num_seqs + 1) * num_queries,
            np.full(num_seqs, length),
            self._block_tables,
            (self._block_tables[:, blocks] * block_size + offsets).ravel(),
        )
        host = [array.astype(self._platform.capabilities.index_dtype) for array in arrays]
        device = self._platform.upload(host)
        self._kernel.plan(sdk.AttentionBatch(*host), sdk.AttentionBatch(*device))
