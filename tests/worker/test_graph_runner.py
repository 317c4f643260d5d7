"""A step that the cpu platform replays has the bits of an eager one, whoever supplies its ops."""

import pytest

from manyrail import LLM, sdk
from manyrail_kernels_cpu.replay import CpuGraph
from manyrail_platforms.cpu.platform import CpuPlatform
from tests.support.compare import bits, greedy, random_prompt, run
from tests.support.platforms import entry, install, plugin


class Without(CpuPlatform):
    def __init__(self, contract):
        super().__init__(threads=2, isa=None)
        self._missing = contract

    def kernels(self):
        native = super().kernels()
        kept = [kernel for kernel in native.kernels if not issubclass(kernel, self._missing)]
        return sdk.KernelSet(kept, native.shared)


@pytest.mark.parametrize(
    ("variant", "quantization", "contract"),
    [
        ("llama", None, sdk.Linear),
        ("llama", None, sdk.AddNorm),
        ("llama", None, sdk.Rope),
        ("llama", "int8", sdk.QuantizedGatedMlp),
        ("gpt2", None, sdk.GatedMlp),
        ("gemma2", None, sdk.Norm),
        ("qwen3-moe", None, sdk.Route),
        ("qwen3-moe", "int4", sdk.QuantizedExperts),
    ],
)
def test_with_one_op_on_the_fallback(checkpoint, monkeypatch, variant, quantization, contract):
    install(monkeypatch, plugin([entry("without", lambda: Without(contract))]))
    replayed, replay = [], CpuGraph.__call__
    monkeypatch.setattr(CpuGraph, "__call__", lambda self: replayed.append(self) or replay(self))
    # The requests end one by one, and the second round returns to recordings that share memory.
    prompts = [random_prompt(length, seed=length) for length in (3, 9, 5)]
    params = [greedy(length, logprobs=2) for length in (4, 7, 10)]

    def results(enforce_eager):
        settings = {"quantization": quantization, "enforce_eager": enforce_eager}
        with LLM(checkpoint(variant), platform="without", **settings) as llm:
            assert llm._core.info.suppliers[contract.name] == ["reference"]
            return [bits(result) for _ in range(2) for result in run(llm, prompts, params)]

    eager = results(enforce_eager=True)
    assert not replayed
    assert results(enforce_eager=False) == eager
    assert (len(replayed), len(set(replayed))) == (20, 4)


def test_a_decoder_replays_in_one_native_call(checkpoint):
    with LLM(checkpoint("llama"), platform="cpu") as llm:
        run(llm, random_prompt(3), greedy(3))
        graphs = llm._core.executor.worker.runner._graph_runner._graphs
        assert [len(graph.replay._calls) for graph in graphs.values()] == [1, 1]
