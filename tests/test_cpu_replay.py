"""torch's products and sums in a captured CPU graph."""

import pytest
import torch

from manyrail_kernels_cpu import usable_isas
from manyrail_kernels_cpu.native import NativeRuntime
from manyrail_kernels_cpu.replay import CpuGraph

NATIVE = {
    "slices": lambda x: x[:, :19] * x[:, 19:38] + x[:, 20:39],
    "a column": lambda x: x[:, :1] * x + x[:, 5:6],
    "a row": lambda x: x * x[2] + x[:1],
    "numbers": lambda x: x * 0.1 + 3,
}
LEFT_TO_TORCH = {
    "a scaled sum": lambda x: torch.add(x, x, alpha=0.3),
    "spaced columns": lambda x: x[:, ::2] * x[:, 1::2],
    "heads": lambda x: x.view(5, 4, 10) * x.view(5, 4, 10),
    "a transpose": lambda x: x.T * x.T,
    "a mask": lambda x: x * (x > 0),
}


@pytest.mark.parametrize("isa", usable_isas())
@pytest.mark.parametrize("name", [*NATIVE, *LEFT_TO_TORCH])
def test_a_replay_has_the_bits_of_torch(isa, name):
    function = (NATIVE | LEFT_TO_TORCH)[name]
    x = torch.zeros(5, 40)
    runtime = NativeRuntime(isa, 2)
    graph = CpuGraph(runtime, lambda: function(x))
    x.normal_(generator=torch.Generator().manual_seed(0))
    assert torch.equal(graph(), function(x))
    is_one_native_call = [call.func for call in graph._calls] == [runtime.library.replay]
    assert is_one_native_call == (name in NATIVE)


@pytest.mark.parametrize("shape", [(1, 1000), (2, 513), (7, 256)])
def test_threads_share_rows_by_columns(shape):
    x = torch.zeros(shape)
    graph = CpuGraph(NativeRuntime(usable_isas()[0], 5), lambda: x * x + 1)
    x.normal_(generator=torch.Generator().manual_seed(0))
    assert torch.equal(graph(), x * x + 1)
