"""Whichever way a tokenizer is loaded, it equals transformers' `AutoTokenizer`."""

import json

import pytest
import tokenizers
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from manyrail import CheckpointError
from manyrail.checkpoints.source import ModelSource
from manyrail.text import loading
from manyrail.text.convert import convert
from manyrail.text.detokenizer import Detokenizer
from manyrail.text.direct import ROLES, read_directly
from tests.support.checkpoints import GPT2, SMOLLM, edit_json

PIECES = ["the", " the", " cat", "I'LL", "'s", " ", "  ", "\n\n", "\t", "1234", "...", "é", "é"]
PIECES += ["東京", "🙂", "<s>", "</s>", " <x> ", "<new>", "<|endoftext|>", "<|im_end|>", "\0"]
TEXTS = st.lists(st.sampled_from(PIECES) | st.text(max_size=3), max_size=10).map("".join)
STRIPPING = {"content": "<x>", "lstrip": True, "rstrip": True, "special": True, "normalized": False}


def write(folder, family, config, other_files=None, pieces=False):
    """A tokenizer with merges that cross every boundary that a pipeline could draw."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(byte_fallback=pieces))
    added, alphabet, decoders = ["<s>", "</s>", "<x>"], [], tokenizers.decoders
    if pieces:
        added += ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256))]
        backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    else:
        alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
        backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(False, use_regex=False)
        backend.decoder = decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        special_tokens=added, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator([a + b for a in PIECES[:12] for b in PIECES[:12]], trainer)
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", 0)]
    )
    backend.enable_truncation(4)
    pipeline = json.loads(backend.to_str())
    del pipeline["added_tokens"][4:]  # bytes are in the vocabulary, but are not special
    files = {
        "tokenizer.json": pipeline,
        "config.json": {"model_type": family},
        "tokenizer_config.json": {"bos_token": "<s>", "eos_token": "</s>"} | config,
    }
    for name, content in (files | (other_files or {})).items():
        (folder / name).write_text(json.dumps(content))
    return ModelSource(folder)


def check_equal(ours, folder):
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    named = {role: token for role, token in theirs.special_tokens_map.items() if role in ROLES}
    assert (ours.special_tokens, ours.eos_token_id) == (named, theirs.eos_token_id)
    lead = theirs.encode("the", add_special_tokens=False)

    def check(text, special):
        token_ids = ours.encode(text, special)
        assert token_ids == theirs.encode(text, add_special_tokens=special)
        detokenizer = Detokenizer(ours, skip_special_tokens=special)
        streamed = "".join(map(detokenizer.push, token_ids)) + detokenizer.flush()
        assert "the" + streamed == theirs.decode(lead + token_ids, special).lstrip()

    check("".join(PIECES), False)
    settings(max_examples=25)(given(TEXTS, st.booleans())(check))()


GENERIC = {"tokenizer_class": "PreTrainedTokenizerFast"}
OLD_MAP = {"special_tokens_map.json": {"eos_token": "<x>"}}
CASES = {
    "generic": (True, "llama", GENERIC),
    "gpt2 by class": (True, "llama", {"tokenizer_class": "GPT2Tokenizer"}),
    "gpt2 by family": (True, "gpt2", {}),
    "generic in gpt2": (True, "gpt2", GENERIC),
    "qwen3": (True, "qwen3", {"tokenizer_class": "Qwen2Tokenizer", "bos_token": None}),
    "generic in qwen2": (True, "qwen2", GENERIC),
    "generic in qwen3": (True, "qwen3", GENERIC),
    "no bos asked for": (True, "llama", GENERIC | {"add_bos_token": False}),
    "the old map wins": (True, "llama", GENERIC, OLD_MAP),
    "the old map is replaced": (True, "llama", GENERIC | {"added_tokens_decoder": {}}, OLD_MAP),
    "an added token": (False, "llama", GENERIC | {"pad_token": "<new>"}),
    "the old added tokens": (False, "llama", GENERIC, {"added_tokens.json": {"<new>": 900}}),
    "other options": (False, "llama", GENERIC | {"added_tokens_decoder": {"2": STRIPPING}}),
    "prefix space": (False, "gpt2", {"add_prefix_space": True}),
    "split special": (False, "llama", GENERIC | {"split_special_tokens": True}),
    "sentencepiece": (False, "llama", {"tokenizer_class": "LlamaTokenizer"}, {}, True),
}


@pytest.mark.parametrize("name", CASES)
def test_made_up_tokenizers(tmp_path, name, monkeypatch):
    is_direct, *files = CASES[name]
    source = write(tmp_path, *files)
    monkeypatch.setattr(loading, "_convert", lambda source, trust: convert(source.folder, trust))
    assert (read_directly(source) is not None) == is_direct
    check_equal(loading.load_tokenizer(source), tmp_path)


@pytest.mark.parametrize("model", [SMOLLM, GPT2])
def test_real_tokenizers(model):
    source = ModelSource.open(model)
    ours = read_directly(source)
    check_equal(ours, source.folder)
    for token_id in range(0, 49152, 7):
        assert ours.token_text(token_id) == ours.decode([token_id])


def test_the_child_process_converts_and_runs_no_remote_code_unasked(tmp_path):
    config = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": [None, "own.Own"]}}
    source = write(tmp_path, "unlisted", config)
    (tmp_path / "own.py").write_text(
        f"open({str(tmp_path / 'ran')!r}, 'w').close()\nprint('hello')\n"
        "from transformers import PreTrainedTokenizerFast\n"
        "class Own(PreTrainedTokenizerFast): pass\n"
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
        with pytest.raises(CheckpointError, match="trust_remote_code"):
            loading.load_tokenizer(source)
        assert not (tmp_path / "ran").exists()
        trusted = loading.load_tokenizer(source, trust_remote_code=True)
    assert (tmp_path / "ran").exists()
    edit_json(tmp_path / "tokenizer_config.json", without=["auto_map"], **GENERIC)
    check_equal(trusted, tmp_path)


def test_token_bytes_are_raw(tmp_path):
    for pieces in (False, True):
        write(tmp_path, "llama", GENERIC, pieces=pieces)
        backend = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
        if not pieces:
            backend.decoder = tokenizers.decoders.Sequence([backend.decoder])
        ours = loading.Tokenizer(backend, {})
        parts = [ours.token_bytes(token_id) for token_id in ours.encode(" the🙂", False)]
        assert b"".join(parts) == " the🙂".encode()
        assert b"\xf0" in parts
