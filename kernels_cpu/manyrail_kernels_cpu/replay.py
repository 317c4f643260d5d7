"""The CPU's form of capture: a step's native calls, replayed from C++ in one parallel region.

A decode step is some three hundred short kernels, and the weights that stream between them keep
pushing the interpreter out of the cache. Replaying spares it the model's code and the wrappers'.
Any torch op, such as a kernel that fell back to the reference, runs between two such regions.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from manyrail_kernels_cpu.memory import StepMemory
from manyrail_kernels_cpu.native import Native

Call = Callable[[], object]


class Recording:
    """Runs a step once. Calling the recording runs it again, on the same tensors."""

    def __init__(self, native: Native, step: Callable[[], Tensor]) -> None:
        self._native = native
        self._calls: list[Call] = []
        torch_ops = _TorchRecorder(self._add_torch_call, StepMemory(native.step_slabs))
        native.library.start_recording()
        try:
            with torch_ops:
                self._output = step()
        finally:
            self._end_native_calls()
        self._tensors = torch_ops.tensors  # native calls know them only by address

    def __call__(self) -> Tensor:
        for call in self._calls:
            if call() is False:
                raise IndexError("a token id or a position lies outside its table")
        return self._output

    def _add_torch_call(self, call: Call) -> None:
        self._end_native_calls()
        self._calls.append(call)
        self._native.library.start_recording()

    def _end_native_calls(self) -> None:
        library = self._native.library
        if (program := library.stop_recording()) is not None:
            self._calls.append(partial(library.replay, self._native.threads, program))


class _TorchRecorder(TorchDispatchMode):
    def __init__(self, record: Callable[[Call], None], memory: StepMemory) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._record, self._memory = record, memory
        self.tensors: list[Tensor] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # true would import the compiler, which takes seconds

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = partial(op, *args, **kwargs or {})
        result = call()
        if op is torch.ops.aten.empty.memory_format and result.numel():  # a native kernel's result
            return self._memory.empty(result.shape, result.dtype)
        outputs = _tensors_in(result)
        self.tensors += [output for output in outputs if not self._memory.holds(output)]
        if op._schema.is_mutable:
            self._record(call)
        elif "empty" not in op.name() and not _storages(outputs) <= _storages(_tensors_in(args)):
            self._record(partial(_refill, outputs, call))  # neither bare memory nor a view
        return result


def _refill(outputs: list[Tensor], call: Call) -> None:
    for output, fresh in zip(outputs, _tensors_in(call()), strict=True):
        output.copy_(fresh)


def _tensors_in(value: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


def _storages(tensors: list[Tensor]) -> set[int]:
    return {tensor.untyped_storage().data_ptr() for tensor in tensors}
