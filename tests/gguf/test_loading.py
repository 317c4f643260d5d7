"""Whole files: good ones against transformers, and bad ones."""

import re
import subprocess
import sys

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from manyrail import LLM, sdk
from manyrail.checkpoints.gguf.file import GgufFile
from manyrail.checkpoints.source import ModelSource
from manyrail.discovery import discover
from manyrail.models.registry import read_model_config
from manyrail.sdk.errors import CheckpointError
from manyrail_kernels_cpu.linear import Linear
from manyrail_platforms.cpu.platform import CpuPlatform
from tests.gguf.support import llama_tensors, metadata, write
from tests.support.compare import TOLERANCE, complete, difference, greedy, random_prompt, run
from tests.support.modules import attention_configs, sliding_windows

MIXED = {"attn_v": Type.Q8_0, "ffn_gate": Type.Q5_0, "attn_k": Type.F16, "token_embd": Type.Q8_0}
NORM = np.ones(64, np.float32), Type.F32


def assert_matches(model, path):
    with LLM(path, dtype="float32") as llm:
        (result,) = run(llm, random_prompt(40), greedy(logprobs=5, prompt_logprobs=5))
    largest, same_tokens = difference(model, result)
    assert largest < TOLERANCE and same_tokens


@pytest.mark.parametrize("kind", [Type.F32, Type.F16, Type.BF16, Type.Q8_0], ids=lambda x: x.name)
def test_a_file_matches_transformers(model, kind, tmp_path):
    tensors = llama_tensors(model, lambda _: kind)
    assert_matches(model, write(tmp_path / "m.gguf", metadata(), tensors))


def test_mixed_types_and_a_tied_head(model, tmp_path):
    model.lm_head.weight = model.model.embed_tokens.weight
    tensors = llama_tensors(model, lambda name: MIXED.get(name.split(".")[-2], Type.Q4_0))
    assert "output.weight" not in tensors
    assert_matches(model, path := write(tmp_path / "m.gguf", metadata(), tensors))
    with LLM(path, load_format="gguf") as llm:
        assert llm._core.info.weight_dtype == "Q4_0+Q8_0+Q5_0"
        assert len(complete(llm, "hi").token_ids) == 8


@pytest.mark.parametrize(
    ("declared", "expected"),
    [({}, sdk.QuantizedWeights), ({"streams_weights": True}, sdk.StreamedWeights)],
)
def test_a_subclass_with_its_own_constructor_streams_only_if_it_says_so(
    model, tmp_path, monkeypatch, declared, expected
):
    given = set()

    def construct(self, context, weights):
        given.add(type(weights))
        Linear.__init__(self, context, weights)

    def kernels(platform, native_kernels=CpuPlatform.kernels):
        native = native_kernels(platform)
        subclass = type("Own", (Linear,), {"__init__": construct, **declared})
        return sdk.KernelSet([subclass, *native.kernels], native.shared)

    monkeypatch.setattr(CpuPlatform, "kernels", kernels)
    tensors = llama_tensors(model, lambda _: Type.Q8_0)
    assert_matches(model, write(tmp_path / "m.gguf", metadata(), tensors))
    assert given == {expected}


def test_a_split_file(model, tensors, tmp_path):
    write(tmp_path / "m.gguf", metadata(), tensors, split_max_tensors=8)
    first, second, third = sorted(tmp_path.iterdir())
    assert_matches(model, second)
    third.unlink()
    with pytest.raises(CheckpointError, match=f"cannot read .*{third.name}"):
        LLM(first)
    with pytest.raises(CheckpointError, match="one of 3 parts"):
        LLM(first.rename(tmp_path / "m.gguf"))


def test_a_file_needs_no_suffix_and_its_neighbours_are_ignored(model, file):
    for name in ("config.json", "generation_config.json", "tokenizer.json"):
        file.with_name(name).write_text("broken")
    assert_matches(model, file.rename(file.with_name("sha256-c0ffee")))


@pytest.mark.parametrize(
    ("architecture", "windows", "caps"),
    [("gemma2", (4096, None), (50, 30)), ("gemma3", (None, None), (None, None))],
)
def test_a_gemmas_absent_keys_mean_what_they_do_to_llama_cpp(
    tensors, tmp_path, architecture, windows, caps
):
    values = {key.replace("llama.", f"{architecture}."): x for key, x in metadata().items()}
    path = write(tmp_path / "m.gguf", values, tensors, architecture)
    model = read_model_config(ModelSource.open(str(path)), discover())
    assert sliding_windows(model) == windows
    assert (attention_configs(model)[0].soft_cap, model.new_model().logit_soft_cap) == caps


def test_the_header_is_what_the_packages_own_reader_finds(file):
    ours = GgufFile(file)
    for key, field in gguf.GGUFReader(file).fields.items():
        assert ours.get(key, object) == pytest.approx(field.contents())


def test_a_damaged_file_is_named(file):
    whole = file.read_bytes()
    count_at = whole.index(b"tokenizer.ggml.tokens") + len(b"tokenizer.ggml.tokens") + 8
    damaged = {whole[:end]: "truncated" for end in (6, 100, count_at + 300, len(whole) - 100)}
    damaged[whole[:count_at] + b"\xff" * 8 + whole[count_at + 8 :]] = "truncated or corrupt"
    damaged[b""] = damaged[b"<html>"] = "not a GGUF file"
    damaged[b"version https://git-lfs.github.com/spec/v1"] = "git lfs pull"
    for content, reason in damaged.items():
        file.write_bytes(content)
        with pytest.raises(CheckpointError, match=f"{re.escape(str(file))}: .*{reason}"):
            LLM(file)


@pytest.mark.parametrize(
    ("values", "changed", "reason"),
    [
        ({"llama.context_length": None}, {}, "llama.context_length is missing"),
        ({"llama.attention.head_count": [4, 4]}, {}, "head_count must be of type int"),
        ({"llama.attention.head_count": 0}, {}, "head_count must be positive"),
        ({"llama.block_count": 2**30}, {}, "lacks the last of its"),
        ({"llama.attention.causal": False}, {}, "llama.attention.causal is not supported"),
        ({"llama.feed_forward_length": 32}, {}, r"ffn_gate.weight has the shape \(96, 64\)"),
        ({}, {"blk.1.ffn_norm.weight": None}, "lacks the tensor blk.1.ffn_norm.weight"),
        ({}, {"blk.1.attn_q_norm.weight": NORM}, "does not call for: blk.1.attn_q_norm"),
        ({}, {"x": (np.zeros((1, 66), np.uint8), Type.IQ2_XXS)}, "x has the type IQ2_XXS"),
    ],
)
def test_refusals(tensors, values, changed, reason, tmp_path):
    kept = {name: tensor for name, tensor in (tensors | changed).items() if tensor}
    with pytest.raises(CheckpointError, match=rf"m\.gguf: .*{reason}"):
        LLM(write(tmp_path / "m.gguf", metadata() | values, kept))


@pytest.mark.parametrize("name", ["qwen35", "lfm2", "nemotron_h", "mamba2", "granitehybrid"])
def test_recurrent_families_are_refused(tmp_path, name):
    with pytest.raises(CheckpointError, match=f"'{name}' is not supported in GGUF.*safetensors"):
        LLM(write(tmp_path / "m.gguf", {}, {}, name))


def test_other_architectures_and_byte_orders_are_refused(tmp_path):
    with pytest.raises(CheckpointError, match="architecture 'mamba' is not supported"):
        LLM(write(tmp_path / "m.gguf", {}, {}, "mamba"))
    with pytest.raises(CheckpointError, match="big-endian"):
        LLM(write(tmp_path / "m.gguf", {}, {}, endianess=gguf.GGUFEndian.BIG))


def test_the_servers_processes_load_a_file_and_the_frontend_needs_no_torch(file):
    script = """
import sys
from manyrail.frontend.engine_client import EngineClient
from manyrail.config.engine import EngineSettings
client = EngineClient(EngineSettings.from_values({"model": sys.argv[1]}))
tokenizer = client.model_metadata.tokenizer
print(client.info.max_model_len, tokenizer.encode("hi"), "torch" in sys.modules)
"""
    output = subprocess.check_output([sys.executable, "-c", script, file], text=True)
    assert output == "128 [256, 258] False\n"
