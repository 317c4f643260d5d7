"""Adapters are loaded, replaced and unloaded while the server runs."""

import gc
import shutil
import tempfile
from pathlib import Path

import pytest

from manyrail import RequestError
from manyrail.server.context import RequestContext
from manyrail.server.errors import ApiError
from manyrail.server.lora_routes import RuntimeLoRAUpdater
from manyrail.server.protocol import CompletionRequest
from tests.support.compare import greedy, random_prompt, run
from tests.support.server import running_server, wait_for
from tests.support.serving import frontend_for, process

LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"


@pytest.fixture
def frontend(tiny):
    made = frontend_for(tiny, enable_lora=True, served_model_name="tiny", max_runtime_loras=2)
    routes = RuntimeLoRAUpdater(made.client, made.settings, made.processor.models).routes
    made.post = lambda path, **body: process(routes[path], body)
    made.names = lambda: [card["id"] for card in made.processor.models.cards()]
    return made


def accept(frontend, name):
    body = CompletionRequest(model=name, prompt="a")
    return frontend.processor.process_completion(body, RequestContext())[0]


def test_the_routes_are_off_by_default(server):
    assert server.request("POST", LOAD, json={}).status_code == 404


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"lora_name": "a"}, "has already been loaded"),
        ({"lora_name": "tiny", "load_inplace": True}, "a name of the base model"),
        ({"lora_name": "b\nERROR forged"}, "printable"),
        ({"lora_name": "b" * 257}, "1 to 256"),
        ({"lora_name": ""}, "lora_name"),
        ({"lora_path": None}, "lora_path"),
        ({"lora_path": "/no/such/folder"}, "is not a folder"),
        ({"is_3d_lora_weight": True}, "is_3d_lora_weight is not supported"),
    ],
)
def test_a_bad_request_changes_nothing(frontend, adapters, changes, cause):
    frontend.post(LOAD, lora_name="a", lora_path=adapters[0].lora_path)
    with pytest.raises(RequestError, match=cause):
        frontend.post(LOAD, **{"lora_name": "b", "lora_path": adapters[1].lora_path} | changes)
    assert frontend.names() == ["tiny", "a"]


def test_the_number_of_names_is_bounded(frontend, adapters):
    path = adapters[0].lora_path
    for name in "aba":
        frontend.post(LOAD, lora_name=name, lora_path=path, load_inplace=True)
    with pytest.raises(RequestError, match="max_runtime_loras"):
        frontend.post(LOAD, lora_name="c", lora_path=path)
    frontend.post(UNLOAD, lora_name="a")
    frontend.post(LOAD, lora_name="c", lora_path=path)
    assert frontend.names() == ["tiny", "b", "c"]
    for name in ("a", "tiny"):
        with pytest.raises(ApiError, match="cannot be found"):
            frontend.post(UNLOAD, lora_name=name)


def test_the_files_last_until_the_last_request_has_ended(frontend, adapters, tmp_path):
    folder = shutil.copytree(adapters[0].lora_path, tmp_path / "adapter")
    weights = folder / "adapter_model.safetensors"
    original = weights.read_bytes()
    frontend.post(LOAD, lora_name="a", lora_path=str(folder))
    state = accept(frontend, "a")
    adapter = state.requests[0].adapter

    weights.write_bytes(original[:100])
    with pytest.raises(RequestError, match="the adapter 'a' is refused"):
        frontend.post(LOAD, lora_name="a", lora_path=str(folder), load_inplace=True)
    assert accept(frontend, "a").requests[0].adapter == adapter

    frontend.post(UNLOAD, lora_name="a")
    gc.collect()
    assert Path(adapter.folder, weights.name).read_bytes() == original
    del state
    gc.collect()
    assert not Path(adapter.folder).exists()


def test_a_start_removes_only_the_copies_that_no_server_holds(
    frontend, adapters, tmp_path, monkeypatch
):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    frontend.post(LOAD, lora_name="a", lora_path=adapters[0].lora_path)
    (held,) = tmp_path.glob("manyrail-lora-*")
    shutil.copytree(held, tmp_path / "manyrail-lora-abandoned")
    foreign = shutil.copytree(held, tmp_path / "manyrail-lora-foreign")
    (foreign / "README.md").touch()

    RuntimeLoRAUpdater(frontend.client, frontend.settings, frontend.processor.models)
    assert set(tmp_path.glob("manyrail-lora-*")) == {held, foreign}


def test_a_folder_that_is_gone_is_not_looked_for_on_the_hub(
    frontend, adapters, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("manyrail.frontend.validation.lora.download_adapter", None)
    shutil.copytree(adapters[0].lora_path, "run/latest")
    frontend.post(LOAD, lora_name="a", lora_path="run/latest")
    shutil.rmtree("run")
    with pytest.raises(RequestError, match="is gone"):
        frontend.post(LOAD, lora_name="a", lora_path="run/latest", load_inplace=True)


@pytest.mark.slow
def test_every_replica_follows_a_folder_that_is_rewritten(tiny, adapters, adapted, tmp_path):
    prompt = random_prompt(70)
    folder = tmp_path / "adapter"
    flags = ["--served-model-name", "tiny", "--dtype", "float32", "--enable-lora", "-dp", 2]
    flags += ["--allow-runtime-lora-updating", "--api-key", "key", "--max-loras", 1]
    flags += ["--data-parallel-routing", "round_robin"]
    with (
        tempfile.TemporaryDirectory() as temporary,
        running_server(tiny, *flags, env={"TMPDIR": temporary}) as server,
        server.client("key") as client,
    ):

        def post(path, key="key", **body):
            headers = {"Authorization": f"Bearer {key}"}
            return server.request("POST", path, json={"lora_name": "a"} | body, headers=headers)

        def complete(**options):
            options = {"max_tokens": 8, "extra_body": {"ignore_eos": True}} | options
            token_ids = prompt["prompt_token_ids"]
            return client.completions.create(model="a", prompt=token_ids, temperature=0, **options)

        assert post(LOAD, "wrong", lora_path=adapters[0].lora_path).status_code == 401
        assert post(LOAD, lora_path=str(tmp_path)).status_code == 400
        for adapter in adapters[:2]:
            shutil.copytree(adapter.lora_path, folder, dirs_exist_ok=True)
            reply = post(LOAD, lora_path=str(folder), load_inplace=True)
            assert reply.text == "Success: LoRA adapter 'a' added successfully."
            (expected,) = run(adapted, prompt, greedy(8), lora_request=adapter)
            replies = [complete() for _ in range(4)]
            assert {each.choices[0].text for each in replies} == {expected.outputs[0].text}
            cached = [each.usage.prompt_tokens_details.cached_tokens for each in replies]
            assert list(map(bool, cached)) == [False, False, True, True]
        assert client.models.retrieve("a").root == str(folder)

        with complete(max_tokens=200, stream=True) as stream:
            assert post(UNLOAD).text == "Success: LoRA adapter 'a' removed successfully."
            shutil.rmtree(folder)
            assert list(stream)[-1].choices[0].finish_reason == "length"
        assert [model.id for model in client.models.list()] == ["tiny"]
        assert post(UNLOAD).status_code == 404
        wait_for(lambda: not list(Path(temporary).glob("manyrail-lora-*")), "the copies to go")

        post(LOAD, lora_path=adapters[0].lora_path)
        assert list(Path(temporary).glob("manyrail-lora-*"))
        server.process.terminate()
        server.process.wait(60)
        assert not list(Path(temporary).glob("manyrail-lora-*"))
