"""Images under random traffic. The harness also checks each encoder output that a step reads."""

import random
from collections import Counter

import pytest

from manyrail.replicas.router import Router
from manyrail.scheduling.encoder_cache import ImageLimits
from manyrail.scheduling.kv_cache.group import blocks_spanned
from manyrail.sdk.images import ImageSpan
from manyrail.sdk.scheduling import Request
from manyrail.worker.mrope import mrope_positions
from manyrail_conformance.cases.scheduling.traffic import IMAGE_SIZES, prompt_fields
from tests.support.scheduling import Harness


def random_harness(rng, needs_whole_spans):
    block_size = rng.choice([1, 2, 4])
    window = rng.choice([2, 5])
    windowed = {window: blocks_spanned(window + 5, block_size) + rng.choice([0, 1, 8])}
    full = {None: rng.choice([32, 48]) // block_size}
    return Harness(
        image_limits=ImageLimits(
            6, rng.choice([6, 9, 30]), rng.choice([1, 30, 100]), needs_whole_spans
        ),
        groups=rng.choice([full, windowed, full | windowed]),
        block_size=block_size,
        budget=rng.choice([6, 7, 16] if needs_whole_spans else [1, 4, 16]),
        seqs=rng.choice([1, 4]),
        policy=rng.choice(["fcfs", "priority"]),
        host_blocks=rng.choice([0, 9]),
        state_blocks=0 if needs_whole_spans else rng.choice([0, 0, 6]),
    )


@pytest.mark.parametrize("needs_whole_spans", [False, True])
@pytest.mark.parametrize("depth", [1, 2])
def test_every_request_ends_with_its_own_images(depth, needs_whole_spans):
    seen = Counter()
    for seed in range(120):
        rng = random.Random(seed)
        harness = random_harness(rng, needs_whole_spans)
        for _ in range(25):
            if rng.random() < 0.5:
                parts = rng.choices([0, 1, *IMAGE_SIZES], k=rng.randint(1, 4))
                options = {"max_tokens": rng.randint(1, 8), "priority": rng.randint(0, 2)}
                for sample_index in range(rng.choice([1, 1, 2])):
                    harness.add(parts, sample_index=sample_index, **options)
            elif harness.requests and rng.random() < 0.1:
                harness.abort(rng.choice(list(harness.requests)))
            elif rng.random() < 0.05:
                harness.scheduler.reset_prefix_cache()
            if harness.scheduler.has_work():
                harness.step(depth)
        harness.drain(depth)
        assert harness.reasons.keys() == harness.requests.keys()
        assert all(pool.num_free == pool.num_blocks for pool in harness.pools)
        stats = harness.scheduler.stats()
        seen.update(
            preempted=stats.num_preemptions,
            cached=stats.num_cached_tokens,
            forked=len(harness.copies),
            encoded_again=len(harness.encoded) - len(set(harness.encoded)),
        )
    assert all(seen.values()), seen


def test_a_tile_is_encoded_once_across_chunks_and_requests():
    harness = Harness(image_limits=ImageLimits(6, 12, 100), budget=4)
    harness.add([0, "a", 1])
    harness.add([1, 1, "a", "a"])
    harness.drain()
    assert harness.encoded == ["a"]


def test_a_tile_within_a_prefix_cache_hit_is_not_encoded():
    harness = Harness(image_limits=ImageLimits(6, 6, 100))
    for parts in [("a", 0, 0, 1), ("b", 1), ("a", 0, 0, 2)]:
        last = harness.add(parts)
        harness.drain()
    assert harness.encoded == ["a", "b"]
    assert harness.first_updates[last].num_cached_tokens == 8


def test_a_sample_is_not_forked_from_a_prompt_with_another_image():
    harness = Harness(image_limits=ImageLimits(6, 12, 100), block_size=16)
    harness.add(["a", 1], max_tokens=9)
    harness.step()
    harness.add(["b", 1], sample_index=1)
    harness.drain()
    assert harness.copies == []


def test_a_span_that_a_window_could_never_hold_is_refused():
    harness = Harness(image_limits=ImageLimits(6, 12, 100, needs_whole_spans=True), groups={4: 2})
    with pytest.raises(ValueError, match="could never fit"):
        harness.add([0, 0, 0, "a"])


def test_the_router_tells_images_apart():
    router = Router(num_replicas=2, block_size=2, num_blocks=64, max_num_seqs=8)

    def route(request_id, name):
        request = Request(request_id=request_id, max_tokens=1, **prompt_fields(name))
        return router.route([request], [0, 1])

    assert [route(index, name) for index, name in enumerate("abba")] == [0, 1, 1, 0]


def test_mrope_positions_do_not_depend_on_the_chunk():
    spans = [ImageSpan(b"", 2, 8, 3), ImageSpan(b"", 8, 12, 1), ImageSpan(b"", 13, 14, 1)]
    expected = [0, 1, *[2] * 6, *[5] * 4, 9, 10, 11, 12]
    for start in range(16):
        for end in range(start + 1, 17):
            assert mrope_positions(spans, start, end) == expected[start:end]


def test_a_tile_that_the_encoder_could_never_hold_is_refused():
    with pytest.raises(ValueError, match="too large to encode"):
        Harness(image_limits=ImageLimits(5, 5, 100)).add(["a"])
