"""Who holds what, which sizes are refused, and one cache plan for every rank."""

from dataclasses import replace
from itertools import pairwise

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from manyrail import SettingsError, sdk
from manyrail.checkpoints.source import ModelSource
from manyrail.config.engine import EngineSettings
from manyrail.config.placement import Placement
from manyrail.discovery import discover
from manyrail.layers.sharding import Features, Shard, slice_length
from manyrail.models.registry import read_model_config
from manyrail.planning.engine_plan import WorkerReport, plan_engine
from manyrail.planning.kv_cache import CacheGroup
from manyrail.planning.resolve import check_parallel_sizes
from manyrail.worker.platform import open_platform
from tests.parallel.threads import split_llm
from tests.support.checkpoints import edit_json

GIB = 1 << 30


@pytest.fixture(scope="module")
def model(tiny):
    return read_model_config(ModelSource.open(str(tiny)), discover())


@pytest.fixture(scope="module")
def report(tiny):
    with split_llm(tiny) as llm:
        return llm._core.executor.workers[0].report


def settings(**values):
    return EngineSettings.from_values({"model": "any"} | values)


def cpu(num_workers, **options):
    plugins, placement = (
        discover(),
        Placement(local_rank=num_workers - 1, local_world_size=num_workers),
    )
    options["bind"] = "nobind"  # this process is no rank
    return open_platform(plugins, plugins.platforms["cpu"], {"cpu": options}, placement)[0]


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "sizes"),
    [(9, 3, 2, "1, 3, 9"), (6, 2, 3, "1, 2, 6"), (64, 8, 128, "1, 2, 4, 8, 16")],
)
def test_a_size_that_does_not_divide_is_refused_with_those_that_do(
    tiny_copy, heads, kv_heads, size, sizes
):
    sizes_in_config = {"num_attention_heads": heads, "num_key_value_heads": kv_heads}
    edit_json(tiny_copy / "config.json", **sizes_in_config)  # 301 tokens are too few for 32
    model = read_model_config(ModelSource(tiny_copy), discover())
    with pytest.raises(SettingsError, match=f"size is {size}, .* these do: {sizes}$"):
        check_parallel_sizes(settings(tensor_parallel_size=size), model)


def test_more_stages_than_layers_are_refused(model):
    with pytest.raises(SettingsError, match="is 3, but the model has only 2 layers"):
        check_parallel_sizes(settings(pipeline_parallel_size=3), model)


@given(size=st.integers(1, 16), width=st.integers(32, 30_000), quantized=st.booleans())
def test_ranks_cover_an_mlp_once_and_about_evenly(size, width, quantized):
    shards = [
        Features(width).local(Shard(rank, size, is_quantized=quantized)) for rank in range(size)
    ]
    assert (shards[0].start, shards[-1].stop) == (0, width)
    assert all(a.stop == b.start and b.start % 2 == 0 for a, b in pairwise(shards))
    assert all(0 < slice_length(shard) <= width / size * 1.14 + 2 for shard in shards)


def test_a_real_mlp_is_sharded_between_its_groups():
    shards = [Features(11008).local(Shard(rank, 4, is_quantized=True)) for rank in range(4)]
    assert [slice_length(shard) / 128 for shard in shards] == [21, 22, 21, 22]


@given(stages=st.integers(1, 16), more=st.integers(0, 100))
def test_stages_cover_the_layers_once_and_the_last_has_fewest(stages, more):
    shards = [
        Shard(stage=stage, num_stages=stages).layer_range(stages + more) for stage in range(stages)
    ]
    assert [layer for shard in shards for layer in shard] == list(range(stages + more))
    assert {len(shard) - len(shards[-1]) for shard in shards} <= {0, 1}


def test_a_report_crosses_a_process_boundary(report):
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(report), type=WorkerReport) == report


@pytest.mark.parametrize(("budgets", "blocks"), [((3000, 9000), 10), ((9000, 2000), 10)])
def test_the_cache_is_the_largest_that_fits_every_stage(model, report, budgets, blocks):
    reports = [
        replace(report, cache_groups=[CacheGroup(None, size)], cache_budget=budget)
        for size, budget in zip((300, 200), budgets, strict=True)
    ]
    info = plan_engine(settings(pipeline_parallel_size=2), model, reports)
    assert [pool.num_blocks for pool in info.pools] == [blocks]
    assert info.max_steps_in_flight == 2


def test_stages_with_different_cache_groups_all_fit(model, report):
    sizes = [[(None, 300), (21, 0)], [(None, 100), (21, 200)], [(None, 0), (21, 100)]]
    reports = [
        replace(report, cache_groups=[*map(CacheGroup._make, each)], cache_budget=900_000)
        for each in sizes
    ]
    info = plan_engine(settings(pipeline_parallel_size=3), model, reports)
    blocks = {pool.window: pool.num_blocks for pool in info.pools}
    assert 450_000 < max(sum(blocks[w] * size for w, size in each) for each in sizes) <= 900_000


def test_ranks_that_differ_are_refused(model, report):
    other = replace(report, config=replace(report.config, dtype="bfloat16"))
    with pytest.raises(sdk.PlatformError, match=r"must be alike.*rank 1 has .*bfloat16"):
        plan_engine(settings(tensor_parallel_size=2), model, [report, other])


@pytest.mark.parametrize(
    ("num_workers", "options", "threads"), [(2, {}, 3), (8, {}, 1), (2, {"threads": 5}, 5)]
)
def test_workers_share_the_threads(monkeypatch, num_workers, options, threads):
    monkeypatch.setattr("manyrail_platforms.cpu.shares.default_threads", lambda: 7)
    monkeypatch.setattr("torch.set_num_threads", lambda _: None)
    assert f", {threads} thread" in cpu(num_workers, **options).describe()


def test_a_worker_pays_for_its_own_weights_and_not_for_the_others(monkeypatch):
    machine = {"free": 12 * GIB, "own": GIB}
    monkeypatch.setattr(sdk, "host_memory", lambda: sdk.Memory(machine["free"], 16 * GIB))
    monkeypatch.setattr("manyrail_platforms.cpu.platform._private_bytes", lambda: machine["own"])
    platform = cpu(4)
    assert platform.memory() == (3 * GIB, 4 * GIB)
    for loaded in (1, 4):  # however far the others have got
        machine |= {"free": (12 - loaded) * GIB, "own": 2 * GIB}
        assert platform.memory().free == 2 * GIB
    machine["free"] = GIB
    assert platform.memory().free == GIB


@pytest.mark.parametrize("share", [0, 1.5])
def test_a_share_of_memory_out_of_range_is_refused(share):
    with pytest.raises(sdk.PlatformError, match=r"cpu\.memory_share must be above 0"):
        cpu(2, memory_share=share)
