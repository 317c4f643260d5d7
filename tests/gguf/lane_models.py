"""Small random models of each family, converted and quantized by llama.cpp."""

import functools
import io
import json
import subprocess
import sys
from pathlib import Path

import pytest
import sentencepiece
import tokenizers
import torch
import transformers

from manyrail import LLM
from tests.support.compare import TOLERANCE, difference, greedy, load_oracle, random_prompt, run

VOCAB_SIZE = 400
ROTARY = {
    "hidden_size": 256,  # the K types' block
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "pad_token_id": 0,
}
STRETCHED = {"rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 64}
LLAMA3 = STRETCHED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 21}
GEMMA3_ROPE = {
    "full_attention": {"rope_type": "linear", "rope_theta": 1e5, "factor": 8.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
}
LONGROPE = {
    "rope_type": "longrope",
    "short_factor": [1 + i / 32 for i in range(32)],
    "long_factor": [2 + i / 4 for i in range(32)],
}
QWEN3_MOE = {"num_experts": 4, "num_experts_per_tok": 2, "norm_topk_prob": True}
MODELS = {
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama-3": ("llama", {"rope_parameters": LLAMA3, "head_dim": 32, "tie_word_embeddings": True}),
    "mistral": ("mistral", {"sliding_window": None}),
    "mixtral": ("mixtral", {"num_local_experts": 4}),
    "qwen2-yarn": ("qwen2", {"rope_parameters": STRETCHED | {"rope_type": "yarn"}}),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "qwen3-moe": ("qwen3_moe", QWEN3_MOE | {"moe_intermediate_size": 64}),
    "gemma2": ("gemma2", GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}),
    "gemma3": ("gemma3_text", GEMMA | {"num_hidden_layers": 6, "rope_parameters": GEMMA3_ROPE}),
    "phi3": ("phi3", {"sliding_window": 21, "original_max_position_embeddings": 256}),
    "phi3-long": ("phi3", {"rope_parameters": LONGROPE, "original_max_position_embeddings": 32}),
    "gpt2": ("gpt2", {"n_ctx": 256}),
}
ARRANGEMENTS = {
    "fused.gguf": ("llama", ["--fuse-qkv"]),
    "split-00002-of-00003.gguf": ("qwen3", ["--split-max-tensors", "10"]),
}
PROMPT, SCORED = random_prompt(80), greedy(4, logprobs=5, prompt_logprobs=5)


def write_model(folder, family, options):
    sizes = {"n_embd": 256, "n_head": 4, "n_layer": 2, "n_positions": 256}
    options = (sizes if family == "gpt2" else ROTARY) | options
    config = transformers.AutoConfig.for_model(
        family, vocab_size=VOCAB_SIZE, bos_token_id=1, eos_token_id=2, **options
    )
    model = transformers.AutoModelForCausalLM.from_config(config).requires_grad_(False)
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        is_gain = parameter.ndim == 1 and name.endswith("weight") and "gemma" not in family
        parameter.normal_(float(is_gain), 0.3 if parameter.ndim == 1 else 0.07, generator=generator)
    model.save_pretrained(folder)


def write_tokenizer(folder, family):
    lines = Path(__file__).read_text().splitlines()
    if family in ("gpt2", "qwen3_moe"):
        trained = tokenizers.ByteLevelBPETokenizer()
        trained.train_from_iterator(lines, VOCAB_SIZE, show_progress=False)
        trained.save(str(folder / "tokenizer.json"))
        (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "TokenizersBackend"}')
        return
    trained = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines),
        model_writer=trained,
        model_type="bpe",
        vocab_size=VOCAB_SIZE,
        byte_fallback=True,
        minloglevel=2,
    )
    (folder / "tokenizer.model").write_bytes(trained.getvalue())


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root, jobs = tmp_path_factory.mktemp("converted"), []
    for name, (family, options) in MODELS.items():
        write_model(root / name, family, options)
        write_tokenizer(root / name, family)
        jobs.append([name, "--outtype", "f32", "--outfile", f"{name}.gguf"])
    for file, (name, options) in ARRANGEMENTS.items():
        jobs.append(
            [name, "--outtype", "f32", "--outfile", f"{Path(file).stem[:5]}.gguf", *options]
        )
    converter = Path(__file__).with_name("convert.py")
    subprocess.run([sys.executable, converter, json.dumps(jobs)], cwd=root, check=True)
    return root


@functools.cache
def score(path):
    with LLM(path, dtype="float32", max_model_len=256) as llm:
        return run(llm, PROMPT, SCORED)[0]


def prompt_logprobs(path):
    rows = zip(score(path).prompt_logprobs[1:], PROMPT["prompt_token_ids"][1:], strict=True)
    return torch.tensor([row[token_id].logprob for row, token_id in rows])


def requantize(source, kind):
    target = source.with_name(f"{source.stem}-{kind}.gguf")
    subprocess.run(["llama-quantize", "--allow-requantize", source, target, kind, "1"], check=True)
    return target


@pytest.mark.parametrize("file", [f"{name}.gguf" for name in MODELS] + list(ARRANGEMENTS))
def test_a_converted_model_matches_transformers(root, file):
    name = ARRANGEMENTS.get(file, [file.removesuffix(".gguf")])[0]
    largest, same_tokens = difference(load_oracle(root / name), score(root / file))
    assert largest < TOLERANCE and same_tokens


@pytest.mark.parametrize(
    ("name", "kind"),
    [(name, "Q4_K_M") for name in MODELS]
    + [("llama", x) for x in ("Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q5_K_M", "Q6_K")]
    + [("llama", x) for x in ("Q2_K", "Q3_K_M", "IQ4_NL", "IQ4_XS")],
)
def test_a_quantized_model_matches_its_decoding_by_llama_cpp(root, name, kind):
    """The float32 files are those that the test above holds to transformers."""
    original = root / f"{name}.gguf"
    quantized = requantize(original, kind)
    decoded = prompt_logprobs(requantize(quantized, "F32"))
    ours = (prompt_logprobs(quantized) - decoded).abs().mean()
    quantizers = (prompt_logprobs(original) - decoded).abs().mean()
    # Scales are rounded to 11 bits, and the finest codes that have rounded scales to 6.
    assert ours < quantizers / 2**5
