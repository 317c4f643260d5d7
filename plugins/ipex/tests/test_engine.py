"""The engine on IPEX's attention. These need torch 2.8: see lanes/ipex.sh."""

import random
import sys

import pytest
import torch

from manyrail import LLM, SamplingParams
from tests.support.checkpoints import VOCAB_SIZE, random_model, write_checkpoint


@pytest.mark.parametrize("variant", ["llama", "qwen2-windowed", "gpt2"])
def test_it_gives_the_tokens_of_transformers(tmp_path, variant):
    prompts = [random.Random(n).choices(range(VOCAB_SIZE), k=n) for n in (1, 15, 16, 17, 600)]
    greedy = SamplingParams(temperature=0, max_tokens=10, ignore_eos=True)
    with LLM(write_checkpoint(tmp_path, variant), dtype="float32") as llm:
        assert llm._core.info.suppliers["attention"] == ["ipex"]
        results = llm.generate([{"prompt_token_ids": ids} for ids in prompts], greedy)
    assert "intel_extension_for_pytorch" not in sys.modules

    model = random_model(variant)
    for prompt, result in zip(prompts, results, strict=True):
        output = result.outputs[0].token_ids
        logits = model(torch.tensor([prompt + output[:-1]])).logits[0]
        assert output == logits[-greedy.max_tokens :].argmax(-1).tolist()
