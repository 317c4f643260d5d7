"""The simulation is a guard only if it refuses and counts what it claims to."""

import numpy as np
import pytest
import torch

from manyrail import sdk
from manyrail.worker.kernel_selector import KernelBuilder, Suppliers
from manyrail_simulated.device import DEVICE
from manyrail_simulated.platform import SimulatedPlatform
from manyrail_simulated.stream import DeviceError, stream

platform = SimulatedPlatform()

WAITS = {
    "item": lambda x: x[0].item(),
    "truth": lambda x: bool(x[0] > 0),
    "tolist": lambda x: x.tolist(),
    "cpu": lambda x: x.cpu(),
    "copy to the host": lambda x: torch.empty(3).copy_(x),
    "blocking upload": lambda x: torch.ones(3).to(DEVICE),
    "tensor from a list": lambda x: torch.tensor([1, 2], device=DEVICE),
    "nonzero": lambda x: x.nonzero(),
    "boolean index": lambda x: x[x > 1],
    "download": lambda x: platform.download([x, x + 1])(),
}


@pytest.fixture(autouse=True, params=["inference mode", "normal mode"])
def mode(request):
    with torch.inference_mode(request.param == "inference mode"):
        yield


@pytest.fixture
def x(mode):
    return platform.upload([np.array([1, 2, 3], np.float32)])[0]


@pytest.mark.parametrize("name", WAITS)
def test_a_wait_is_counted_once(x, name):
    before = stream.host_waits
    WAITS[name](x)
    assert stream.host_waits == before + 1


@pytest.mark.parametrize("name", WAITS)
def test_a_wait_cannot_be_captured(x, name):
    with pytest.raises(DeviceError, match="cannot be captured"):
        platform.capture()(lambda: WAITS[name](x))


def test_work_on_the_device_does_not_wait(x):
    before = stream.host_waits
    y = torch.where(x > 1, x * 2, torch.zeros(3, device=DEVICE))[torch.arange(1, 3, device=DEVICE)]
    fetch = platform.download([y])
    y += 1  # after the download was queued
    assert (y.device, stream.host_waits) == (DEVICE, before)
    assert fetch()[0].tolist() == [4, 6]


def test_the_reference_encoder_attention_does_not_wait():
    build = KernelBuilder(platform, Suppliers({}), torch.float32)
    spec = sdk.EncoderAttentionSpec(2, 1, head_size=4, scale=0.5, max_distance=3)
    attention = build(sdk.EncoderAttention, spec, torch.randn(2, 5))
    starts = np.array([0, 5, 5, 140], np.int32)
    fused, device_starts = platform.upload([np.ones((144, 4, 4), np.float32), starts])
    before = stream.host_waits
    output = attention(*fused.split([2, 1, 1], dim=1), sdk.PackedSequences(starts, device_starts))
    assert stream.host_waits == before
    torch.testing.assert_close(output.cpu()[:140], torch.ones(140, 8))


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda x: x + torch.ones(3), "tensor on cpu"),
        (lambda x: torch.cat([torch.ones(3), x]), "tensor on cpu"),
        (lambda x: torch.ones(3).index_select(0, x.long()), "tensor on cpu"),
        (lambda x: x.double(), "no float64"),
        (lambda x: x.numpy(), "numpy"),
    ],
)
def test_misuse_is_refused(x, misuse, message):
    with pytest.raises((RuntimeError, TypeError), match=message):
        misuse(x)


def test_fresh_memory_is_nan():
    assert torch.empty(5, device=DEVICE).cpu().isnan().all()


def test_an_uploaded_array_cannot_be_changed():
    array = np.zeros(3, np.int32)
    platform.upload([array])
    with pytest.raises(ValueError, match="read-only"):
        array[0] = 1


def test_a_replay_reads_the_same_buffers_and_runs_no_host_code(x):
    inputs = {"x": x, "factor": 2}

    def step():
        total = torch.zeros(2, device=DEVICE)
        total += (inputs["x"] * inputs["factor"])[1:]
        return total

    replay = platform.capture()(step)
    first = replay()
    assert first.tolist() == [4, 6]
    x.add_(10)
    inputs |= {"x": torch.zeros_like(x), "factor": 3}
    assert replay() is first
    assert first.tolist() == [24, 26]
