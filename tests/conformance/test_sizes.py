"""What a run proves of each size, and how large cases treat limits and memory."""

import json
import mmap
from functools import partial

import psutil
import pytest
import torch

from manyrail import sdk
from manyrail_conformance.harness.assertions import Mismatch
from manyrail_conformance.harness.case import Case
from manyrail_conformance.harness.context import CaseContext
from manyrail_conformance.harness.leaks import expect_no_leak
from manyrail_conformance.harness.memory import require_memory, sparse_zeros
from manyrail_conformance.harness.platform import PlatformUnderTest
from manyrail_conformance.report import Report, Result
from manyrail_conformance.runner.suite import RunOptions, Suite

RELU = """
import torch

CAPABILITIES = sdk.Capabilities(dtypes=("float32",), limits=sdk.Limits(context=4096))

class Activation(sdk.Activation):
    limits = sdk.Limits(num_tokens=300, in_features=64)

    def __init__(self, context, kind, gated):
        pass

    def __call__(self, x):
        return x.relu() if len(x) <= {right_up_to} else x

KERNELS = [Activation]
"""


def relu(ctx, num_tokens, fit=False):
    num_tokens = ctx.fit("num_tokens", num_tokens) if fit else num_tokens
    ctx.at_scale(num_tokens=num_tokens)
    x = ctx.randn(num_tokens, 8, dtype=torch.float32)
    kernel = ctx.build_kernel(torch.float32, sdk.Activation, "relu", False)
    ctx.expect_equal("relu", kernel(x.clone()), x.clamp(min=0))


@pytest.fixture
def relu_cases(only_cases):
    only_cases(
        Case("ops/relu/small", partial(relu, num_tokens=10), "activation"),
        Case("ops/relu/beyond", partial(relu, num_tokens=1000), "activation"),
        Case("ops/relu/fitted", partial(relu, num_tokens=1000, fit=True), "activation"),
    )


def test_a_case_shrinks_to_a_limit_and_proves_it(conformance, install, relu_cases):
    install(RELU.format(right_up_to=300))

    run = conformance("--platform", "acme")

    assert [case["outcome"] for case in run.cases.values()] == ["passed", "unsupported", "passed"]
    assert "1,000, and the declared limit is 300" in run.cases["ops/relu/beyond"]["detail"]
    assert run.report["proved"] == {"num_tokens": {"largest": 300, "by_op": {"activation": 300}}}
    unreached = [(each["owner"], each["axis"]) for each in run.report["unreached_limits"]]
    assert unreached == [("platform", "context"), ("activation", "in_features")]


def test_every_report_flags_a_limit_that_is_untrue(conformance, install, relu_cases, tmp_path):
    install(RELU.format(right_up_to=256))

    run = conformance("--platform", "acme", "--html", tmp_path / "page.html")
    (tmp_path / "kept.json").write_text(json.dumps(run.report))
    matrix = conformance("matrix", tmp_path / "kept.json").output

    for text in (run.output, (tmp_path / "page.html").read_text(), matrix):
        assert "activation declares num_tokens up to 300; the run proved 10" in text
        assert "10: activation" in text


@pytest.mark.parametrize(
    ("other", "largest", "by_op"),
    [
        (("a", "passed", 900), 900, {"a": 900}),
        (("a", "fallback", 900), 500, {"a": 500}),
        (("a", "unsupported", 900), 500, {"a": 500}),
        (("a", "failed", 900), 500, {"a": 500}),
        (("a", "failed", 500), 100, {"a": 100}),
        (("a", "waived", 200), 100, {"a": 100}),
        (("a", "failed", None), None, None),
        (("b", "passed", 200), 500, {"a": 500, "b": 200}),
        (("b", "failed", 200), 100, {"a": 500}),
        (("b", "failed", None), 500, {"a": 500}),
    ],
)
def test_a_size_is_proved_only_by_a_pass_below_every_failure(other, largest, by_op):
    results = [
        Result(id="ops/x", op=op, outcome=outcome, sizes={"context": size} if size else {})
        for op, outcome, size in [("a", "passed", 100), ("a", "passed", 500), other]
    ]
    report = Report(platform="p", device="d", emulated=False, scope="full", cases=results)

    assert report.proved() == ([("context", largest, by_op)] if by_op else [])


def test_a_limit_that_rules_out_the_capabilities_fails(conformance, install):
    install(
        """
        CAPABILITIES = sdk.Capabilities(head_sizes=(64, 256), limits=sdk.Limits(head_size=128))
        KERNELS = []
        """
    )

    (case,) = conformance("--platform", "acme", "--case", "contract/limits").cases.values()

    assert case["outcome"] == "failed"
    assert "limits head_size to 128, below the 256" in case["detail"]


def test_lack_of_memory_is_no_failure_but_is_shown(conformance, only_cases):
    def runs_out(_ctx):
        raise torch.OutOfMemoryError("tried to allocate 9 GiB")

    only_cases(
        Case("ops/asks", partial(require_memory, device_bytes=2**50)),
        Case("ops/maps", lambda _ctx: sparse_zeros((2**60,), torch.uint8)),
        Case("ops/large", runs_out, large=True),
        Case("ops/small", runs_out),
    )

    run = conformance("--platform", "reference")

    assert [case["outcome"] for case in run.cases.values()] == [*["unsupported"] * 3, "failed"]
    assert run.output.count("not enough memory") == 3


@pytest.mark.parametrize(
    ("no_large", "patterns", "expected"),
    [
        (False, [], ["ops/small", "ops/big/a"]),
        (True, [], ["ops/small"]),
        (True, ["ops"], ["ops/small"]),
        (True, ["ops/big"], ["ops/big/a"]),
    ],
)
def test_no_large_runs_large_cases_only_by_name(only_cases, no_large, patterns, expected):
    only_cases(Case("ops/small", relu), Case("ops/big/a", relu, large=True))
    under_test = PlatformUnderTest("reference")
    under_test.emulate = True

    suite = Suite(under_test, RunOptions(patterns=patterns, no_large=no_large))

    assert [case.id for case in suite.cases] == expected


def test_a_run_without_the_large_cases_is_not_called_full(conformance, only_cases):
    only_cases(Case("ops/small", partial(relu, num_tokens=1)), Case("ops/big", relu, large=True))

    run = conformance("--platform", "reference", "--no-large")

    assert (list(run.cases), run.report["scope"]) == (["ops/small"], "partial")


def test_a_sparse_tensor_takes_only_the_pages_that_are_written():
    before = psutil.Process().memory_info().rss

    tensor = sparse_zeros((256, 2**24), torch.float32)  # 16 GiB
    tensor[:, -1] = 1

    assert tensor[:, -2:].sum(0).tolist() == [0, 256]
    assert psutil.Process().memory_info().rss - before < 2**26


@pytest.mark.parametrize(
    ("allocate", "kind"),
    [(partial(torch.ones, 1024), "host"), (partial(mmap.mmap, -1, 1), "mapped")],
)
def test_a_leak_is_told_from_a_cache_that_fills(allocate, kind):
    ctx = CaseContext(PlatformUnderTest("reference"), "leak", {}, seed=0)
    kept = []

    expect_no_leak(ctx, lambda: len(kept) < 40 and kept.append(allocate()))
    with pytest.raises(Mismatch, match=f"bytes of {kind} memory"):
        expect_no_leak(ctx, lambda: kept.append(allocate()))


def test_what_a_lagging_device_has_yet_to_read_is_no_leak(monkeypatch):
    ctx = CaseContext(PlatformUnderTest("reference"), "leak", {}, seed=0)
    in_flight = []
    monkeypatch.setattr(ctx.platform, "download", lambda _tensors: in_flight.clear)

    expect_no_leak(ctx, lambda: in_flight.append(mmap.mmap(-1, 1)))
    assert not in_flight
