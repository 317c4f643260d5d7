"""The parts that the engine's tests do not reach with every input."""

import pytest
import torch

from manyrail import sdk
from manyrail.reference.quantized import QuantizedMatrix
from manyrail_openvino import nodes
from manyrail_openvino.runtime import ops, ov
from manyrail_openvino.sampler import Sampler

OUTPUTS = 48
INPUTS = 160


def run_linear(weights, x):
    """The result, and the types of the constants that the compiled layer holds its matrix in."""
    parameter = ops.parameter([-1, INPUTS], ov.Type.f32)
    model = ov.Model([nodes.linear(parameter, weights)], [parameter])
    properties = {"INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0}
    compiled = ov.Core().compile_model(model, "CPU", properties)
    [layer] = [
        node
        for node in compiled.get_runtime_model().get_ops()
        if node.get_rt_info()["layerType"].astype(str) == "FullyConnected"
    ]
    return torch.from_numpy(compiled(x.numpy())[0]), layer.get_input_element_type(1)


@pytest.mark.parametrize("has_offsets", [False, True])
@pytest.mark.parametrize("group_size", [32, 64, INPUTS])  # 64 leaves a short group
@pytest.mark.parametrize("layout", ["int4", "int8"])
def test_quantized_matrices_are_right_and_stay_quantized(layout, group_size, has_offsets):
    torch.manual_seed(0)
    if layout == "int4":
        codes = torch.randint(256, (OUTPUTS, INPUTS // 2), dtype=torch.uint8)
    else:
        codes = torch.randint(-128, 128, (OUTPUTS, INPUTS), dtype=torch.int8)
    scales, offsets = torch.randn(2, OUTPUTS, -(-INPUTS // group_size)).half()
    scales[:2] = 0
    offsets[0] = 0
    weights = sdk.QuantizedWeights(
        layout, codes, group_size, scales, offsets if has_offsets else None
    )
    x = torch.randn(5, INPUTS)

    actual, stored_type = run_linear(weights, x)
    dense = QuantizedMatrix(weights, x.device).dequantize_rows(torch.arange(OUTPUTS))
    expected = x.double() @ dense.double().T
    assert ((actual - expected).abs() <= 1e-5 * expected.abs().amax(0)).all()
    assert stored_type == (ov.Type.u4 if layout == "int4" else ov.Type.u8)


def test_a_16_bit_matrix_is_not_widened_in_memory():
    weights = sdk.LinearWeights(torch.randn(OUTPUTS, INPUTS).bfloat16())
    assert run_linear(weights, torch.randn(5, INPUTS))[1] == ov.Type.bf16


def test_greedy_sampling_takes_the_first_of_a_tie_and_refuses_what_is_not_finite():
    inf, nan = torch.inf, torch.nan
    logits = torch.tensor([[1, 3, 3], [-inf, 0, -1], [5, nan, 1], [0, inf, 1], [-inf, -inf, -inf]])
    context = sdk.OpContext(logits.device, logits.dtype, torch.int32, None, None, lambda _: None)
    batch = sdk.SamplingBatch(*[None] * 5, all_greedy=True, any_filter=False)
    assert Sampler(context)(logits, batch).tolist() == [1, 1, *[sdk.NO_TOKEN] * 3]
