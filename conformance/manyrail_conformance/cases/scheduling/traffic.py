"""Random requests, aborts, pauses and resets for a simulation."""

import random
from typing import Any

from manyrail.sdk.images import ImageSpan, ImageTile
from manyrail.sdk.step import Adapter, PoolingSpec, SamplingSpec
from manyrail_conformance.cases.scheduling.config import EngineConfig
from manyrail_conformance.cases.scheduling.fake_model import POISON, VOCAB_SIZE
from manyrail_conformance.cases.scheduling.simulation import Simulation

IMAGE_TOKEN = 7
IMAGE_SIZES = {"a": 6, "b": 6, "c": 3, "d": 1}
"""By name, in tokens, which take 4 patches each."""

STEMS = [[], [0] * 12, [0, 1] * 6, [0, 0, 0, 0, 1, 1, 1, 1, 2, 2], [0, 0, 0, POISON, 1, 1, 1, 1]]
"""The beginnings that prompts share."""
SAMPLING: list[dict[str, Any]] = [
    {},
    {"stop_token_ids": frozenset([0])},
    {"bad_token_sequences": [[0, 1]]},
    {"num_prompt_logprobs": 0},
    {"grammar": "whose masks may come too late"},
]


def adapter_of(digest: str | None) -> Adapter | None:
    return Adapter("they all have one name", "", digest) if digest else None


def prompt_fields(*parts: int | str) -> dict[str, Any]:
    """A request's fields for a prompt of token ids and images' names."""
    token_ids: list[int] = []
    spans = []
    tiles = {}
    for part in parts:
        if isinstance(part, int):
            token_ids.append(part)
            continue
        size = IMAGE_SIZES[part]
        spans.append(ImageSpan(part.encode(), len(token_ids), len(token_ids) + size, size))
        tiles[part.encode()] = ImageTile(
            height=1,
            width=1,
            pixels=b"rgb",
            num_patches=4 * size,
            num_tokens=size,
            num_columns=size,
        )
        token_ids += [IMAGE_TOKEN] * size
    return {"prompt_token_ids": token_ids, "image_spans": tuple(spans), "image_tiles": tiles}


def random_samples(config: EngineConfig, rng: random.Random) -> list[dict[str, Any]]:
    """The fields of one to three requests for one prompt. Each needs at most 38 slots."""
    parts: list[int | str] = [*rng.choice(STEMS)]
    if config.image_limits:
        parts += rng.choices(list(IMAGE_SIZES), k=rng.randint(0, 2))
    parts += rng.choices(range(VOCAB_SIZE), k=rng.randint(1, 5))
    fields = prompt_fields(*parts) | {
        "priority": rng.randint(-1, 1),
        "cache_salt": rng.choice(["", "", "other", None]),
        "adapter": adapter_of(rng.choice([None, "a", "b", "c"]) if config.max_loras else None),
    }
    if config.is_pooling:
        return [fields | {"max_tokens": 0, "pooling": PoolingSpec()}]
    fields["max_tokens"] = rng.choice([10, 10, 8, 4, 1, 0])
    sampling = rng.choice(SAMPLING)
    return [
        fields | {"sampling": SamplingSpec(sample_index=index, **sampling)}
        for index in range(rng.randint(1, 3))
    ]


def run_traffic(simulation: Simulation, seed: int, num_prompts: int, abort_odds: float) -> None:
    """Sends prompts in bursts, and runs until all have ended. The same seed sends the same ones."""
    rng = random.Random(seed)
    for _ in range(num_prompts):
        for fields in random_samples(simulation.config, rng):
            simulation.submit(**fields)
        num_steps = rng.choice([0, 0, 1, 2, 9])
        recent = rng.choice(range(len(simulation.requests))[-8:])
        if rng.random() < abort_odds:
            simulation.abort(recent)
        if rng.random() < 0.05:
            simulation.scheduler.reset_prefix_cache()
        if simulation.requests[recent].sampling.grammar and recent not in simulation.reasons:
            _pause_for_a_step(simulation, recent)
        for _ in range(num_steps):
            if simulation.scheduler.has_work():
                simulation.step()
    simulation.drain()


def crowd_a_hit(simulation: Simulation) -> None:
    """Overflows the cache while a request reads a hit on the blocks that were freed first."""
    prompt = [1] * 13
    simulation.submit(prompt_token_ids=prompt, max_tokens=1)
    simulation.drain()
    simulation.submit(prompt_token_ids=prompt, max_tokens=20)
    simulation.submit(prompt_token_ids=[2] * 40, max_tokens=20)
    simulation.drain()


def _pause_for_a_step(simulation: Simulation, request_id: int) -> None:
    simulation.scheduler.pause(request_id)
    simulation.start()
    if len(simulation.in_flight) >= simulation.config.steps_in_flight:
        simulation.finish()
    if request_id not in simulation.reasons:
        simulation.scheduler.resume(request_id)
