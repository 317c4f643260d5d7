"""With adapters, the engine gives what peft gives."""

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from manyrail import LoRARequest
from tests.lora.support import (
    ATTENTION,
    assert_matches_peft,
    engine,
    record_logits,
    run_each,
    with_adapter,
    write_adapter,
)
from tests.parallel.threads import split_llm
from tests.support.checkpoints import VOCAB_SIZE, model_of, random_config, write_checkpoint
from tests.support.compare import TOLERANCE, greedy, load_oracle, random_prompt, record_plans


def test_a_batch_of_two_adapters_and_the_base_matches_peft_and_shares_no_block(
    tiny, base, adapters, monkeypatch
):
    requests, prompt = [adapters[0], None, adapters[1]], random_prompt(70)
    everything = greedy(4, logprobs=VOCAB_SIZE, prompt_logprobs=VOCAB_SIZE)
    with engine(tiny, max_logprobs=VOCAB_SIZE) as llm:
        plans = record_plans(llm, monkeypatch)
        results = run_each(llm, requests, prompt, everything)
    assert_matches_peft(base, requests, results)
    assert [chunk.num_tokens for chunk in plans[0].chunks] == [70, 70, 70]
    blocks = [block for plan in plans for chunk in plan.chunks for block in chunk.new_blocks[0]]
    assert len(set(blocks)) == len(blocks) == 3 * 5


def test_the_logits_themselves_match_peft(adapted, base, adapters, monkeypatch):
    """Logprobs would hide an error that every token's logit shares."""
    steps = record_logits(adapted, monkeypatch)
    requests, prompt = [adapters[0], None, adapters[1]], random_prompt(15, seed=9)
    run_each(adapted, requests, prompt, greedy(1))
    for request, found in zip(requests, steps[0][:3], strict=True):
        wanted = with_adapter(base, request)(torch.tensor([prompt["prompt_token_ids"]])).logits
        assert (found - wanted[0, -1]).abs().max() < TOLERANCE


def _for_every_layer(folder, base):
    has_experts = base.config.model_type in ("qwen3_moe", "mixtral")
    return write_adapter(folder, base, target_modules=ATTENTION if has_experts else "all-linear")


@pytest.mark.parametrize(
    "variant",
    ["llama-biased-tied", "qwen3", "qwen3-moe", "mixtral", "gemma3", "phi3-longrope", "gpt2"],
)
def test_each_family_matches_peft(checkpoint, tmp_path, variant):
    base = load_oracle(checkpoint(variant))
    requests = [None, _for_every_layer(tmp_path, base)]
    with engine(checkpoint(variant)) as llm:
        assert_matches_peft(base, requests, run_each(llm, requests))


@pytest.mark.parametrize(
    ("variant", "ranks", "stages"),
    [("llama", 2, 1), ("llama", 1, 2), ("gpt2", 2, 2), ("phi3-longrope", 2, 1), ("qwen2", 6, 1)],
)
def test_a_split_model_matches_peft(checkpoint, tmp_path, variant, ranks, stages):
    base = load_oracle(checkpoint(variant))
    requests = [write_adapter(tmp_path / "a", base), None, write_adapter(tmp_path / "b", base, 1)]
    with split_llm(checkpoint(variant), ranks, stages, enable_lora=True) as llm:
        assert_matches_peft(base, requests, run_each(llm, requests))


@pytest.mark.parametrize(
    "options",
    [
        {"use_rslora": True, "r": 9},
        {"lora_alpha": -5.5},
        {"layers_to_transform": [1], "target_modules": ATTENTION},
        {
            "rank_pattern": {"k_proj": 7, r"^model\.layers\.1\.mlp\.\w+": 1, "proj": 9},
            "alpha_pattern": {"0.self_attn.k_proj": 20, "k_proj": 1, "down_proj": 12},
        },
    ],
    ids=lambda options: next(iter(options)),
)
def test_each_way_to_set_the_scale_matches_peft(adapted, base, tmp_path, options):
    requests = [write_adapter(tmp_path, base, **options)]
    assert_matches_peft(base, requests, run_each(adapted, requests))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_narrow_adapters_match_peft(adapted, base, tmp_path, dtype):
    requests, path = [write_adapter(tmp_path, base)], tmp_path / "adapter_model.safetensors"
    save_file({name: x.to(dtype) for name, x in load_file(path).items()}, path)
    assert_matches_peft(base, requests, run_each(adapted, requests))


def test_the_reference_platform_matches_peft(tiny, base, adapters):
    requests = [*adapters, None]
    with engine(tiny, platform="reference", max_loras=2) as llm:
        assert_matches_peft(base, requests, run_each(llm, requests))


def test_an_adapter_of_gemma_3_with_vision_works_on_its_text(tmp_path):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 2, "image_size": 16, "patch_size": 8}
    config = transformers.Gemma3Config(
        text_config=random_config("gemma3").to_dict(), vision_config=vision, mm_tokens_per_image=4
    )
    folder = write_checkpoint(tmp_path / "model", model=model_of(config))
    base = load_oracle(folder)
    request = write_adapter(tmp_path / "adapter", base, target_modules=["q_proj", "v_proj"])
    assert any("vision" in x for x in load_file(tmp_path / "adapter/adapter_model.safetensors"))
    with engine(folder) as llm:
        assert_matches_peft(base, [request], run_each(llm, [request]))


def test_a_path_may_be_a_path_object(adapted, base, tmp_path):
    write_adapter(tmp_path, base)
    requests = [LoRARequest("a", 1, tmp_path)]
    assert_matches_peft(base, requests, run_each(adapted, requests))
