"""What the compile lane refuses. Nothing here compiles."""

import pytest

from lanes.compiling import spills
from lanes.compiling.checks import Build, find_problems
from lanes.compiling.pipelining import bytes_in_flight, reads_unfinished_product

VALID = {
    "target": "sm_80",
    "kernel": "attend",
    "dtype": "bfloat16",
    "case": "head 128",
    "head_size": 128,
    "grid_axes": 2,
    "tile": "",
    "registers": 128,
    "shared_bytes": 100,
    "shared_limit": 100,
    "spill_bytes": 0,
    "matrix_instruction": "mma.bf16",
    "bytes_in_flight": 8192,
}


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({}, []),
        ({"matrix_instruction": None}, ["has no matrix instruction"]),
        ({"matrix_instruction": None, "dtype": "float32"}, []),
        ({"matrix_instruction": "mma.tf32", "dtype": "float32"}, ["rounds float32, in mma.tf32"]),
        ({"shared_bytes": 101}, ["takes 101 bytes of shared memory, of 100"]),
        ({"bytes_in_flight": 0}, ["loads no tile during its products"]),
        ({"reads_unfinished_product": True}, ["reads a product without waiting for it"]),
        ({"spill_bytes": 4}, ["spills 4 bytes, of 0 allowed"]),
        ({"spill_bytes": 8, "case": "head 512"}, []),
        ({"spill_bytes": 12, "case": "head 512"}, ["spills 12 bytes, of 8 allowed"]),
        (
            {"spill_bytes": 8, "case": "head 512", "target": "sm_90"},
            ["spills 8 bytes, of 0 allowed"],
        ),
    ],
)
def test_the_lane_refuses_what_would_not_suit_a_device(monkeypatch, change, expected):
    known = spills.KnownSpill("sm_80", "attend", "bfloat16 head 512", 8)
    monkeypatch.setattr(spills, "KNOWN_SPILLS", (known,))
    assert list(find_problems(Build(**VALID | change))) == expected


def loop(*lines):
    return "\n".join(["  scf.for %i = %a to %b step %c {", *(f"    {x}" for x in lines), "  }"])


def wait(num_groups):
    return f"%t = ttg.async_wait %u {{num = {num_groups} : i32}}"


COMMIT = "%g = ttg.async_commit_group tokens %c"
TILE = ("%c = ttg.async_copy_global_to_local %p, %s : tensor<32x128x!tt.ptr<bf16>, #b>", COMMIT)
TABLE = ("%c = ttg.async_copy_global_to_local %p, %s : tensor<32x!tt.ptr<i32>, #b>", COMMIT)
PRODUCT = "%acc = ttng.warp_group_dot %a, %b, %c {isAsync = true}"


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ([wait(0), PRODUCT, PRODUCT, *TILE, *TILE, *TABLE], 0),
        ([wait(3), PRODUCT, PRODUCT, *TILE, *TILE, *TABLE], 2 * 8192),
        ([wait(1), PRODUCT, *TILE, *TABLE], 0),
        ([wait(1), PRODUCT, wait(0), PRODUCT, *TILE, *TILE], 0),
        ([wait(1), PRODUCT, TILE[0].replace("bf16", "f8E4M3FN"), COMMIT], 4096),
        ([PRODUCT], 0),
        ([wait(1), *TILE], None),
    ],
)
def test_only_tiles_that_outlast_every_wait_are_in_flight(body, expected):
    assert bytes_in_flight(loop(*body)) == expected


def test_an_asynchronous_product_is_read_only_after_a_wait():
    read = "%x = arith.mulf %acc, %scale"
    assert reads_unfinished_product(loop(PRODUCT, read))
    assert not reads_unfinished_product(loop(PRODUCT, "ttng.warp_group_dot_wait %acc", read))
