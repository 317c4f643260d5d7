"""Turns a layer of each safetensors format into one of the three layouts."""

import torch
from torch import Tensor

from manyrail.checkpoints.projection import Projection
from manyrail.checkpoints.quantized.layer import StoredLayer
from manyrail.checkpoints.quantized.packing import unpack
from manyrail.sdk import QuantizedWeights

_ONE_IN_EACH_CODE = {4: 0x11111111, 8: 0x01010101}


def read_awq(layer: StoredLayer) -> Projection:
    def by_output(part: str, rows: int) -> Tensor:
        codes = unpack(layer.read(part, torch.int32, rows, layer.words(layer.outputs)), 4)
        # A word holds its four even outputs, and then the four odd ones.
        return codes.view(rows, -1, 2, 4).transpose(2, 3).reshape(rows, -1).t()[: layer.outputs]

    scales = layer.shaped("scales", layer.scales("scales"), layer.groups, layer.outputs)
    codes, zeros = by_output("qweight", layer.inputs), by_output("qzeros", layer.groups)
    return layer.integers(codes, scales.t(), zeros)


def read_gptq(layer: StoredLayer, zeros_less_one: bool) -> Projection:
    outputs, inputs, bits = layer.outputs, layer.inputs, layer.scheme.bits
    codes = layer.read("qweight", torch.int32, layer.words(inputs), outputs)
    zeros = layer.read("qzeros", torch.int32, layer.groups, layer.words(outputs))
    if zeros_less_one:  # by whole words, as it was taken off: a zero of 0 borrows from the next
        zeros = zeros + _ONE_IN_EACH_CODE[bits]
    return layer.integers(
        unpack(codes.t().contiguous(), bits)[:, :inputs],
        layer.shaped("scales", layer.scales("scales"), layer.groups, outputs).t(),
        unpack(zeros, bits)[:, :outputs].t(),
        layer.input_order("g_idx"),
    )


def read_fp8(layer: StoredLayer) -> Projection:
    """Also compressed-tensors' FP8."""
    codes = layer.read("weight", torch.float8_e4m3fn, layer.outputs, layer.inputs)
    if (codes.view(torch.uint8) & 127).max() == 127:
        raise layer.fault("weight", "holds NaN")
    if layer.has("weight_zero_point") and layer.take("weight_zero_point").float().any():
        raise layer.fault("weight_zero_point", "must be zero for FP8")
    part = "weight_scale_inv" if layer.has("weight_scale_inv") else "weight_scale"  # both multiply
    scales = layer.by_group(part, layer.scales(part))
    return Projection(QuantizedWeights("fp8", codes, layer.group_size, scales))


def read_compressed_integers(layer: StoredLayer) -> Projection:
    outputs, inputs = layer.outputs, layer.inputs
    if layer.has("weight_shape") and layer.take("weight_shape").tolist() != [outputs, inputs]:
        raise layer.fault("weight_shape", f"is not {(outputs, inputs)}, as config.json implies")
    if layer.has("weight"):
        codes = _unsigned(layer, "weight", layer.read("weight", torch.int8, outputs, inputs))
    else:
        words = layer.read("weight_packed", torch.int32, outputs, layer.words(inputs))
        codes = unpack(words, layer.scheme.bits)[:, :inputs]
    scales = layer.by_group("weight_scale", layer.scales("weight_scale"))
    order = layer.input_order("weight_g_idx")
    return layer.integers(codes, scales, _compressed_zeros(layer), order)


def _compressed_zeros(layer: StoredLayer) -> Tensor | None:
    part = "weight_zero_point"
    if not (layer.scheme.has_zeros or layer.has(part)):
        return None
    if (zeros := layer.take(part)).dtype != torch.int32:
        return layer.by_group(part, _unsigned(layer, part, zeros))
    layer.shaped(part, zeros, layer.words(layer.outputs), layer.groups)
    return unpack(zeros.t(), layer.scheme.bits)[:, : layer.outputs].t()


def _unsigned(layer: StoredLayer, part: str, signed: Tensor) -> Tensor:
    bits, middle = layer.scheme.bits, 1 << (layer.scheme.bits - 1)
    if signed.dtype != torch.int8:
        raise layer.fault(part, f"is stored as {signed.dtype}, which is not supported")
    unsigned = signed.view(torch.uint8) + middle
    if bits < 8 and (unsigned >> bits).any():
        raise layer.fault(part, f"holds values of more than {bits} bits")
    return unsigned
