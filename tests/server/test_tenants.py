"""Which API keys share a prefix cache."""

import pytest

from tests.support.server import running_server


@pytest.fixture(scope="module")
def keyed(tiny):
    with running_server(tiny, "--api-key", "A", "B") as server:
        yield server


def post(server, key, path="/v1/completions", **fields):
    return server.post(path, fields | {"max_tokens": 1}, headers={"Authorization": f"Bearer {key}"})


def cached(*args, **fields):
    return post(*args, **fields).json()["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_each_key_has_its_own_cache(keyed):
    assert [cached(keyed, key, prompt=[7] * 85) for key in "ABAB"] == [0, 0, 80, 80]
    messages = [{"role": "user", "content": "a secret " * 9}]
    counts = [cached(keyed, key, "/v1/chat/completions", messages=messages) for key in "ABAB"]
    assert counts == [0, 0, 96, 96]


def test_no_salt_reaches_another_keys_cache(keyed):
    prompt = [8] * 85
    assert cached(keyed, "A", prompt=prompt) == 0
    salts = ["A", "0", "0:", "s" * 1024]
    for key, expected in [("A", 0), ("B", 0), ("B", 80)]:
        assert [cached(keyed, key, prompt=prompt, cache_salt=s) for s in salts] == [expected] * 4


@pytest.mark.parametrize("salt", ["", "s" * 1025], ids=len)
def test_a_bad_salt_is_still_refused(keyed, salt):
    assert post(keyed, "A", prompt="a", cache_salt=salt).json()["error"]["param"] == "cache_salt"


def test_the_operator_may_let_keys_share(tiny):
    with running_server(tiny, "--api-key", "A", "B", "--share-prefix-cache-across-keys") as server:
        assert [cached(server, key, prompt=[7] * 85) for key in "AB"] == [0, 80]
        assert cached(server, "B", prompt=[7] * 85, cache_salt="own") == 0
