"""Builds a model from a checkpoint, out of a platform's kernels."""

import ctypes
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from manyrail import sdk
from manyrail.checkpoints.model_config import ModelConfig
from manyrail.layers.image_tokens import StepImages
from manyrail.layers.runtime.builder import LayerBuilder
from manyrail.layers.sharding import Shard
from manyrail.planning.limits import KernelUse
from manyrail.sdk.errors import CheckpointError
from manyrail.sdk.model import Network, PoolingHead
from manyrail.sdk.op import BuiltKernel
from manyrail.worker.caches import build_caches, cache_layers
from manyrail.worker.kernel_selector import KernelBuilder
from manyrail.worker.lora_loader import LoraLoader
from manyrail.worker.pipeline import PipelineTransport
from manyrail.worker.state_group import StateGroup
from manyrail.worker.tower_loader import LoadedTower
from manyrail.worker.weight_bytes import WeightByteCounter

logger = logging.getLogger(__name__)

_BAR_DELAY_SECONDS = 0.5  # a small model would only make it flash
_REUSED_BLOCK_BYTES = 16 << 20


@dataclass(frozen=True)
class LoadedModel:
    """All that runs on the device. The KV cache is not yet allocated."""

    vocab_size: int
    hidden_size: int
    dtype: torch.dtype
    network: Network
    mtp_head: sdk.MtpHead | None
    caches: list[sdk.PagedCache]
    """One for each cache group."""
    states: StateGroup | None
    last_layer_reads_every_token: bool
    sampler: sdk.Sampler
    apply_penalties: sdk.ApplyPenalties
    logprobs: sdk.Logprobs
    capture: sdk.Capture | None
    """None if steps run eagerly."""
    kernels: list[BuiltKernel]
    weight_bytes: int
    pipeline: PipelineTransport | None
    loras: LoraLoader | None
    pooling_head: PoolingHead | None = None
    tower: LoadedTower | None = None
    no_images_reason: str = ""
    """Why there is no `tower`."""
    kernel_uses: Sequence[KernelUse] = ()

    @cached_property
    def decoder(self) -> sdk.Model:
        assert isinstance(self.network, sdk.Model)
        return self.network

    @property
    def all_caches(self) -> list[sdk.Cache]:
        """In the order in which swaps number them."""
        return [*self.caches, self.states] if self.states else [*self.caches]

    def with_tower(self, tower: LoadedTower) -> "LoadedModel":
        # It encodes one tile at a time, so no kernel of its own can make a result follow the batch.
        known = {(kernel.op, kernel.supplier) for kernel in self.kernels}
        added = [
            kernel._replace(invariant=True)
            for kernel in tower.kernels
            if (kernel.op, kernel.supplier) not in known
        ]
        return replace(
            self,
            tower=tower,
            kernels=sorted([*self.kernels, *added]),
            weight_bytes=self.weight_bytes + tower.weight_bytes,
        )

    def compute_logits(self, hidden: Tensor) -> Tensor:
        logits = self.decoder.compute_logits(hidden).contiguous()
        return logits if logits.dtype is torch.float32 else logits.float()  # a call costs more

    def last_token_hidden_states(self, hidden: Tensor, last_token_indices: Tensor) -> Tensor:
        """Selects the hidden states to sample from: one a sequence, plus one for each draft.

        If one of a chunk's other tokens has a non-finite state, the next selected one becomes NaN,
        so that the request fails instead of sampling from a corrupt state.
        """
        selected = hidden.index_select(0, last_token_indices)
        if self.last_layer_reads_every_token:  # and so has carried any NaN to the last one
            return selected
        is_nonfinite = hidden.isfinite().all(1).logical_not()
        running_count = is_nonfinite.cumsum(0, dtype=torch.int32)
        count_at_ends = running_count.index_select(0, last_token_indices)
        num_nonfinite = count_at_ends.diff(prepend=count_at_ends.new_zeros(1))
        return selected.masked_fill(num_nonfinite[:, None] > 0, torch.nan)


@torch.inference_mode()
def load_model(
    model_config: ModelConfig,
    builder: LayerBuilder,
    build: KernelBuilder,
    capture: sdk.Capture | None,
    pipeline: PipelineTransport | None = None,
    with_mtp: bool = False,
) -> LoadedModel:
    network = model_config.new_model()
    mtp_head = network.new_mtp_head() if with_mtp and isinstance(network, sdk.Model) else None
    caches = build_caches([*network.layers, mtp_head] if mtp_head else network.layers, builder)
    weight_counter = WeightByteCounter(builder.build_op)
    builder = replace(builder, build_op=weight_counter)
    _reuse_freed_memory()
    if mtp_head:  # first, so that a checkpoint without one is refused at once
        _load_mtp_head(mtp_head, builder)
    pooling_head = None
    if model_config.pooling:
        builder = replace(builder, with_lm_head=False)
        pooling_head = model_config.pooling.new_head()
        pooling_head.load(builder, "")
    _load_weights(network, builder)
    # Only the forward pass is captured, so this is asked before the sampler is built.
    if capture is not None and not _is_capturable(build, builder.shard):
        capture = None
    forward_kernels = set(build.built)
    forward_uses = list(build.uses)
    sampler = build(sdk.Sampler)
    apply_penalties = build(sdk.ApplyPenalties)
    logprobs = build(sdk.Logprobs)
    return LoadedModel(
        vocab_size=model_config.vocab_size,
        hidden_size=model_config.hidden_size,
        dtype=builder.dtype,
        network=network,
        mtp_head=mtp_head,
        caches=caches.paged,
        states=caches.states,
        last_layer_reads_every_token=any(
            each.reads_every_token for each in cache_layers(network.layers[-1])
        ),
        sampler=sampler,
        apply_penalties=apply_penalties,
        logprobs=logprobs,
        capture=capture,
        kernels=sorted(forward_kernels if pooling_head else build.built),  # pooling never samples
        kernel_uses=forward_uses if pooling_head else build.uses,
        weight_bytes=weight_counter.total_bytes,
        pipeline=pipeline,
        loras=LoraLoader(model_config, builder.lora_layers) if builder.lora_layers else None,
        pooling_head=pooling_head,
    )


def return_freed_memory() -> None:
    """Gives freed memory back to the system, which glibc would keep for the process."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _reuse_freed_memory() -> None:
    """Lets the temporaries of one read of weights reuse the pages of those before them.

    glibc returns freed memory to the system unless it has seen a larger block freed, and faulting
    it in again would take as long as all the rest of loading.
    """
    np.empty(_REUSED_BLOCK_BYTES, np.uint8)  # never touched, and freed at once


def _is_capturable(build: KernelBuilder, shard: Shard) -> bool:
    """Whether every kernel built so far is. Logs those that are not."""
    eager = sorted(kernel for kernel in build.built if not kernel.capturable)
    if shard.tp_size == 1:  # pipeline stages communicate between graphs, not inside them
        eager = [kernel for kernel in eager if kernel.op != sdk.Collectives.name]
    if eager:
        names = ", ".join(map(str, eager))
        logger.info("Steps run eagerly, as these cannot be captured: %s", names)
    return not eager


def _load_mtp_head(head: sdk.MtpHead, builder: LayerBuilder) -> None:
    try:
        head.load(replace(builder, lora_layers=None, step_images=StepImages()), "")
    except CheckpointError as error:
        raise CheckpointError(
            f'speculative_config\'s method is "mtp", but its head cannot be loaded: {error}'
        ) from None


def _load_weights(network: Network, builder: LayerBuilder) -> None:
    is_first_worker = builder.shard.tp_rank == 0 and builder.shard.stage == 0
    with tqdm(
        desc="Loading",
        total=len(builder.shard.layer_range(len(network.layers))),
        unit="layer",
        leave=False,
        delay=_BAR_DELAY_SECONDS,
        disable=None if is_first_worker else True,  # None: unless on a terminal
    ) as bar:

        def on_layer_loaded() -> None:
            return_freed_memory()  # or the layers' temporaries add up to a third of the model
            bar.update()

        network.load(replace(builder, on_layer_loaded=on_layer_loaded), "")
    builder.weights.check_all_loaded()
