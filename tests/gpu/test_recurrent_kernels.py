"""What the suite cannot reach of the recurrent kernels. They are emulated."""

import math
import tempfile
from unittest import mock

import numpy as np
import pytest
import torch

pytest.importorskip("triton")


from manyrail import sdk
from manyrail.reference.kernels import REFERENCE_KERNELS
from manyrail_kernels_cuda import TABLES
from manyrail_kernels_triton import recurrent
from manyrail_kernels_triton.emulator import EmulatedLauncher

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("seeded")]
CONTEXT = sdk.OpContext(
    torch.device("cpu"), torch.float32, torch.int32, EmulatedLauncher(TABLES["sm_90"]), None, None
)
NUM_TOKENS = 20  # more than a tile of the convolution, and four of the pool
# Each op's spec, the shapes of its weights, and those of a token's inputs. Scans take two tiles.
OPS = {
    "CausalConv": (sdk.CausalConvSpec(1, 130, 3, "silu", 2), [(130, 3), (130,)], [(130,)]),
    "GatedDeltaRule": (
        sdk.GatedDeltaRuleSpec(1, 1, 2, 100, 20),
        [(2,), (2, 1)],
        [(1, 100), (1, 100), (2, 20), (2, 1), (2,)],
    ),
    "Mamba2Scan": (
        sdk.Mamba2ScanSpec(1, 2, 20, 1, 100),
        [(2,), (2,), (2,)],
        [(2, 20), (2,), (1, 100), (1, 100)],
    ),
    "GatedPool": (sdk.GatedPoolSpec(1, 130, 3, overlaps=True), [(3, 260)], [(260,), (260,)]),
}


@pytest.fixture(autouse=True)
def _short_pool_tiles(monkeypatch):
    monkeypatch.setattr(recurrent, "_POOL_CONFIG", recurrent._POOL_CONFIG._replace(block_m=6))


def run_sequence(op, weights, inputs, blocks, states):
    """Advances the first block in place, with a snapshot in the second after the first token."""
    targets = [blocks[1], *[sdk.NO_STATE] * (len(inputs[0]) - 2), blocks[0]]
    arrays = [np.array(x, np.int32) for x in ([0, len(targets)], blocks[:1], targets)]
    op.import_blocks(blocks, states)
    op.load_weights(0, *weights)
    op.plan(sdk.StateBatch(*arrays), sdk.StateBatch(*map(torch.from_numpy, arrays)))
    return op(0, *inputs), op.export_blocks(blocks)


def matches_reference(name, first_block):
    spec, weight_shapes, input_shapes = OPS[name]
    weights = [torch.randn(shape) for shape in weight_shapes]
    inputs = [torch.randn(NUM_TOKENS, *shape) for shape in input_shapes]
    states = torch.randn(2, *spec.block_shape)
    if name == "GatedPool":
        inputs.append(torch.arange(NUM_TOKENS).int() + 4)  # from within a span
        states.abs_()  # a softmax's total is positive
    plain = REFERENCE_KERNELS[getattr(sdk, name)](CONTEXT, spec)
    plain.allocate(2)
    wanted = run_sequence(plain, weights, inputs, [0, 1], states)

    op = getattr(recurrent, name)(CONTEXT, spec)
    with tempfile.TemporaryFile() as file:  # sparse, so only the blocks in use take any room
        shape = (1, first_block + 2, *op.stored_shape)
        memory = torch.from_numpy(np.memmap(file, np.float32, "w+", shape=shape))
        with mock.patch.object(torch, "empty", return_value=memory):
            op.allocate(first_block + 2)
        found = run_sequence(op, weights, inputs, [first_block, first_block + 1], states)
    return all(torch.allclose(x, y, atol=2e-5) for x, y in zip(found, wanted, strict=True))


def test_programs_may_run_in_reverse_order():
    with mock.patch.object(EmulatedLauncher, "in_reverse", True):
        assert all(matches_reference(name, first_block=0) for name in OPS)


def test_offsets_into_the_cache_may_pass_int32():
    assert all(
        matches_reference(name, first_block=2**31 // math.prod(spec.block_shape) + 1)
        for name, (spec, _, _) in OPS.items()
    )


def test_tiny_and_huge_steps_keep_their_precision():
    dt = torch.tensor([-60.0, -17, -12, -7, 0, 30, 100])
    spec = sdk.Mamba2ScanSpec(1, len(dt), 1, 1, 1)
    op = recurrent.Mamba2Scan(CONTEXT, spec)
    op.allocate(2)
    ones = torch.ones(2, len(dt), 1)
    inputs = [ones, dt.repeat(2, 1), ones[:, :1], ones[:, :1]]
    weights = torch.zeros(3, len(dt))
    outputs, _ = run_sequence(op, weights, inputs, [0, 1], torch.zeros(2, *spec.block_shape))
    assert torch.allclose(outputs[0], torch.nn.functional.softplus(dt), rtol=1e-6, atol=0)
