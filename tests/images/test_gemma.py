"""Gemma 3 and 4 read images as transformers does, and give the same bits whatever the traffic."""

import functools
import logging
import shutil
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
import transformers

from manyrail import RequestError, SettingsError, sdk
from manyrail.checkpoints.source import ModelSource
from manyrail.models.vision.registry import new_tower
from manyrail.reference.platform import ReferencePlatform
from manyrail_platforms.cpu.platform import CpuPlatform
from tests.checkpoints.test_combinations import fp8, quantize
from tests.images.gemma import GEMMA3, GEMMAS, gemma_model, gemma_oracle
from tests.images.support import (
    IMAGE_TOKEN_ID,
    ImageFamily,
    ImageOracle,
    load_processor,
    picture,
    write_image_family,
    write_processor,
)
from tests.models import support
from tests.parallel.threads import split_llm
from tests.support.compare import (
    TOLERANCE,
    bits,
    difference,
    greedy,
    random_prompt,
    record_plans,
    run,
    stats,
)
from tests.support.platforms import entry, install, plugin

SCORED = greedy(12, logprobs=5, prompt_logprobs=5)
CACHEABLE = greedy(12, logprobs=5)
WIDE, TALL, SQUARE = picture(90, 41), picture(17, 60), picture(33, 33)
PAN_AND_SCAN = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 20}
BIDIRECTIONAL = [name for name in GEMMAS if name != "gemma4-e2b"]
_LIMITS = {"max_model_len": 256, "num_kv_blocks": 96, "block_size": 16}


class Case(NamedTuple):
    family: ImageFamily
    folder: Path
    oracle: ImageOracle
    prompts: list
    alone: list

    def assert_same_bits(self, results):
        assert list(map(bits, results)) == list(map(bits, self.alone))


def engine(folder, **settings):
    return support.engine(folder, **_LIMITS | settings)


def gemmas(*quick, among=GEMMAS):
    """As a test's parameter. All but the `quick` ones are marked `slow`."""
    marked = [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in among]
    return pytest.mark.parametrize("name", marked)


@pytest.fixture(scope="module")
def case_of(tmp_path_factory):
    @functools.cache
    def make(name):
        family = GEMMAS[name]
        folder = write_image_family(tmp_path_factory.mktemp(name), family, gemma_model(family))
        prompts = [
            family.prompt("Is it {} the first, or {} the second?", WIDE, TALL),
            family.prompt("{}{}", SQUARE, WIDE),
            random_prompt(45),
            family.prompt("A question that is longer than the window, and then {}", TALL),
        ]
        with engine(folder, enable_prefix_caching=False) as llm:
            alone = [run(llm, prompt, SCORED)[0] for prompt in prompts]
        return Case(family, folder, gemma_oracle(folder, family), prompts, alone)

    return make


@pytest.fixture
def case(case_of, name):
    return case_of(name)


def our_tower(folder, family, **options):
    write_processor(folder, family)
    return new_tower(ModelSource(folder), family.config, 48, options)


def sizes():
    random = np.random.default_rng(0)
    drawn = np.exp(random.uniform(0, 6, (40, 2))).astype(int).tolist()
    return [*drawn, (24, 24), (60, 42), (48, 40), (70, 1), (1, 71), (140, 1), (69, 1), (2, 900)]


def assert_same_text(theirs, family, ours, inputs):
    assert theirs.tokenizer(ours.text).input_ids == inputs["input_ids"][0].tolist()
    assert sum(tile.num_tokens for tile in ours.tiles) == ours.text.count(family.tokens[0])


@pytest.mark.parametrize(
    "options",
    [
        {},
        PAN_AND_SCAN,
        PAN_AND_SCAN | {"pan_and_scan_max_num_crops": 7, "pan_and_scan_min_ratio_to_activate": 3.0},
    ],
)
def test_gemma_3s_pixels_and_tokens(tmp_path, options):
    tower = our_tower(tmp_path, GEMMA3, **options)
    theirs = load_processor(GEMMA3)
    tile_counts = set()
    for size in sizes():
        image = picture(*size)
        inputs = theirs(text=[GEMMA3.marker], images=[[image]], return_tensors="pt", **options)
        ours = tower.processor(image)
        assert_same_text(theirs, GEMMA3, ours, inputs)
        pixels = np.stack([tower.normalize(tile) for tile in ours.tiles])
        np.testing.assert_array_equal(pixels, inputs["pixel_values"].permute(0, 2, 3, 1))
        tile_counts.add(len(ours.tiles))
    assert len(tile_counts) > 2 if options else tile_counts == {1}


@pytest.mark.parametrize("max_soft_tokens", [70, 140])
def test_gemma_4s_patches_and_tokens(tmp_path, max_soft_tokens):
    family = GEMMAS["gemma4-31b"]
    processor = our_tower(tmp_path, family, max_soft_tokens=max_soft_tokens).processor
    theirs = load_processor(family, max_soft_tokens=max_soft_tokens)
    tiles = []
    for size in sizes():
        image = picture(*size)
        inputs = theirs(text=[family.marker], images=[[image]], return_tensors="pt")
        ours = processor(image)
        assert_same_text(theirs, family, ours, inputs)
        (tile,) = ours.tiles
        is_real = inputs["image_position_ids"][0, :, 0] >= 0
        np.testing.assert_array_equal(processor.patches(tile), inputs["pixel_values"][0, is_real])
        columns, rows = inputs["image_position_ids"][0, is_real].T
        np.testing.assert_array_equal(processor.positions(tile), (rows, columns))
        tiles.append(tile)
    assert max(tile.num_tokens for tile in tiles) == processor.max_tile_tokens
    assert max(tile.num_patches for tile in tiles) == processor.max_tile_patches


@pytest.mark.parametrize(
    ("name", "vision", "processor", "num_tokens", "num_patches"),
    [
        ("gemma3", {"image_size": 896, "patch_size": 14}, {"height": 896, "width": 896}, 256, 4096),
        ("gemma4-e2b", {}, None, 280, 2520),
        ("gemma4-unified", {}, None, 280, 280),
    ],
)
def test_the_defaults_of_published_configs(
    tmp_path, name, vision, processor, num_tokens, num_patches
):
    config = {"model_type": GEMMAS[name].config["model_type"], "vision_config": vision}
    family = GEMMAS[name]._replace(config=config, preprocessor_config={"size": processor})
    ours = our_tower(tmp_path, family).processor
    assert (ours.max_tile_tokens, ours.max_tile_patches) == (num_tokens, num_patches)
    assert ours.image_token_id == transformers.AutoConfig.for_model(**config).image_token_id


@gemmas(*GEMMAS.keys() - {"gemma4-e2b-bidirectional"})
def test_logprobs(case):
    for prompt, result in zip(case.prompts, case.alone, strict=True):
        if "multi_modal_data" in prompt:
            case.oracle.assert_matches(prompt, result)


@gemmas("gemma3")
def test_batched_in_chunks_that_stop_before_an_image(case, name, monkeypatch):
    budget = 41 if name == "gemma3" else 75
    with engine(case.folder, max_num_batched_tokens=budget) as llm:
        assert llm._core.info.not_invariant == []
        plans = record_plans(llm, monkeypatch)
        case.assert_same_bits(run(llm, case.prompts, SCORED))

    spans_of_row = {}
    places = set()
    for plan in plans:
        spans_of_row |= {each.row: each.image_spans for each in plan.new_sequences}
        has_decode = any(chunk.start > 45 and chunk.num_tokens == 1 for chunk in plan.chunks)
        for chunk in plan.chunks:
            for span in spans_of_row[chunk.row]:
                if chunk.end == span.start:
                    places.add("stops before")
                if span.start < chunk.end < span.end:
                    places.add("stops inside")
                if has_decode and chunk.start < span.end <= chunk.end:
                    places.add("beside a decode")
    stop = "stops before" if name in BIDIRECTIONAL else "stops inside"
    assert places >= {stop, "beside a decode"}
    assert ("stops inside" in places) == (name not in BIDIRECTIONAL)


@gemmas("gemma3")
def test_a_cache_hit_that_ends_inside_an_image(case):
    prompt = case.family.prompt("Look at this {}", SQUARE)
    with engine(case.folder) as llm:
        first, second = (run(llm, prompt, CACHEABLE)[0] for _ in range(2))
        (other,) = run(llm, case.family.prompt("Look at this {}", picture(33, 33, 1)), CACHEABLE)
    hit = second.num_cached_tokens
    assert second.prompt_token_ids[hit - 1 : hit + 1] == [IMAGE_TOKEN_ID] * 2
    assert bits(second) == bits(first)
    assert other.num_cached_tokens <= other.prompt_token_ids.index(IMAGE_TOKEN_ID)


@gemmas()
def test_preempted(case):
    params = greedy(60, logprobs=5)
    with engine(case.folder) as llm:
        expected = list(map(bits, run(llm, case.prompts, params)))
    with engine(case.folder, num_kv_blocks=17, host_cache_bytes=0) as llm:
        assert list(map(bits, run(llm, case.prompts, params))) == expected
        assert stats(llm).num_preemptions > 0


@gemmas()
def test_a_window_pool_that_holds_little_more_than_an_image(case):
    with engine(case.folder) as llm:
        memory = {
            "num_kv_blocks": None,
            "kv_cache_memory_bytes": 14 * llm._core.info.bytes_per_block,
        }
    with engine(case.folder, max_num_batched_tokens=72, **memory) as llm:
        blocks = {pool.window: pool.num_blocks for pool in llm._core.info.pools}
        assert blocks[21] <= 12 < blocks[None]
        case.assert_same_bits(run(llm, case.prompts, SCORED))


@gemmas(among=["gemma3", "gemma4-e2b-bidirectional"])
@pytest.mark.parametrize(
    "settings",
    [
        {"speculative_config": {"method": "ngram", "num_speculative_tokens": 3}},
        {"num_kv_blocks": 17, "host_cache_bytes": 1 << 24},
    ],
    ids=["drafts", "offloading"],
)
def test_several_samples(case, settings):
    params = greedy(30, logprobs=5, n=2)
    with engine(case.folder) as llm:
        expected = list(map(bits, run(llm, case.prompts, params)))
    with engine(case.folder, max_num_batched_tokens=75, **settings) as llm:
        assert list(map(bits, run(llm, case.prompts, params))) == expected


@gemmas()
def test_tensor_parallel(case):
    with split_llm(case.folder, ranks=2, **_LIMITS) as llm:
        case.oracle.assert_matches(case.prompts[0], run(llm, case.prompts, SCORED)[0])


@gemmas(among=["gemma3", "gemma4-31b", "gemma4-unified"])
def test_pipeline_parallel(case):
    with split_llm(case.folder, stages=2, max_num_batched_tokens=75, **_LIMITS) as llm:
        case.assert_same_bits(run(llm, case.prompts, SCORED))


@gemmas()
def test_on_the_reference_kernels(case):
    with engine(case.folder, platform="reference") as llm:
        case.oracle.assert_matches(case.prompts[1], run(llm, case.prompts[1], SCORED)[0])


@gemmas(among=["gemma3", "gemma4-31b", "gemma4-unified"])
def test_tensors_under_transformers_own_names(case, tmp_path):
    case.oracle.model.save_pretrained(tmp_path, save_original_format=False)
    with engine(write_processor(tmp_path, case.family)) as llm:
        case.assert_same_bits(run(llm, case.prompts, SCORED))


@gemmas(among=["gemma3"])
def test_pan_and_scan(case):
    prompt = case.family.prompt("What is in {}?", WIDE)
    oracle = gemma_oracle(case.folder, case.family)
    oracle.processor = functools.partial(oracle.processor, **PAN_AND_SCAN)
    with engine(case.folder, mm_processor_kwargs=PAN_AND_SCAN) as llm:
        (result,) = run(llm, prompt, SCORED)
    assert result.prompt_token_ids.count(IMAGE_TOKEN_ID) == 3 * 36
    oracle.assert_matches(prompt, result)


@gemmas(among=["gemma4-31b", "gemma4-unified"])
def test_max_soft_tokens_up_to_the_last_position(case):
    prompt = case.family.prompt("What is in {}?", picture(900, 3))
    options = {"max_soft_tokens": 140}
    with engine(case.folder, mm_processor_kwargs=options) as llm:
        (result,) = run(llm, prompt, SCORED)
    assert result.prompt_token_ids.count(IMAGE_TOKEN_ID) == 140
    gemma_oracle(case.folder, case.family, **options).assert_matches(prompt, result)


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("gemma3", {"do_pan_and_scan": "yes"}, "do_pan_and_scan must be true or false"),
        ("gemma3", {"max_soft_tokens": 70}, "max_soft_tokens"),
        ("gemma4-31b", {"max_soft_tokens": 100}, "max_soft_tokens must be one of"),
        ("gemma4-31b", {"max_soft_tokens": 280}, "840 patches long, but there are only 420"),
    ],
)
def test_wrong_options(tmp_path, name, options, cause):
    with pytest.raises(SettingsError, match=cause):
        our_tower(tmp_path, GEMMAS[name], **options)


class CausalPlatform(CpuPlatform):
    """Its attention is as a plugin's that was released before there were images."""

    def kernels(self):
        native = super().kernels()
        kernels = [
            type(each.__name__, (each,), {"features": set(each.features) - {"bidirectional"}})
            for each in native.kernels
        ]
        return sdk.KernelSet(kernels, native.shared)


def causal_engine(folder, monkeypatch):
    install(monkeypatch, plugin([entry("causal", lambda: CausalPlatform(threads=1, isa=None))]))
    return engine(folder, platform="causal")


@gemmas("gemma3", among=["gemma3", "gemma4-31b"])
def test_a_kernel_without_bidirectional_serves_only_text(case, monkeypatch, caplog):
    reason = "takes no images, as the attention kernel does not declare bidirectional"
    with caplog.at_level(logging.WARNING), causal_engine(case.folder, monkeypatch) as llm:
        assert reason in caplog.text
        with pytest.raises(RequestError, match=reason):
            run(llm, case.prompts[0])
        assert bits(run(llm, case.prompts[2], SCORED)[0]) == bits(case.alone[2])


@gemmas(among=["gemma4-e2b"])
def test_a_causal_model_needs_no_such_kernel(case, monkeypatch):
    with causal_engine(case.folder, monkeypatch) as llm:
        case.assert_same_bits(run(llm, case.prompts, SCORED))


@gemmas("gemma3", among=["gemma3"])
def test_a_step_that_is_smaller_than_an_image(case):
    with (
        engine(case.folder, max_num_batched_tokens=35) as llm,
        pytest.raises(RequestError, match=r"36 tokens must share one step.* is 35"),
    ):
        run(llm, case.prompts[0])


@gemmas(among=["gemma3", "gemma4-e2b", "gemma4-unified"])
def test_a_quantized_tower(case, tmp_path):
    dense = shutil.copytree(case.folder, tmp_path / "dense")
    folder = quantize(dense, fp8, r".*vision.*(_proj|fc\d|linear|patch_dense|_projection)")
    with engine(folder) as llm:
        (result,) = run(llm, case.prompts[0], SCORED)
    assert bits(result) != bits(case.alone[0])
    gemma_oracle(dense, case.family).assert_matches(case.prompts[0], result)


def offer_dtype(monkeypatch, dtype):
    """Lets the reference platform compute in 16 bits, as a GPU does."""
    capabilities = replace(ReferencePlatform.capabilities, dtypes=(dtype, "float32"))
    monkeypatch.setattr(ReferencePlatform, "capabilities", capabilities)


@gemmas(among=["gemma4-31b"])
def test_float16_weights_with_features_past_its_range(case, tmp_path, monkeypatch):
    model = gemma_model(case.family)
    tower = model.model.vision_tower
    tower.encoder.layers[-1].post_feedforward_layernorm.weight.fill_(6e4)
    tower.std_scale.mul_(1e-3)
    folder = write_image_family(tmp_path, case.family, model.half())
    offer_dtype(monkeypatch, "float16")
    with engine(folder, platform="reference", dtype="auto", kv_cache_dtype="float32") as llm:
        assert (llm._core.info.weight_dtype, llm._core.info.dtype) == ("float16", "float32")
        (result,) = run(llm, case.prompts[0], SCORED)
    gemma_oracle(folder, case.family).assert_matches(case.prompts[0], result)


@gemmas(among=["gemma3", "gemma4-e2b", "gemma4-31b", "gemma4-unified"])
def test_bfloat16_errs_about_as_much_as_in_transformers(case, monkeypatch):
    prompt = case.prompts[0]
    inputs = dict(case.oracle.inputs(prompt))
    token_ids = inputs.pop("input_ids")
    del inputs["attention_mask"]

    def logprobs(oracle):
        logits = oracle._continue(inputs, token_ids).logits[0, :-1].float()
        return logits.log_softmax(-1).gather(1, token_ids[0, 1:, None]).flatten()

    rounded = gemma_oracle(case.folder, case.family)
    for parameter in rounded.model.parameters():  # RoPE's frequencies stay exact, as on loading
        parameter.data = parameter.bfloat16()
    offer_dtype(monkeypatch, "bfloat16")
    with engine(case.folder, platform="reference", dtype="bfloat16") as llm:
        assert llm._core.info.dtype == "bfloat16"
        (result,) = run(llm, prompt, SCORED)
    scored = zip(result.prompt_logprobs[1:], result.prompt_token_ids[1:], strict=True)
    ours = torch.tensor([entries[token_id].logprob for entries, token_id in scored])
    exact = logprobs(case.oracle)
    assert (ours - exact).abs().median() < 2 * (logprobs(rounded) - exact).abs().median()


@pytest.mark.slow
def test_a_siglip_head_is_left_unloaded(tmp_path):
    family = GEMMA3.with_config(vision_config={"vision_use_head": True})
    prompt = family.prompt("What is in {}?", WIDE)
    with engine(write_image_family(tmp_path, family)) as llm:
        gemma_oracle(tmp_path, family).assert_matches(prompt, run(llm, prompt, SCORED)[0])


@pytest.mark.slow
def test_an_image_token_past_the_vocabulary(tmp_path):
    """The engine has token 0 in its place, where transformers embeds token 0."""
    last_id = IMAGE_TOKEN_ID + 2
    family = GEMMA3.with_config(image_token_index=last_id, text_config={"vocab_size": last_id})
    family = family._replace(tokens=family.tokens[::-1])
    prompt = family.prompt("Is it {} or {}?", WIDE, TALL)
    with engine(write_image_family(tmp_path, family)) as llm:
        (result,) = run(llm, prompt, SCORED)
        run(llm, prompt, greedy(repetition_penalty=1.5))
        with pytest.raises(RequestError, match=f"token ids from 0 to {last_id - 1}"):
            run(llm, "<image_soft_token>")

    oracle = gemma_oracle(tmp_path, family)
    inputs = oracle.inputs(prompt)
    is_image = inputs["input_ids"] == last_id
    assert result.prompt_token_ids == inputs["input_ids"].masked_fill(is_image, 0)[0].tolist()

    def forward(token_ids):
        types = torch.nn.functional.pad(is_image, (0, token_ids.shape[1] - is_image.shape[1]))
        token_ids = token_ids.masked_fill(types, last_id)
        return oracle.model(token_ids, inputs["pixel_values"], token_type_ids=types.long())

    largest, is_greedy = difference(forward, result)
    assert largest < TOLERANCE
    assert is_greedy
