"""Over HTTP, a request chooses its adapter by the model's name."""

from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch

from tests.lora.support import with_adapter
from tests.support.compare import TOLERANCE, greedy, random_prompt
from tests.support.server import running_server


@pytest.fixture(scope="module")
def by_name(adapters):
    return {"tiny": None} | {each.lora_name: each for each in adapters}


@pytest.fixture(scope="module")
def client(tiny, adapters):
    flags = ["--served-model-name", "tiny", "--dtype", "float32", "--enable-lora", "--max-loras", 2]
    modules = [f"{each.lora_name}={each.lora_path}" for each in adapters]
    with running_server(tiny, *flags, "--lora-modules", *modules) as server, server.client() as c:
        yield c


def test_adapters_are_listed_under_their_parent(client):
    listed = [(model.id, model.parent) for model in client.models.list()]
    assert listed == [("tiny", None), ("all", "tiny"), ("usual", "tiny"), ("odd", "tiny")]
    assert client.models.retrieve("odd").parent == "tiny"


def test_completions_at_once_match_peft(client, base, by_name):
    prompt = random_prompt(40)["prompt_token_ids"]

    def complete(name):
        return client.completions.create(
            model=name, prompt=prompt, max_tokens=1, echo=True, logprobs=0
        )

    with ThreadPoolExecutor() as pool:
        replies = list(pool.map(complete, by_name))
    for (name, request), reply in zip(by_name.items(), replies, strict=True):
        logprobs = with_adapter(base, request)(torch.tensor([prompt])).logits[0].log_softmax(-1)
        wanted = logprobs[range(39), prompt[1:]].tolist()
        assert reply.model == name
        assert reply.choices[0].logprobs.token_logprobs[1:40] == pytest.approx(
            wanted, abs=TOLERANCE
        )


def test_a_streamed_chat_says_what_the_offline_one_does(client, adapted, by_name):
    messages, said = [{"role": "user", "content": "Hello"}], set()
    for name, request in by_name.items():
        with client.chat.completions.create(
            model=name, messages=messages, temperature=0, max_tokens=12, stream=True
        ) as stream:
            text = "".join(chunk.choices[0].delta.content or "" for chunk in stream)
        params = greedy(12, ignore_eos=False)
        (offline,) = adapted.chat(messages, params, use_tqdm=False, lora_request=request)
        assert text == offline.outputs[0].text
        said.add(text)
    assert len(said) == len(by_name)


def test_a_client_cannot_give_a_path(client, adapters):
    path = adapters[0].lora_path
    with pytest.raises(openai.NotFoundError, match="try tiny, all, usual, odd"):
        client.completions.create(model=path, prompt="a")
    with pytest.raises(openai.BadRequestError, match="lora_path"):
        client.completions.create(model="tiny", prompt="a", extra_body={"lora_path": path})


def test_an_adapter_that_does_not_fit_stops_the_start(tiny, adapters):
    flags = ["--enable-lora", "--max-lora-rank", 8, "--lora-modules", f"a={adapters[1].lora_path}"]
    with running_server(tiny, *flags, wait=False) as server:
        assert server.process.wait(120) != 0
        assert "the adapter 'a' is refused" in server.log
        assert "Traceback" not in server.log
