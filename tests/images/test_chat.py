"""From a prompt or a conversation to the engine's request, beside transformers' processors."""

import asyncio
import base64
from unittest import mock

import numpy as np
import openai
import pytest
from PIL import Image
from transformers import AutoProcessor

from manyrail import LLM, RequestError, SamplingParams
from manyrail.frontend import multimodal
from tests.images.gemma import GEMMAS
from tests.images.media import data_url, encoded, image_part, text_part, url_part, user
from tests.images.support import (
    IMAGE_FAMILIES,
    IMAGE_TOKEN_ID,
    load_processor,
    picture,
    write_image_family,
)

FAMILY = IMAGE_FAMILIES["idefics3"]
FIRST = picture(40, 20)
SECOND = picture(9, 30)
GREEDY = SamplingParams(temperature=0, max_tokens=3, logprobs=0)
PARTS_ONLY_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:{% for part in m.content %}"
    "{% if part.type == 'image' %}<image>{% elif part.type == 'text' %}{{ part.text | trim }}"
    "{% endif %}{% endfor %};{% endfor %}"
)
CALL = {"id": "1", "function": {"name": "look", "arguments": "{}"}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = write_image_family(tmp_path_factory.mktemp("model"), FAMILY)
    FIRST.save(folder / "first.png")
    return folder


@pytest.fixture(scope="module")
def llm(folder):
    limits = {"limit_mm_per_prompt": {"image": 8}, "max_model_len": 256}
    with LLM(folder, allowed_local_media_path=folder, **limits) as engine:
        yield engine


@pytest.fixture
def request_for(llm, monkeypatch):
    """Calls `generate` or `chat`, and returns the request that the engine would get."""
    monkeypatch.setattr(llm, "_run_engine", lambda states, _: states[0].requests[0])
    return lambda given, **options: (llm.chat if isinstance(given, list) else llm.generate)(
        given, **options
    )


def pil_part(image):
    return {"type": "image", "image": image}


def conversations():
    first, second = pil_part(FIRST), pil_part(SECOND)
    answer = {"role": "assistant", "content": [text_part("A cat.")]}
    system = {"role": "system", "content": [text_part("Be brief.")]}
    return [
        [user(first)],
        [system, user(text_part("a "), text_part("b\n"), first, second, text_part("\nc"))],
        [user(first, text_part("What?")), answer, user(text_part("And?"), second)],
    ]


def their_token_ids(processor, messages, **options):
    options = {"add_generation_prompt": True} | options
    inputs = processor.apply_chat_template(messages, tokenize=True, return_dict=True, **options)
    return list(inputs["input_ids"][0])


@pytest.mark.parametrize("template", [None, PARTS_ONLY_TEMPLATE], ids=["any content", "parts only"])
def test_prompts_equal_transformers(request_for, template):
    processor = load_processor(FAMILY)
    template = template and "{{ bos_token }}" + template
    for messages in [*conversations(), [user(text_part("No image"))]]:
        ours = request_for(messages, chat_template=template).prompt_token_ids
        assert ours == their_token_ids(processor, messages, chat_template=template)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3-vl", "qwen3.5", "ministral-3", "gemma3", "gemma4-e2b"])
def test_every_familys_prompts_equal_transformers(name, tmp_path):
    family = (IMAGE_FAMILIES | GEMMAS)[name]
    processor = load_processor(family)
    extremes = [user(*(pil_part(picture(*size)) for size in [(1, 1), (1, 20), (20, 1)]))]
    with LLM(write_image_family(tmp_path, family)) as llm:
        for messages in conversations():
            (result,) = llm.chat(messages, GREEDY)
            assert result.prompt_token_ids == their_token_ids(processor, messages)
        assert llm.chat(extremes, GREEDY)[0].outputs[0].token_ids


@pytest.mark.real_model
def test_smolvlms_own_template_and_tokenizer_with_a_phone_photo(monkeypatch):
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    processor = AutoProcessor.from_pretrained(name)
    photo = pil_part(FIRST.resize((4032, 3024)))
    with LLM(name, load_format="dummy", max_model_len=4096, kv_cache_memory_bytes="256M") as llm:
        monkeypatch.setattr(llm, "_run_engine", lambda states, _: states[0].output)
        for messages in [*conversations(), [user(photo, text_part("\nWhat is it?"))]]:
            assert llm.chat(messages).prompt_token_ids == their_token_ids(processor, messages)


def test_text_parts_stay_apart_for_a_template_that_takes_only_parts(request_for):
    messages = [user(text_part("a "), text_part("b"))]
    template = "{{ bos_token }}" + PARTS_ONLY_TEMPLATE
    theirs = their_token_ids(load_processor(FAMILY), messages, chat_template=template)
    assert request_for(messages, chat_template=template).prompt_token_ids == theirs


def test_a_final_message_is_continued_after_an_image(request_for):
    messages = [user(pil_part(FIRST)), {"role": "assistant", "content": [text_part("It is")]}]
    options = {"continue_final_message": True, "add_generation_prompt": False}
    ours = request_for(messages, **options).prompt_token_ids
    assert ours == their_token_ids(load_processor(FAMILY), messages, **options)


def test_every_form_of_part_gives_the_same_request(request_for, folder):
    path = folder / "first.png"
    url = data_url(path.read_bytes())
    parts = [
        {"type": "image_url", "image_url": {"url": url, "detail": "low"}},
        {"type": "image_url", "image_url": path.as_uri()},
        {"type": "input_image", "image_url": url, "detail": "auto"},
        {"type": "image_pil", "image_pil": FIRST},
        {"type": "image", "url": url},
        {"type": "image", "path": str(path)},
        {"type": "image", "base64": base64.b64encode(path.read_bytes()).decode()},
        *map(pil_part, (url, path, str(path), path.read_bytes(), np.asarray(FIRST))),
    ]
    expected = request_for([user(pil_part(FIRST))])
    for part in parts:
        request = request_for([user(part)])
        assert request.prompt_token_ids == expected.prompt_token_ids
        assert request.image_tiles == expected.image_tiles


def test_chat_and_generate_agree_even_inside_an_event_loop(llm):
    async def chat():
        return llm.chat([user(image_part(FIRST), text_part("Hi"))], GREEDY)[0]

    result = asyncio.run(chat())
    text = "[user] <image>Hi\n[assistant] "
    data = {"image": FIRST}
    unexpanded = llm.get_tokenizer().encode(text)
    prompts = [text, *({"prompt_token_ids": ids} for ids in (unexpanded, result.prompt_token_ids))]
    for other in llm.generate(prompts, GREEDY, multi_modal_data=data):
        assert other.prompt_token_ids == result.prompt_token_ids
        assert other.outputs[0].logprobs == result.outputs[0].logprobs
    same, different = llm.generate([text] * 2, GREEDY, multi_modal_data=[data, {"image": SECOND}])
    assert same.outputs[0].logprobs == result.outputs[0].logprobs != different.outputs[0].logprobs


def test_a_typed_placeholder_stays_text(request_for, llm):
    typed = [text_part("<image><ima"), text_part("ge>")]
    request = request_for([user(*typed, pil_part(FIRST))])
    plain = request_for([user(pil_part(FIRST))])
    assert len(request.prompt_token_ids) == len(plain.prompt_token_ids) + 2 * len("<image>")
    assert request.image_spans[0].start == plain.image_spans[0].start + 2 * len("<image>")
    assert IMAGE_TOKEN_ID not in request_for([user(*typed)]).prompt_token_ids


@pytest.mark.parametrize("tool_choice", [None, "none"], ids=["as a tool's", "inlined"])
def test_a_tool_result_may_have_an_image(request_for, llm, tool_choice):
    messages = [
        user(pil_part(FIRST)),
        {"role": "assistant", "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "1", "content": [text_part("See"), pil_part(SECOND)]},
    ]
    shows_calls = PARTS_ONLY_TEMPLATE.replace(";", "{{ m.tool_calls }};")
    template = PARTS_ONLY_TEMPLATE if tool_choice else shows_calls
    request = request_for(messages, chat_template=template, tool_choice=tool_choice)
    both = request_for([user(pil_part(FIRST), pil_part(SECOND))])
    assert [span.digest for span in request.image_spans] == [s.digest for s in both.image_spans]
    text = llm.get_tokenizer().decode(request.prompt_token_ids)
    assert ("user:look returned: See<fake" if tool_choice else "tool:See<fake") in text


def test_an_image_that_the_template_drops_or_that_a_rewrite_moves_is_an_error(request_for):
    system = {"role": "system", "content": [pil_part(FIRST)]}
    users_only = PARTS_ONLY_TEMPLATE.replace("== 'image'", "== 'image' and m.role == 'user'")
    with pytest.raises(RequestError, match=r"place for 1 of the 2 images in .*role 'system'"):
        request_for([system, user(pil_part(SECOND))], chat_template=users_only)

    # The system message would move into the last user message, past the other image.
    shown = "in messages if m.role != 'system' or messages[-1].role == 'user'"  # as Mistral-Nemo's
    no_system = PARTS_ONLY_TEMPLATE.replace("in messages", shown)
    answer = {"role": "assistant", "content": "Yes"}
    later = [answer, user(text_part("And?")), answer]
    assert request_for([system, user(text_part("Hi")), *later], chat_template=no_system).image_spans
    with pytest.raises(RequestError, match=r"no place for messages\[0\]"):
        request_for([system, user(pil_part(SECOND)), *later], chat_template=no_system)


def test_digests_follow_the_pixels_and_the_salt(request_for):
    def digests(image, **fields):
        return set(request_for(FAMILY.prompt("{}", image) | fields).image_tiles)

    assert digests(FIRST) == digests(encoded(FIRST, "WEBP", lossless=True))
    assert digests(FIRST).isdisjoint(digests(picture(40, 20, seed=1)))
    assert digests(FIRST, cache_salt="a").isdisjoint(digests(FIRST, cache_salt="b"))


@pytest.mark.parametrize("size", [(1, 1), (1, 5000), (5000, 1)])
def test_extreme_shapes(llm, size):
    assert llm.chat([user(image_part(Image.new("L", size)))], GREEDY)[0].outputs[0].token_ids


@pytest.mark.parametrize(
    ("prompt", "data", "cause"),
    [
        ("none", {"image": FIRST}, "one <image> for each image, but it has 0 for 1"),
        ("<image><image>", {"image": FIRST}, "it has 2 for 1"),
        ("<image>", None, "it has 1 for 0"),
        ({"prompt_token_ids": [IMAGE_TOKEN_ID] * 3}, {"image": FIRST}, "it has 3 for 1"),
        ("<image>", {"image": "first.png"}, r"image\[0\]: an image must be a PIL image"),
        ("<image>", {"image": np.zeros((2, 2, 3))}, "uint8"),
        ("<image>", {"video": FIRST}, "has 'video'; only image"),
        ("<image>", FIRST, "multi_modal_data must be"),
        ("<image>" * 9, {"image": [FIRST] * 9}, "9 images, but the limit is 8"),
        (FAMILY.prompt("{}", FIRST), {"image": FIRST}, "not both"),
    ],
)
def test_bad_prompts(llm, prompt, data, cause):
    with pytest.raises(RequestError, match=cause):
        llm.generate(prompt, multi_modal_data=data)


def test_image_tokens_out_of_place_are_refused(request_for):
    prompt = FAMILY.prompt("{}", FIRST)
    token_ids = request_for(prompt).prompt_token_ids
    token_ids.remove(IMAGE_TOKEN_ID)
    with pytest.raises(RequestError, match="belong to no image"):
        request_for(prompt | {"prompt_token_ids": [*token_ids, IMAGE_TOKEN_ID]})


@pytest.mark.parametrize(
    ("part", "cause"),
    [
        *(({"type": kind}, f"type '{kind}'") for kind in ("input_audio", "video_url", "file")),
        ({"type": "image"}, r"content\[1\] needs image or url"),
        ({"type": "input_image", "file_id": "1"}, "needs image_url"),
        ({"type": "image_url", "image_url": {"url": 1}}, "must have text"),
        (url_part("iVBORw0KGgo"), r"content\[1\]: the URL must begin with"),
        (url_part("ftp://a.test/a.png"), "the URL must begin with"),
        (url_part(data_url(b"text")), r"content\[1\]: the file is broken"),
    ],
)
def test_bad_parts(llm, part, cause):
    with pytest.raises(RequestError, match=cause) as caught:
        llm.chat([user(image_part(FIRST), part)])
    assert caught.value.param == "messages"


def test_refusals_come_before_needless_decoding(llm):
    square = pil_part(picture(48, 48))  # 40 tokens
    with mock.patch.object(multimodal, "decode_image", wraps=multimodal.decode_image) as decoded:
        with pytest.raises(RequestError, match="not a JPEG"):
            llm.chat([user(square, pil_part(b"text"))])
        assert decoded.call_count == 0
        with pytest.raises(RequestError, match=r"content\[6\]: .* 280 tokens.* is 256"):
            llm.chat([user(*[square] * 8)])
        assert decoded.call_count == 7


def test_a_text_model_says_why_it_takes_no_image(client):
    with pytest.raises(openai.BadRequestError, match="takes no images, as it has no vision tower"):
        client.chat.completions.create(model="tiny", messages=[user(image_part(FIRST))])
