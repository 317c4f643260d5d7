"""`download_dir`, `hf_token` and `tokenizer_revision`."""

import shutil
from pathlib import Path

import huggingface_hub
import pytest

from manyrail import LLM
from manyrail.config.engine import EngineSettings
from manyrail.discovery import discover
from manyrail.frontend.params import LoRARequest
from manyrail.frontend.validation.lora import LoRAValidator
from manyrail.sdk.errors import RequestError, SettingsError
from manyrail.text.model_metadata import load_model_metadata, open_model
from tests.support.compare import complete

TOKEN = "hf_made_up_for_this_test"


def test_every_download_takes_the_folder_and_the_token(hub, tiny, tmp_path, caplog):
    caplog.set_level("DEBUG", "manyrail")
    for name in ("model", "tokenizer", "draft"):
        hub.publish(f"org/{name}", tiny)
    hub.publish("org/adapter", {"adapter_config.json": b"{}", "adapter_model.safetensors": b"x"})
    given = {"download_dir": tmp_path, "hf_token": TOKEN, "tokenizer": "org/tokenizer"}
    draft = {"model": "org/draft", "num_speculative_tokens": 2}
    with LLM("org/model", speculative_config=draft, num_kv_blocks=8, **given) as llm:
        assert complete(llm, "Hi").token_ids
    settings = EngineSettings.from_values({"model": "org/model", "enable_lora": True} | given)
    source = open_model(settings)
    validate = LoRAValidator(
        settings, load_model_metadata(settings, source, discover()).model_config
    )
    with pytest.raises(RequestError):  # once it is downloaded, and found to be empty
        validate(LoRARequest("adapter", 1, "org/adapter"))

    downloaded = {path.name.removeprefix("models--org--") for path in tmp_path.glob("models--*")}
    assert downloaded == {"model", "tokenizer", "draft", "adapter"}
    assert len(list(tmp_path.glob("*/snapshots/*/*.safetensors"))) == 3
    assert not list(Path(huggingface_hub.constants.HF_HUB_CACHE).iterdir())
    assert hub.authorizations == {f"Bearer {TOKEN}"}
    assert TOKEN not in f"{settings} {source} {caplog.text}"

    hub.faults["*"] = (503, None)
    assert open_model(settings) == source


def test_a_bad_token_is_not_quoted():
    with pytest.raises(SettingsError, match="hf_token must be") as raised:
        EngineSettings.from_values({"model": "m", "hf_token": f"{TOKEN}\nx"})
    assert TOKEN not in str(raised.value)
    assert EngineSettings.from_values({"model": "m", "hf_token": True}).hf_token is None


def test_the_tokenizer_has_its_own_revision(hub, tiny, tmp_path):
    for branch in ("v1", "v2"):
        folder = shutil.copytree(tiny, tmp_path / branch)
        (folder / "chat_template.jinja").write_text(branch)
        hub.publish("org/model", folder, branch)
    for given, expected in [(None, "v1"), ("v2", "v2")]:
        settings = EngineSettings(model="org/model", revision="v1", tokenizer_revision=given)
        metadata = load_model_metadata(settings, open_model(settings), discover())
        assert metadata.chat_template.source == expected
