"""The hub's spellings of a GGUF file."""

import pytest

from manyrail.checkpoints.source import ModelSource
from manyrail.sdk.errors import CheckpointError

PARTS = ["Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf"]
FILES = [
    *PARTS,
    *["README.md", "m-F16.gguf", "mmproj-F16.gguf", "m-BF16.gguf", "m.q4_k_m.gguf", "m-Q2_K.gguf"],
    *["m-UD-Q2_K.gguf", "m-Q6_K.gguf", "m-Q6_K-00001-of-00002.gguf", "m-Q6_K-00002-of-00002.gguf"],
]


@pytest.fixture
def hub(hub):
    hub.has_listing = True
    hub.publish("org/m-GGUF", {name: name.encode() for name in FILES}, branch="v1")
    return hub


@pytest.mark.parametrize(
    ("ending", "expected"),
    [
        ("/m-Q2_K.gguf", ["m-Q2_K.gguf"]),
        (f"/{PARTS[1]}", PARTS),
        (":Q4_K_M", ["m.q4_k_m.gguf"]),
        (":F16", ["m-F16.gguf"]),
        (":Q8_0", PARTS),
        (":Q6_K", ["m-Q6_K.gguf"]),
        (":UD-Q2_K", ["m-UD-Q2_K.gguf"]),
    ],
)
def test_only_the_named_model_is_downloaded(ending, expected, hub):
    source = ModelSource.open(f"org/m-GGUF{ending}", "v1")
    assert source.gguf == source.folder / expected[0]
    assert [(source.folder / name).read_text() for name in expected] == expected
    assert hub.downloads() == expected


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("org/m-GGUF/absent.gguf", "has no file absent.gguf"),
        ("org/m-GGUF:Q4_K", "no GGUF files of type Q4_K; .*m.q4_k_m.gguf"),
        ("org/m-GGUF:Q2_K", "2 GGUF files of type Q2_K; .*: m-Q2_K.gguf, m-UD-Q2_K.gguf$"),
        ("absent.gguf", "the file absent.gguf does not exist"),
        ("./a/b/absent.gguf", "does not exist"),
    ],
)
def test_refusals(name, reason, hub):
    with pytest.raises(CheckpointError, match=reason):
        ModelSource.open(name, "v1")
    assert hub.downloads() == []


def test_a_type_is_found_in_the_cache_when_the_hub_cannot_list(hub):
    online = ModelSource.open("org/m-GGUF:Q8_0", "v1")
    hub.faults = {"*": (503, None)}
    assert ModelSource.open("org/m-GGUF:Q8_0", "v1") == online


def test_a_file_needs_no_listing_but_a_type_does(hub):
    hub.has_listing = False
    with pytest.raises(CheckpointError, match=r"could not be listed: .*404.*FILE\.gguf"):
        ModelSource.open("org/m-GGUF:Q8_0", "v1")
    ModelSource.open(f"org/m-GGUF/{PARTS[0]}", "v1")
    assert hub.downloads() == PARTS


@pytest.mark.parametrize("part", PARTS)
def test_a_failure_is_reported_as_itself(hub, part):
    hub.faults = {part: (429, None)}
    with pytest.raises(CheckpointError, match=f"{part} could not be fetched .*429"):
        ModelSource.open("org/m-GGUF:Q8_0", "v1")
