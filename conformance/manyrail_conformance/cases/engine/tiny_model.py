"""Runs a real engine on a tiny random model, and compares what it generates with the oracle."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import torch

from manyrail import sdk
from manyrail.checkpoints.loader import open_weights
from manyrail.checkpoints.lora.loader import read_adapter
from manyrail.checkpoints.source import ModelSource
from manyrail.config.engine import EngineSettings
from manyrail.engine.core import EngineCore
from manyrail.engine.scheduling_plugins import SchedulerFeatureError
from manyrail.layers.runtime.builder import LayerBuilder
from manyrail.models.registry import read_model_config
from manyrail.planning.resolve import allows_bfloat16, default_cache_dtype
from manyrail.sdk.errors import UnsupportedModelError
from manyrail.sdk.scheduling import Request, RequestUpdate
from manyrail.sdk.step import Adapter, SamplingSpec, TokenLogprobs
from manyrail.utils.numbers import ceil_div
from manyrail.worker.kernel_selector import KernelBuilder
from manyrail.worker.model_loader import load_model
from manyrail_conformance.cases.engine.checkpoints import VOCAB_SIZE, write_adapter, write_model
from manyrail_conformance.cases.engine.recurrent_checkpoints import (
    RECURRENT_FAMILIES,
    write_recurrent_model,
)
from manyrail_conformance.cases.sampler.sampler_runner import SCORE_TOLERANCE
from manyrail_conformance.harness.assertions import NotDeclared, expect
from manyrail_conformance.harness.context import CaseContext, torch_dtype
from manyrail_conformance.harness.suppliers import SAMPLER_STAGES
from manyrail_conformance.oracle import sampling as oracle
from manyrail_conformance.oracle.decoder import Decoder

_NUM_TOP_LOGPROBS = 4
_MAX_NUM_SEQS = 8
_NUM_STATE_BLOCKS = 64


@dataclass
class Completion:
    """All that an engine returned for one request."""

    request: Request
    logprobs: list[TokenLogprobs] = field(default_factory=list)
    """Of the generated tokens."""
    prompt_logprobs: list[TokenLogprobs] = field(default_factory=list)
    num_cached_tokens: int = 0

    @property
    def token_ids(self) -> list[int]:
        return [entry.token_id for entry in self.logprobs]


@dataclass(frozen=True)
class ModelVariant:
    """An architecture and its dtypes. `str` gives its name in case ids."""

    family: str
    weight_dtype: str
    quantization: Literal["int8"] | None = None
    cache_dtype: str | None = None
    """In place of the default."""

    def __str__(self) -> str:
        model = f"{self.family}-{self.quantization}" if self.quantization else self.family
        if self.cache_dtype:
            return f"{model}/{self.weight_dtype}-{self.cache_dtype}"
        return f"{model}/{self.weight_dtype}"


class TinyCheckpoint:
    """Starts engines on the random checkpoint that a subclass writes to `folder`."""

    def __init__(self, ctx: CaseContext, folder: Path, variant: ModelVariant) -> None:
        capabilities = ctx.capabilities
        self._ctx = ctx
        self._source = ModelSource(folder)
        self._variant = variant
        self.block_size = capabilities.block_sizes[0]
        self._max_positions = 3 * self.block_size + 64
        self._blocks_per_sequence = ceil_div(self._max_positions, self.block_size)

        self._dtype_setting = "auto"
        is_supported = variant.weight_dtype in capabilities.dtypes
        self._dtype = variant.weight_dtype if is_supported else capabilities.dtypes[0]
        self._cache_dtype = variant.cache_dtype or default_cache_dtype(self._dtype, capabilities)
        self.is_invariant = False
        """Whether the latest engine was."""

    @classmethod
    @contextmanager
    def temporary(cls, ctx: CaseContext, variant: ModelVariant) -> Iterator[Self]:
        with tempfile.TemporaryDirectory() as folder:
            yield cls(ctx, Path(folder), variant)

    @property
    def folder(self) -> Path:
        return self._source.folder

    def use_full_precision(self) -> None:
        """Turns off optional rounding of the KV cache and of inputs, which could hide an error."""
        if self._dtype in self._ctx.capabilities.cache_dtypes:
            self._cache_dtype = self._variant.cache_dtype or self._dtype
        if self._variant.quantization and self._variant.weight_dtype == self._dtype == "float32":
            self._dtype_setting = "float32"

    @property
    def _round_inputs(self) -> bool:
        return bool(self._variant.quantization) and self._dtype_setting != "float32"

    @property
    def _allow_bfloat16(self) -> bool:
        variant = self._variant
        return allows_bfloat16(
            self._dtype_setting, variant.weight_dtype, variant.quantization, self._ctx.capabilities
        )

    def make_requests(
        self, prompt_lengths: Sequence[int], max_tokens: int, **sampling: Any
    ) -> list[Request]:
        """Random prompts, greedy and seeded by turns, that do not use the prefix cache."""
        return [
            Request(
                request_id=index,
                prompt_token_ids=self._ctx.rng.integers(VOCAB_SIZE, size=length).tolist(),
                max_tokens=max_tokens,
                sampling=SamplingSpec(
                    temperature=index % 2,
                    seed=2**40 + index,
                    num_logprobs=_NUM_TOP_LOGPROBS,
                    **sampling,
                ),
                cache_salt=None,
            )
            for index, length in enumerate(prompt_lengths)
        ]

    @contextmanager
    def engine(self, **overrides: Any) -> Iterator[EngineCore]:
        ctx = self._ctx
        token_budget = max(ctx.capabilities.max_num_batched_tokens, 512)
        defaults = {
            "model": str(self._source.folder),
            "platform": ctx.under_test.name,
            "platform_options": ctx.under_test.options,
            "dtype": self._dtype_setting,
            "quantization": self._variant.quantization,
            "kv_cache_dtype": self._cache_dtype.replace("float8_e4m3fn", "fp8"),
            "max_num_seqs": _MAX_NUM_SEQS,
            "max_num_batched_tokens": min(token_budget, ctx.max_step_tokens),
            "num_kv_blocks": _MAX_NUM_SEQS * self._blocks_per_sequence,
            "num_state_blocks": _NUM_STATE_BLOCKS,
            "warm_up": False,  # a case needs only the kernels that it runs
        }
        model_config = read_model_config(self._source, ctx.under_test.plugins)
        if not model_config.is_encoder:  # which keeps its own scheduler
            defaults |= ctx.under_test.scheduling_settings
        settings = EngineSettings.from_values(defaults | overrides)
        try:
            core = EngineCore(settings, self._source, model_config, ctx.under_test.plugins)
        except (UnsupportedModelError, SchedulerFeatureError) as refusal:
            raise NotDeclared(str(refusal)) from None
        with closing(core):
            self.is_invariant = not core.info.not_invariant
            yield core


class TinyModel(TinyCheckpoint):
    """A language model, whose completions can be checked."""

    def __init__(self, ctx: CaseContext, folder: Path, variant: ModelVariant) -> None:
        super().__init__(ctx, folder, variant)
        self._oracle = self._write(torch_dtype(variant.weight_dtype))
        self._lora_oracles: dict[Adapter | None, Decoder] = {}

    def make_adapter(self, rank: int) -> Adapter:
        """A new LoRA adapter, on every projection of a model that has Llama's names."""
        folder = self._source.folder / f"adapter{len(self._lora_oracles)}"
        lora_oracle = write_adapter(self._ctx, folder, self._oracle, rank)
        digest = read_adapter(
            folder, read_model_config(self._source, self._ctx.under_test.plugins), rank
        ).digest
        adapter = Adapter(folder.name, str(folder), digest)
        self._lora_oracles[adapter] = lora_oracle
        return adapter

    def uncapturable_kernels(self) -> list[str]:
        """The kernels that make an engine run this model eagerly."""
        ctx = self._ctx
        config = read_model_config(self._source, self._ctx.under_test.plugins)
        kernel_builder = KernelBuilder(ctx.platform, ctx.suppliers, torch_dtype(self._dtype))
        weights = open_weights(self._source, config, "auto", None, self._variant.quantization)
        layer_builder = LayerBuilder(
            weights=weights,
            build_op=kernel_builder,
            device=ctx.platform.device,
            dtype=torch_dtype(self._dtype),
            cache_dtype=torch_dtype(self._cache_dtype),
            block_size=self.block_size,
            max_model_len=config.max_position_embeddings,
            round_inputs=self._round_inputs,
            computes_on_host=ctx.capabilities.computes_on_host,
        )
        model = load_model(config, layer_builder, kernel_builder, capture=None)
        always_eager = {op.name for op in (sdk.ApplyPenalties, sdk.Sampler, sdk.Logprobs)}
        always_eager |= SAMPLER_STAGES
        return [
            str(kernel)
            for kernel in model.kernels
            if not kernel.capturable and kernel.op not in always_eager
        ]

    def check(self, label: str, completions: Sequence[Completion]) -> None:
        """Compares the completions' tokens and logprobs with the oracle's.

        The oracle is teacher-forced with the engine's tokens, so a near tie affects no later one.
        """
        actual = []
        exact = []
        baseline = []
        for completion in completions:
            exact_model = self._oracle_for(completion.request)
            baseline_model = replace(
                exact_model,
                cache_dtype=torch_dtype(self._cache_dtype),
                round_inputs=self._round_inputs,
                allow_bfloat16=self._allow_bfloat16,
            )
            input_ids = (completion.request.prompt_token_ids + completion.token_ids)[:-1]
            exact_logprobs = exact_model.logprobs(input_ids, torch.float64)
            baseline_logprobs = baseline_model.logprobs(input_ids, torch_dtype(self._dtype))

            entries = completion.prompt_logprobs + completion.logprobs
            reported_ids = torch.tensor(
                [[entry.token_id, *entry.top_token_ids] for entry in entries]
            )
            actual.append(torch.tensor([[entry.logprob, *entry.top_logprobs] for entry in entries]))
            exact.append(exact_logprobs[-len(entries) :].gather(1, reported_ids))
            baseline.append(baseline_logprobs[-len(entries) :].gather(1, reported_ids))

            errors = (exact_logprobs - baseline_logprobs).abs().nan_to_num(nan=0.0, posinf=0.0)
            tolerance = 6 * float(errors.max()) + SCORE_TOLERANCE
            _check_sampled_tokens(label, completion, exact_logprobs.numpy(), tolerance)
        self._ctx.expect_close(
            f"{label}: the logprobs",
            torch.cat(actual).flatten(),
            torch.cat(exact).flatten(),
            torch.cat(baseline).flatten(),
        )

    def check_equivalent(self, **runs: Sequence[Completion]) -> None:
        """Checks two named runs. If the engine is batch-invariant, they must also be identical."""
        for name, completions in runs.items():
            self.check(name, completions)
        for first, second in zip(*runs.values(), strict=True):
            expect(
                not self.is_invariant or first.logprobs == second.logprobs,
                f"every kernel is declared invariant, but request {first.request.request_id} "
                f"has other bits in the {' and '.join(runs)} runs",
            )

    def _write(self, dtype: torch.dtype) -> Decoder:
        variant = self._variant
        write: Callable[..., Decoder] = write_recurrent_model
        if variant.family not in RECURRENT_FAMILIES:
            write = partial(write_model, exact_in_int8=variant.quantization == "int8")
        return write(self._ctx, self.folder, variant.family, dtype, self._max_positions)

    def _oracle_for(self, request: Request) -> Decoder:
        return self._lora_oracles.get(request.adapter, self._oracle)


def run_requests(core: EngineCore, requests: Sequence[Request]) -> Iterator[RequestUpdate]:
    """Runs the requests together, to their end."""
    for request in requests:
        core.add_request(request)
    while core.has_work():
        for update in core.step():
            expect(update.finish_reason != "error", f"a request failed: {update.stop_reason}")
            yield update


def generate(core: EngineCore, requests: Sequence[Request]) -> list[Completion]:
    completions = {request.request_id: Completion(request) for request in requests}
    for update in run_requests(core, requests):
        completion = completions[update.request_id]
        completion.logprobs += update.logprobs
        completion.prompt_logprobs += update.prompt_logprobs
        completion.num_cached_tokens = max(completion.num_cached_tokens, update.num_cached_tokens)
    for completion in completions.values():
        num_tokens = len(completion.logprobs)
        max_tokens = completion.request.max_tokens
        expect(num_tokens == max_tokens, f"a request for {max_tokens} tokens got {num_tokens}")
    return list(completions.values())


def generate_one_by_one(core: EngineCore, requests: Sequence[Request]) -> list[Completion]:
    return [generate(core, [request])[0] for request in requests]


def _check_sampled_tokens(
    label: str, completion: Completion, logprobs: np.ndarray, tolerance: float
) -> None:
    """Fails the case unless each generated token's score is within `tolerance` of the best."""
    request = completion.request
    for position, token in enumerate(completion.token_ids, len(request.prompt_token_ids)):
        scores = logprobs[position - 1]
        if request.sampling.temperature:
            row = oracle.SamplingRow(scores, seed=request.sampling.seed, position=position)
            scores = oracle.gumbel_scores(row)
        expect(
            scores[token] >= scores.max() - tolerance,
            f"{label}: request {request.request_id} has token {token} at position {position}, "
            f"not {scores.argmax()}",
        )
