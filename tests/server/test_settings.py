import pytest

from manyrail import SettingsError
from manyrail.cli.flags import expand_list_flags
from manyrail.server.settings import read_settings


def server_settings(**given):
    return read_settings({"model": "m"} | given)[0]


@pytest.mark.parametrize("variable", ["MANYRAIL_API_KEY", "VLLM_API_KEY"])
def test_a_key_from_the_environment(monkeypatch, variable):
    monkeypatch.setenv(variable, "secret\n")
    assert server_settings().api_key == ("secret",)
    assert server_settings(api_key="given").api_key == ("given",)
    assert "secret" not in repr(server_settings())
    monkeypatch.setenv(variable, "")
    with pytest.raises(SettingsError, match="blank"):
        server_settings()


@pytest.mark.parametrize("line", ["api-key:", "api-key: ''", "api-key: []", "api-key: {secret: 1}"])
def test_a_blank_key_does_not_leave_the_server_open(tmp_path, line):
    (tmp_path / "c.yaml").write_text(line)
    with pytest.raises(SettingsError, match="api_key") as refusal:
        server_settings(config=tmp_path / "c.yaml")
    assert "secret" not in str(refusal.value)


@pytest.mark.parametrize(
    ("typo", "meant"), [("prot", "port"), ("max-model-length", "max_model_len")]
)
def test_an_unknown_key_gets_a_suggestion_from_either_kind(typo, meant):
    with pytest.raises(SettingsError, match=f"did you mean '{meant}'"):
        server_settings(**{typo: 1})


def test_vllms_queue_limit_counts_the_running_sequences_too():
    assert server_settings(max_queue_length=64).capacity(256) == 320
    assert server_settings(max_num_queued_reqs=64).capacity(256) == 64


def test_origins_as_a_json_list():
    assert server_settings(allowed_origins=['["a", "b"]']).allowed_origins == ("a", "b")


def test_a_benchmarks_flag_with_several_values():
    expanded = expand_list_flags(["--goodput", "a:1", "b:2", "--port", "1", "M"])
    assert expanded == ["--goodput", "a:1", "--goodput", "b:2", "--port", "1", "M"]


@pytest.mark.parametrize(
    "lines",
    [
        "lora-modules: a=x=y",
        "lora-modules: [a=x=y]",
        "lora-modules: {a: x=y}",
        "lora-modules:\n  - name: a\n    path: x=y",
        """lora-modules: ['{"name": "a", "path": "x=y"}']""",
        """lora-modules: '[{"name": "a", "path": "x=y"}]'""",
    ],
)
def test_adapters_as_people_write_them(tmp_path, lines):
    (tmp_path / "c.yaml").write_text(lines)
    (module,) = server_settings(config=tmp_path / "c.yaml", enable_lora=True).lora_modules
    assert (module.name, module.path) == ("a", "x=y")


@pytest.mark.parametrize(
    ("given", "reason"),
    [
        ({"lora_modules": ["a=x"], "enable_lora": False}, "needs enable_lora"),
        ({"lora_modules": ["x"]}, "NAME=PATH"),
        ({"lora_modules": ["a="]}, "a name and a path"),
        ({"lora_modules": ["a=x", "a=y"]}, "'a' is already served"),
        ({"lora_modules": ["m=x"]}, "'m' is already served"),
        ({"lora_modules": ['{"name": "a"']}, "not valid JSON"),
        ({"lora_modules": ['{"name": "a", "paht": "x"}']}, "did you mean 'lora_modules.path'"),
    ],
)
def test_bad_adapters(given, reason):
    with pytest.raises(SettingsError, match=reason):
        server_settings(**{"enable_lora": True} | given)
