"""An engine of the benchmark's shape, with random weights and otherwise the default settings."""

import json
import os
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from benchmarks.gpu.context import BenchmarkContext
from benchmarks.gpu.shapes import Request
from manyrail import LLM, RequestOutput, SamplingParams
from manyrail.sdk.step import StepPlan


class Engine:
    """Records its start-up under `name`, and when it closes, what it compiled after that."""

    def __init__(
        self, ctx: BenchmarkContext, name: str, matmul: str = "invariant", **settings: Any
    ) -> None:
        self.ctx = ctx
        self._name = name
        os.environ["TRITON_CACHE_DIR"] = str(ctx.job.engine_kernel_cache)
        kernels_before = self._count_kernels()
        start = time.perf_counter()
        with tempfile.TemporaryDirectory() as folder:
            (Path(folder) / "config.json").write_text(json.dumps(ctx.config.hf_config()))
            self._llm = LLM(
                folder,
                load_format="dummy",
                skip_tokenizer_init=True,
                platform=ctx.platform_name,
                platform_options={f"{ctx.platform_name}.matmul": matmul},
                **ctx.config.engine_settings | settings,
            )
        seconds = time.perf_counter() - start
        self._kernels_when_ready = self._count_kernels()
        self._start_up = {
            "seconds": seconds,
            "kernels_on_disk": kernels_before,
            "kernels_compiled": self._kernels_when_ready - kernels_before,
        }
        ctx.job.record("start_up", {name: self._start_up})

        core: Any = self._llm._require_core()
        self.info = core.info
        self.platform = core.executor.worker.platform
        self.is_captured = core.executor.worker._model.capture is not None
        self.plans: list[StepPlan] = []
        """Those of the last call of `generate`."""
        core.on_plan = self.plans.append

    def generate(
        self, requests: Sequence[Request], *, reuse_cache: bool = False, **sampling: Any
    ) -> list[RequestOutput]:
        """Greedy unless `sampling` says otherwise. EOS is ignored."""
        if not reuse_cache:
            self._llm.reset_prefix_cache()
        self.plans.clear()
        sampling = {"temperature": 0, "ignore_eos": True} | sampling
        outputs = self._llm.generate(
            [request.prompt for request in requests],
            [SamplingParams(max_tokens=request.output_tokens, **sampling) for request in requests],
            use_tqdm=False,
        )
        for request, output in zip(requests, outputs, strict=True):
            completion = output.outputs[0]
            if len(completion.token_ids) != request.output_tokens:
                raise RuntimeError(
                    f"{request.output_tokens} tokens were asked for, and "
                    f"{len(completion.token_ids)} came: {completion.stop_reason}"
                )
            if output.num_cached_tokens and not reuse_cache:
                raise RuntimeError("a prompt was found in a cache that had been reset")
        return outputs

    def _count_kernels(self) -> int:
        """Triton lists each kernel's files in one of this name."""
        return len(list(self.ctx.job.engine_kernel_cache.glob("*/__grp__*.json")))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        late = {"kernels_compiled_later": self._count_kernels() - self._kernels_when_ready}
        self.ctx.job.record("start_up", {self._name: self._start_up | late})
        self._llm.close()
