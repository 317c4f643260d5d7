from manyrail.sampling_params import BeamSearchParams
from tests.frontend.test_beam_search import assert_matches_transformers
from tests.lora.support import with_adapter
from tests.support.compare import random_prompt


def test_each_prompt_is_searched_under_its_own_adapter(adapted, base, adapters):
    prompt = random_prompt(20)
    params = BeamSearchParams(beam_width=3, max_tokens=4, ignore_eos=True)
    requests = [adapters[0], None]
    outputs = adapted.beam_search([prompt, prompt], params, lora_request=requests)
    for output, request in zip(outputs, requests, strict=True):
        assert_matches_transformers(output, with_adapter(base, request), prompt, params)
    assert outputs[0] != outputs[1]
