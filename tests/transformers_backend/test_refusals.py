"""Models that the backend would get wrong, and settings that it lacks, are refused by name."""

import pytest
import torch
from transformers.models.gpt_neox import modeling_gpt_neox as neox_code

from manyrail import LLM
from manyrail.sdk.errors import CheckpointError, SettingsError
from tests.support.checkpoints import edit_json
from tests.transformers_backend.small_models import SETTINGS, small_config, write_model


@pytest.mark.parametrize(
    ("model_type", "overrides", "reason"),
    [
        ("bloom", {}, "no layer calls transformers' attention interface"),  # ALiBi
        (
            "bert",
            {"is_decoder": False, "architectures": ["BertLMHeadModel"]},
            "its attention is not causal",
        ),
        ("jamba", {}, "layers of the type linear_attention"),
        ("falcon", {"alibi": True}, "its own attention mask"),
        ("doge", {}, "its own attention mask"),
        ("bart", {}, "it has an encoder"),
        ("gpt_neox", {"architectures": ["GPTNeoXForSequenceClassification"]}, "no causal language"),
        ("gpt_neox", {"quantization_config": {"quant_method": "gptq"}}, "is quantized"),
        ("gpt_neox", {"auto_map": ["a.B"]}, "auto_map must be an object"),
        ("gpt_neox", {"max_position_embeddings": -1}, "its context of -1 tokens"),
    ],
)
def test_before_the_weights_download(tmp_path, model_type, overrides, reason):
    small_config(model_type, **overrides).to_json_file(tmp_path / "config.json")
    with pytest.raises(CheckpointError, match=f"transformers backend refuses it: .*{reason}"):
        LLM(tmp_path, **SETTINGS | {"model_impl": "auto"})


@pytest.mark.parametrize(
    ("model_type", "reason"),
    [("marian", "does not take positions from position_ids"), ("roberta", "logprobs differ")],
)
def test_other_positions(tmp_path, model_type, reason):
    write_model(tmp_path, model_type)
    edit_json(tmp_path / "config.json", is_encoder_decoder=False)
    with pytest.raises(CheckpointError, match=reason):
        LLM(tmp_path, **SETTINGS)


def shift_tokens(forward, self, x):
    return forward(self, x + 0.1 * torch.nn.functional.pad(x, (0, 0, 1, -1)))


def convolve(forward, self, x):
    kernel = torch.ones(x.shape[-1], 1, 1)
    return forward(self, torch.conv1d(x.mT, kernel, groups=x.shape[-1]).mT)


def stretch_long_sequences(forward, self, x, position_ids):
    return forward(self, x, position_ids / 2 if position_ids.max() > 1000 else position_ids)


def add_bias(forward, self, *args, **kwargs):
    return forward(self, *args, **kwargs, alibi_slopes=torch.ones(4))


def hide_far_keys(forward, self, hidden_states, attention_mask, **kwargs):
    if attention_mask is not None:
        attention_mask = attention_mask.triu(-1000)
    return forward(self, hidden_states, attention_mask, **kwargs)


def read_a_weight(forward, self, x):
    return forward(self, x) + self.dense_4h_to_h.weight[:, 0]


@pytest.mark.parametrize(
    ("module", "change", "reason"),
    [
        (neox_code.GPTNeoXMLP, shift_tokens, "keeps state outside attention"),
        (neox_code.GPTNeoXMLP, convolve, "a convolution over tokens"),
        (neox_code.GPTNeoXMLP, read_a_weight, "reads its linear layers' weights itself"),
        (neox_code.GPTNeoXRotaryEmbedding, stretch_long_sequences, "the longest sequence"),
        (neox_code.GPTNeoXAttention, add_bias, "takes the argument alibi_slopes"),
        (neox_code.GPTNeoXAttention, hide_far_keys, "its own attention mask"),
    ],
)
def test_what_no_config_shows(neox, monkeypatch, module, change, reason):
    forward = module.forward
    monkeypatch.setattr(module, "forward", lambda *args, **kwargs: change(forward, *args, **kwargs))
    with pytest.raises(CheckpointError, match=reason):
        LLM(neox[0], **SETTINGS | {"dtype": "auto"})


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"model_impl": "manyrail"}, CheckpointError, "is not supported; these are"),
        ({"model_impl": "vllm"}, CheckpointError, "is not supported; these are"),
        ({"enable_lora": True}, SettingsError, "enable_lora .* transformers backend"),
        ({"tensor_parallel_size": 2}, SettingsError, "tensor_parallel_size .* transformers"),
        ({"pipeline_parallel_size": 2}, SettingsError, "pipeline_parallel_size .* transformers"),
        ({"quantization": "gptq"}, SettingsError, "the checkpoint is not quantized"),
        ({"load_format": "gguf"}, SettingsError, "not a GGUF file"),
    ],
)
def test_settings(neox, settings, error, message):
    with pytest.raises(error, match=message):
        LLM(neox[0], **SETTINGS | settings)
