"""The variants of hyper-connections."""

from dataclasses import asdict, replace

import torch
from torch import Tensor

from manyrail import sdk
from manyrail_conformance.cases.ops.variant import NORM_SCALES, OpSetup, OpVariant, TensorFactory
from manyrail_conformance.oracle import hyper_connection as oracle

_DEEPSEEK_V4 = sdk.HyperConnectionSpec(num_streams=4, norm_eps=1e-6, eps=1e-6, num_iterations=20)
# Far from converged, and with an `eps` so large that each of its uses shows.
_COARSE = sdk.HyperConnectionSpec(num_streams=4, norm_eps=1e-5, eps=1e-2, num_iterations=2)
_EXTREME_BIASES = (-200.0, 0.0, 100.0)  # float32's `exp` overflows from 89 on


def _init_args(
    factory: TensorFactory, spec: sdk.HyperConnectionSpec, hidden_size: int
) -> tuple[sdk.HyperConnectionSpec, Tensor, Tensor, Tensor]:
    randn = factory.ctx.randn
    num_logits = (2 + spec.num_streams) * spec.num_streams
    flat_size = spec.num_streams * hidden_size
    weight = randn(num_logits, flat_size, dtype=torch.float32, scale=flat_size**-0.5)
    scale = 1 + randn(num_logits, dtype=torch.float32, scale=0.3)
    return spec, weight, scale, randn(num_logits, dtype=torch.float32)


def read(spec: sdk.HyperConnectionSpec, hidden_size: int, extreme: bool = False) -> OpVariant:
    def setup(factory: TensorFactory) -> OpSetup:
        _, weight, scale, bias = _init_args(factory, spec, hidden_size)
        if extreme:  # but not in a row's first column, so that it has a scale to measure errors by
            others = bias.view(-1, spec.num_streams)[:, 1:]
            others += torch.from_numpy(factory.ctx.rng.choice(_EXTREME_BIASES, others.shape))

        def make_inputs(num_tokens: int) -> list[Tensor]:
            shape = (num_tokens, spec.num_streams, hidden_size)
            return [factory.activations(*shape, scales=NORM_SCALES)]

        return OpSetup(
            init_args=[spec, weight, scale, bias],
            make_inputs=make_inputs,
            formula=lambda _, streams: oracle.read(streams, weight, scale, bias, **asdict(spec)),
            method="read",
            contiguous_inputs=(0,),
        )

    name = f"read-{spec.num_streams}x{hidden_size}-{spec.num_iterations}-iterations"
    return OpVariant(f"{name}-extreme" if extreme else name, setup)


def write(num_streams: int, hidden_size: int) -> OpVariant:
    def setup(factory: TensorFactory) -> OpSetup:
        def make_inputs(num_tokens: int) -> list[Tensor]:
            streams = factory.activations(num_tokens, num_streams, hidden_size, scales=(1.0, 30.0))
            x = factory.activations(num_tokens, hidden_size, scales=(1.0, 1.0, 30.0))
            coefficients = factory.ctx.rng.random((num_tokens, 1 + num_streams, num_streams))
            return [streams, x, torch.from_numpy(coefficients).float()]

        spec = replace(_DEEPSEEK_V4, num_streams=num_streams)
        return OpSetup(
            init_args=_init_args(factory, spec, hidden_size),
            make_inputs=make_inputs,
            formula=lambda _, *inputs: oracle.write(*inputs),
            method="write",
            contiguous_inputs=(0, 2),
        )

    return OpVariant(f"write-{num_streams}x{hidden_size}", setup)


def variants() -> dict[type[sdk.Op], list[OpVariant]]:
    return {
        sdk.HyperConnection: [
            read(_DEEPSEEK_V4, 72).with_all_checks(),
            read(_DEEPSEEK_V4, 72, extreme=True),
            read(_DEEPSEEK_V4, 4096),
            read(_COARSE, 24).once_in_quick(),
            read(replace(_COARSE, num_streams=2, num_iterations=1), 13),
            read(replace(_COARSE, num_streams=3, num_iterations=3), 203).with_all_checks(),
            write(4, 24).once_in_quick(),
            write(4, 4096),
            write(2, 13),
            write(3, 203).with_all_checks(),
        ]
    }
