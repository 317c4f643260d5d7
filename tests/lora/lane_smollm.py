"""Adapters on a real model, and on ranks in processes of their own."""

import pytest
import torch

from tests.lora.support import (
    assert_matches_peft,
    engine,
    record_logits,
    run_each,
    with_adapter,
    write_adapter,
)
from tests.support.checkpoints import SMOLLM
from tests.support.compare import TOLERANCE, greedy, load_oracle, record_plans

PROMPT = "The lighthouse keeper climbed the stairs, lit the lamp, and wrote in his log that " * 2


@pytest.fixture(scope="module")
def smollm():
    return load_oracle(SMOLLM)


@pytest.fixture(scope="module")
def requests(smollm, tmp_path_factory):
    folder = tmp_path_factory.mktemp("smollm")
    usual = {"r": 8, "lora_alpha": 16, "target_modules": ["q_proj", "v_proj"]}
    return [
        write_adapter(folder / "all", smollm, 0, spread=0.03, r=16, lora_alpha=16),
        None,
        write_adapter(folder / "usual", smollm, 1, spread=0.05, **usual),
    ]


def test_the_logits_of_a_mixed_batch_match_peft(smollm, requests, monkeypatch, capsys):
    with engine(SMOLLM) as llm:
        plans, steps = record_plans(llm, monkeypatch), record_logits(llm, monkeypatch)
        results = run_each(llm, requests, PROMPT, greedy(16))
    assert [len(plan.chunks) for plan in plans] == [3] * 16
    blocks = [block for plan in plans for chunk in plan.chunks for block in chunk.new_blocks[0]]
    assert len(set(blocks)) == len(blocks) >= 3 * 3

    errors = []
    for found, request, result in zip(torch.stack(steps, 1), requests, results, strict=True):
        token_ids = torch.tensor([result.prompt_token_ids + result.outputs[0].token_ids[:-1]])
        wanted = with_adapter(smollm, request)(token_ids).logits[0, -16:]
        errors.append((found - wanted).abs().max().item())
        if request is not None:
            assert (found - smollm(token_ids).logits[0, -16:]).abs().max() > 1
    with capsys.disabled():
        print(f"\nThe logits differ from peft's by at most {max(errors):.1e}")
    assert max(errors) < TOLERANCE


def test_two_stages_of_two_processes_match_peft(tiny, base, adapters):
    requests = [*adapters, None]
    sizes = {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}
    with engine(tiny, max_loras=2, distributed_executor_backend="mp", **sizes) as llm:
        assert_matches_peft(base, requests, run_each(llm, requests))
