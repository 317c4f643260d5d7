"""Core knows no vendor, and what runs in front of the engine stays light."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import manyrail

VENDOR = re.compile(
    r"\b(cuda|rocm|hip|xpu|triton|nvidia|ipex|nccl|mps|avx\w*)\b|is_cuda|is_cpu"
    r"|device\.type\b|device\s*[=!]=|manyrail_(platforms|kernels)_?\w*\.",
    re.IGNORECASE,
)
LIGHT = {
    "modules": """
import manyrail.models.registry, manyrail.config.engine, manyrail.frontend.validation.sampling
import manyrail.frontend.input_processor, manyrail.scheduling.scheduler, manyrail.sdk.step
from manyrail import AsyncLLMEngine, EngineArgs, RequestOutput, SamplingParams
import manyrail.inputs, manyrail.lora.request, manyrail.outputs, manyrail.v1.metrics.reader
import manyrail.utils.argparse_utils
assert "prometheus_client" not in sys.modules
""",
    "discovery": """
from manyrail.discovery import discover
plugins = discover()
assert not plugins.failures and {"cpu", "reference"} <= plugins.platforms.keys()
plugins.choose_platform(None)
""",
    "a request": """
from manyrail.text.model_metadata import load_model_metadata, open_model
from manyrail.frontend.input_processor import InputProcessor
from manyrail.config.engine import EngineSettings
from manyrail.discovery import discover
settings = EngineSettings.from_values({"model": sys.argv[1]})
model_metadata = load_model_metadata(settings, open_model(settings), discover())
text = model_metadata.get_chat_template().render([{"role": "user", "content": "Hi"}])
InputProcessor(settings, model_metadata, discover(), 100).process_inputs(text, None)
""",
    "--help": """
from manyrail.cli.main import app
for command in ([], ["generate"], ["platforms"]):
    assert app([*command, "--help"], standalone_mode=False) == 0
""",
}


def test_core_names_no_vendor():
    sources = list(Path(manyrail.__file__).parent.rglob("*.py"))
    assert len(sources) > 50
    found = [
        f"{path}:{number}: {line}"
        for path in sources
        for number, line in enumerate(path.read_text().splitlines(), 1)
        if VENDOR.search(line)
    ]
    # `sdk.Collectives` promises that an all-reduce of host tensors goes through torch's dispatcher.
    (all_reduce,) = found
    assert re.fullmatch(r".*/layers/runtime/tensor_parallel\.py:\d+: +if x\.is_cpu:", all_reduce)


def test_only_a_familys_own_file_names_it():
    """GGUF, tokenizers, parsers and settings have names that others gave them."""
    root = Path(manyrail.__file__).parent
    exempt = [root / name for name in ("models", "checkpoints/gguf", "text", "config")]
    family = re.compile(
        r"gemma|qwen|phi-?3|gpt.?(2|oss)|mi[sx]tral|deepseek|minimax|glm|kimi", re.I
    )
    found = [
        f"{path}: {line}"
        for path in root.rglob("*.py")
        if not any(map(path.is_relative_to, exempt))
        for line in path.read_text().splitlines()
        if family.search(line)
    ]
    assert found == []


@pytest.mark.parametrize("name", LIGHT)
def test_no_torch_is_imported_for(name, tiny):
    check = "assert not {'torch', 'transformers'} & sys.modules.keys()"
    command = [sys.executable, "-c", f"import sys\n{LIGHT[name]}\n{check}", str(tiny)]
    child = subprocess.run(command, capture_output=True, text=True)
    assert child.returncode == 0, child.stderr


def test_every_public_name_resolves():
    aliases = {"AsyncLLMEngine", "PromptType"}
    assert all(getattr(manyrail, name).__name__ == name for name in {*manyrail.__all__} - aliases)
    assert manyrail.AsyncLLMEngine is manyrail.AsyncLLM
    assert str in manyrail.PromptType.__args__
