"""Builds a variant's kernel, runs it, and compares its results with the oracle's."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from manyrail import sdk
from manyrail.worker.layer_sizes import layer_sizes
from manyrail_conformance.cases.ops.variant import OpVariant, TensorFactory
from manyrail_conformance.harness.assertions import expect
from manyrail_conformance.harness.context import CaseContext, torch_dtype
from manyrail_conformance.harness.guarded_input import GuardedInput


@dataclass(frozen=True)
class OpConfig:
    """The kernel that a case builds."""

    contract: type[sdk.Op]
    variant: OpVariant
    dtype: str
    weight_dtype: str
    allow_bfloat16: bool = False
    allow_int16: bool = False
    is_default_dtype: bool = False

    @property
    def dtypes(self) -> str:
        """The last part of a case's id."""
        dtypes = self.dtype
        if self.weight_dtype != self.dtype:
            dtypes += f"-{self.weight_dtype}"
        if self.allow_bfloat16:
            dtypes += "-rounded"
        if self.allow_int16:
            dtypes += "-int16"
        return dtypes


class OpRunner:
    """A kernel with random weights, and its formula. If `timed`, `--perf` times each run."""

    def __init__(self, ctx: CaseContext, config: OpConfig, timed: bool = True) -> None:
        self._ctx = ctx
        self._config = config
        self._timed = timed
        self._dtype = torch_dtype(config.dtype)
        self._examples: list[Tensor] = []
        weight_dtype = torch_dtype(config.weight_dtype)
        factory = TensorFactory(
            ctx, self._dtype, weight_dtype, config.allow_bfloat16, config.allow_int16
        )
        self.setup = config.variant.setup(factory)
        sizes = layer_sizes(config.contract, self.setup.init_args)
        if config.contract is sdk.Embedding or self.setup.method == "embed":
            del sizes["out_features"]  # a lookup proves nothing about a product with the table
        ctx.at_scale(**sizes | dict(self.setup.sizes))
        self.build(self.setup.init_args)

    def build(self, init_args: Sequence[Any]) -> None:
        """Replaces the kernel with a new one."""
        config = self._config
        self.kernel = self._ctx.build_kernel(
            self._dtype,
            config.contract,
            *init_args,
            allow_bfloat16=config.allow_bfloat16,
            allow_int16=config.allow_int16,
        )
        self.setup.after_build(self.kernel)

    def forward(self, *inputs: Tensor) -> list[Tensor]:
        """The kernel's results, on the device."""
        method = getattr(self.kernel, self.setup.method)
        return _as_list(method(*inputs, *self.setup.call_args))

    def make_inputs(self, num_tokens: int) -> Sequence[Tensor]:
        return self.setup.make_inputs(self.valid_num_tokens(num_tokens))

    def valid_num_tokens(self, num_tokens: int) -> int:
        """The nearest size of step that the platform's shapes and the declared limits allow."""
        return self._ctx.valid_num_tokens(self._ctx.fit("num_tokens", num_tokens))

    def run(self, inputs: Sequence[Tensor], strided: bool = False) -> list[Tensor]:
        """The kernel's results, on the host. Fails the case if it wrote where it may not."""
        self._ctx.at_scale(num_tokens=len(inputs[0]))
        guarded = [
            GuardedInput(self._ctx, x, strided=strided and self.setup.may_be_strided(index, x))
            for index, x in enumerate(inputs)
        ]
        views = [x.view for x in guarded]
        results = self.to_host(self.forward(*views), inputs)
        for x in guarded:
            x.expect_unchanged(self.setup.may_overwrite and x.view.is_floating_point())
        if self._timed:
            self._ctx.benchmark(lambda: self.forward(*views)[0])
        return results

    def check(self, label: str, results: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
        self.compare(label, results, *self.expected(inputs))

    def expected(self, inputs: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """The exact results, and the baseline's."""
        exact = self._formula(inputs, torch.float64)
        self._examples = self._formula(inputs, self._dtype)
        return exact, self._examples

    def compare(
        self,
        label: str,
        results: Sequence[Tensor],
        exact: Sequence[Tensor],
        baseline: Sequence[Tensor],
    ) -> None:
        for index, (result, expected) in enumerate(zip(results, exact, strict=True)):
            name = f"{label}, result {index}"
            if result.is_floating_point() and result.numel():
                self._ctx.expect_close(name, result, expected, baseline[index])
            else:
                self._ctx.expect_equal(name, result, expected)

    def to_host(self, results: Sequence[Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
        # The formula's results for any tokens give each result's dtype and shape.
        examples = self._examples or self._formula([x[:1] for x in inputs], self._dtype)
        expect(
            len(results) == len(examples), f"there are {len(results)} results, not {len(examples)}"
        )
        num_tokens = len(inputs[0])
        on_host = [
            self._ctx.to_host("the result", result, example.dtype, (num_tokens, *example.shape[1:]))
            for result, example in zip(results, examples, strict=True)
        ]
        for result in results:  # the next kernel gets it as it is
            label = f"a token's values are not contiguous in a result of strides {result.stride()}"
            expect(result[:1].is_contiguous(), label)
        return on_host

    def _formula(self, inputs: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
        converted = [x.to(dtype) if x.is_floating_point() else x for x in inputs]
        return _as_list(self.setup.formula(dtype, *converted))


def _as_list(returned: Any) -> list[Tensor]:
    return list(returned) if isinstance(returned, tuple | list) else [returned]
