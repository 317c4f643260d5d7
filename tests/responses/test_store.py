"""The store's bound, and whose responses it shows."""

import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest

from manyrail.server.errors import ApiError
from manyrail.server.responses.store import ResponseStore, StoredResponse, new_response_id
from tests.responses.support import Dictation


def add(store, previous_id=None, num_items=1, item_bytes=1000):
    items = [bytes(item_bytes) for _ in range(num_items)]
    response = StoredResponse(new_response_id(), None, previous_id, b"{}", items, [])
    store.add(response)
    return response.id


def is_stored(store, response_id):
    try:
        return bool(store.chain(response_id, None))
    except ApiError:
        return False


@pytest.mark.parametrize(("num_items", "item_bytes"), [(0, 0), (100, 2), (1, 30_000)])
@pytest.mark.parametrize("is_chained", [False, True])
def test_real_memory_stays_within_the_bound(num_items, item_bytes, is_chained):
    store = ResponseStore(100_000)
    tracemalloc.start()
    try:
        previous_id = None
        for _ in range(300):
            previous_id = add(store, previous_id if is_chained else None, num_items, item_bytes)
        held_bytes, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert store.max_bytes / 4 < held_bytes <= store.max_bytes


def test_a_conversation_in_use_outlives_newer_responses():
    store = ResponseStore(40_000)
    others = []
    last = None
    for _ in range(12):
        last = add(store, last)
        others.append(add(store))
    assert len(store.chain(last, None)) == 12
    assert not is_stored(store, others[0])

    assert not is_stored(store, add(store, item_bytes=40_000))
    assert is_stored(store, others[-1])


def test_threads_keep_the_count_right():
    store = ResponseStore(1 << 30)

    def churn(_):
        ids = [None]
        for _ in range(50):
            ids.append(add(store, ids[-1]))
        for response_id in ids[1:]:
            store.delete(response_id, None)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(churn, range(8)))
    assert store.num_bytes == 0


def test_each_turn_is_stored_once(tiny):
    """Twelve turns fit in a store that twelve copies of the history would overflow."""
    model = Dictation(tiny, max_model_len=16384, response_store_bytes=48_000)
    previous_id = None
    for _ in range(12):
        previous_id = model.create(input="a" * 1000, previous_response_id=previous_id).id
    assert model.prompt.count("[user]") == 12


def test_another_key_finds_nothing(tiny):
    model = Dictation(tiny)
    model.api_key_index = 0
    mine = model.create()
    for fields in ({"previous_response_id": mine.id}, {"input": [{"id": mine.output[0].id}]}):
        model.api_key_index = 1
        assert model.error(**fields)["code"] == 404
        model.api_key_index = 0
        assert model.create(**fields).status == "completed"


def test_nothing_is_stored_unless_both_sides_agree(tiny, model):
    for side, fields in [(model, {"store": False}), (Dictation(tiny, response_store_bytes=0), {})]:
        response = side.create(**fields)
        assert response.store is False
        assert side.error(previous_response_id=response.id)["code"] == 404


def test_references_cannot_outgrow_the_body_limit(tiny):
    model = Dictation(tiny, max_body_bytes=2000)
    reference = {"id": model.create("a" * 500 + "</s>").output[0].id}
    assert "more than 2000 bytes of stored items" in model.error(input=[reference] * 4)["message"]
