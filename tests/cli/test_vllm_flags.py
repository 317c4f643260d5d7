"""A vLLM command line, its YAML file and its variables, as `manyrail serve` reads them."""

import functools
import logging
import os
import socket

import pytest
import typer.main

from manyrail import SettingsError
from manyrail.config.engine import EngineSettings
from manyrail.config.parsing import settings_of
from manyrail.config.speculative import SpeculativeConfig
from manyrail.config.vllm.flags import FLAGS, SHORT_FORMS, VALUES
from manyrail.config.vllm.rules import Becomes, ByValue
from manyrail.config.vllm.variables import VARIABLES
from manyrail.server.settings import ServerSettings

SETTINGS = settings_of(ServerSettings, EngineSettings)


@pytest.fixture(autouse=True)
def no_variables(monkeypatch):
    for name in [name for name in os.environ if name.startswith("VLLM_")]:
        monkeypatch.delenv(name)


@pytest.fixture(scope="module", autouse=True)
def one_parser():
    """typer builds every command for each call, which is most of the time of these tests."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(typer.main, "get_command", functools.cache(typer.main.get_command))
        yield


@pytest.fixture
def serve(cli, monkeypatch, caplog):
    """Returns the settings that a server would start with, by name, or else the error."""
    started = []
    monkeypatch.setattr("manyrail.server.launch.serve", lambda *both: started.append(both))
    monkeypatch.setattr("manyrail.cli.serve.configure_logging", lambda *_: None)
    caplog.set_level(logging.INFO, "manyrail")

    def call(line, *more):
        error, _ = cli("serve", *line.split(), *more)
        return error or vars(started[-1][0]) | vars(started[-1][1])

    return call


def test_tuning_flags_change_nothing_and_are_logged(serve, caplog):
    tuning = (
        "--enable-chunked-prefill --swap-space 4 --uvicorn-log-level warning --async-scheduling "
        "-O3 -O.level=3 -cc.cudagraph_mode=NONE -ep --cudagraph-capture-sizes 1 2 4 "
        "--tokenizer-mode auto "
        "--cpu-offload-gb 0.0 --attention-backend FLASH_ATTN --no-enable-sleep-mode --task=auto "
        "--num_scheduler_steps 8 --guided-decoding-backend xgrammar --limit-mm-per-prompt.video 1"
    )
    assert serve(f"{tuning} m") == serve("m")
    for flag in ("--swap-space", "--optimization-level", "--compilation-config", "--task"):
        assert flag in caplog.text


@pytest.mark.parametrize(
    ("flags", "name", "meant"),
    [
        ("--load-format fastsafetensors", "load_format", "safetensors"),
        ("--attention-backend reference", "attention_backend", "reference"),
        ("--num-gpu-blocks-override 9", "num_kv_blocks", 9),
        ("--task embed --runner auto", "runner", "pooling"),
        ("--device reference", "platform", "reference"),
        ("--disable-log-stats", "log_stats_interval", 0),
        ("--disable-log-requests", "request_log", False),
        ("--no-enable-log-requests", "request_log", False),
        ("--log-level DEBUG", "log_level", "debug"),
        ("--tensor-parallel 4", "tensor_parallel_size", 4),
        ("-tp=2 -tp 3", "tensor_parallel_size", 3),
        ("--max-model-len -1", "max_model_len", None),
        ("--enforce-eager --no-enforce-eager", "enforce_eager", False),
        ("--enable-prefix-caching=False", "enable_prefix_caching", False),
        ("--enforce-eager true", "enforce_eager", True),
        ("--api-key a b --api-key=c", "api_key", ("a", "b", "c")),
        ("--allowed_hosts a b --port 1", "allowed_hosts", ("a", "b")),
        ("--chat-template ---{{x}}", "chat_template", "---{{x}}"),
        ("--hf-token --port 1", "hf_token", None),
        ("--structured-outputs-config.reasoning_parser none", "reasoning_parser", "none"),
        ('--rope-scaling {"factor":4}', "hf_overrides", {"rope_scaling": {"factor": 4}}),
        (
            '--hf-overrides.a.b=1 --hf-overrides {"a":{"b":0,"c":2}} --hf_overrides.x-y False',
            "hf_overrides",
            {"a": {"b": 1, "c": 2}, "x-y": False},
        ),
        (
            '--hf-overrides {"l":["a"]} --hf-overrides.l+ b,c --hf-overrides.l+=d',
            "hf_overrides",
            {"l": ["a", "b", "c", "d"]},
        ),
        ("--mm-processor-kwargs.max_pixels 2K", "mm_processor_kwargs", {"max_pixels": 2048}),
        (
            "-sc.method mtp --speculative_config.num-speculative-tokens=3 -sc.moe_backend x",
            "speculative_config",
            SpeculativeConfig(method="mtp", num_speculative_tokens=3),
        ),
        (
            "--speculative-model [ngram] --ngram-prompt-lookup-max 2",
            "speculative_config",
            SpeculativeConfig(method="ngram", prompt_lookup_max=2),
        ),
    ],
)
def test_flags_that_work(serve, flags, name, meant):
    assert serve(f"m {flags}")[name] == meant


def test_a_key_is_never_taken_for_the_model(serve):
    assert "a model is needed" in serve("--api-key a b")
    for line in ("--api-key=a m", "--api-key a --model m"):
        settings = serve(line)
        assert (settings["api_key"], settings["model"]) == (("a",), "m")


def test_the_production_stacks_helm_chart(serve):
    settings = serve(
        "m --host 0.0.0.0 --port 8000 --enable-lora --no-enable-chunked-prefill "
        "--no-enable-prefix-caching --gpu_memory_utilization 0.8 --max_loras 2"
    )
    changed = {"host": "0.0.0.0", "enable_lora": True, "enable_prefix_caching": False}
    assert settings == serve("m") | changed | {"gpu_memory_utilization": 0.8, "max_loras": 2}


@pytest.mark.parametrize("limit", ["image=4,video=0", '{"image":{"count":4,"width":512}}'])
def test_other_spellings_of_the_image_limit(serve, limit):
    assert serve(f"m --limit-mm-per-prompt {limit}")["limit_mm_per_prompt"].image == 4


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ("--tokenizer-mode mistral", "--chat-template"),
        ("--cpu-offload-gb 10", "--quantization"),
        ("--data-parallel-rank 0", "--ray-address"),
        ("--middleware auth.Check", "reverse proxy"),
        ("--structured-outputs-config.disable_any_whitespace true", "schema or grammar"),
        ("--num-gpu-blocks-override 9 --num-kv-blocks 8", "contradict each other"),
        ("--speculative-config.method --port 0", "--speculative-config.method needs a value"),
        ("--swap-space -tp 2", "--swap-space needs a value"),
        ("--enforce-eager=maybe", "is a switch"),
        ("--port.x 1", "port is not JSON"),
        ("--hf-overrides.a 1 --hf-overrides.a.b 2", "hf_overrides.a must be a mapping"),
        ("--enable-chunked-prefil-", "did you mean --enable-chunked-prefill?"),
        ("--enable-teleporting", "unknown flag --enable-teleporting (command line)"),
        ("-zz 1", "unknown flag -zz (command line)"),
    ],
)
def test_flags_that_are_refused(serve, flags, reason):
    assert reason in serve(f"m {flags}")


def test_one_error_has_every_difference_and_its_source(serve, tmp_path, monkeypatch):
    path = tmp_path / "c.yaml"
    path.write_text("max-num-seqs: lots\nenable-sleep-mode: true\nprot: 1\nswap-space: 4")
    monkeypatch.setenv("VLLM_MODEL_REDIRECT_PATH", "/redirects")
    error = serve(f"m --config {path} --bogus --dtype int3 --nnodes 2 --disable-log-stats")
    lines = error.splitlines()[1:]
    expected = [
        ("refused", "--bogus", "command line"),
        ("refused", "dtype 'int3'", "command line"),
        ("refused", "--nnodes", "command line"),
        ("refused", "max_num_seqs must be", path),
        ("refused", "enable_sleep_mode", path),
        ("refused", "did you mean 'port'", path),
        ("refused", "VLLM_MODEL_REDIRECT_PATH", "environment"),
        ("translated", "--disable-log-stats", "command line"),
        ("ignored", "swap_space", path),
    ]
    assert len(lines) == len(expected)
    for verdict, text, source in expected:
        (line,) = (line for line in lines if text in line)
        assert line.startswith(verdict) and line.endswith(f"({source})")


@pytest.mark.parametrize(
    "words",
    [
        ["--api-keys", "s3cret", "s3cret2"],
        ["m", "--apikey=s3cret"],
        ["m", "--api-key s3cret"],
        ["m", "--hf-token", "s3cret é"],
        ["m", "--kv-transfer-config", '{"password": "s3cret"}'],
    ],
)
def test_no_error_shows_a_secret_or_takes_it_for_the_model(serve, words):
    error = serve("", *words)
    assert error.startswith("Error: ") and "s3cret" not in error and "model" not in error


def test_the_file_follows_the_same_rules_and_yields_to_flags(serve, tmp_path):
    path = tmp_path / "c.yaml"
    path.write_text(
        "cpu-offload-gb: 8\nno-enable-chunked-prefill: true\nrope-scaling: {factor: 4.0}\n"
        "hf-overrides: {eps: 1e-6, tied: false, day: 2024-01-01}\nhf-overrides.layers: 2\n"
        "compilation-config: {mode: 3}"
    )
    assert "cpu_offload_gb" in serve(f"m --config {path}")
    settings = serve(f"m --config {path} --cpu-offload-gb 0 --hf-overrides.layers 3")
    meant = {"eps": 1e-6, "tied": False, "day": "2024-01-01", "layers": 3}
    assert settings["hf_overrides"] == meant | {"rope_scaling": {"factor": 4.0}}


def test_variables_yield_to_flags_and_do_no_harm(serve, monkeypatch, caplog):
    variables = {
        "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "True",
        "VLLM_ENABLE_RESPONSES_API_STORE": "0",
        "VLLM_LOGGING_LEVEL": "WARN",
        "VLLM_MAX_N_SEQUENCES": "7",
        "VLLM_CPU_OMP_THREADS_BIND": "0-3",
        "VLLM_LOG_STATS_INTERVAL": "often",
        "VLLM_USE_MODELSCOPE": "False",
        "VLLM_SOME_TOKEN": "s3cret",
        "VLLM_PORT": "tcp://10.0.0.1:8000",
        "VLLM_SERVICE_HOST": "10.0.0.1",
        "VLLM_ROUTER_PORT_80_TCP_PROTO": "tcp",
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    settings = serve("m --max-n 8")
    assert (settings["allow_runtime_lora_updating"], settings["log_level"]) == (True, "warning")
    assert (settings["max_n"], settings["log_stats_interval"], settings["port"]) == (8, 10, 8000)
    assert settings["response_store_bytes"] == 0
    assert settings["platform_options"] == {"cpu": {"bind": "0-3"}}
    assert "VLLM_SOME_TOKEN" in caplog.text and "must be a finite number" in caplog.text
    assert not any(text in caplog.text for text in ("s3cret", "PORT", "SERVICE_HOST"))


def test_another_hub_matters_only_for_a_name(serve, monkeypatch, tmp_path):
    monkeypatch.setenv("VLLM_USE_MODELSCOPE", "true")
    assert "VLLM_USE_MODELSCOPE" in serve("org/name")
    assert serve(str(tmp_path))["model"] == str(tmp_path)


def test_keywords_follow_the_same_rules():
    ignored = {"swap_space": 4, "disable_log_stats": True, "served_model_name": "x"}
    settings = EngineSettings.from_values({"model": "m", "task": "generate"} | ignored)
    assert settings == EngineSettings(model="m", runner="generate")
    with pytest.raises(SettingsError, match=r"(?s)'port'.*cpu_offload_gb.*seed must be"):
        EngineSettings.from_values({"model": "m", "port": 1, "cpu_offload_gb": 1, "seed": "x"})


@pytest.mark.parametrize("command", ["generate m hi", "bench latency m", "run-batch m -i a -o b"])
def test_every_engine_command_follows_them(cli, command):
    error, _ = cli(*command.split(), "--swap-space", 4, "--cpu-offload-gb", 1)
    assert "refused     --cpu-offload-gb" in error and "ignored     --swap-space" in error


def test_a_batch_takes_the_logs_flags(cli, monkeypatch, tmp_path):
    calls = []
    monkeypatch.setattr("manyrail.cli.serve.configure_logging", lambda *both: calls.append(both))
    files = ["-i", tmp_path / "missing", "-o", tmp_path / "out"]
    cli("run-batch", "m", *files, "--log-level", "error", "--log-format", "json")
    assert calls == [("error", "json")]


def test_check_reports_and_sizes_while_the_port_is_taken(cli, tiny):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        flags = ["--check", "--port", taken.getsockname()[1], "--num-gpu-blocks-override", 77]
        status, out = cli("serve", tiny, *flags, "--block-size", 16)
    assert status == 0
    assert out.startswith("translated  --num-gpu-blocks-override") and f"{77 * 16:,}" in out
    assert "max_model_len is" in cli("serve", tiny, "--check", "--max-model-len", "1G")[0]
    assert "ssl_certfile 'missing'" in cli("serve", tiny, "--check", "--ssl-certfile", "missing")[0]


def test_the_tables_agree_with_the_settings():
    assert FLAGS.rules.keys() & SETTINGS.keys() == set()
    assert {name.partition(".")[0] for name in VALUES.rules} <= SETTINGS.keys()
    assert set(SHORT_FORMS.values()) <= FLAGS.rules.keys() | SETTINGS.keys()
    for table in (FLAGS, VALUES, VARIABLES):
        assert sum(len(row.usage.split()) for row in table.rows) == len(table.rules)
        for rule in table.rules.values():
            actions = [*rule.cases.values(), rule.otherwise] if type(rule) is ByValue else [rule]
            targets = {each.setting.partition(".")[0] for each in actions if type(each) is Becomes}
            assert targets <= SETTINGS.keys()


def test_help_lists_only_our_own_flags(cli):
    text = cli("serve", "--swap-space", 4, "--help")[1]
    assert "--check" in text and "--swap-space" not in text
