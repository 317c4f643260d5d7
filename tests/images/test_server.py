"""Images through the server, `run-batch` and `manyrail chat`. Only a listed host is fetched."""

import asyncio
import json
import shutil
import subprocess

import httpx
import openai
import psutil
import pytest
from PIL import Image

from manyrail import LLM, AsyncLLM, SamplingParams
from manyrail.server.batch import line_budget
from manyrail.server.batch.runner import BatchSummary, run_batch
from manyrail.server.errors import ApiError
from manyrail.server.limits import CapacityLimiter
from manyrail.server.settings import ServerSettings, read_settings
from manyrail.text.chat.image_parts import find_image_parts
from tests.bench.support import DONE, MANYRAIL, delta, scripted_server
from tests.images.media import (
    Stall,
    data_url,
    encoded,
    image_host,
    image_part,
    reply,
    text_part,
    url_part,
    user,
)
from tests.images.support import IMAGE_FAMILIES, ImageOracle, picture, write_image_family
from tests.support.compare import TOLERANCE
from tests.support.server import running_server, wait_for

pytestmark = pytest.mark.slow

FAMILY = IMAGE_FAMILIES["idefics3"]
IMAGE = picture(40, 20)
QUESTION = text_part("What is it?")
MAX_BODY_BYTES = 20_000
KEY = {"Authorization": "Bearer one"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = write_image_family(tmp_path_factory.mktemp("model"), FAMILY)
    IMAGE.save(folder / "a.png")
    return folder


@pytest.fixture(scope="module")
def host():
    with image_host() as running:
        running.routes["/a.png"] = reply(encoded(IMAGE))
        yield running


@pytest.fixture(scope="module")
def server(folder):
    flags = [
        *("--served-model-name", "tiny", "--dtype", "float32", "--api-key", "one", "two"),
        *("--allowed-media-domains", "a.test", "127.0.0.1", "--allowed-local-media-path", folder),
        *("--media-fetch-timeout", 600, "--max-body-bytes", MAX_BODY_BYTES),
        *("--limit-mm-per-prompt", '{"image": 4}'),
        *("--mm-processor-kwargs", '{"size": {"longest_edge": 32}}'),
    ]
    with running_server(folder, *flags) as running:
        yield running


def ask(server, *parts, key="one", stream=False, **fields):
    fields = {"max_tokens": 4, "temperature": 0, "return_token_ids": True} | fields
    with server.client(key) as client:
        result = client.chat.completions.create(
            model="tiny", messages=[user(*parts)], logprobs=True, stream=stream, extra_body=fields
        )
        return list(result) if stream else result


def test_replies_equal_transformers_however_the_image_comes(server, host, folder):
    result = ask(server, image_part(IMAGE), QUESTION)
    (choice,) = result.choices
    prompt = FAMILY.prompt("[user] {}What is it?\n[assistant] ", IMAGE)
    oracle = ImageOracle.load(folder, FAMILY, size={"longest_edge": 32})
    assert result.prompt_token_ids == oracle.inputs(prompt)["input_ids"][0].tolist()
    best = oracle.logprobs(prompt)[-1].max(-1)
    assert choice.token_ids[0] == best.indices
    assert abs(choice.logprobs.content[0].logprob - best.values) < TOLERANCE

    for url in (f"{host.url}/a.png", (folder / "a.png").as_uri()):
        assert ask(server, url_part(url), QUESTION).choices == result.choices
    chunks = ask(server, image_part(IMAGE), QUESTION, stream=True)
    assert "".join(each.choices[0].delta.content or "" for each in chunks) == choice.message.content
    body = {"messages": [user(url_part(f"{host.url}/a.png"), QUESTION)]}
    assert server.post("/tokenize", body, headers=KEY).json()["tokens"] == result.prompt_token_ids


def test_the_http_process_needs_no_torch_for_images(server):
    ask(server, image_part(IMAGE))
    libraries = "".join(each.path for each in psutil.Process(server.process.pid).memory_maps())
    assert "_imaging" in libraries
    assert "libtorch" not in libraries


def test_a_completion_may_have_a_placeholder_as_it_can_have_no_image(server):
    with server.client("one") as client:
        result = client.completions.create(model="tiny", prompt="an <image> tag", max_tokens=1)
    assert result.usage.completion_tokens == 1


def test_images_with_samples_and_a_grammar(server):
    result = ask(server, image_part(IMAGE), n=2, temperature=1, guided_choice=["cat", "dog"])
    assert [each.message.content in ("cat", "dog") for each in result.choices] == [True, True]


def test_blocks_are_shared_only_for_the_same_picture_and_key(server):
    def num_cached(seed, key):
        result = ask(server, image_part(picture(40, 20, seed)), QUESTION, key=key)
        return result.usage.prompt_tokens_details.cached_tokens

    assert [num_cached(1, "one"), num_cached(2, "one"), num_cached(1, "two")] == [0, 0, 0]
    assert num_cached(1, "one") > 0


def test_truncation_cuts_text_but_no_image(server):
    parts = (text_part("Some text first"), image_part(IMAGE), QUESTION)
    whole = ask(server, *parts).prompt_token_ids
    num_from_image = len(whole) - 1 - len("[user] Some text first")
    kept = ask(server, *parts, truncate_prompt_tokens=num_from_image).prompt_token_ids
    assert kept == whole[-num_from_image:]
    for num_kept in (num_from_image - 1, 3):
        with pytest.raises(openai.BadRequestError, match="would cut an image"):
            ask(server, *parts, truncate_prompt_tokens=num_kept)


def test_refusals(server, host):
    remote = url_part(f"{host.url}/a.png")
    host.requests.clear()
    with pytest.raises(openai.BadRequestError, match="5 images, but the limit is 4"):
        ask(server, *[remote] * 5)
    with pytest.raises(openai.NotFoundError):
        ask(server, remote, model="other")
    with pytest.raises(openai.BadRequestError, match="mm_processor_kwargs is not supported"):
        ask(server, remote, mm_processor_kwargs={"size": 1})
    assert host.requests == []
    with pytest.raises(openai.BadRequestError, match=r"messages\[0\].content\[1\]: .* cut short"):
        ask(server, QUESTION, url_part(data_url(encoded(IMAGE)[:-99])))
    with pytest.raises(openai.BadRequestError, match=r"content\[0\]: .* status 404"):
        ask(server, url_part(f"{host.url}/missing"))


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/tokenize"])
def test_slow_hosts_block_nobody_and_end_with_their_clients(server, host, path):
    stall = host.routes["/slow"] = Stall()
    body = {"messages": [user(*[url_part(f"{host.url}/slow")] * 4)]}

    async def wait_for_all(semaphore):
        assert await asyncio.to_thread(
            lambda: all(semaphore.acquire(timeout=60) for _ in range(20))
        )

    async def run():
        async with httpx.AsyncClient(headers=KEY, timeout=None, verify=False) as client:
            posts = [
                asyncio.create_task(client.post(server.url + path, json=body)) for _ in range(5)
            ]
            await wait_for_all(stall.entered)
            assert ask(server, QUESTION).choices
            assert ask(server, url_part(f"{host.url}/a.png")).choices
            for post in posts:
                post.cancel()
            await asyncio.wait(posts)
        await wait_for_all(stall.left)

    asyncio.run(run())
    assert "Traceback" not in server.log


def test_one_bad_image_ends_the_fetches_beside_it(server, host):
    stall = host.routes["/slow"] = Stall()
    host.routes["/late"] = lambda handler: stall.entered.acquire() and reply(b"text")(handler)
    with pytest.raises(openai.BadRequestError, match=r"content\[1\]"):
        ask(server, url_part(f"{host.url}/slow"), url_part(f"{host.url}/late"))
    assert stall.left.acquire(timeout=60)


def test_downloads_count_against_the_servers_memory(server, host):
    capacity = 32 * MAX_BODY_BYTES
    host.routes["/large"] = reply(encoded(IMAGE) + bytes(capacity * 2 // 3))
    host.routes["/huge"] = reply(bytes(capacity + 1))
    with pytest.raises(openai.BadRequestError, match="more memory than the server's"):
        ask(server, url_part(f"{host.url}/huge"))

    def ask_beside_a_large_download(handler):
        def is_refused():
            body = {"messages": [user(url_part(f"{host.url}/large"))]}
            return server.post("/tokenize", body, headers=KEY).status_code == 429

        reply(encoded(IMAGE) + bytes(capacity // 2))(handler)
        handler.wfile.flush()
        refusals.append(wait_for(is_refused, "a 429", timeout=30))

    refusals = []
    host.routes["/held"] = ask_beside_a_large_download
    assert ask(server, url_part(f"{host.url}/held")).choices
    assert refusals
    assert ask(server, url_part(f"{host.url}/large")).choices


def test_tiles_stay_charged_and_their_files_do_not(folder):
    parts = find_image_parts([user(image_part(Image.new("1", (1, 1))))])
    num_tile_bytes = 10 * 16 * 16 * 3
    limiter = CapacityLimiter(num_tile_bytes + 200, "bytes")
    with LLM(folder) as llm, limiter.reserve() as first, limiter.reserve() as second:
        load = llm._input_processor.image_loader.load
        asyncio.run(load(parts, first.grow))
        with pytest.raises(ApiError, match=f"it holds {num_tile_bytes + 2} of"):
            second.grow(200)


def test_the_default_limits_let_the_largest_file_through():
    _, engine = read_settings({"model": "m"})
    assert ServerSettings().body_limit(takes_images=True) > engine.max_image_bytes * 4 / 3
    assert engine.max_image_pixels >= 9248 * 6936  # a phone's 64 megapixels


def test_async_llm_gives_what_llm_does(folder):
    prompt = FAMILY.prompt("{} or {}?", IMAGE, picture(9, 30))
    params = SamplingParams(temperature=0, max_tokens=4, logprobs=0)

    async def generate():
        async with AsyncLLM(folder) as engine:
            return [output async for output in engine.generate(prompt, params)][-1]

    with LLM(folder) as llm:
        assert asyncio.run(generate()).outputs == llm.generate(prompt, params)[0].outputs


def test_a_batch_with_images_resumes(folder, host, tmp_path):
    model = shutil.copytree(folder, tmp_path / "model")
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    parts = {"text": QUESTION, "data": image_part(IMAGE), "url": url_part(f"{host.url}/a.png")}
    with source.open("w") as file:
        for name, part in (parts | {"bad": url_part("data:;base64,AAAA")}).items():
            body = {"messages": [user(part)], "max_tokens": 4, "temperature": 0}
            line = {"custom_id": name, "method": "POST", "url": "/v1/chat/completions"}
            print(json.dumps(line | {"body": body}), file=file)

    def run(**settings):
        settings |= {"model": model, "allowed_media_domains": "127.0.0.1"}
        return run_batch(source, target, *read_settings(settings))

    assert run() == BatchSummary(succeeded=3, failed=1)
    rows = {row["custom_id"]: row for row in map(json.loads, target.read_text().splitlines())}
    with LLM(model) as llm:
        (expected,) = llm.chat([user(parts["data"])], SamplingParams(max_tokens=4, temperature=0))
    for name in ("data", "url"):
        message = rows[name]["response"]["body"]["choices"][0]["message"]
        assert message["content"] == expected.outputs[0].text
    assert "messages[0].content[0]" in rows["bad"]["error"]["message"]

    assert run(max_image_bytes="1M", limit_mm_per_prompt={"image": 1}).kept == 3
    config = FAMILY.preprocessor_config | {"resample": 2}
    (model / "preprocessor_config.json").write_text(json.dumps(config))
    assert run().kept == 1  # the text
    assert run(mm_processor_kwargs={"do_image_splitting": False}).kept == 0


def test_a_batch_waits_while_tiles_fill_its_budget():
    async def run():
        budget = line_budget.LineBudget()
        async with budget.hold(asyncio.sleep(0), lambda _: line_budget.MAX_BYTES):
            waiting = asyncio.create_task(budget.wait_for_room())
            await asyncio.sleep(0)
            assert not waiting.done()
        await asyncio.wait_for(waiting, 60)

    asyncio.run(run())


def test_the_terminal_client_attaches_images(tmp_path):
    path = tmp_path / "my photo.png"
    IMAGE.save(path)
    lines = f"one\n/image {path}\n/image '{path}'\ntwo\nthree\n/image missing.png\nfour\n"
    with scripted_server(lambda _: (200, [delta(content="Ok"), delta("stop"), DONE])) as scripted:
        command = [*MANYRAIL, "chat", "--url", scripted.url, "--image", "https://a.test/a.png"]
        ended = subprocess.run(command, input=lines, text=True, capture_output=True, timeout=120)
    assert "cannot read the image missing.png" in ended.stderr
    assert ended.returncode != 0
    assert scripted.requests[-1]["messages"][::2] == [
        user(url_part("https://a.test/a.png"), text_part("one")),
        user(image_part(IMAGE), image_part(IMAGE), text_part("two")),
        {"role": "user", "content": "three"},
    ]


def test_the_responses_api_shows_the_same_images(server):
    chat = ask(server, image_part(IMAGE), QUESTION)
    image = {"type": "input_image", "image_url": data_url(encoded(IMAGE))}
    question = [user(image, {"type": "input_text", "text": QUESTION["text"]})]
    fields = {"model": "tiny", "max_output_tokens": 4, "temperature": 0, "top_logprobs": 1}
    with server.client("one") as client:
        first = client.responses.create(input=question, **fields)
        logprobs = [each.logprob for each in first.output[0].content[0].logprobs]
        written = chat.choices[0].logprobs.content
        while not written[-1].bytes:  # a message ends with the last token that wrote any of it
            written.pop()
        assert logprobs == [each.logprob for each in written]

        def count_tokens(*output):
            items = [
                {"type": "function_call", "call_id": "a", "name": "look", "arguments": "{}"},
                {"type": "function_call_output", "call_id": "a", "output": list(output)},
            ]
            counted = client.responses.input_tokens.count(
                input=items, previous_response_id=first.id
            )
            return counted.input_tokens

        image_tokens = chat.usage.prompt_tokens - ask(server, QUESTION).usage.prompt_tokens
        assert count_tokens(image, image) - count_tokens(image) == image_tokens
        with pytest.raises(openai.BadRequestError, match=r"input\[1\]\.output\[0\]") as raised:
            count_tokens(image | {"image_url": "data:image/png;base64,AAAA"})
        assert raised.value.param == "input"
