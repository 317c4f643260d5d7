"""The parts of a decoder, in the patterns that OpenVINO's compiler fuses into one kernel each.

Activations are float32 in the graph. The compiler lowers them to the precision asked for.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from manyrail import sdk
from manyrail_openvino.runtime import ops, ov, share
from manyrail_openvino.weights import Linear

Node = Any


def constant(tensor: Tensor) -> Node:
    """A float32 copy of a small tensor."""
    return ops.constant(tensor.float().contiguous().numpy())


def matrix(weights: Linear) -> Node:
    """`[outputs, inputs]`. The compiler keeps its stored type, and widens it as it is read.

    A dense one shares the memory of `weights`, which must outlive the compiled model.
    """
    if isinstance(weights, sdk.QuantizedWeights):
        return _dequantized(weights)
    stored = ov.op.Constant(share(weights.weight), shared_memory=True)
    if weights.weight.dtype == torch.float32:
        return stored
    widened = ops.convert(stored, "f32")
    widened.set_rt_info("", "decompression_0")  # or it is folded into a float32 constant
    return widened


def linear(x: Node, weights: Linear) -> Node:
    y = ops.matmul(x, matrix(weights), transpose_a=False, transpose_b=True)
    return y if weights.bias is None else ops.add(y, constant(weights.bias))


def projections(x: Node, weights: Sequence[Linear], sizes: Sequence[int]) -> list[Node]:
    """One result of each size: from as many matrices, or from one that holds them all."""
    if len(weights) == len(sizes):
        return [linear(x, each) for each in weights]
    return list(ops.variadic_split(linear(x, weights[0]), -1, list(sizes)).outputs())


def rms_norm(x: Node, weights: sdk.NormWeights) -> Node:
    mean_square = ops.reduce_mean(ops.power(x, np.float32(2)), [-1], keep_dims=True)
    root = ops.sqrt(ops.add(mean_square, np.float32(weights.eps)))
    normalized = ops.multiply(x, ops.divide(np.float32(1), root))
    return ops.multiply(constant(weights.weight), normalized)


def rope(x: Node, cos: Node, sin: Node) -> Node:
    """Rotates `[tokens, heads, 1, head_size]` by `[tokens, 1, 1, head_size]`."""
    half = x.get_output_partial_shape(0)[3].get_length() // 2
    first = ops.slice(x, [0], [half], [1], [3])
    second = ops.slice(x, [half], [np.iinfo(np.int64).max], [1], [3])
    rotated = ops.concat([ops.multiply(second, np.float32(-1)), first], -1)
    return ops.add(ops.multiply(x, cos), ops.multiply(rotated, sin))


def paged_attention(
    qkv: Sequence[Node], caches: Sequence[Node], step: Sequence[Node], spec: sdk.AttentionSpec
) -> Node:
    """`qkv` are `[tokens, heads * head_size]`, and `step` has the fields of `StepInputs`."""
    *batch, max_context_len = step
    no_ints = _empty(ov.Type.i32)
    no_floats = _empty(ov.Type.f32)
    zero = ops.constant(np.int32(0))
    inputs = [
        *qkv,
        *caches,
        *batch,
        ops.constant(np.float32(spec.scale)),
        ops.constant(np.int32(spec.sliding_window or 0)),
        no_floats,  # ALiBi
        max_context_len,
        # The op's other features are off.
        no_ints,  # score aggregation
        *(no_ints, no_ints, no_floats),  # cache rotation
        *(no_floats, zero, zero),  # XAttention
        _empty(ov.Type.f32, rank=4),  # sinks
        *(zero, no_ints, no_ints, no_ints),  # adaptive eviction
        no_ints,  # token types
        *(_empty(ov.Type.u8), no_ints),  # a mask among the queries
    ]
    node = ov.op._PagedAttentionExtension([each.output(0) for each in inputs])
    for side in "kv":  # from these, the compiler gives the caches their shape
        node.set_rt_info(spec.num_kv_heads, f"num_{side}_heads")
        node.set_rt_info(spec.head_size, f"{side}_head_size")
    return node.output(0)


def _empty(element_type: Any, rank: int = 1) -> Node:
    return ov.op.Constant(element_type, ov.Shape([0] * rank), [])


def _dequantized(weights: sdk.QuantizedWeights) -> Node:
    """`(unsigned code - zero point) * scale`, the one form that has the compiler's fast kernels."""
    output_size, input_size = weights.shape
    is_grouped = weights.scales.shape[1] > 1
    # Its groups are all of one size, so a short last group makes each of them several.
    group_size = math.gcd(weights.group_size, input_size) if is_grouped else input_size
    groups = [input_size // group_size] if is_grouped else []

    def by_group(values: Tensor) -> Node:
        if is_grouped:
            values = values.repeat_interleave(weights.group_size // group_size, 1)[:, : groups[0]]
        return constant(values.reshape(output_size, *groups, 1))

    if weights.layout == "int8":
        code_type = ov.Type.u8
        middle = 128
        unsigned = weights.codes.view(torch.uint8) ^ middle
    else:
        code_type = ov.Type.u4
        middle = 8
        unsigned = weights.codes
    shape = ov.Shape([output_size, *groups, group_size])
    raw = unsigned.contiguous().numpy()
    codes = ov.op.Constant(ov.Tensor(raw, shape, code_type), shared_memory=False)

    scales = weights.scales.float()
    if weights.offsets is None:
        zero_point = ov.op.Constant(code_type, ov.Shape([1] * len(shape)), [middle])
        zero_point = ops.convert(zero_point, "f32")
    else:
        offsets = weights.offsets.float()
        # Where only the offset counts, a scale this small leaves the code below float32's last bit.
        scales = scales.where(scales != 0, offsets * 2**-34)
        zero_point = by_group(middle - (offsets / scales).where(scales != 0, 0))
    values = ops.multiply(ops.subtract(ops.convert(codes, "f32"), zero_point), by_group(scales))
    return ops.reshape(values, [output_size, input_size], False) if is_grouped else values
