"""Families whose ops the simulated device mostly lacks, so that the reference supplies them."""

import pytest

from manyrail_simulated.stream import stream
from tests.images.support import IMAGE_FAMILIES, ImageOracle, picture, write_image_family
from tests.models.support import NUM_GENERATED, PROMPTS, SCORED, engine
from tests.support.compare import TOLERANCE, difference, greedy, run
from tests.support.families import load_family_oracle, write_family
from tests.support.mtp import MTP, assert_same_with_mixed_verdicts, write_family_with_head


@pytest.mark.parametrize(
    "name",
    [
        "gemma4-e2b",
        "gpt-oss",
        "glm-5.2",
        "minimax-m3",
        "qwen3.5-moe",
        "nemotron-3-nano",
        "lfm2",
        "qwen3.8-flash-next",
        "deepseek-v4",
    ],
)
def test_matches_transformers_and_waits_only_for_results(tmp_path, name, monkeypatch):
    folder = write_family(tmp_path, name)
    waits = []
    with engine(folder, platform="simulated", max_num_batched_tokens=48) as llm:
        monkeypatch.setattr(stream, "wait", waits.append)
        results = run(llm, PROMPTS[:2], SCORED)
    assert set(waits) == {"a download"}
    oracle = load_family_oracle(folder)
    for result in results:
        largest, is_greedy = difference(oracle, result)
        assert largest < TOLERANCE
        assert is_greedy


@pytest.mark.parametrize("name", ["glm-4.5", "qwen3.5"])
def test_an_mtp_head_waits_only_for_its_drafts(tmp_path, name, monkeypatch):
    folder = write_family_with_head(tmp_path, name)
    params = greedy(NUM_GENERATED)
    settings = {"platform": "simulated", "max_num_batched_tokens": 48}
    with engine(folder, **settings) as plain:
        expected = run(plain, PROMPTS, params)

    waits = []
    with engine(folder, speculative_config=MTP, **settings) as llm:
        monkeypatch.setattr(stream, "wait", waits.append)
        assert_same_with_mixed_verdicts(llm, expected, PROMPTS, params)
    assert set(waits) == {"a download"}


@pytest.mark.parametrize("name", ["idefics3", "qwen3-vl", "ministral-3"])
def test_images_match_transformers_and_wait_only_for_results(tmp_path, name, monkeypatch):
    family = IMAGE_FAMILIES[name]
    folder = write_image_family(tmp_path, family)
    prompt = family.prompt("{} or {}?", picture(50, 30), picture(3, 21))
    waits = []
    with engine(folder, platform="simulated", max_num_batched_tokens=24) as llm:
        monkeypatch.setattr(stream, "wait", waits.append)
        [result] = run(llm, prompt, SCORED)
    assert set(waits) == {"a download"}
    ImageOracle.load(folder, family).assert_matches(prompt, result)
