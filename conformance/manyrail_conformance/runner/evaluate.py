"""Runs one case, and turns what happened into its result."""

import math
import time
import traceback
from dataclasses import replace

import torch

from manyrail.worker.kernel_selector import REFERENCE
from manyrail_conformance.harness.assertions import Mismatch, NotDeclared, NotEnoughMemory
from manyrail_conformance.harness.case import Case
from manyrail_conformance.harness.context import CaseContext
from manyrail_conformance.harness.platform import PlatformUnderTest
from manyrail_conformance.harness.tolerance import Measurement
from manyrail_conformance.report import NO_MEMORY, Result


def evaluate(under_test: PlatformUnderTest, case: Case, seed: int, timed: bool = False) -> Result:
    """Runs a case. If `timed`, an op's case runs again on the reference ops, on the same device."""
    ctx = CaseContext(under_test, case.id, under_test.suppliers.sets, seed, timed, case.op)
    start = time.perf_counter()
    result = _run_check(case, ctx)
    seconds = round(time.perf_counter() - start, 4)
    result = replace(result, about=case.description, op=case.op, seconds=seconds)
    limits = {op: each.declared() for op, each in ctx.kernel_limits.items() if each.declared()}
    result = replace(result, sizes=ctx.scale.sizes, limits=limits)
    result = _with_margin(result, ctx.worst_measurement)
    if case.op is None:
        return result

    result = replace(result, supplier=ctx.suppliers.supplier_of(case.op) or None)
    # On the reference platform, the reference ops are no fallback unless a plugin declined.
    expects_kernels = under_test.name != REFERENCE or case.op in ctx.suppliers.declined
    fallback_reason = ctx.suppliers.fallback_reason(case.op)
    if result.outcome == "passed" and fallback_reason and expects_kernels:
        result = replace(result, outcome="fallback", detail=fallback_reason)

    if ctx.kernel_seconds and result.outcome in ("passed", "fallback"):
        reference_ctx = CaseContext(under_test, case.id, kernel_sets={}, seed=seed, timed=timed)
        reference_ctx.scale = ctx.scale  # so that it shrinks to the same sizes
        if _run_check(case, reference_ctx).outcome == "passed":
            result = replace(
                result,
                kernel_seconds=ctx.kernel_seconds,
                reference_seconds=reference_ctx.kernel_seconds,
            )
    return result


def _run_check(case: Case, ctx: CaseContext) -> Result:
    try:
        with torch.inference_mode():
            case.check(ctx)
    except NotEnoughMemory as reason:
        return Result(id=case.id, outcome="unsupported", detail=f"{NO_MEMORY}: {reason}")
    except NotDeclared as reason:
        return Result(id=case.id, outcome="unsupported", detail=str(reason))
    except Mismatch as mismatch:
        return Result(id=case.id, outcome="failed", detail=str(mismatch))
    except KeyboardInterrupt:
        raise
    except BaseException as error:  # a vendor's library may call `sys.exit`, or panic in Rust
        detail = f"{type(error).__name__}: {error}"
        if case.large and isinstance(error, MemoryError | torch.OutOfMemoryError):
            return Result(id=case.id, outcome="unsupported", detail=f"{NO_MEMORY}: {detail}")
        return Result(id=case.id, outcome="failed", detail=detail, traceback=traceback.format_exc())
    return Result(id=case.id, outcome="passed")


def _with_margin(result: Result, worst: Measurement | None) -> Result:
    if worst is None or not math.isfinite(worst.error):
        return result
    margin = round(1 - worst.error / worst.allowed, 4)
    return replace(result, error=worst.error, allowed=worst.allowed, margin=margin)
