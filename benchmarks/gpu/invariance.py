"""Whether the whole model gives the same bits however a request is run.

A few probes run alone, and then in each other way. Their tokens and top logprobs must be equal.
"""

import math
from collections.abc import Callable, Sequence

from benchmarks.gpu.context import BenchmarkContext
from benchmarks.gpu.engine import Engine
from benchmarks.gpu.generation import single_stream_speed
from benchmarks.gpu.job import Job
from benchmarks.gpu.shapes import Request
from benchmarks.gpu.waits import check_waits
from manyrail import RequestOutput

_NUM_LOGPROBS = 20

Answer = list[list[tuple[int, float]]]
"""For each position, the chosen token and the likeliest ones, with their logprobs."""


def run(job: Job) -> None:
    ctx = BenchmarkContext.described(job)
    probes = ctx.config.probes()
    with Engine(ctx, "second") as engine:
        expected = _alone(engine, probes)
        for name, run_probes in _WAYS.items():
            job.record_check(f"same_bits_{name}", *compare(expected, run_probes(engine, probes)))
        check_waits(engine)
        was_captured = engine.is_captured
    with Engine(ctx, "eager", enforce_eager=True) as engine:
        is_same, detail = compare(expected, _alone(engine, probes))
        if was_captured or not is_same:
            job.record_check("same_bits_eager", is_same, detail)
        else:
            job.record_check("same_bits_eager", None, f"neither engine had graphs; {detail}")
        job.record("speeds", {"single_stream_eager": single_stream_speed(engine)})


def compare(expected: Sequence[Answer], actual: Sequence[Answer]) -> tuple[bool, str]:
    """Whether the answers are equal, and where they first differ."""
    num_logprobs = 0
    for probe, answers in enumerate(zip(expected, actual, strict=True)):
        for position, (left, right) in enumerate(zip(*answers, strict=True)):
            where = f"probe {probe}, output token {position}"
            if not all(math.isfinite(logprob) for _, logprob in left):
                return False, f"{where} has a logprob that is not finite"
            for was, now in zip(left, right, strict=False):  # a tie can change their number
                if was != now:
                    return False, f"{where}: (token, logprob) was {was}, and is {now}"
            num_logprobs += len(left)
    return True, f"{num_logprobs:,} logprobs of {len(expected)} requests are equal"


def _generate(
    engine: Engine, requests: Sequence[Request], reuse_cache: bool = False
) -> list[RequestOutput]:
    return engine.generate(requests, reuse_cache=reuse_cache, logprobs=_NUM_LOGPROBS)


def _answer(output: RequestOutput) -> Answer:
    positions = output.outputs[0].logprobs
    assert positions, "logprobs were asked for"
    return [[(token, top.logprob) for token, top in position.items()] for position in positions]


def _alone(engine: Engine, probes: Sequence[Request]) -> list[Answer]:
    return [_answer(_generate(engine, [probe])[0]) for probe in probes]


def _in_a_crowd(engine: Engine, probes: Sequence[Request]) -> list[Answer]:
    crowd = engine.ctx.config.crowd()
    middle = len(crowd) // 2
    outputs = _generate(engine, [*crowd[:middle], *probes, *crowd[middle:]])
    _require(any(len(plan.chunks) > len(probes) for plan in engine.plans), "shared a step")
    return [_answer(output) for output in outputs[middle : middle + len(probes)]]


def _chunked(engine: Engine, probes: Sequence[Request]) -> list[Answer]:
    """Each probe follows a prompt that leaves room for only half of it."""
    answers = []
    for probe in probes:
        filler = [0] * (engine.info.max_num_batched_tokens - len(probe.prompt) // 2)
        _, output = _generate(engine, [Request(filler, 1), probe])
        _require(not engine.plans[0].chunks[-1].should_sample, "was cut into chunks")
        answers.append(_answer(output))
    return answers


def _cached(engine: Engine, probes: Sequence[Request]) -> list[Answer]:
    outputs = []
    for probe in probes:
        _generate(engine, [probe._replace(output_tokens=1)])
        outputs += _generate(engine, [probe], reuse_cache=True)
    _require(any(output.num_cached_tokens for output in outputs), "was found in the cache")
    return [_answer(output) for output in outputs]


def _require(happened: bool, what: str) -> None:
    if not happened:
        raise RuntimeError(f"the check would prove nothing, as no probe {what}")


_WAYS: dict[str, Callable[[Engine, Sequence[Request]], list[Answer]]] = {
    "again": _alone,
    "in_a_crowd": _in_a_crowd,
    "chunked": _chunked,
    "cached": _cached,
}
