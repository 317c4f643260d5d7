"""Whole models on the GPU platforms' kernels, emulated.

The conformance suite checks each kernel alone. This checks the views that layers give it.
"""

from itertools import cycle

import pytest

from manyrail.discovery import discover
from manyrail_conformance.harness.platform import use_emulator
from tests.models.support import engine
from tests.support.compare import TOLERANCE, difference, greedy, random_prompt, run
from tests.support.families import FAMILIES, load_family_oracle, write_family


# The platforms share all but attention, so they take turns.
@pytest.mark.parametrize(("name", "platform"), list(zip(FAMILIES, cycle(["cuda", "rocm", "xpu"]))))
def test_matches_transformers(tmp_path, monkeypatch, platform, name):
    plugins = discover()
    use_emulator(plugins, platform)
    monkeypatch.setattr("manyrail.frontend.llm.discover", lambda: plugins)
    folder = write_family(tmp_path, name)
    params = greedy(2, logprobs=2, prompt_logprobs=2)
    with engine(folder, platform=platform, max_num_seqs=1, max_num_batched_tokens=32) as llm:
        (result,) = run(llm, random_prompt(30), params)  # past every window and top-k
        assert llm._core.info.not_invariant == []
    largest, is_greedy = difference(load_family_oracle(folder), result)
    assert largest < TOLERANCE
    assert is_greedy
