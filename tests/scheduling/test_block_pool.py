import pytest

from manyrail.scheduling.kv_cache.hashing import hash_block
from manyrail.sdk.block_pool import LruBlockPool


def test_empty_blocks_go_first_then_untouched_ones_then_cached_ones():
    pool = LruBlockPool(4)
    cached, empty = pool.allocate(2)
    pool.cache(cached, b"a")
    pool.release([cached, empty])
    assert pool.allocate(3) == [empty, 2, 3]
    assert pool.find(b"a") == cached
    assert pool.allocate(1) == [cached]
    assert pool.find(b"a") is None


def test_a_block_is_free_once_its_last_holder_lets_go():
    pool = LruBlockPool(1)
    (block,) = pool.allocate(1)
    pool.cache(block, b"a")
    pool.acquire([block])
    pool.release([block])
    with pytest.raises(RuntimeError, match="0 are free"):
        pool.allocate(1)
    pool.release([block])
    assert pool.is_free(block)


def test_a_second_copy_of_some_content_does_not_displace_the_first():
    pool = LruBlockPool(2)
    first, second = pool.allocate(2)
    pool.cache(first, b"a")
    pool.cache(second, b"a")
    pool.evict([second])
    assert pool.find(b"a") == first


def test_no_part_of_a_hash_can_pass_for_another():
    one = (1).to_bytes(8, "little")
    inputs = [
        (b"", [1], ""),
        (one, [], ""),
        (b"", [], one.decode()),
        (b"", [1, 2], ""),
        (b"", [2, 1], ""),
        (one, [2], ""),
        (b"", [1], "S"),
        (b"T", [1], ""),
    ]
    hashes = {hash_block(*parts) for parts in inputs}
    assert len(hashes) == len(inputs)
    assert {len(digest) for digest in hashes} == {32}
