"""SmolVLM's published weights, against transformers, on photographs."""

from importlib.resources import files

import pytest
import torch
import transformers
from PIL import Image

from manyrail import LLM
from tests.support.compare import greedy

pytestmark = pytest.mark.real_model

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
ONE_TILE = {"do_image_splitting": False}


def asking(question, name):
    image = Image.open(files("sklearn") / "datasets/images" / name)
    content = [{"type": "image", "image": image}, {"type": "text", "text": question}]
    return [{"role": "user", "content": content}]


@pytest.fixture(scope="module")
def llm():
    with LLM(MODEL, dtype="float32", mm_processor_kwargs=ONE_TILE, num_kv_blocks=64) as llm:
        yield llm


@torch.inference_mode()
def test_the_text_and_its_logprobs_are_transformers(llm):
    messages = asking("What is this?", "flower.jpg")
    (result,) = llm.chat(messages, greedy(12, logprobs=0))
    output = result.outputs[0]

    processor = transformers.AutoProcessor.from_pretrained(MODEL)
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    image = messages[0]["content"][0]["image"]
    inputs = processor(text=text, images=[image], return_tensors="pt", **ONE_TILE)
    assert result.prompt_token_ids == inputs.input_ids[0].tolist()

    model = transformers.AutoModelForImageTextToText.from_pretrained(MODEL, dtype="float32")
    token_ids = torch.tensor([result.prompt_token_ids + output.token_ids[:-1]])
    logits = model(token_ids, pixel_values=inputs.pixel_values).logits[0, -len(output.token_ids) :]
    expected = logits.log_softmax(-1).max(-1)
    assert output.token_ids == expected.indices.tolist()
    logprobs = [
        each[token].logprob for token, each in zip(output.token_ids, output.logprobs, strict=True)
    ]
    assert logprobs == pytest.approx(expected.values.tolist(), abs=1e-3)


def test_only_the_same_picture_is_found_in_the_cache(llm):
    llm.reset_prefix_cache()
    chats = [("What is this?", "china.jpg"), ("Where?", "china.jpg"), ("Where?", "flower.jpg")]
    cached = [llm.chat(asking(*chat), greedy(1))[0].num_cached_tokens for chat in chats]
    assert cached == [0, 64, 0]
