"""A tower on a device with too little memory or time for the largest image."""

import pytest
import torch

from manyrail import RequestError, SettingsError, sdk
from manyrail.worker import tower_loader
from manyrail_platforms.cpu.platform import CpuPlatform
from tests.images.support import IMAGE_FAMILIES, picture, write_image_family
from tests.models.support import engine
from tests.support.compare import bits, greedy, run

FAMILY = IMAGE_FAMILIES["qwen3-vl"]  # a token is 4 x 4 pixels


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_image_family(tmp_path_factory.mktemp("qwen3-vl"), FAMILY)


def report_free_memory(monkeypatch, num_bytes):
    monkeypatch.setattr(CpuPlatform, "memory", lambda _: sdk.Memory(num_bytes, 1 << 40))
    monkeypatch.setattr(tower_loader, "_ORDINARY_TILE_TOKENS", 8)


def test_only_the_images_that_do_not_fit_are_refused(folder, monkeypatch):
    small = FAMILY.prompt("What is {}?", picture(12, 12))
    large = FAMILY.prompt("What is {}?", picture(20, 20))
    with engine(folder) as llm:
        expected = run(llm, [small, large], greedy(4, logprobs=1))
    with engine(folder, max_model_len=40) as llm:
        needed_for_40_tokens = llm._core.executor.worker._model.tower.reserved_bytes

    report_free_memory(monkeypatch, 2 * needed_for_40_tokens - 2)
    with engine(folder, max_model_len=40) as llm:
        assert bits(run(llm, small, greedy(4, logprobs=1))[0]) == bits(expected[0])
        with pytest.raises(RequestError, match=r"takes 25 tokens, but .* allow 20;"):
            run(llm, large)


def test_options_for_a_tower_that_cannot_run_are_an_error(folder, monkeypatch):
    report_free_memory(monkeypatch, 1000)
    with pytest.raises(SettingsError, match=r"takes no images, .* half of the free memory"):
        engine(folder, mm_processor_kwargs={"max_pixels": 400})


def test_an_image_that_would_outlast_step_timeout_is_refused(folder, monkeypatch):
    flops_for_20_tokens = 4 * 80**2 * 32 * 3  # 80 patches, in 3 layers that are 32 wide
    monkeypatch.setattr(tower_loader, "_ORDINARY_TILE_TOKENS", 8)
    monkeypatch.setattr(tower_loader, "_FLOPS_PER_THREAD", flops_for_20_tokens / 200)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    with engine(folder, step_timeout=100) as llm:
        assert run(llm, FAMILY.prompt("{}", picture(20, 16)), greedy(1))[0].outputs[0].token_ids
        with pytest.raises(RequestError, match=r"takes 25 tokens, .* step_timeout allow 20;"):
            run(llm, FAMILY.prompt("{}", picture(20, 20)))
