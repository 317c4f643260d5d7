"""The hub's spellings of a GGUF file, against a mock of its client."""

import huggingface_hub
import pytest
from huggingface_hub.utils import filter_repo_objects

from manyrail.checkpoints.source import ModelSource
from manyrail.sdk.errors import CheckpointError

PARTS = ["Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf"]
FILES = [
    *PARTS,
    *["README.md", "m-F16.gguf", "mmproj-F16.gguf", "m-BF16.gguf", "m.q4_k_m.gguf", "m-Q2_K.gguf"],
    *["m-UD-Q2_K.gguf", "m-Q6_K.gguf", "m-Q6_K-00001-of-00002.gguf", "m-Q6_K-00002-of-00002.gguf"],
]


@pytest.fixture
def downloaded(tmp_path, monkeypatch):
    names = []

    def snapshot_download(repo_id, revision, allow_patterns, **_):
        assert (repo_id, revision) == ("org/m-GGUF", "v1")
        for name in filter_repo_objects(FILES, allow_patterns=allow_patterns):
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).touch()
            names.append(name)
        return str(tmp_path)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda *_, revision: FILES)
    return names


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
def test_only_the_named_model_is_downloaded(ending, expected, downloaded, tmp_path):
    assert ModelSource.open(f"org/m-GGUF{ending}", "v1").gguf == tmp_path / expected[0]
    assert downloaded == expected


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
def test_refusals(name, reason, downloaded):
    with pytest.raises(CheckpointError, match=reason):
        ModelSource.open(name, "v1")
    assert downloaded == []


def test_a_type_is_found_in_the_cache_when_the_hub_cannot_list(downloaded, monkeypatch):
    def offline(*_, **__):
        raise ConnectionError

    online = ModelSource.open("org/m-GGUF:Q8_0", "v1")
    monkeypatch.setattr(huggingface_hub, "list_repo_files", offline)
    assert ModelSource.open("org/m-GGUF:Q8_0", "v1") == online
