"""Each family's processor and tower: against transformers, and under every engine feature."""

import functools
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch

from manyrail import RequestError, SettingsError, sdk
from manyrail.checkpoints.source import ModelSource
from manyrail.discovery import discover
from manyrail.models.registry import read_model_config
from manyrail.reference.platform import ReferencePlatform
from manyrail.sampling_params import BeamSearchParams
from tests.images.support import (
    IMAGE_FAMILIES,
    IMAGE_TOKEN_ID,
    ImageFamily,
    ImageOracle,
    image_model,
    load_processor,
    picture,
    write_configs,
    write_image_family,
    write_processor,
)
from tests.models import support
from tests.parallel.threads import split_llm
from tests.support.checkpoints import edit_json
from tests.support.compare import (
    TOLERANCE,
    bits,
    greedy,
    num_computed,
    random_prompt,
    record_plans,
    run,
    stats,
)
from tests.support.mtp import MTP, assert_same_with_mixed_verdicts, write_family_with_head

SCORED = greedy(12, logprobs=5, prompt_logprobs=5)
CACHEABLE = greedy(12, logprobs=5)
TEXT = random_prompt(23)
MAX_MODEL_LEN = 192
TIGHT_TOLERANCE = 1e-4  # enough to tell the two kinds of GELU apart
engine = functools.partial(support.engine, max_model_len=MAX_MODEL_LEN)


def families(*quick, among=tuple(IMAGE_FAMILIES)):
    """Parametrizes a test by family. All but the `quick` ones are marked `slow`."""
    marks = {name: () if name in quick else pytest.mark.slow for name in among}
    return pytest.mark.parametrize("name", [pytest.param(n, marks=marks[n]) for n in among])


TOWERS = ("idefics3", "qwen3-vl", "qwen3.5", "ministral-3")
EVERY_FAMILY = families("qwen3-vl", "ministral-3")
EVERY_TOWER = families("qwen3-vl", among=TOWERS)


def prompts_for(family):
    """The second begins as the first. The third has the first's tokens, but not its pixels."""
    text = "Compare {} with {}: how do they differ?"
    wide = picture(50, 30)
    tall = picture(11, 21)
    return [
        family.prompt(text, wide, tall),
        family.prompt(text, wide, picture(3, 40)),
        family.prompt(text, picture(50, 30, seed=1), tall),
    ]


class Case(NamedTuple):
    family: ImageFamily
    folder: Path
    oracle: ImageOracle
    prompts: list  # the last is text
    alone: list

    def assert_matches_transformers(self, results):
        for prompt, result in zip(self.prompts[:-1], results[:-1], strict=True):
            self.oracle.assert_matches(prompt, result, TIGHT_TOLERANCE)

    assert_same_bits = support.Case.assert_same_bits


@pytest.fixture(scope="module")
def case_of(tmp_path_factory):
    @functools.cache
    def make(name):
        family = IMAGE_FAMILIES[name]
        folder = write_image_family(tmp_path_factory.mktemp(name), family)
        prompts = [*prompts_for(family), TEXT]
        with engine(folder) as llm:
            alone = [run(llm, prompt, SCORED)[0] for prompt in prompts]
        return Case(family, folder, ImageOracle.load(folder, family), prompts, alone)

    return make


@pytest.fixture
def case(case_of, name):
    return case_of(name)


def assert_runs_like_transformers(folder, family, oracle=None, **settings):
    prompt = prompts_for(family)[0]
    with engine(folder, **settings) as llm:
        [result] = run(llm, prompt, SCORED)
    (oracle or ImageOracle.load(folder, family)).assert_matches(prompt, result)


# The processors.


def new_tower(folder, family, **options):
    source = ModelSource.open(str(write_configs(folder, family)))
    return read_model_config(source, discover()).new_tower(options)


def sweep_of_sizes():
    """Sides from 1 to 1,000, as likely small as large, and ties and limits of the roundings."""
    sides = np.exp(np.random.default_rng(0).uniform(0, np.log([1000, 120]), (40, 2)))
    sizes = [*sides.astype(int).tolist(), (10, 14), (24, 24), (49, 49), (200, 1), (201, 1)]
    return sizes[::2] + [size[::-1] for size in sizes[1::2]] + [(1, 1), (1, 200), (1, 201)]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        pytest.param("idefics3", {}, marks=pytest.mark.slow),
        pytest.param("smolvlm", {"size": {"longest_edge": 27}}, marks=pytest.mark.slow),
        pytest.param("smolvlm", {"do_image_splitting": False}, marks=pytest.mark.slow),
        ("qwen3-vl", {}),
        ("qwen3-vl", {"min_pixels": 900, "max_pixels": 1000}),
        ("qwen3-vl", {"size": {"longest_edge": 5000}}),
        ("ministral-3", {}),
        ("ministral-3", {"size": {"longest_edge": 49}}),
    ],
    ids=str,
)
def test_pixels_and_tokens_are_transformers(tmp_path, name, options):
    family = IMAGE_FAMILIES[name]
    tower = new_tower(tmp_path, family, **options)
    ours = tower.processor
    theirs = load_processor(family, **options)
    num_taken = 0
    for size in sweep_of_sizes():
        image = picture(*size)
        try:
            expected = theirs(text=[ours.placeholder], images=[[image]], return_tensors="pt")
        except ValueError:
            with pytest.raises(RequestError, match="too narrow"):
                ours(image)
            continue
        num_taken += 1
        text, tiles = ours(image)
        assert theirs.tokenizer.encode(text) == expected["input_ids"][0].tolist(), size

        pixels = np.stack([tower.normalize(tile).transpose(2, 0, 1) for tile in tiles])
        if "image_grid_thw" in expected:
            pixels, *grid = theirs.image_processor.patchify(pixels[0], 2, 2, 2)
            assert expected["image_grid_thw"].tolist() == [[1, *grid]], size
        np.testing.assert_array_equal(pixels.squeeze(), expected["pixel_values"].squeeze())
        assert max(tile.num_tokens for tile in tiles) <= ours.max_tile_tokens, size
        assert max(tile.num_patches for tile in tiles) <= ours.max_tile_patches, size
    assert num_taken > 30


def test_a_bound_on_pixels_counts_under_either_name(tmp_path):
    family = IMAGE_FAMILIES["qwen3-vl"]
    family = family._replace(preprocessor_config=family.preprocessor_config | {"max_pixels": 1600})

    def num_tokens(**options):
        return new_tower(tmp_path, family, **options).processor(picture(80, 80)).tiles[0].num_tokens

    assert num_tokens() == 100
    assert num_tokens(size={"longest_edge": 400}) == num_tokens(max_pixels=400) == 25


def test_a_grid_must_fit_the_tables_of_rope(tmp_path):
    processor = new_tower(tmp_path, IMAGE_FAMILIES["qwen3-vl"], max_pixels=10**6).processor
    assert processor(picture(8192, 44)).tiles[0].num_columns == 2048
    with pytest.raises(RequestError, match="over 4096 patches long"):
        processor(picture(8196, 44))


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("qwen3-vl", {"max_pixels": 0}, "max_pixels must be a positive number"),
        ("qwen3-vl", {"size": 448}, "size must be an object"),
        ("qwen3-vl", {"size": {"height": 448}}, "size in mm_processor_kwargs.*height"),
        ("ministral-3", {"max_pixels": 448}, "max_pixels"),
        ("ministral-3", {"size": {"longest_edge": 8193}}, "longest_edge must be at most 8192"),
    ],
)
def test_bad_options_are_named(tmp_path, name, options, message):
    with pytest.raises(SettingsError, match=message):
        new_tower(tmp_path, IMAGE_FAMILIES[name], **options)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("qwen3-vl", {"vision_config": {"deepstack_visual_indexes": [1, 3]}}, "deepstack"),
        ("qwen3-vl", {"vision_config": {"patch_size": 4}}, "patch_size"),
        ("qwen3-vl", {"vision_config": {"hidden_size": 36}}, "a head of size 18"),
        ("ministral-3", {"vision_feature_layer": [-2, -1]}, "vision_feature_layer"),
    ],
)
def test_a_tower_that_we_would_get_wrong_is_refused(tmp_path, name, changes, message):
    with pytest.raises(sdk.Unsupported, match=message):
        new_tower(tmp_path, IMAGE_FAMILIES[name].with_config(**changes))


# The models.


@EVERY_FAMILY
def test_logprobs_are_transformers(case):
    case.assert_matches_transformers(case.alone)


@pytest.mark.slow
@pytest.mark.parametrize("name", TOWERS)
def test_each_part_of_the_small_checkpoints_matters(case):
    """So the comparison would show a mistake."""
    prompt = case.prompts[0]
    right = case.oracle.logprobs(prompt)

    def assert_differs(wrong, label):
        assert (wrong - right).abs().max() > 10 * TOLERANCE, label

    assert_differs(case.oracle.logprobs(case.prompts[2]), "pixels")
    for key, tensor in case.oracle.model.model.state_dict().items():
        is_cancelled = key.endswith("k_proj.bias")  # by softmax
        if key.startswith(("language_model", "text_model")) or is_cancelled:
            continue
        saved = tensor.clone()
        tensor.fill_(saved.mean().round())
        wrong = case.oracle.logprobs(prompt)
        tensor.copy_(saved)
        assert_differs(wrong, key)
    for changes in _MISTAKES.get(case.family.name, []):
        family = case.family.with_config(**changes)
        assert_differs(ImageOracle(family, image_model(family)).logprobs(prompt), changes)


_MISTAKES = {
    "qwen3-vl": [
        {"text_config": {"rope_scaling": {"mrope_section": [3, 3, 2]}}},
        {"text_config": {"rope_scaling": {"mrope_section": [5, 2, 1]}}},
        {"vision_config": {"deepstack_visual_indexes": [0, 2]}},
        {"vision_config": {"rope_parameters": {"rope_type": "axial", "rope_theta": 1000.0}}},
    ],
    "qwen3.5": [
        {"text_config": {"rope_parameters": {"mrope_section": [3, 0, 1]}}},
        {"text_config": {"rope_parameters": {"mrope_section": [3, 1, 0]}}},
    ],
    "ministral-3": [
        {"vision_config": {"rope_theta": 200.0}},
        {"vision_config": {"hidden_act": "gelu"}},
        {"projector_hidden_act": "silu"},
    ],
}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("qwen3-vl", {"vision_config": {"hidden_size": 144}}),  # the published size of a head
        ("qwen3-vl", {"text_config": {"rope_scaling": _YARN}}),
        ("mistral-small-3", {"multimodal_projector_bias": True}),
        ("mistral-small-3", {"text_config": {"sliding_window": 21}}),
    ],
    ids=str,
)
def test_variations(tmp_path, name, changes):
    family = IMAGE_FAMILIES[name].with_config(**changes)
    assert_runs_like_transformers(write_image_family(tmp_path, family), family)


@families(among=("qwen3-vl", "mistral-small-3"))
def test_as_transformers_5_saves_it(case, tmp_path):
    """It has other names for tensors and for RoPE's keys, and one file for both processors."""
    case.oracle.model.save_pretrained(tmp_path, save_original_format=False)
    write_processor(tmp_path, case.family)
    (tmp_path / "preprocessor_config.json").rename(tmp_path / "processor_config.json")
    nested = {"image_processor": case.oracle.processor.image_processor.to_dict()}
    edit_json(tmp_path / "processor_config.json", case.family.preprocessor_config, **nested)
    assert_runs_like_transformers(tmp_path, case.family, case.oracle)


@families(among=TOWERS)
def test_in_bfloat16(case, monkeypatch):
    """With activations in it too, it is about as near to float32 as transformers' own is."""
    prompt = case.prompts[0]
    capabilities = sdk.Capabilities(dtypes=("bfloat16",))
    monkeypatch.setattr(ReferencePlatform, "capabilities", capabilities)
    with engine(case.folder, dtype="bfloat16", platform="reference") as llm:
        assert llm._core.executor.worker._model.dtype == torch.bfloat16
        [result] = run(llm, prompt, SCORED)
    token_ids = result.prompt_token_ids[1:]
    places = (range(len(token_ids)), token_ids)
    exact = case.oracle.logprobs(prompt)[places].numpy()
    rounded = ImageOracle(case.family, image_model(case.family).bfloat16())
    theirs = rounded.logprobs(prompt)[places].numpy()
    scored = zip(result.prompt_logprobs[1:], token_ids, strict=True)
    ours = np.array([entries[token_id].logprob for entries, token_id in scored])
    assert np.median(abs(ours - exact)) < 2 * np.median(abs(theirs - exact))


# The engine's features.


@EVERY_FAMILY
def test_batched_and_chunked(case):
    with engine(case.folder, max_num_batched_tokens=13) as llm:
        case.assert_same_bits(run(llm, case.prompts, SCORED))


@families(among=TOWERS)
def test_a_token_at_a_time(case):
    """Some steps hold only a separator, and all have the size of a captured one."""
    with engine(case.folder, max_num_batched_tokens=1, max_num_seqs=1) as llm:
        run(llm, TEXT)
        assert bits(run(llm, case.prompts[0], SCORED)[0]) == bits(case.alone[0])


@EVERY_TOWER
def test_prefix_cached(case, monkeypatch):
    with engine(case.folder, max_num_batched_tokens=16) as llm:
        case.assert_same_bits([run(llm, prompt, CACHEABLE)[0] for prompt in case.prompts])
        plans = record_plans(llm, monkeypatch)
        case.assert_same_bits(run(llm, case.prompts, CACHEABLE))
    assert num_computed(plans) <= len(case.prompts) * (16 + CACHEABLE.max_tokens)


@EVERY_TOWER
@pytest.mark.parametrize("host_cache_bytes", [0, pytest.param(2**22, marks=pytest.mark.slow)])
def test_preempted(case, host_cache_bytes):
    """There is room for two prompts, but not for their outputs."""
    prompts = [case.prompts[0], case.prompts[2]]
    params = greedy(40, logprobs=5)
    with engine(case.folder) as llm:
        expected = list(map(bits, run(llm, prompts, params)))
    length = len(case.alone[0].prompt_token_ids)
    settings = {"num_kv_blocks": 2 * (length // 16) + 4, "max_model_len": length + 40}
    with engine(case.folder, host_cache_bytes=host_cache_bytes, **settings) as llm:
        assert list(map(bits, run(llm, prompts, params))) == expected
        assert stats(llm).num_preemptions


@families(among=TOWERS)
def test_with_ngram_speculation(case):
    """With three tokens to choose from, the output repeats itself."""
    params = greedy(30, logprobs=2, allowed_token_ids=[1, 2, 3])
    with engine(case.folder) as llm:
        expected = list(map(bits, run(llm, case.prompts, params)))
    config = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}
    with engine(case.folder, speculative_config=config) as llm:
        assert list(map(bits, run(llm, case.prompts, params))) == expected
        assert 0 < stats(llm).num_accepted_tokens < stats(llm).num_draft_tokens


@families(among=("idefics3", "qwen3-vl"))
def test_with_a_draft_model_that_sees_no_image(case):
    with engine(case.folder, speculative_config={"model": case.folder}) as llm:
        case.assert_same_bits(run(llm, case.prompts, SCORED))
        assert 0 < stats(llm).num_accepted_tokens < stats(llm).num_draft_tokens


@families(among=("qwen3.5", "qwen3.5-moe"))
@pytest.mark.parametrize("token_budget", [16, 256])
def test_with_mtp_speculation(tmp_path, name, token_budget):
    family = IMAGE_FAMILIES[name]
    folder = write_processor(write_family_with_head(tmp_path, name), family)
    edit_json(folder / "config.json", image_token_id=IMAGE_TOKEN_ID)
    # The first is decoding by the time that the others' images are in the steps.
    prompts = [random_prompt(3), *prompts_for(family)]
    params = greedy(24, logprobs=2)
    with engine(folder) as llm:
        expected = run(llm, prompts, params)
    with engine(folder, speculative_config=MTP, max_num_batched_tokens=token_budget) as llm:
        assert_same_with_mixed_verdicts(llm, expected, prompts, params)


@families(among=TOWERS)
def test_tensor_parallel(case):
    with split_llm(case.folder, 2, max_model_len=MAX_MODEL_LEN, max_num_batched_tokens=64) as llm:
        case.assert_matches_transformers(run(llm, case.prompts, SCORED))


@families(among=TOWERS)
def test_pipeline_parallel(case):
    settings = {"max_model_len": MAX_MODEL_LEN, "max_num_batched_tokens": 29}
    with split_llm(case.folder, stages=2, **settings) as llm:
        case.assert_same_bits(run(llm, case.prompts, SCORED))


@families(among=("qwen3-vl", "ministral-3"))
def test_on_the_reference_kernels(case):
    assert_runs_like_transformers(case.folder, case.family, case.oracle, platform="reference")


@families("qwen3-vl", among=("qwen3-vl", "qwen3.5"))
def test_beams_see_the_images_and_truncation_spares_them(case):
    prompt = case.prompts[0]
    with engine(case.folder) as llm:
        (output,) = llm.beam_search(prompt, BeamSearchParams(1, 12, ignore_eos=True))
        with pytest.raises(RequestError, match="cannot cut a prompt that has images"):
            run(llm, prompt, greedy(truncate_prompt_tokens=5))
    (sequence,) = output.sequences
    (expected,) = case.alone[0].outputs
    assert sequence.tokens[-12:] == expected.token_ids
    assert sequence.cum_logprob == expected.cumulative_logprob
