"""Workloads, and their rooflines, against explicit arithmetic."""

from dataclasses import replace

import pytest
from safetensors import safe_open

from benchmarks.versus.peaks import Peaks
from benchmarks.versus.roofline import ModelShape, roofline_speed
from benchmarks.workloads import LONG, PREFILL, SHARED, Workload
from manyrail.checkpoints.source import ModelSource
from manyrail.discovery import discover
from manyrail.models.registry import read_model_config

SHAPE = ModelShape(
    1000, 100, tie_word_embeddings=True, query_width=10, key_width=5, windows=(None, None)
)
UNLIMITED = 1e30


@pytest.mark.parametrize("variant", ["llama", "qwen3-moe", "mixtral"])
def test_shape_counts_the_matrices_in_the_checkpoint(checkpoint, variant):
    folder = checkpoint(variant)
    sizes = {}
    for file in folder.glob("*.safetensors"):
        with safe_open(file, "pt") as tensors:
            stored = zip(tensors.keys(), map(tensors.get_tensor, tensors.keys()), strict=True)
            sizes |= {name: matrix.numel() for name, matrix in stored if matrix.ndim == 2}
    config = read_model_config(ModelSource.open(str(folder)), discover())
    shape = ModelShape.from_config(config)
    assert shape.weight_bytes(8) == sum(sizes.values())

    last_layer = f"model.layers.{config.num_layers - 1}."
    last_mlp = [name for name in sizes if name.startswith(last_layer) and "attn" not in name]
    counted = shape.last_mlp_weights + shape.num_experts * shape.last_expert_weights
    assert counted == sum(sizes[name] for name in last_mlp) > 0


@pytest.mark.parametrize(("bits", "matmul_peak"), [(16, 10), (8, 40)])
def test_prefill_is_bound_by_arithmetic(bits, matmul_peak):
    matmul_ops = 2 * (3 * 1000 + 100)
    attention_ops = 4 * 10 * 2 * (1 + 2 + 3)
    limit = roofline_speed(Workload("", 1, 3, 1), SHAPE, bits, Peaks(UNLIMITED, 10, 40))
    assert limit == pytest.approx(3 / (matmul_ops / matmul_peak + attention_ops / 10))


def test_the_last_mlp_counts_only_for_sampled_tokens():
    shape = replace(SHAPE, windows=(), last_mlp_weights=300)
    shape = replace(shape, expert_weights=10, last_expert_weights=5, num_experts=8, top_k=2)
    matmul_ops = 2 * (2 * (1020 + 100) + 4 * (700 + 2 * 5))
    limit = roofline_speed(Workload("", 2, 3, 1), shape, 16, Peaks(UNLIMITED, 1, 1))
    assert limit == pytest.approx(6 / matmul_ops)


@pytest.mark.parametrize(("bits", "weight_bytes"), [(16, 2200), (4, 550)])
def test_decode_is_bound_by_reads(bits, weight_bytes):
    read = 3 * weight_bytes + SHAPE.cache_bytes(2 + 3)
    limit = roofline_speed(Workload("", 1, 1, 3), SHAPE, bits, Peaks(7, UNLIMITED, UNLIMITED))
    assert SHAPE.cache_bytes(1) == 2 * 2 * 5 * 2
    assert limit == pytest.approx(3 / (read / 7))


def test_each_decode_reads_its_recurrent_state():
    shape = replace(SHAPE, windows=(), state_bytes=300)
    limit = roofline_speed(Workload("", 4, 1, 3), shape, 16, Peaks(1, UNLIMITED, UNLIMITED))
    assert limit == pytest.approx(12 / (3 * 2200 + 2 * 4 * 300))


def test_a_shared_prefix_is_computed_once_and_read_once():
    workload = Workload("", 4, 1, 2, shared_tokens=3)
    matmul_ops = 2 * ((3 + 4 + 4) * 1000 + 8 * 100)
    attention_ops = 4 * 10 * 2 * (1 + 2 + 3 + 4 * 4 + 4 * 5)
    read = 2 * 2200 + SHAPE.cache_bytes(3 + 4 * 2)
    by_arithmetic = roofline_speed(workload, SHAPE, 16, Peaks(UNLIMITED, 1, 1))
    assert by_arithmetic == pytest.approx(8 / (matmul_ops + attention_ops))
    assert roofline_speed(workload, SHAPE, 16, Peaks(1, UNLIMITED, UNLIMITED)) == pytest.approx(
        8 / read
    )


def test_the_fastest_unit_sets_the_limit():
    def limit(bfloat16_ops):
        return roofline_speed(
            Workload("", 1, 3, 1), SHAPE, 16, Peaks(UNLIMITED, 10, 40, bfloat16_ops)
        )

    assert limit(20) == pytest.approx(2 * limit(5))


def test_a_step_reads_only_the_experts_that_its_tokens_choose():
    shape = replace(SHAPE, expert_weights=10, num_experts=8, top_k=2)
    assert shape.weights_per_token() == 1020
    assert [shape.weights_read(tokens, 1) for tokens in (1, 2, 1000)] == [1120, 1135, 1180]
    assert replace(shape, last_expert_weights=4).weights_read(1000, 1) == 1100 + 8 * 6 + 2 * 4


def test_a_window_bounds_the_keys_attended():
    assert replace(SHAPE, windows=(None, 4)).keys_attended(10) == 14


def test_a_prefix_is_shared_within_a_run_and_not_between_runs():
    first = SHARED.prompts()
    second = SHARED.prompts()
    assert {len(prompt) for prompt in first} == {1056}
    assert len({tuple(prompt[:1024]) for prompt in first}) == 1
    assert len({tuple(prompt[1024:]) for prompt in first}) == 32
    assert first[0][:1024] != second[0][:1024]


def test_shrinking_keeps_the_kind_of_a_workload():
    assert PREFILL.shrunk(4) == Workload("prefill", 1, 128, 1)
    assert LONG.shrunk(128) == Workload("long", 2, 16, 2)
    assert SHARED.shrunk(1) == SHARED
