"""Graph capture for the CPU: a step's kernel calls, replayed from C++.

A decode step is about three hundred short kernels, and the weights that stream through between
them keep evicting the Python interpreter from the cache. A replay skips the model's code and the
kernels' wrappers. Any torch op that is not a `Pointwise`, such as a fallback to the reference,
splits the graph in two and runs between the pieces.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from manyrail_kernels_cpu.memory import ActivationPool
from manyrail_kernels_cpu.native import NativeRuntime
from manyrail_kernels_cpu.pointwise import Pointwise

Call = Callable[[], object]


class CpuGraph:
    """A captured step. Creating it runs the step once; calling it replays on the same tensors."""

    def __init__(self, runtime: NativeRuntime, step: Callable[[], Tensor]) -> None:
        self._runtime = runtime
        self._calls: list[Call] = []
        torch_ops = _TorchRecorder(runtime, self._add_torch_call)
        runtime.library.start_recording()
        try:
            with torch_ops:
                self._output = step()
        finally:
            self._flush_native_calls()
        self._tensors = torch_ops.tensors  # native calls know them only by address

    def __call__(self) -> Tensor:
        for call in self._calls:
            if call() is False:
                raise IndexError("a token id or a position lies outside its table")
        return self._output

    def _add_torch_call(self, call: Call) -> None:
        self._flush_native_calls()
        self._calls.append(call)
        self._runtime.library.start_recording()

    def _flush_native_calls(self) -> None:
        library = self._runtime.library
        graph = library.stop_recording()
        if graph is not None:
            self._calls.append(partial(library.replay, self._runtime.num_threads, graph))


class _TorchRecorder(TorchDispatchMode):
    """Serves allocations from a pool during capture, and records every other torch op."""

    def __init__(self, runtime: NativeRuntime, record: Callable[[Call], None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._record = record
        self._runtime = runtime
        self._memory = ActivationPool(runtime.activation_slabs)
        self.tensors: list[Tensor] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # true would import the compiler, which takes seconds

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = partial(op, *args, **kwargs or {})
        result = call()
        if op is torch.ops.aten.empty.memory_format and result.numel():  # a native kernel's result
            return self._memory.empty(result.shape, result.dtype)
        pointwise = Pointwise.match(op, args, kwargs, result)
        if pointwise is not None:
            return self._run_natively(pointwise, result.shape)
        outputs = _tensors_in(result)
        self._keep(outputs)
        if op._schema.is_mutable:
            self._record(call)
            return result
        is_allocation = "empty" in op.name()
        is_view = _storages(outputs) <= _storages(_tensors_in(args))
        if not is_allocation and not is_view:
            self._record(partial(_rerun_into, outputs, call))
        return result

    def _run_natively(self, pointwise: Pointwise, shape: torch.Size) -> Tensor:
        self._keep(pointwise.operands)
        out = self._memory.empty(shape, torch.float32)
        pointwise.run(self._runtime, out)
        return out

    def _keep(self, tensors: Iterable[Tensor]) -> None:
        self.tensors += [tensor for tensor in tensors if not self._memory.owns(tensor)]


def _rerun_into(outputs: list[Tensor], call: Call) -> None:
    """Runs an op again, and copies its results to the tensors whose addresses were captured."""
    for output, fresh in zip(outputs, _tensors_in(call()), strict=True):
        output.copy_(fresh)


def _tensors_in(value: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


def _storages(tensors: list[Tensor]) -> set[int]:
    return {tensor.untyped_storage().data_ptr() for tensor in tensors}
