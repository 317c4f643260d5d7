"""The accounting and the reports of `--perf`. No test here asserts a time."""

import json
from dataclasses import replace

import pytest
import torch
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

from manyrail import sdk
from manyrail_conformance.harness.context import CaseContext
from manyrail_conformance.harness.platform import PlatformUnderTest
from manyrail_conformance.perf import benchmark, clock, models, peaks
from manyrail_conformance.perf.models import MODELS, ModelShape
from manyrail_conformance.perf.workload import Setup, Step
from manyrail_conformance.report import read_report
from manyrail_conformance.timings import Peaks, SpeedTable, Timing

DENSE = ModelShape(
    num_layers=3,
    hidden_size=64,
    intermediate_size=96,
    num_heads=4,
    num_kv_heads=2,
    head_size=32,
    vocab_size=400,
)
MOE = replace(DENSE, qk_norm=True, num_experts=8, top_k=2)
TINY = {"dense": DENSE, "moe": MOE, "dense4": replace(DENSE, int4=True)}
TINY["moe4"] = replace(MOE, int4=True)
LAYERS = [(model, layer) for model, shape in TINY.items() for layer in shape.layers()]
DECODE = Step(num_seqs=3, num_queries=1, context=48)
PREFILL = Step(num_seqs=1, num_queries=20, context=48)


@pytest.fixture(scope="module")
def reference():
    return PlatformUnderTest("reference")


@pytest.fixture
def setup(reference):
    return Setup(CaseContext(reference, "perf", kernel_sets={}, seed=0))


@pytest.fixture
def tiny_models(monkeypatch):
    monkeypatch.setattr(benchmark, "MODELS", TINY)
    monkeypatch.setattr(benchmark, "_MAX_COPIES", 2)
    monkeypatch.setattr(models, "CONTEXT", 48)
    monkeypatch.setattr(clock, "_MAX_ROUNDS", 1)
    monkeypatch.setattr(clock, "_MIN_BUFFER_BYTES", 2**16)
    monkeypatch.setattr(clock, "_host_cache_bytes", lambda: 0)
    monkeypatch.setattr(peaks, "_ROUND_SECONDS", 1e-9)
    monkeypatch.setattr(peaks, "_MATRIX_SIZES", (64,))


def tensor_bytes(*values):
    """Of every tensor in these lists, tuples and weights."""
    leaves = tree_leaves(values)
    weights = [each for each in leaves if hasattr(each, "bias")]
    leaves += [value for each in weights for value in vars(each).values()]
    return sum(each.nbytes for each in leaves if isinstance(each, torch.Tensor))


@pytest.mark.parametrize("step", [DECODE, PREFILL], ids=str)
@pytest.mark.parametrize(("model", "layer"), LAYERS)
def test_flops_are_those_that_torch_counts_in_the_reference(setup, model, layer, step):
    workload = TINY[model].layers()[layer].workload
    call = workload.bind(setup, setup.build(workload.contract, *workload.arguments(setup)), step)

    with FlopCounterMode(display=False) as counter:
        call()

    counted = counter.get_total_flops()
    if layer == "experts":  # the reference runs every expert on every token
        counted = counted * MOE.top_k // MOE.num_experts
    if layer == "attention":  # and computes the scores that it masks
        mask = torch.ones(step.num_queries, step.context).tril(step.context - step.num_queries)
        counted = counted * int(mask.sum()) // mask.numel()
    assert workload.cost(setup, step).flops == counted


@pytest.mark.parametrize("step", [DECODE, PREFILL], ids=str)
@pytest.mark.parametrize(("model", "layer"), [each for each in LAYERS if each[1] != "attention"])
def test_bytes_are_those_of_the_weights_inputs_and_outputs(setup, model, layer, step):
    workload = TINY[model].layers()[layer].workload
    arguments = workload.arguments(setup)
    kernel = setup.build(workload.contract, *arguments)
    inputs = []

    def record(*given):
        inputs.extend(given)
        return kernel(*given)

    workload.bind(setup, record, step)()

    used = arguments
    if layer == "embedding":
        used = arguments[0][inputs[0]]
    if layer == "rope":
        used = (*arguments[:-1], arguments[-1][inputs[2].unique()])
    if layer == "experts":
        used = [(arguments[0][index], arguments[1][index]) for index in inputs[1].unique()]
    assert workload.cost(setup, step).num_bytes == tensor_bytes(used, inputs, kernel(*inputs))


@pytest.mark.parametrize("step", [DECODE, PREFILL], ids=str)
def test_attentions_bytes_are_its_blocks_inputs_and_output(setup, step):
    workload = DENSE.layers()["attention"].workload
    kernel = setup.build(sdk.Attention, *workload.arguments(setup))
    output = workload.bind(setup, kernel, step)()

    blocks = kernel.export_blocks(range(step.num_seqs * step.context // setup.block_size))
    qkv = DENSE.layers()["qkv_proj"].workload.out_features * step.num_tokens
    expected = blocks.nbytes + qkv * output.itemsize + output.nbytes
    assert workload.cost(setup, step).num_bytes == expected


@pytest.mark.parametrize(
    ("model", "family"), [("dense_8b", "LlamaConfig"), ("moe_30b", "Qwen3MoeConfig")]
)
def test_a_step_has_every_parameter_of_transformers_model(model, family):
    import transformers

    shape = replace(MODELS[model], num_layers=2)
    config = getattr(transformers, family)(
        num_hidden_layers=shape.num_layers,
        hidden_size=shape.hidden_size,
        intermediate_size=shape.intermediate_size,
        moe_intermediate_size=shape.intermediate_size,
        num_attention_heads=shape.num_heads,
        num_key_value_heads=shape.num_kv_heads,
        head_dim=shape.head_size,
        vocab_size=shape.vocab_size,
        num_experts=shape.num_experts,
    )
    with torch.device("meta"):
        network = transformers.AutoModelForCausalLM.from_config(config)

    layers = shape.layers()
    del layers["embedding"]  # of which a step reads only a few rows
    num_bytes = sum(each.workload.weight_bytes * each.num_calls for each in layers.values())
    assert num_bytes == 2 * network.num_parameters(exclude_embeddings=True)


def test_a_run_fills_every_report(conformance, install, tiny_models, tmp_path):
    install(
        """
        class AddNorm(sdk.AddNorm):
            def __init__(self, context, weights):
                pass

            def __call__(self, x, residual):
                return x, residual

        class Rope(sdk.Rope):
            def __init__(self, context, table):
                raise sdk.Unsupported("no <i>sines</i>")

            __call__ = None

        KERNELS = [AddNorm, Rope]
        """
    )
    cases = ("--case=perf/dense", "--case=perf/moe/experts")

    run = conformance("--platform", "acme", "--perf", *cases, "--html", tmp_path / "page.html")

    assert run.code == 0
    assert run.report["proved"] == {}
    assert run.cases["perf/dense/mlp"]["repeat"].endswith("--perf --case perf/dense/mlp")
    (tmp_path / "kept.json").write_text(json.dumps(run.report))
    report = read_report(tmp_path / "kept.json")
    assert json.loads(report.to_json()) == run.report
    speed = report.perf
    for timing in speed.timings:
        memory_share = timing.num_bytes / timing.seconds / speed.peaks.bytes_per_second
        compute_share = timing.flops / timing.seconds / speed.peaks.flops_per_second
        assert timing.roofline_share == pytest.approx(max(memory_share, compute_share))
        assert timing.bound == ("memory" if memory_share > compute_share else "compute")
        assert (timing.step_share is None) == (timing.model == "moe")
        assert (timing.supplier == "acme") == (timing.layer == "norm") == (not timing.fallback)
    assert sum(timing.step_share or 0 for timing in speed.timings) == pytest.approx(3)
    html = (tmp_path / "page.html").read_text(encoding="utf-8")
    assert all(heading in html and heading in run.output for heading in speed.by_step())
    assert "acme declined rope: no <i>sines</i>" in run.output
    assert "acme declined rope: no &lt;i&gt;sines" in html
    assert "| Measured | bandwidth " in conformance("matrix", tmp_path / "kept.json").output


def test_the_cpu_replays_its_decodes_from_graphs(conformance, tiny_models):
    run = conformance("--platform", "cpu", "--perf", "--case", "perf/moe4")

    eager = {timing["layer"] for timing in run.report["perf"]["timings"] if not timing["captured"]}
    assert run.report["summary"]["passed"] == len(MOE.layers())
    assert eager == {"lm_head", "sampler"}


def test_steps_fit_the_platform_and_a_layer_that_does_not_is_left_out(
    conformance, install, tiny_models
):
    install(
        """
        KERNELS = []
        CAPABILITIES = sdk.Capabilities(
            token_buckets=(4, 16),
            static_shapes=True,
            head_sizes=(64,),
            limits=sdk.Limits(context=32, vocab_size=100),
        )
        """
    )

    run = conformance("--platform", "acme", "--perf", "--case", "perf/dense")

    left_out = [name for name, case in run.cases.items() if case["outcome"] != "passed"]
    assert (run.code, left_out) == (0, ["perf/dense/attention", "perf/dense/sampler"])
    timings = run.report["perf"]["timings"]
    steps = {"decode of 4", "decode of 16", "prefill of 16"}
    assert {timing["step"].removesuffix(" at context 32") for timing in timings} == steps
    assert all(timing["step_share"] is None for timing in timings)


def test_an_emulator_is_not_timed(conformance, install):
    emulated = "sdk.PlatformEntry(name='acme', probe=lambda: PROBE, create=create, emulate=create)"
    install(entry=f"manyrail_platforms = sdk.hookimpl(lambda: [{emulated}])")

    run = conformance("--platform", "acme", "--emulate", "--perf", "--case", "perf/dense_8b/mlp")

    assert run.report["perf"] is None
    assert run.cases["perf/dense_8b/mlp"]["detail"] == "an emulator's times mean nothing"


def test_a_platform_of_whole_models_is_not_timed(conformance, install):
    install(
        entry="""
def create(_options, create=create):
    class Whole(type(create(None))):
        def load_model(self, checkpoint):
            raise sdk.Unsupported("it has no graph")

    return Whole()
"""
    )

    run = conformance("--platform", "acme", "--perf", "--case", "perf/dense_8b/mlp")

    assert "runs whole models" in run.cases["perf/dense_8b/mlp"]["detail"]


def test_a_perf_case_needs_the_flag(conformance):
    assert "needs --perf" in conformance("--platform", "cpu", "--case", "perf/dense_8b").error


def test_the_most_to_gain_comes_first_and_no_share_is_clipped():
    def timing(op, num_calls, seconds, roofline_share, fallback=""):
        return Timing(
            model="m",
            step="s",
            layer=op,
            op=op,
            supplier="reference" if fallback else "acme",
            fallback=fallback,
            num_calls=num_calls,
            num_bytes=1,
            flops=0,
            seconds=seconds,
            bound="memory",
            roofline_share=roofline_share,
            step_share=num_calls * seconds,
        )

    timings = [timing("a", 1, 0.5, 1.2), timing("b", 1, 0.3, 0.9), timing("c", 20, 0.01, 0.5, "no")]
    measured = Peaks(bytes_per_second=1, bandwidth_probe="", flops_per_second=1, flops_probe="")
    speed = SpeedTable(peaks=measured, timings=timings)

    assert [each.cells() for each in speed.by_step()["m, s: 1,000.0 ms a step"]] == [
        ["c", "c", "reference*", "200.00", "50% mem", "20.0%", "10.0%"],
        ["b", "b", "acme", "300.00", "90% mem", "30.0%", "3.0%"],
        ["a", "a", "acme", "500.00", "120% mem", "50.0%", "-10.0%"],
    ]
    assert speed.write_next() == "c (10.0%, fallback), b (3.0%)"
