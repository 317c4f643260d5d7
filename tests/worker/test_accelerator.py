"""What the engine does for devices unlike the CPU: steps in flight, buckets and capture."""

import logging

import pytest

from manyrail import LLM, SamplingParams, SettingsError
from manyrail.sdk import AttentionBatch, Embedding, Limits, Memory
from manyrail.worker.kernel_selector import KernelBuilder
from manyrail_kernels_cpu.attention import Attention
from tests.support.compare import bits, greedy, random_prompt, run, stats
from tests.support.platforms import Accelerator, entry, install, plugin

BUCKETS = (2, 8, 32)
TRAFFIC = [
    (random_prompt(70), greedy(30, logprobs=2, prompt_logprobs=1)),
    (random_prompt(75), SamplingParams(seed=1, n=3, max_tokens=40, logprobs=0, top_k=50)),
    (random_prompt(3, 1), greedy(50, frequency_penalty=1.0, bad_words=["ab"])),
    (random_prompt(9, 2), greedy(99, stop_token_ids=list(range(60)), min_tokens=7)),
    (random_prompt(9, 3), greedy(99, stop=list("abcdefghijklm"), logprobs=1)),
    (random_prompt(40, 4), greedy(0, prompt_logprobs=0)),
    # Without bad words, its tokens are counted while they are still on the device.
    (random_prompt(5, 5), greedy(20, frequency_penalty=0.5, logit_bias={65: 4.0}, logprobs=1)),
]


def generate(llm):
    return run(llm, *map(list, zip(*TRAFFIC, strict=True)))


@pytest.fixture
def shapes(monkeypatch):
    """Gains the shapes of each step's batch, as attention is given it."""
    seen, plan = set(), Attention.plan

    def recording_plan(self, host, device):
        seen.add(AttentionBatch(*(tuple(tensor.shape) for tensor in device)))
        assert all(tensor.data_ptr() % 16 == 0 for tensor in device)
        plan(self, host, device)

    monkeypatch.setattr(Attention, "plan", recording_plan)
    return seen


@pytest.fixture
def start(checkpoint, monkeypatch):
    def start(platform, **settings):
        install(monkeypatch, plugin([entry("test", lambda: platform)]))
        return LLM(checkpoint("qwen2-windowed"), platform="test", **settings)

    return start


@pytest.fixture(scope="module")
def expected(checkpoint):
    with LLM(checkpoint("qwen2-windowed")) as llm:
        results = generate(llm)
    assert [result.outputs[0].finish_reason for result in results[3:5]] == ["stop", "stop"]
    return list(map(bits, results))


@pytest.mark.parametrize("depth", [1, 2, 3])
def test_steps_overlap_with_one_upload_and_one_wait_each(start, expected, depth):
    device = Accelerator(steps_in_flight=depth)
    with start(device, num_kv_blocks=10) as llm:
        uploads_at_start = device.seen.uploads
        assert list(map(bits, generate(llm))) == expected
        assert stats(llm).num_preemptions > 0
        assert stats(llm).cache_usage == 0
    depths = device.seen.in_flight
    assert (max(depths), depths[-1]) == (depth, 0)
    assert device.seen.uploads - uploads_at_start == len(depths) // 2


@pytest.mark.parametrize(("temperature", "num_arrays"), [(0, 1), (1, 2)])
def test_a_decode_uploads_its_inputs_and_any_random_streams(start, temperature, num_arrays):
    device = Accelerator()
    with start(device) as llm:
        run(llm, random_prompt(3), SamplingParams(temperature=temperature, seed=1))
    assert min(map(len, device.seen.shapes)) == num_arrays


@pytest.mark.parametrize("static", [False, True])
def test_each_bucket_is_captured_once(start, expected, shapes, static):
    device = Accelerator(token_buckets=BUCKETS, static_shapes=static, steps_in_flight=2)
    with start(device) as llm:
        assert list(map(bits, generate(llm))) == expected
    assert device.seen.captures == len(BUCKETS) if static else 0 < device.seen.captures <= 3
    assert device.seen.replays > 30
    sizes = sorted(batch.slots[0] for batch in shapes)
    assert sizes == list(BUCKETS) if static else sizes[-1] > BUCKETS[-1]


def test_enforce_eager_captures_nothing(start, expected):
    device = Accelerator(token_buckets=BUCKETS)
    with start(device, enforce_eager=True) as llm:
        assert list(map(bits, generate(llm))) == expected
    assert device.seen.captures == 0


def test_the_log_names_what_cannot_be_captured(start, expected, caplog):
    device = Accelerator(capturable=False, token_buckets=BUCKETS)
    with caplog.at_level(logging.INFO, "manyrail"), start(device) as llm:
        assert list(map(bits, generate(llm))) == expected
    assert device.seen.captures == 0
    assert "cannot be captured: add_norm (test), attention (test)" in caplog.text


@pytest.mark.parametrize(
    ("capabilities", "settings", "reason"),
    [
        ({"head_sizes": (64,)}, {}, "head size is 12, but this platform supports 64"),
        ({"cache_dtypes": ("float16",)}, {"dtype": "float32"}, "kv_cache_dtype is float32"),
        (
            {"static_shapes": True, "token_buckets": BUCKETS},
            {"max_num_batched_tokens": 33},
            "largest step is 32",
        ),
    ],
)
def test_what_a_platform_cannot_do_is_refused(start, capabilities, settings, reason):
    with pytest.raises(SettingsError, match=reason):
        start(Accelerator(**capabilities), **settings)


def test_a_table_beyond_the_largest_tensor_is_cut_into_columns(start, expected, monkeypatch):
    sizes = []
    build = KernelBuilder.__call__

    def recording_build(self, contract, *args, **kwargs):
        if contract is Embedding:
            sizes.append(tuple(args[0].shape))
        return build(self, contract, *args, **kwargs)

    monkeypatch.setattr(KernelBuilder, "__call__", recording_build)
    with start(Accelerator(limits=Limits(tensor_bytes=301 * 50 * 4))) as llm:
        assert list(map(bits, generate(llm))) == expected
    assert sizes == [(301, 50), (301, 22)]


def test_the_largest_step_is_measured_and_kept_back_from_the_cache(start, expected, shapes):
    class Measuring(Accelerator):
        def memory(self):
            return Memory(free=9 << 20, total=16 << 20)

        def peak_bytes(self, work):
            work()
            (self.profiled,) = shapes
            return 4 << 20

    device = Measuring(cache_memory_share=0.5)
    with start(device, max_num_batched_tokens=100, max_num_seqs=7) as llm:
        info = llm._core.info
        assert list(map(bits, generate(llm))) == expected
    assert (device.profiled.slots, device.profiled.sequence_lengths) == ((100,), (7,))
    assert info.num_blocks == (2 << 20) // info.bytes_per_block
