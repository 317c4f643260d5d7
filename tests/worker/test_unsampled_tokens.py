"""A large step runs the last MLP for the sampled tokens alone, and gives the same bits."""

import pytest
import torch

from manyrail import LLM
from manyrail.layers.decoder import Decoder, DecoderLayer
from manyrail.layers.mlp import Mlp
from manyrail.layers.moe import MoE
from manyrail.models import llama
from tests.lora.support import write_adapter
from tests.parallel.threads import split_llm
from tests.support.checkpoints import random_model, write_checkpoint
from tests.support.compare import bits, greedy, random_prompt, run
from tests.support.platforms import Accelerator, entry, install, plugin

PROMPTS = [random_prompt(length, seed=length) for length in (70, 9, 33)]
NUM_TOKENS = 112
SAMPLED = greedy(1, logprobs=5)
SCORED = greedy(1, logprobs=5, prompt_logprobs=1)  # which needs every token
EVERY_TOKEN = [NUM_TOKENS, NUM_TOKENS]  # in each of two layers
SAMPLED_TOKENS = [NUM_TOKENS, len(PROMPTS)]


def engine(folder, **settings):
    usual = {"num_kv_blocks": 64, "max_model_len": 128, "enable_prefix_caching": False}
    return LLM(folder, **usual | settings)


def outputs(llm, params, **options):
    return [bits(result)[1] for result in run(llm, PROMPTS, params, **options)]


@pytest.fixture
def mlp_rows(monkeypatch):
    """A list that gains the number of rows in each call of an MLP or a mixture of experts."""
    rows = []

    def spy(call):
        return lambda self, x: rows.append(len(x)) or call(self, x)

    for block in (Mlp, MoE):
        monkeypatch.setattr(block, "__call__", spy(block.__call__))
    return rows


@pytest.mark.parametrize(
    ("variant", "settings"),
    [
        ("llama", {"dtype": "float32"}),
        ("llama", {"dtype": "bfloat16"}),
        ("llama", {"quantization": "int4"}),
        ("mixtral", {}),
        ("gemma2", {}),
        ("gpt2", {}),
    ],
)
def test_the_last_mlp_takes_only_sampled_tokens(checkpoint, mlp_rows, variant, settings):
    with engine(checkpoint(variant), **settings) as llm:
        mlp_rows.clear()
        assert outputs(llm, SCORED) == outputs(llm, SAMPLED)
    assert mlp_rows == EVERY_TOKEN + SAMPLED_TOKENS


def test_each_sampled_token_keeps_its_adapter(tiny, tmp_path, mlp_rows):
    first, second = (write_adapter(tmp_path / str(i), random_model("llama"), i) for i in (0, 1))
    adapters = [first, None, second]
    with engine(tiny, enable_lora=True, max_loras=2) as llm:
        expected = outputs(llm, SCORED, lora_request=adapters)
        mlp_rows.clear()
        assert outputs(llm, SAMPLED, lora_request=adapters) == expected
    assert mlp_rows == SAMPLED_TOKENS


def test_the_ranks_of_the_last_stage_all_skip(checkpoint, mlp_rows):
    with split_llm(checkpoint("mixtral"), 2, 2, enable_prefix_caching=False) as llm:
        expected = bits(run(llm, PROMPTS[0], SCORED)[0])[1]
        mlp_rows.clear()
        assert bits(run(llm, PROMPTS[0], SAMPLED)[0])[1] == expected
    assert mlp_rows == [70, 70, 1, 1]


@pytest.mark.parametrize(
    ("capabilities", "rows"),
    [
        ({"token_buckets": (4, 16)}, [NUM_TOKENS, 4]),
        ({"token_buckets": (4, 128), "static_shapes": True}, [128, 128]),
    ],
)
def test_on_a_platform_that_pads(tiny, monkeypatch, mlp_rows, capabilities, rows):
    install(monkeypatch, plugin([entry("padded", lambda: Accelerator(**capabilities))]))
    with engine(tiny, platform="padded") as llm:
        expected = outputs(llm, SCORED)
        mlp_rows.clear()
        assert outputs(llm, SAMPLED) == expected
    assert mlp_rows == rows


def test_the_profile_run_computes_every_token(tiny, monkeypatch, mlp_rows):
    class Measuring(Accelerator):
        def peak_bytes(self, step):
            step()
            return 1

    install(monkeypatch, plugin([entry("measuring", Measuring)]))
    with engine(tiny, platform="measuring", max_num_batched_tokens=NUM_TOKENS, max_num_seqs=3):
        assert mlp_rows[:2] == EVERY_TOKEN


@pytest.mark.parametrize("base", [Mlp, DecoderLayer, Decoder])
def test_a_familys_own_code_gets_every_token(tiny, monkeypatch, mlp_rows, base):
    """It may read what it has kept for each of the step's tokens."""
    if base is Decoder:
        monkeypatch.setattr(llama.Llama, "forward", lambda *args: Decoder.forward(*args))
    else:
        monkeypatch.setattr(llama, base.__name__, type("Own", (base,), {}))
    with engine(tiny) as llm:
        mlp_rows.clear()
        assert outputs(llm, SCORED) == outputs(llm, SAMPLED)
    assert mlp_rows == EVERY_TOKEN + EVERY_TOKEN


def test_a_nan_outside_the_last_window_fails_its_own_request(tmp_path, mlp_rows):
    model = random_model("mistral")
    used = {token_id for prompt in PROMPTS for token_id in prompt["prompt_token_ids"]}
    damaged_id = max(set(range(256)) - used)
    model.get_input_embeddings().weight[damaged_id] = torch.nan
    damaged = {"prompt_token_ids": [damaged_id, *PROMPTS[0]["prompt_token_ids"][1:]]}

    with engine(write_checkpoint(tmp_path, model=model)) as llm:
        expected = outputs(llm, SAMPLED)
        mlp_rows.clear()
        failed, *others = run(llm, [damaged, *PROMPTS[1:]], SAMPLED)
    assert mlp_rows == SAMPLED_TOKENS
    assert failed.outputs[0].finish_reason == "error"
    assert [bits(result)[1] for result in others] == expected[1:]
