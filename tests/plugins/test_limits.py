"""What an engine does with the limits that a platform or a kernel plugin declares."""

import logging

import msgspec
import pytest

from manyrail import LLM, SamplingParams, sdk
from manyrail.config.engine import EngineSettings
from manyrail.discovery import discover
from manyrail.planning.limits import KernelUse
from manyrail.reference.kernels import REFERENCE_KERNELS
from manyrail.server.check import check_start
from manyrail.worker.kernel_selector import Suppliers
from tests.support.platforms import Accelerator, entry, plugin

SETTINGS = {"platform": "reference", "max_model_len": 128, "max_num_seqs": 4, "num_kv_blocks": 20}


def limited(contract, **limits):
    return type("Limited", (REFERENCE_KERNELS[contract],), {"limits": sdk.Limits(**limits)})


@pytest.fixture(params=["start", "check"])
def warnings_of(request, monkeypatch, caplog, tiny):
    """Starts an engine, or checks its settings, with these kernels. Gives what it warns of."""
    monkeypatch.setattr(logging.getLogger("manyrail"), "propagate", True)

    def start(*kernels, platforms=(), model=tiny, **settings):
        probe = sdk.Probe(True, "as the test says")
        extra = sdk.KernelEntry(
            name="acme",
            platform="reference",
            probe=lambda: probe,
            create=lambda _: sdk.KernelSet(kernels),
        )
        found = discover()
        found.register(plugin(platforms, [extra]))
        for module in ("frontend.llm", "server.check"):
            monkeypatch.setattr(f"manyrail.{module}.discover", lambda: found)
        caplog.clear()
        if request.param == "check":
            check_start(EngineSettings(model=str(model), **SETTINGS | settings))
        else:
            with LLM(model, **SETTINGS | settings) as llm:
                llm.generate("a", SamplingParams(max_tokens=1))
        return list(dict.fromkeys(text for text in caplog.messages if "limit of" in text))

    return start


def test_each_size_beyond_a_kernels_limit_is_named_with_both_numbers(warnings_of):
    warnings = warnings_of(
        limited(sdk.Attention, context=64, num_blocks=20, cache_bytes=1000, head_size=12),
        limited(sdk.Lora, num_tokens=8),
        limited(sdk.DrawTokens, num_seqs=3),
        limited(sdk.Route, num_seqs=1),  # which this model does not use
        enable_lora=True,
        max_num_batched_tokens=32,
        kv_cache_dtype="float32",
        block_size=16,
    )

    layer_bytes = 20 * 16 * 2 * 2 * 12 * 4  # blocks, tokens, K and V, heads, features, float32
    assert sorted(warnings) == [
        f"{axis} can reach {size:,}, but acme's {op} kernel declares a limit of {limit:,}, "
        f"so results may be wrong; lower {setting}"
        for axis, size, op, limit, setting in [
            ("cache_bytes", layer_bytes, "attention", 1000, "kv_cache_memory_bytes"),
            ("context", 128, "attention", 64, "max_model_len"),
            ("num_seqs", 4, "draw_tokens", 3, "max_num_seqs"),
            ("num_tokens", 32, "lora", 8, "max_num_batched_tokens"),
        ]
    ]


def test_a_layer_that_is_too_large_for_a_kernel_falls_back(warnings_of, checkpoint):
    warnings = warnings_of(
        limited(sdk.Attention, window=20, context=1),  # never built, so its context is no matter
        limited(sdk.Norm, in_features=71),
        model=checkpoint("mistral"),
    )

    assert warnings == [
        f"acme declined {op}, which falls to the next supplier: "
        f"{axis} is {size}, and it declares a limit of {size - 1}"
        for op, axis, size in [("attention", "window", 21), ("norm", "in_features", 72)]
    ]


def test_a_platforms_limits_hold_for_every_layer(warnings_of, checkpoint):
    limits = sdk.Limits(num_experts=3, heads_per_kv_head=2, rope_base=100, context=128)
    device = entry("device", lambda: Accelerator(limits=limits))

    warnings = warnings_of(platforms=[device], platform="device", model=checkpoint("mixtral"))

    assert [warning.partition(", so")[0] for warning in warnings] == [
        "heads_per_kv_head can reach 3, but the device platform declares a limit of 2",
        "num_experts can reach 4, but the device platform declares a limit of 3",
        "rope_base can reach 1,000,000, but the device platform declares a limit of 100",
    ]


def test_limits_reach_the_planner_from_another_process():
    use = KernelUse(op="a", supplier="b", limits=sdk.Limits(cache_bytes=2**63), sizes={"window": 1})

    assert msgspec.msgpack.decode(msgspec.msgpack.encode(use), type=KernelUse) == use


@pytest.mark.parametrize("limit", [0, -1, 1e6, True, "8k", 2**64])
def test_a_limit_is_a_positive_int(limit):
    with pytest.raises(sdk.PlatformError, match="the limit on context must be a positive int"):
        sdk.Limits(context=limit)


def test_a_dict_of_axes_is_refused_but_a_kernels_own_attribute_is_left_alone():
    def offer(limits):
        kernel = type("Own", (REFERENCE_KERNELS[sdk.Norm],), {"limits": limits})
        return next(Suppliers({"acme": sdk.KernelSet([kernel])}).candidates(sdk.Norm))

    assert offer((-7.0, 7.0)).limits == sdk.Limits()
    with pytest.raises(sdk.PlatformError, match=r"must be an sdk\.Limits"):
        offer({"context": 8})
    with pytest.raises(sdk.PlatformError, match=r"must be an sdk\.Limits"):
        sdk.Capabilities(limits={"context": 8})
