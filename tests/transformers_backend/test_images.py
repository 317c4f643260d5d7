"""Images through the backend, against transformers' processor and forward pass."""

import logging
import signal

import pytest
import torch
import transformers
from transformers.models.llava.modeling_llava import LlavaModel

from manyrail import LLM
from manyrail.models.transformers import processor_process
from manyrail.models.transformers.runtime import processor as processor_module
from manyrail.sdk.errors import RequestError, SettingsError
from tests.images.support import IMAGE_TOKEN_ID, ImageOracle, load_processor, picture
from tests.support.compare import TOLERANCE, difference, greedy, random_prompt, run
from tests.transformers_backend.image_models import FAMILIES, write_image_model

SETTINGS = {
    "model_impl": "transformers",
    "dtype": "float32",
    "generation_config": "vllm",
    "max_model_len": 512,
    "max_num_batched_tokens": 13,  # so that chunks end within images
    "num_kv_blocks": 128,
}
PARAMS = greedy(4, logprobs=5, prompt_logprobs=5)
LLAVA = FAMILIES["llava"]


@pytest.fixture(scope="module")
def llava(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llava")
    return folder, write_image_model(folder, LLAVA)


@pytest.fixture
def use_test_processor(monkeypatch):
    """For a family whose processor `AutoProcessor` loads only with torchvision."""

    def use(family):
        monkeypatch.setattr(processor_module, "load_processor", lambda *_: load_processor(family))

    return use


def assert_matches(llm, family, model, **options):
    prompts = [
        family.prompt("Is {} like {}?", picture(40, 21), picture(17, 30)),
        family.prompt("{}", picture(9, 9)),
    ]
    oracle = ImageOracle(family, model, **options)
    for prompt, result in zip(prompts, run(llm, prompts, PARAMS), strict=True):
        oracle.assert_matches(prompt, result)


def assert_serves_text_alone(folder, family, model, reason, caplog):
    with caplog.at_level(logging.WARNING, "manyrail"), LLM(folder, **SETTINGS) as llm:
        (result,) = run(llm, random_prompt(20), PARAMS)
        with pytest.raises(RequestError, match=f"takes no images, as .*{reason}"):
            run(llm, family.prompt("{}", picture(9, 9)))
    assert reason in caplog.text
    assert difference(lambda token_ids: model(input_ids=token_ids), result)[0] < TOLERANCE


def test_logprobs_are_transformers_own_on_our_kernels(llava):
    folder, model = llava
    with LLM(folder, **SETTINGS) as llm:
        assert_matches(llm, LLAVA, model)
        assert "encoder_attention" in llm._core.info.suppliers


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    ["llava-gemma", "llava_next", "aya_vision", "idefics3", "pixtral", "llama4", "gemma4-e2b"],
)
def test_logprobs_are_transformers_own(tmp_path, use_test_processor, name):
    family = FAMILIES[name]
    model = write_image_model(tmp_path, family)
    if name in ("pixtral", "gemma4-e2b"):
        use_test_processor(family)
    with LLM(tmp_path, **SETTINGS) as llm:
        assert_matches(llm, family, model)


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, {"dtype": "bfloat16"}, {"quantization": "int8"}])
def test_a_bfloat16_checkpoint_takes_images(tmp_path, settings):
    family = FAMILIES["idefics3"]
    model = write_image_model(tmp_path, family)
    model.bfloat16().save_pretrained(tmp_path)
    oracle = ImageOracle.load(tmp_path, family)
    prompt = family.prompt("{}", picture(40, 21))
    with LLM(tmp_path, **SETTINGS | settings) as llm:
        (result,) = run(llm, prompt, PARAMS)
    if not settings:
        oracle.assert_matches(prompt, result)

    def error(prompt):
        rows = zip(oracle.logprobs(prompt), result.prompt_logprobs[1:], strict=False)
        return sum(abs(row[key] - each.logprob) for row, top in rows for key, each in top.items())

    assert error(prompt) < error(family.prompt("{}", picture(40, 21, seed=1))) / 4


def test_the_prefix_cache_tells_images_apart(llava):
    folder, model = llava
    oracle = ImageOracle(LLAVA, model)
    text = "{} has enough text after it to fill a block."
    first, other = (LLAVA.prompt(text, picture(20, 20, seed)) for seed in (0, 1))
    with LLM(folder, **SETTINGS) as llm:
        for prompt, is_cached in ((first, False), (other, False), (first, True)):
            (result,) = run(llm, prompt, greedy(1, logprobs=5))
            assert (result.num_cached_tokens > 16) == is_cached
            expected = oracle.logprobs(prompt)[-1]
            for token_id, entry in result.outputs[0].logprobs[0].items():
                assert abs(entry.logprob - expected[token_id]) < TOLERANCE


@pytest.mark.slow
def test_processor_options_pass_through_or_are_refused_by_name(tmp_path):
    family = FAMILIES["idefics3"]
    model = write_image_model(tmp_path, family)
    options = {"do_image_splitting": False}
    with LLM(tmp_path, **SETTINGS, mm_processor_kwargs=options) as llm:
        assert_matches(llm, family, model, **options)
    with pytest.raises(SettingsError, match="do_image_spliting"):
        LLM(tmp_path, **SETTINGS, mm_processor_kwargs={"do_image_spliting": False})
    with pytest.raises(SettingsError, match=r"mm_processor_kwargs: .*size"):
        LLM(tmp_path, **SETTINGS, mm_processor_kwargs={"size": "large"})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("qwen2_5_vl", "as with M-RoPE"),
        ("qwen3-vl", "takes deepstack_visual_embeds with an image"),
        ("gemma3", "their own attention mask"),
        ("paligemma", "does more to a prompt than write out each placeholder"),
    ],
)
def test_a_model_that_treats_images_otherwise_serves_text(
    tmp_path, use_test_processor, caplog, name, reason
):
    family = FAMILIES[name]
    model = write_image_model(tmp_path, family)
    use_test_processor(family)
    assert_serves_text_alone(tmp_path, family, model, reason, caplog)


@pytest.mark.slow
def test_what_only_the_logprobs_show_is_refused(llava, monkeypatch, caplog):
    forward = LlavaModel.forward

    def scaled_with_an_image(self, *args, pixel_values=None, **kwargs):
        output = forward(self, *args, pixel_values=pixel_values, **kwargs)
        if pixel_values is not None:
            output.last_hidden_state = output.last_hidden_state * 1.1
        return output

    monkeypatch.setattr(LlavaModel, "forward", scaled_with_an_image)
    assert_serves_text_alone(llava[0], LLAVA, llava[1], "logprobs for an image differ", caplog)


@pytest.mark.slow
def test_features_that_depend_on_the_prompt_are_refused(llava, monkeypatch, caplog):
    forward = LlavaModel.forward

    def dimmed_by_text(self, input_ids=None, pixel_values=None, **kwargs):
        if pixel_values is not None:
            pixel_values = pixel_values * (input_ids == IMAGE_TOKEN_ID).float().mean()
        return forward(self, input_ids, pixel_values, **kwargs)

    monkeypatch.setattr(LlavaModel, "forward", dimmed_by_text)
    assert_serves_text_alone(llava[0], LLAVA, llava[1], "image features differ", caplog)


@pytest.mark.slow
@pytest.mark.skipif(transformers.is_torchvision_available(), reason="torchvision is installed")
def test_a_processor_that_needs_torchvision_is_named(tmp_path, caplog):
    family = FAMILIES["qwen2_5_vl"]
    model = write_image_model(tmp_path, family)
    reason = "Qwen2_5_VLProcessor needs torchvision"
    assert_serves_text_alone(tmp_path, family, model, reason, caplog)


@pytest.mark.slow
def test_an_image_that_the_tower_fails_on_harms_no_other_request(llava, monkeypatch, caplog):
    folder, model = llava
    get_image_features = LlavaModel.get_image_features

    def fails_on_plain_images(self, pixel_values, **kwargs):
        if torch.all(pixel_values == pixel_values[..., :1, :1]):
            raise ValueError("it is plain")
        return get_image_features(self, pixel_values, **kwargs)

    monkeypatch.setattr(LlavaModel, "get_image_features", fails_on_plain_images)
    prompts = [LLAVA.prompt("{}", each) for each in (picture(1, 1), picture(9, 9))]
    with LLM(folder, **SETTINGS) as llm:
        failed, served = run(llm, prompts, PARAMS)
    assert failed.outputs[0].finish_reason == "error"
    assert "it is plain" in caplog.text
    ImageOracle(LLAVA, model).assert_matches(prompts[1], served)


@pytest.mark.slow
def test_a_child_processes_images_and_is_replaced_when_it_hangs(llava, monkeypatch):
    with LLM(llava[0], **SETTINGS) as llm:
        in_process = llm._core.executor.worker._model.tower.tower.processor
    in_child = processor_process.ProcessorProcess(in_process.spec)
    image = picture(40, 21)
    assert in_child(image) == in_process(image)

    in_child._child.process.send_signal(signal.SIGSTOP)
    with monkeypatch.context() as patch, pytest.raises(RequestError, match=r"more than 0\.1 sec"):
        patch.setattr(processor_process, "_IMAGE_SECONDS", 0.1)
        in_child(image)
    assert in_child(image) == in_process(image)

    child = in_child._child.process
    del in_child
    assert child.poll() is not None
