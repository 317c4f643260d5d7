"""Warm-up leaves no graph for a request to capture, and changes no answer."""

import logging

import pytest
import torch

from manyrail import LLM, SettingsError
from manyrail.sdk import Memory
from manyrail.sdk.scheduling import SchedulerStats
from tests.images.support import IMAGE_FAMILIES, picture, write_image_family
from tests.parallel.threads import split_llm
from tests.pooling.support import pool, write_decoder_embedder, write_embedder
from tests.support.compare import bits, greedy, random_prompt, run, stats
from tests.support.mtp import MTP, write_family_with_head
from tests.support.platforms import Accelerator, entry, install, plugin
from tests.worker.test_accelerator import BUCKETS, generate

SMALL = {"max_model_len": 128, "max_num_batched_tokens": 64, "max_num_seqs": 8, "dtype": "float32"}


class Compiling(Accelerator):
    """Asks for warm-up, and notes each graph's number of tokens."""

    def __init__(self):
        super().__init__(
            token_buckets=BUCKETS, steps_in_flight=2, needs_warm_up=True, host_cache_bytes=1 << 20
        )
        self.captured = []

    def capture(self):
        record = super().capture()

        def noting_record(step):
            self.captured.append(step().shape[-2])
            return record(step)

        return noting_record


@pytest.fixture
def devices(monkeypatch):
    """Gains each platform that an engine opens as "test"."""
    opened = []

    def create():
        device = Compiling()
        opened.append(device)
        return device

    install(monkeypatch, plugin([entry("test", create)]))
    return opened


def assert_warm_and_the_same(devices, start, answer, captured):
    """`captured` is what each device must capture at start-up, and all that it may capture."""
    with start(warm_up=False) as cold:
        assert not any(device.captured for device in devices)
        expected = answer(cold)
    devices.clear()
    with start() as warm:
        assert [device.captured for device in devices] == captured
        assert stats(warm) == SchedulerStats()
        assert answer(warm) == expected
    assert [device.captured for device in devices] == captured


def starter(folder, **settings):
    return lambda **more: LLM(folder, platform="test", **SMALL | settings | more)


def answers(llm):
    return list(map(bits, generate(llm)))


@pytest.mark.parametrize(
    ("settings", "captured"),
    [
        ({"enable_lora": True}, [32, 8, 2]),
        ({"max_num_batched_tokens": 7}, [8, 2]),
        ({"enforce_eager": True}, []),
    ],
)
def test_graphs_are_captured_at_start_up_largest_first(checkpoint, devices, settings, captured):
    start = starter(checkpoint("qwen2-windowed"), num_kv_blocks=10, **settings)
    assert_warm_and_the_same(devices, start, answers, [captured])


def test_a_draft_model_is_warmed_up_too(tiny, devices):
    start = starter(tiny, speculative_config={"model": str(tiny), "num_speculative_tokens": 2})
    assert_warm_and_the_same(devices, start, answers, [[32, 8, 2]] * 2)


def test_with_an_mtp_head_and_recurrent_states(tmp_path, devices):
    start = starter(write_family_with_head(tmp_path, "qwen3.5"), speculative_config=MTP)
    assert_warm_and_the_same(devices, start, answers, [[32, 32, 8, 8, 2, 2]])


def test_with_images(tmp_path, devices, caplog):
    family = IMAGE_FAMILIES["mistral-small-3"]
    start = starter(write_image_family(tmp_path, family))

    def describe(llm):
        assert not llm._core.executor.worker.runner._input_embedder._outputs
        return bits(run(llm, family.prompt("a{}b", picture(20, 12)), greedy(logprobs=2))[0])

    with caplog.at_level(logging.INFO, "manyrail"):
        assert_warm_and_the_same(devices, start, describe, [[32, 8, 2]])
    progress = [line for line in caplog.messages if line.startswith("Warming up")]
    stages = ["graphs", "eager steps", "sampling", "images", "block copies"]
    assert progress == [f"Warming up, {n} of 5: {name}" for n, name in enumerate(stages, 1)]


@pytest.mark.parametrize(
    ("write", "captured"), [(write_embedder, []), (write_decoder_embedder, [32, 8, 2])]
)
def test_with_pooling(tmp_path, devices, write, captured):
    prompts = [random_prompt(length, vocab_size=30)["prompt_token_ids"] for length in (3, 40)]
    start = starter(write(tmp_path), max_model_len=64)
    assert_warm_and_the_same(devices, start, lambda llm: pool(llm, prompts).tolist(), [captured])


@pytest.mark.parametrize("ranks", [1, 2])
def test_ranks_and_stages_warm_up_together(tiny, devices, ranks):
    def start(**more):
        return split_llm(tiny, ranks, 2, platform="test", platform_options={}, **SMALL | more)

    def answer(llm):
        return bits(run(llm, random_prompt(40), greedy(3, logprobs=2))[0])

    assert_warm_and_the_same(devices, start, answer, [[32, 8, 2]] * 2 * ranks)


def test_the_graphs_memory_is_kept_back_from_the_cache(tiny, devices, monkeypatch):
    def peak_bytes(device, work):
        uploads = device.seen.uploads
        work()
        return 4 << 20 if device.seen.uploads - uploads < len(BUCKETS) else 2 << 20

    monkeypatch.setattr(Compiling, "memory", lambda _: Memory(free=9 << 20, total=9 << 20))
    monkeypatch.setattr(Compiling, "peak_bytes", peak_bytes)
    for enforce_eager, num_bytes in {True: 4 << 20, False: 2 << 20}.items():
        with starter(tiny, gpu_memory_utilization=1.0, enforce_eager=enforce_eager)() as llm:
            info = llm._core.info
        assert info.num_blocks == num_bytes // info.bytes_per_block


def test_running_out_of_memory_names_the_remedy(tiny, devices, monkeypatch):
    def record(_step):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(Compiling, "capture", lambda _: record)
    with pytest.raises(SettingsError, match="while warming up graphs; lower kv_cache_memory_bytes"):
        starter(tiny)()
