"""Each quantized type, against the `gguf` package's decoding of the same random bytes."""

from dataclasses import replace

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as GgmlType

from manyrail.checkpoints.gguf.blocks import BLOCK_TYPES
from manyrail.checkpoints.gguf.file import GgufFile
from manyrail.checkpoints.gguf.quantized import stream_quantized
from manyrail.checkpoints.projection import Projection, merge_projections
from manyrail.checkpoints.quantized import streaming
from manyrail.layers.runtime.op_factory import OpFactory
from manyrail.sdk.errors import CheckpointError
from manyrail_conformance.oracle.quantized import dequantize, multiply_factors
from tests.gguf.support import write

EXACT = {"Q8_0", "Q4_0", "Q5_0", "IQ4_NL"}
ROWS, INPUTS = 7, 512


def random_rows(kind, largest):
    """Random in every bit, but for blocks whose weights would be larger."""
    size, num_bytes = gguf.GGML_QUANT_SIZES[kind]
    blocks = np.random.default_rng(0).integers(256, size=(4000, num_bytes), dtype=np.uint8)
    with np.errstate(all="ignore"):
        usable = blocks[np.abs(gguf.dequantize(blocks, kind)).max(1) < largest]
    return usable[: ROWS * INPUTS // size].reshape(ROWS, -1)


def store(folder, data, kind):
    return GgufFile(write(folder / "one.gguf", {}, {"x": (data, kind)})).tensors["x"]


@pytest.mark.parametrize("largest", [0.1, 1000])  # the first has scales that are subnormal
@pytest.mark.parametrize("kind", BLOCK_TYPES, ids=lambda kind: kind.name)
def test_a_type_keeps_its_values(kind, largest, tmp_path, monkeypatch):
    monkeypatch.setattr(streaming, "_VALUES_PER_READ", 4 * INPUTS)
    data = random_rows(kind, largest)
    stream = stream_quantized(store(tmp_path, data, kind), INPUTS, ROWS - 1, INPUTS)
    read = streaming.read_whole(stream)
    assert read.shape == (ROWS - 1, INPUTS) and read.scales.dtype == torch.float16

    codes = read.codes.numpy().astype(np.float64)
    assert read.layout == "int4" or np.isin(codes, stream.code_values).all()
    assert list(stream.code_values) == sorted(stream.code_values)
    if read.layout == "int4":
        codes = np.stack([codes % 16, codes // 16], -1).reshape(read.shape) - 8
    scaled = codes * read.scales.numpy().repeat(read.group_size, 1)
    offsets = (
        0 if read.offsets is None else read.offsets.double().numpy().repeat(read.group_size, 1)
    )
    error = np.abs(scaled + offsets - gguf.dequantize(data[1:], kind))
    assert (error <= (np.abs(scaled) + np.abs(offsets)) * 2**-11 * (kind.name not in EXACT)).all()


def test_a_scale_that_is_no_number_is_blamed_on_the_file(tmp_path):
    stored = store(tmp_path, np.full((1, 20), 255, np.uint8), GgmlType.Q4_1)
    with pytest.raises(CheckpointError, match=r"one\.gguf is corrupt: x has scales"):
        streaming.read_whole(stream_quantized(stored, 0, 1, 32))


@pytest.fixture(params=["streamed", "whole"])
def load(request, tmp_path_factory):
    """Returns a projection of random blocks, and the `gguf` package's decoding of them."""

    def load(kind):
        data = random_rows(kind, 1000)
        read = stream_quantized(store(tmp_path_factory.mktemp("x"), data, kind), 0, ROWS, INPUTS)
        if request.param == "whole":
            read = streaming.read_whole(read)
        return Projection(read), torch.from_numpy(gguf.dequantize(data, kind))

    return load


def by_factors(projection):
    """The weight as a kernel that keeps the factors sees it."""
    read = projection.read()
    scales = multiply_factors(**vars(read.factored_scales), group_size=read.group_size)
    offsets = read.code_shift * scales
    if read.factored_offsets:
        offsets += multiply_factors(**vars(read.factored_offsets), group_size=read.group_size)
    return dequantize(read.layout, read.codes, read.group_size, scales, offsets).float()


@pytest.mark.parametrize("name", ["Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_XS"])
def test_factors_give_the_exact_weights_through_slices_and_merges(name, load, monkeypatch):
    monkeypatch.setattr(streaming, "_VALUES_PER_READ", INPUTS)
    whole, expected = load(GgmlType[name])
    assert by_factors(whole).equal(expected)

    order = torch.tensor([5, 0, 3])
    (merged,) = merge_projections([whole.select_outputs(order), whole.select_outputs(slice(1, 3))])
    shard = merged.with_bias(torch.ones(5)).with_round_inputs(True).select_inputs(slice(256, 512))
    assert by_factors(shard).equal(expected[[5, 0, 3, 1, 2], 256:])


def test_factors_are_dropped_where_they_would_not_hold(load):
    whole, _ = load(GgmlType.Q4_K)
    unfactored, _ = load(GgmlType.Q4_1)
    (merged,) = merge_projections([whole, unfactored])
    ops = OpFactory(lambda contract, gate_up, down, activation: down, torch.device("cpu"))
    changed = [
        whole.select_inputs(slice(128, 512)).read(),
        whole.select_inputs(slice(0, 384)).read(),
        merged.read(),
        replace(whole.read(), scales=-whole.read().scales),
        *ops.experts([[whole], [whole]], [whole, unfactored], "silu"),
    ]
    for read in changed:
        assert (read.factored_scales, read.factored_offsets, read.code_shift) == (None, None, 0)

    with pytest.raises(ValueError, match="the factors must have the shapes"):
        merged.read().with_factors(whole.read().factored_scales, whole.read().factored_offsets)
    with pytest.raises(ValueError, match="offsets need factors"):
        whole.read().with_factors(whole.read().factored_scales)
