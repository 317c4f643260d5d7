"""`LLM.get_metrics`."""

import pytest

from manyrail import LLM
from manyrail.v1.metrics.reader import Counter, Gauge, Histogram, Vector
from tests.support.compare import greedy, random_prompt, run


def by_name(llm):
    return {
        metric.name.removeprefix("vllm:") + metric.labels.get("finished_reason", ""): metric
        for metric in llm.get_metrics()
    }


def test_it_counts_requests_tokens_and_drafts(tiny):
    speculation = {"method": "draft_model", "model": tiny, "num_speculative_tokens": 3}
    with LLM(tiny, speculative_config=speculation) as llm:
        before = by_name(llm)
        run(llm, [random_prompt(10), random_prompt(11, seed=1)], greedy(12))
        metrics = by_name(llm)

    labels = {"model_name": str(tiny), "engine": "0"}
    assert metrics["num_requests_running"] == Gauge(
        "vllm:num_requests_running", labels, 0, help="Sequences running."
    )
    assert isinstance(metrics["prompt_tokens"], Counter)
    names = ("prompt_tokens", "generation_tokens", "request_successlength")
    assert [metrics[name].value for name in names] == [21, 24, 2]

    lengths = metrics["request_prompt_tokens"]
    assert isinstance(lengths, Histogram)
    assert (lengths.count, lengths.sum) == (2, 21)
    assert [lengths.buckets[bound] for bound in ("5.0", "10.0", "20.0", "+Inf")] == [0, 1, 2, 2]

    # The model drafts for itself, so every draft is accepted.
    name = "spec_decode_num_accepted_tokens_per_pos"
    assert isinstance(metrics[name], Vector)
    assert before[name].values == [0, 0, 0]
    assert metrics[name].values[0] == metrics["spec_decode_num_drafts"].value > 0
    assert sum(metrics[name].values) == metrics["spec_decode_num_draft_tokens"].value


def test_counters_outlast_an_interrupted_call(tiny):
    def interrupt(plan):
        if not plan.new_sequences:
            raise KeyboardInterrupt

    prompt = random_prompt(10)
    with LLM(tiny) as llm:
        llm._core.on_plan = interrupt
        run(llm, prompt, greedy(1))
        for _ in range(2):
            with pytest.raises(KeyboardInterrupt):
                run(llm, prompt, greedy(5))
        metrics = by_name(llm)
    names = ("prefix_cache_queries", "prompt_tokens", "request_successabort")
    assert [metrics[name].value for name in names] == [30, 30, 2]
    assert metrics["num_requests_running"].value == metrics["kv_cache_usage_perc"].value == 0
