"""vLLM's keywords for a request work, or are refused by name."""

import pickle

import pytest

from manyrail import LoRARequest, RequestError, SamplingParams, StructuredOutputsParams
from manyrail.sampling_params import BeamSearchParams, GuidedDecodingParams
from tests.support.compare import complete, greedy, run

HELLO = [{"role": "user", "content": "Hello"}]


def test_values_that_ask_for_nothing_change_nothing(llm):
    params = SamplingParams(
        n=3, best_of=3, skip_clone=True, extra_args=None, use_beam_search=False, length_penalty=1.0
    )
    assert pickle.loads(pickle.dumps(params)) == params.clone() == SamplingParams(n=3)
    assert BeamSearchParams(2, 3, structured_outputs=None) == BeamSearchParams(2, 3)
    assert LoRARequest("a", 1, lora_local_path="b", load_inplace=True) == LoRARequest("a", 1, "b")
    (result,) = llm.chat(HELLO, greedy(2), mm_processor_kwargs=None)
    assert result.outputs == run(llm, [result.prompt_token_ids], greedy(2))[0].outputs


def test_guided_decoding_is_structured_outputs(llm):
    guided = GuidedDecodingParams(choice=["yes"], backend="xgrammar")
    assigned = SamplingParams()
    assigned.guided_decoding = guided
    assert assigned == SamplingParams(guided_decoding=guided)
    assert assigned == SamplingParams(guided_decoding=None, structured_outputs=guided)
    assert complete(llm, "Hi", assigned).text == "yes"
    with pytest.raises(RequestError, match="not both"):
        SamplingParams(guided_decoding=guided, structured_outputs=guided)


@pytest.mark.parametrize(
    ("cls", "name", "value", "advice"),
    [
        (SamplingParams, "best_of", 4, "n samples"),
        (SamplingParams, "use_beam_search", True, "LLM.beam_search"),
        (SamplingParams, "extra_args", {"a": 1}, "logits_processors"),
        (StructuredOutputsParams, "whitespace_pattern", "", "leave it out"),
    ],
)
def test_other_values_are_refused_as_keywords_and_as_attributes(cls, name, value, advice):
    with pytest.raises(RequestError, match=f"{name} is not supported.*{advice}"):
        cls(**{name: value})
    with pytest.raises(RequestError, match=f"{name} is not supported.*{advice}"):
        setattr(cls(), name, value)


def test_a_method_refuses_with_advice_and_a_typo_is_still_a_type_error(llm):
    with pytest.raises(RequestError, match="as the prompts"):
        llm.generate(prompt_token_ids=[[1]])
    with pytest.raises(TypeError, match="temprature"):
        SamplingParams(temprature=0)


def test_a_chat_chooses_its_content_format(llm):
    template = "{% set c = messages[0].content %}{{ c if c is string else c[0].text * 2 }}"

    def prompt(content_format):
        (result,) = llm.chat(
            HELLO,
            greedy(1),
            chat_template=template,
            chat_template_content_format=content_format,
        )
        return result.prompt

    assert [prompt("string"), prompt("openai")] == ["Hello", "HelloHello"]
    with pytest.raises(RequestError, match="chat_template_content_format"):
        prompt("parts")
