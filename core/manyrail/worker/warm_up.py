"""Runs each kind of step at start-up, so that no request waits for a compiler or a capture."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import product

import torch
from msgspec import structs
from tqdm import tqdm

from manyrail import sdk
from manyrail.planning.info import EngineInfo
from manyrail.sdk.errors import RequestError, SettingsError
from manyrail.sdk.images import EncoderPlan, ImageSpan, ImageTile
from manyrail.sdk.step import BlockCopy, BlockSwap, DraftPlan, SamplingSpec, StepPlan
from manyrail.worker.dummy_steps import DummySteps
from manyrail.worker.model_loader import LoadedModel
from manyrail.worker.shapes import StepShapes, bucket_for

logger = logging.getLogger(__name__)

Plan = StepPlan | DraftPlan

_LONG_CONTEXT = 8192  # enough for attention to split its keys, and for an indexer to select some
_IMAGE_SIZES = ((448, 336), (64, 64))
_DIGEST = b"warm-up"
_MIN_MODEL_LEN = 5  # what `_generation` makes

_DRAWS = (
    SamplingSpec(),
    SamplingSpec(temperature=1.0),
    SamplingSpec(temperature=1.0, min_p=0.1, top_k=2, top_p=0.9),
)
_MASKS = (None, [0])
_BIASES: tuple[dict[int, float], ...] = ({}, {0: 1.0})
_REPETITION_PENALTIES = (1.0, 1.1)
_NUM_LOGPROBS = (0, 1, 2)


class WarmUp:
    """The steps that between them capture every graph and launch every variant of each kernel.

    All ranks make the same list, and run it together. No scheduler sees it, and it leaves nothing
    that a request reads: a new sequence replaces its row, and writes a block before reading it.
    LoRA needs no step of its own, as its kernels run for every token, with an adapter or without.
    """

    def __init__(
        self,
        capabilities: sdk.Capabilities,
        model: LoadedModel,
        shapes: StepShapes,
        info: EngineInfo,
        verifies_drafts: bool,
    ) -> None:
        self._capabilities = capabilities
        self._model = model
        self._shapes = shapes
        self._info = info
        self._verifies_drafts = verifies_drafts
        self._dummy = DummySteps(shapes, len(model.caches), info.max_num_batched_tokens)

    def run(self, execute: Callable[[Plan], object], shows_progress: bool) -> None:
        """`execute` runs a plan, and waits for it."""
        start_time = time.monotonic()
        level = logging.INFO if shows_progress else logging.DEBUG
        stages: dict[str, Sequence[Plan]] = {
            "graphs" if self._model.capture else "buckets": self._dummy.for_each_bucket(),
            "eager steps": self._eager_steps(),
            "sampling": list(self._sampling_steps()),
            "images": list(self._image_steps()),
            "block copies": list(self._copy_steps()),
        }
        stages = {name: plans for name, plans in stages.items() if plans}
        for number, (name, plans) in enumerate(stages.items(), 1):
            logger.log(level, "Warming up, %d of %d: %s", number, len(stages), name)
            hides_bar = None if shows_progress else True  # None: unless on a terminal
            try:
                for plan in tqdm(plans, desc=name, unit="step", leave=False, disable=hides_bar):
                    execute(plan)
            except torch.OutOfMemoryError as error:
                raise SettingsError(
                    f"the device ran out of memory while warming up {name}; lower "
                    "kv_cache_memory_bytes, num_kv_blocks, gpu_memory_utilization or "
                    "max_num_batched_tokens"
                ) from error
        logger.log(level, "Warmed up in %.1f s", time.monotonic() - start_time)

    def _eager_steps(self) -> list[StepPlan]:
        return [
            plan
            for plan in self._spread_of_shapes()
            if not bucket_for(sum(chunk.num_tokens for chunk in plan.chunks), self._shapes.buckets)
        ]

    def _spread_of_shapes(self) -> list[StepPlan]:
        """Few tokens and many, after short contexts and long, by which kernels choose a path."""
        dummy = self._dummy
        buckets = self._capabilities.token_buckets or (1,)
        sizes = (*buckets, buckets[-1] + 1)
        plans = [dummy.prefill(dummy.max_num_tokens, self._shapes.max_num_seqs)]
        plans += [dummy.prefill(size) for size in sizes]
        if self._info.all_pools:  # or else it is an encoder, which takes prompts whole
            plans += [dummy.prefill(size, num_cached=_LONG_CONTEXT) for size in sizes]
            plans.append(dummy.prefill(1, num_cached=self._shapes.max_model_len))
        return plans

    def _sampling_steps(self) -> Iterator[Plan]:
        if self._model.pooling_head or self._shapes.max_model_len < _MIN_MODEL_LEN:
            return
        for draw, mask, bias, penalty in product(_DRAWS, _MASKS, _BIASES, _REPETITION_PENALTIES):
            spec = replace(
                draw, allowed_token_ids=mask, logit_bias=bias, repetition_penalty=penalty
            )
            yield from self._generation(spec)
        for count in _NUM_LOGPROBS:
            yield self._dummy.prefill(
                2, spec=SamplingSpec(num_logprobs=count, num_prompt_logprobs=count)
            )

    def _generation(self, spec: SamplingSpec) -> Iterator[Plan]:
        """One sequence's prefill, a decode, and with speculation a decode that verifies a draft."""
        dummy = self._dummy
        prefill = dummy.prefill(1, spec=spec)
        yield prefill
        overlaps = self._capabilities.steps_in_flight > 1 and self._model.pipeline is None
        decodes = dummy.decodes(prefill.chunks, [] if overlaps else [0])
        yield StepPlan([], decodes)
        if self._model.mtp_head:
            first_round = dummy.decodes(decodes, [0])
            yield DraftPlan([first_round, dummy.decodes(first_round, [0])], swaps=[])
        if self._verifies_drafts and dummy.max_num_tokens > 1:
            yield StepPlan([], dummy.decodes(decodes, [0, 0]))

    def _image_steps(self) -> Iterator[StepPlan]:
        """The tower on blank images, and then each shape of step with an image's token in it."""
        tiles = self._blank_tiles()
        if not tiles:
            return
        for tile in tiles:
            yield self._with_encoder(EncoderPlan(kept=[], tiles={_DIGEST: tile}))
        for plan in self._spread_of_shapes():
            start = plan.chunks[0].start
            span = ImageSpan(_DIGEST, start, start + 1, num_columns=1)
            plan.new_sequences[0] = replace(plan.new_sequences[0], image_spans=(span,))
            yield plan
        yield self._with_encoder(EncoderPlan(kept=[], tiles={}))

    def _with_encoder(self, encoder: EncoderPlan) -> StepPlan:
        return structs.replace(self._dummy.prefill(1), encoder=encoder)

    def _blank_tiles(self) -> list[ImageTile]:
        limits = self._info.image_limits  # not the tower's own, as all ranks must agree
        if limits is None or self._model.tower is None:
            return []
        from PIL import Image

        tiles = []
        for size in _IMAGE_SIZES:
            try:
                tiles.append(self._model.tower.tower.processor(Image.new("RGB", size)).tiles[0])
            except RequestError:  # the model takes no image of this size
                continue
        return [tile for tile in tiles if tile.num_tokens <= limits.max_tile_tokens]

    def _copy_steps(self) -> Iterator[StepPlan]:
        swaps = [
            BlockSwap(group, block=0, slot=0, to_host=to_host)
            for group, pool in enumerate(self._info.all_pools)
            for to_host in (True, False)
            if pool.num_host_blocks
        ]
        copies = [
            BlockCopy(group, source=0, target=1)
            for group, pool in enumerate(self._info.pools)
            if pool.num_blocks > 1
        ]
        if swaps or copies:
            yield structs.replace(self._dummy.prefill(1), swaps=swaps, copies=copies)
