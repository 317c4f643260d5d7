"""Runs kernels in Triton's interpreter, on the host.

That shows their logic, masks and indexing. It cannot show races, or speed.
"""

import dataclasses
import functools
import os
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from manyrail.sdk import PlatformError


@functools.cache
def start_interpreter() -> None:
    """For the rest of the process. Triton reads the switch as it is imported."""
    if "triton" in sys.modules and os.environ.get("TRITON_INTERPRET") != "1":
        raise PlatformError("emulation must start before Triton is imported")
    os.environ["TRITON_INTERPRET"] = "1"
    from triton.runtime import interpreter

    _mend_bfloat16(interpreter)
    _mend_extremes(interpreter)
    _quieten(interpreter)
    _hasten(interpreter)
    _remember_types(interpreter)
    _remember_broadcasts(interpreter)


def _mend_bfloat16(interpreter: Any) -> None:
    """The interpreter holds bfloat16 as integers, computes on those, and truncates into them."""
    import triton.language as tl

    builder, handle = interpreter.InterpreterBuilder, interpreter.TensorHandle
    cast, binary = builder.cast_impl, builder.binary_op

    def widen(x: Any) -> Any:
        if x.dtype.scalar != tl.bfloat16:
            return x
        return handle((x.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    def narrow(x: Any) -> Any:
        rounded = torch.from_numpy(x.data.astype(np.float32)).bfloat16()
        return handle(rounded.view(torch.uint16).numpy(), tl.bfloat16)

    def mended_cast(self: Any, x: Any, to: Any) -> Any:
        return narrow(widen(x)) if to.scalar == tl.bfloat16 else cast(self, widen(x), to)

    def mended_binary(self: Any, left: Any, right: Any, op: Any) -> Any:
        result = binary(self, widen(left), widen(right), op)
        is_value = left.dtype.scalar == tl.bfloat16 and result.data.dtype != bool
        return narrow(result) if is_value else result

    def mended_dot(_self: Any, a: Any, b: Any, sums: Any, *_precision: object) -> Any:
        # In float64: unlike a device, BLAS sums a row in an order that depends on its place.
        product = np.matmul(widen(a).data, widen(b).data, dtype=np.float64)
        return handle((product + sums.data).astype(sums.data.dtype), sums.dtype.scalar)

    builder.cast_impl, builder.binary_op, builder.create_dot = (
        mended_cast,
        mended_binary,
        mended_dot,
    )


def _mend_extremes(interpreter: Any) -> None:
    """On a device, `tl.maximum` and `tl.minimum` pass over NaN. The interpreter's keep it."""
    builder = interpreter.InterpreterBuilder
    builder.create_maxnumf = lambda self, left, right: self.binary_op(left, right, np.fmax)
    builder.create_minnumf = lambda self, left, right: self.binary_op(left, right, np.fmin)


def _quieten(interpreter: Any) -> None:
    """Masked lanes compute on infinities, as on a device, where nothing warns of it."""
    launch: Callable[..., None] = interpreter.GridExecutor.__call__
    interpreter.GridExecutor.__call__ = np.errstate(all="ignore")(launch)


def _hasten(interpreter: Any) -> None:
    """Spares it two kinds of work that have no effect, but take much of its time."""
    builder = interpreter.interpreter_builder
    # It works out whether each integer operation overflowed, but asserts that only when debugging.
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)

    adapt, adapted = interpreter._patch_lang, set()

    def adapt_once(function: Any) -> object:
        """Each call adapts the language for the function's module, and each launch undoes that."""
        if function.__module__ not in adapted:
            adapted.add(function.__module__)
            adapt(function)
        return SimpleNamespace(restore=lambda: None)

    interpreter._patch_lang = adapt_once


def _remember_types(interpreter: Any) -> None:
    """Every operation builds its result's type and shape anew, which costs more than the numbers.

    A type's name spells it out in full, so what follows from a type is looked up by that.
    """
    import triton.language as tl

    new_block, new_tensor = tl.block_type.__init__, tl.tensor.__init__
    numpy_type, known = interpreter._get_np_dtype, dict[object, Any]()

    def block(self: Any, element: Any, shape: Any) -> None:
        key = (element.name, *[getattr(size, "value", size) for size in shape])
        if key not in known:
            new_block(self, element, shape)
            known[key] = vars(self).copy()
        vars(self).update(known[key])

    def tensor(self: Any, handle: Any, type: Any) -> None:
        if (key := ("tensor", type.name)) not in known:
            new_tensor(self, None, type)
            known[key] = vars(self).copy()
        vars(self).update(known[key], handle=handle)

    def to_numpy(type: Any) -> Any:
        if type.name not in known:
            known[type.name] = numpy_type(type)
        return known[type.name]

    tl.block_type.__init__, tl.tensor.__init__, interpreter._get_np_dtype = block, tensor, to_numpy


def _remember_broadcasts(interpreter: Any) -> None:
    """Triton checks each pair of types once, and says what they broadcast to."""
    import triton.language as tl

    semantic, known = interpreter.interpreter_semantic, dict[tuple[str, str], Any]()
    checked = semantic.broadcast_impl_value

    def stretch(x: Any, type: Any, shape: tuple[int, ...]) -> Any:
        if x.type.name == type.name:
            return x
        data = np.full(shape, x.handle.data)
        return tl.tensor(interpreter.TensorHandle(data, x.handle.dtype.scalar), type)

    def broadcast(left: Any, right: Any) -> tuple[Any, Any]:
        if (key := (left.type.name, right.type.name)) not in known:
            known[key] = [(x.type, x.handle.data.shape) for x in checked(left, right)]
        for_left, for_right = known[key]
        return stretch(left, *for_left), stretch(right, *for_right)

    semantic.broadcast_impl_value = broadcast
