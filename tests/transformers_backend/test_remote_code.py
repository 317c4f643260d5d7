"""Code that comes with a model, or from the hub, runs only with trust_remote_code."""

import pytest
from transformers.models.rwkv import modeling_rwkv

from manyrail import LLM
from manyrail.sdk.errors import CheckpointError
from tests.support.checkpoints import edit_json
from tests.support.compare import TOLERANCE
from tests.transformers_backend.small_models import (
    SETTINGS,
    largest_difference,
    small_config,
    write_remote_model,
)


def test_it_runs_only_when_trusted(tmp_path, monkeypatch):
    model = write_remote_model(tmp_path, monkeypatch)
    with pytest.raises(CheckpointError, match="runs only with trust_remote_code"):
        LLM(tmp_path, **SETTINGS)
    assert not (tmp_path / "ran").exists()

    assert largest_difference(tmp_path, model, trust_remote_code=True) < TOLERANCE
    assert (tmp_path / "ran").exists()


def test_its_config_takes_hf_overrides(tmp_path, monkeypatch):
    model = write_remote_model(tmp_path, monkeypatch)
    edit_json(tmp_path / "config.json", hidden_size=2 * model.config.hidden_size)
    settings = {
        "trust_remote_code": True,
        "hf_overrides": {"hidden_size": model.config.hidden_size},
    }
    assert largest_difference(tmp_path, model, **settings) < TOLERANCE


def test_a_checkpoint_of_another_of_its_classes_is_refused(tmp_path, monkeypatch):
    write_remote_model(tmp_path, monkeypatch)
    edit_json(tmp_path / "config.json", architectures=["AcmeEmbeddingModel"])
    with pytest.raises(CheckpointError, match="no causal language model of that name"):
        LLM(tmp_path, **SETTINGS, trust_remote_code=True)


def test_outdated_code_points_to_transformers_own_class(tmp_path, monkeypatch):
    write_remote_model(tmp_path, monkeypatch)
    (tmp_path / "acme.py").write_text("from transformers import a_function_that_is_gone")
    edit_json(tmp_path / "config.json", model_type="olmo2")
    with pytest.raises(CheckpointError, match="code for it, which runs without trust_remote_code"):
        LLM(tmp_path, **SETTINGS, trust_remote_code=True)


def test_a_class_that_would_fetch_a_kernel_is_never_built(tmp_path, monkeypatch):
    fetched = []
    monkeypatch.setattr(modeling_rwkv, "is_torch_cuda_available", lambda: True)
    monkeypatch.setattr(modeling_rwkv, "is_ninja_available", lambda: True)
    monkeypatch.setattr(modeling_rwkv, "load_wkv_cuda_kernel", fetched.append)
    small_config("rwkv").to_json_file(tmp_path / "config.json")
    with pytest.raises(CheckpointError) as refusal:
        LLM(tmp_path, **SETTINGS)
    assert not fetched
    assert refusal.match("no layer calls transformers' attention interface")
