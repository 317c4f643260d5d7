"""Image blocks give the engine what a chat's image parts give it."""

import base64
from functools import partial
from types import SimpleNamespace

from manyrail.server.context import RequestContext
from manyrail.server.openai.api import OpenAIApi
from tests.anthropic_api.support import BODY, DictatedApi
from tests.images.media import data_url, encoded, text_part, url_part, user
from tests.images.support import IMAGE_FAMILIES, picture, write_image_family
from tests.support import serving


def test_both_sources_give_the_request_that_chat_gives(tmp_path, monkeypatch):
    limits = SimpleNamespace(max_tile_tokens=1024)  # what an engine would report
    with_images = partial(serving.InputProcessor, image_limits=limits, no_images_reason="")
    monkeypatch.setattr(serving, "InputProcessor", with_images)
    api = DictatedApi(write_image_family(tmp_path, IMAGE_FAMILIES["idefics3"]))
    client = api.frontend.client

    def process(parse, *parts):
        parsed = parse(BODY | {"messages": [user(text_part("See"), *parts)]}, RequestContext())
        return parsed.process(client.input_processor.image_loader.load_blocking(parsed.image_parts))

    files = [encoded(picture(40, 20)), encoded(picture(9, 30))]
    sources = [
        {"type": "base64", "media_type": "image/png", "data": base64.b64encode(files[0]).decode()},
        {"type": "url", "url": data_url(files[1])},
    ]
    blocks = [{"type": "image", "source": source} for source in sources]
    parse_chat = OpenAIApi(client, api.frontend.processor).parse_chat
    chat = process(parse_chat, *(url_part(data_url(file)) for file in files))
    (expected,) = chat.request_states[0].requests
    (request,) = process(api.api.parse_messages, *blocks).request_states[0].requests
    assert len(request.image_spans) >= 2
    assert request.image_spans == expected.image_spans
    assert request.prompt_token_ids == expected.prompt_token_ids
    count = process(api.api.parse_count_tokens, *blocks)
    assert count == {"input_tokens": len(expected.prompt_token_ids)}
