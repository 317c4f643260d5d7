"""Plugins' schedulers and block pools: how they are chosen, refused and kept from doing harm."""

import dataclasses
import random
from collections import Counter
from functools import partial
from typing import get_args

import pytest

from manyrail import LLM, SamplingParams, SettingsError, sdk
from manyrail.discovery import discover
from manyrail.engine.scheduling_plugins import SchedulingPlugins
from manyrail.reference.platform import ReferencePlatform
from manyrail.sampling_params import StructuredOutputsParams
from manyrail.scheduling.kv_cache.checked_pool import CheckedBlockPool
from manyrail_conformance.cases.scheduling.checks import FEATURES
from manyrail_conformance.cases.scheduling.config import EngineConfig
from manyrail_conformance.cases.scheduling.simulation import Simulation
from manyrail_conformance.cases.scheduling.traffic import run_traffic
from manyrail_conformance.faults import scheduling as faults
from tests.images.support import IMAGE_FAMILIES, write_image_family
from tests.plugins.support import example_files
from tests.pooling.support import write_decoder_embedder, write_embedder
from tests.support.checkpoints import write_checkpoint
from tests.support.compare import bits, greedy, random_prompt, run, stats
from tests.support.families import write_family
from tests.support.mtp import MTP, write_family_with_head
from tests.support.scheduling import Harness

PROMPTS = [random_prompt(length, length) for length in (5, 23, 40)]


class Erratic(sdk.Scheduler):
    """Makes every call that it may, in a random order."""

    features = frozenset(get_args(sdk.SchedulerFeature))

    def __init__(self, manager):
        super().__init__(manager)
        self.rng = random.Random(0)
        self.unfinished = set()

    def add(self, sequence):
        self.unfinished.add(sequence)

    def remove(self, sequence):
        self.unfinished.remove(sequence)

    def schedule(self):
        manager = self.manager
        assert self.unfinished >= {*manager.running(), *manager.waiting()}
        if self.rng.random() < 0.8:
            manager.propose_drafts()
        if self.rng.random() < 0.2:
            return manager.schedule_default(self.rng.choice([None, 8, 0]))
        sequences = 2 * manager.running() + manager.waiting()[:6]
        for sequence in self.rng.sample(sequences, len(sequences)):
            max_tokens = self.rng.choice([None, None, 6, 2, 1, 0])
            if sequence not in manager.running():
                manager.admit(sequence, max_tokens)
            elif manager.lacks_blocks(sequence) or self.rng.random() < 0.02:
                manager.preempt(self.rng.choice(manager.running()))
            else:
                manager.extend(sequence, max_tokens)
        return None


class Plain(sdk.Scheduler):
    """The default, with no feature listed."""


class Misspelt(sdk.Scheduler):
    features = frozenset({"loras"})


def scheduling_with(schedule):
    return type("Broken", (sdk.Scheduler,), {"schedule": lambda self: schedule(self.manager)})


def test_every_feature_has_conformance_cases():
    assert set(FEATURES) == set(get_args(sdk.SchedulerFeature))


def test_no_order_of_calls_changes_an_output_or_leaks_a_block():
    seen = Counter()
    for seed in range(40):
        rng = random.Random(seed)
        chosen = [name for name in FEATURES if rng.random() < (0.1 if name == "pooling" else 0.5)]
        config = EngineConfig(**{k: v for name in chosen for k, v in FEATURES[name].items()})
        simulation = Simulation(config, Erratic, partial(CheckedBlockPool, sdk.LruBlockPool))
        run_traffic(simulation, seed, num_prompts=15, abort_odds=0.2)
        assert all(pool.num_free == pool.num_blocks for pool in simulation.all_pools)
        assert not simulation.scheduler._plugin.unfinished
        counts = simulation.scheduler.stats()
        seen.update(
            preempted=counts.num_preemptions,
            cached=counts.num_cached_tokens,
            restored=counts.num_restored_tokens,
            accepted=counts.num_accepted_tokens,
        )
    assert all(seen.values()), seen


def test_a_real_engine_gives_the_same_bits_under_it(tiny, llm):
    grammar = StructuredOutputsParams(regex="[a-c]{12}")
    params = [
        SamplingParams(seed=3, max_tokens=40, allowed_token_ids=[1, 2], logprobs=1),
        SamplingParams(seed=1, max_tokens=20, structured_outputs=grammar, logprobs=1),
        greedy(30),
    ]
    ngram = {"method": "ngram", "prompt_lookup_min": 1}
    chosen = {"scheduler_cls": Erratic, "block_pool_cls": "manyrail.sdk.LruBlockPool"}
    with LLM(tiny, num_kv_blocks=7, speculative_config=ngram, **chosen) as engine:
        results = run(engine, PROMPTS, params)
        assert stats(engine).num_preemptions and stats(engine).num_accepted_tokens
    assert list(map(bits, results)) == list(map(bits, run(llm, PROMPTS, params)))


def test_the_pages_schedulers():
    names = {}
    exec(example_files("extending.md")["acme_schedulers.py"], names)
    steps = {}
    for name, scheduler_cls in names["manyrail_schedulers"]().items():
        run_traffic(Harness(16, scheduler_cls=scheduler_cls), 0, num_prompts=30, abort_odds=0.2)
        harness = Harness(256, budget=512, scheduler_cls=scheduler_cls)
        harness.add([1], max_tokens=9)
        harness.step()
        harness.add([2] * 300)
        steps[name] = [chunk.num_tokens for chunk in harness.step().chunks]
    assert steps == {"smooth": [1, 127], "prefill_first": [300]}


def thrash(manager):
    for sequence in manager.running():
        manager.preempt(sequence)
    manager.admit(manager.waiting()[0], 1)


@pytest.mark.parametrize(
    ("schedule", "problem"),
    [
        (lambda manager: None, "schedules nothing.* 0 sequences are running, 1 are waiting"),
        (thrash, "made 10,000 preemptions, and no request got a token"),
        (lambda manager: 1 / 0, "failed in `schedule`: ZeroDivisionError"),
        (lambda manager: manager.admit(0), "a sequence is needed, not int"),
        (lambda manager: manager.admit(*manager.waiting(), -1), "max_tokens must be a whole"),
        (lambda manager: manager.preempt(*manager.waiting()), "request 0 is not running"),
        (lambda manager: list(map(manager.admit, 2 * manager.waiting())), "0 is not waiting"),
        (lambda m: [m.admit(*m.waiting()), m.propose_drafts()], "before the step's first chunk"),
        (lambda m: [m.schedule_default(), m.preempt(*m.running())], "`schedule_default` ends it"),
    ],
)
def test_a_broken_scheduler_gets_an_error_and_does_not_hang(schedule, problem):
    harness = Harness(scheduler_cls=scheduling_with(schedule))
    harness.add([1, 2, 3])
    with pytest.raises(sdk.PlatformError, match=f"the scheduler Broken .*{problem}"):
        harness.drain()


def test_waiting_for_a_grammar_is_no_stall():
    harness = Harness(scheduler_cls=Plain)
    harness.scheduler.pause(harness.add([1]))
    assert not any(harness.step() for _ in range(200))
    harness.scheduler.resume(0)
    harness.drain()


@pytest.mark.parametrize("limits", [{"max_num_seqs": 1}, {"groups": {None: 3}}])
def test_a_long_pause_gives_way_to_a_waiting_request(limits, monkeypatch):
    monkeypatch.setattr("manyrail.scheduling.scheduler._MAX_PAUSE_SECONDS", 0)
    simulation = Simulation(EngineConfig(**limits), faults.ShortestFirst)
    paused = simulation.submit(prompt_token_ids=[1] * 9, max_tokens=3)
    simulation.step()
    simulation.scheduler.pause(paused)
    other = simulation.submit(prompt_token_ids=[2], max_tokens=1)
    for _ in range(2):
        simulation.step()
    assert simulation.reasons == {other: "length"}
    simulation.scheduler.resume(paused)
    simulation.drain()


def test_an_exception_in_add_ends_that_request_alone(tiny, monkeypatch):
    monkeypatch.setattr(Plain, "add", lambda self, sequence: 1 / (sequence.num_tokens - 5))
    with LLM(tiny, scheduler_cls=Plain) as engine:
        refused, other = (result.outputs[0] for result in run(engine, PROMPTS[:2]))
    assert "ZeroDivisionError" in refused.stop_reason
    assert other.finish_reason == "length"


@pytest.mark.parametrize(
    ("pool_cls", "problem"),
    [
        (faults.LosesABlock, r"counts \d+ free blocks, where \d+ are"),
        (faults.EvictsInUse, "counts|which is in use"),
        (faults.StaleHashes, "under a hash whose content it does not hold"),
        (faults.ExpiresInFind, r"no longer finds block \d+"),
    ],
)
def test_an_engine_stops_at_a_pools_first_wrong_answer(pool_cls, problem):
    harness = Harness(16, new_pool=SchedulingPlugins(block_pool=pool_cls).new_pool)
    with pytest.raises(sdk.PlatformError, match=f"block pool {pool_cls.__name__} .*({problem})"):
        run_traffic(harness, 0, num_prompts=60, abort_odds=0)


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ({"scheduler_cls": "defualt"}, "unknown scheduler_cls 'defualt'; did you mean 'default'"),
        ({"scheduler_cls": "nowhere.Scheduler"}, "cannot be imported: ModuleNotFoundError"),
        ({"scheduler_cls": "collections.Counter"}, "no subclass of manyrail.sdk.Scheduler"),
        ({"scheduler_cls": "vllm_acme.core.Scheduler"}, "vLLM's classes do not load"),
        ({"scheduler_cls": Misspelt}, "Misspelt: 'loras'; did you mean 'lora'"),
        ({"block_pool_cls": sdk.BlockPool}, "does not implement acquire, allocate"),
        ({"enable_lora": True}, r"Plain does not support lora \(enable_lora is set\)"),
        ({"speculative_config": {"method": "ngram"}}, "does not support speculation"),
        ({"pipeline_parallel_size": 2}, "does not support pipeline_parallel"),
        ({"host_cache_bytes": "1M"}, r"host_cache \(host_cache_bytes=0 turns it off\)"),
    ],
)
def test_what_cannot_work_is_refused_at_start_up(tiny, settings, problem):
    with pytest.raises(SettingsError, match=problem):
        LLM(tiny, **{"scheduler_cls": Plain, **settings})


def test_a_platform_names_the_default_and_a_setting_overrides_it(tiny, monkeypatch):
    plugins = discover()
    plugins.schedulers["idle"] = scheduling_with(lambda manager: None)
    plugins.platforms["cpu"] = dataclasses.replace(plugins.platforms["cpu"], scheduler_cls="idle")
    monkeypatch.setattr("manyrail.frontend.llm.discover", lambda: plugins)
    vllms = "vllm.v1.core.sched.async_scheduler.AsyncScheduler"  # which is ignored
    with LLM(tiny, scheduler_cls=vllms) as engine, pytest.raises(sdk.PlatformError, match="Broken"):
        run(engine, PROMPTS)
    with LLM(tiny, scheduler_cls="default") as engine:
        assert run(engine, PROMPTS)[0].outputs[0].token_ids


def test_steps_overlap_only_if_the_scheduler_says_so(tiny, monkeypatch):
    capabilities = dataclasses.replace(ReferencePlatform.capabilities, steps_in_flight=2)
    monkeypatch.setattr(ReferencePlatform, "capabilities", capabilities)
    for scheduler_cls, expected in [(Plain, 1), (Erratic, 2)]:
        with LLM(tiny, platform="reference", scheduler_cls=scheduler_cls) as engine:
            assert engine._core.info.max_steps_in_flight == expected


@pytest.mark.parametrize(
    ("write", "problem"),
    [
        (partial(write_checkpoint, variant="gemma2"), "does not support sliding_window"),
        (partial(write_family, name="qwen3.5"), "does not support .*recurrent_state"),
        (
            partial(write_image_family, family=IMAGE_FAMILIES["idefics3"]),
            "images .language_model_only turns",
        ),
        (write_decoder_embedder, "does not support pooling"),
        (write_embedder, "scheduler_cls is not supported for an encoder"),
    ],
)
@pytest.mark.slow
def test_a_model_that_needs_more_is_refused(tmp_path, write, problem):
    with pytest.raises(SettingsError, match=problem):
        LLM(write(tmp_path), scheduler_cls=Plain)


@pytest.mark.slow
def test_an_mtp_head_drafts_under_any_order_of_calls(tmp_path):
    folder = write_family_with_head(tmp_path, "qwen3.5")
    params = greedy(30, allowed_token_ids=[1, 2], logprobs=1)
    with LLM(folder) as plain:
        expected = run(plain, PROMPTS, params)
    with LLM(folder, speculative_config=MTP, num_kv_blocks=7, scheduler_cls=Erratic) as engine:
        assert list(map(bits, run(engine, PROMPTS, params))) == list(map(bits, expected))
        assert stats(engine).num_preemptions and stats(engine).num_draft_tokens
