"""Finding plugins, choosing a platform, and saying so when it is not the best one."""

import logging
import sys
from importlib.metadata import EntryPoint

import pytest

from manyrail import LLM, ManyrailError, PlatformError, sdk
from manyrail.discovery import Plugins, discover
from tests.support.compare import complete, run
from tests.support.platforms import entry, install, plugin


def plugins_of(*entries):
    found = Plugins()
    found.register(plugin(entries))
    return found


def test_an_explicit_choice_wins_and_then_priority():
    found = plugins_of(entry("slow", priority=1), entry("fast", priority=2))
    assert (found.choose_platform("slow").name, found.choose_platform(None).name) == (
        "slow",
        "fast",
    )


@pytest.mark.parametrize("crashes", [False, True])
def test_passing_over_a_better_platform_is_never_silent(caplog, crashes):
    gpu = entry("gpu", usable=False, priority=50, reason="no driver")
    if crashes:
        gpu = sdk.PlatformEntry(name="gpu", probe=lambda: sys.exit("no driver"), create=None)
    found = plugins_of(entry("cpu", priority=10), gpu, entry("absent", usable=False))
    assert found.choose_platform(None).name == "cpu"
    (warning,) = caplog.messages
    assert "gpu is unusable, so cpu is used" in warning
    with pytest.raises(PlatformError, match=r"'gpu' is not usable: .*no driver"):
        found.choose_platform("gpu")


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("import vendor_runtime", "No module named 'vendor_runtime'"),
        ("raise SystemExit('wrong torch')", "wrong torch"),
        ("MANYRAIL_CONTRACT = 99", "is 99, but this Manyrail implements contract 1"),
        ("from manyrail_platforms.cpu import *", "already provides cpu"),
    ],
)
def test_a_broken_plugin_is_reported_and_fatal_if_asked_for(
    tmp_path, monkeypatch, caplog, source, reason
):
    (tmp_path / f"{tmp_path.name}.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    points = [("cpu", "manyrail_platforms.cpu"), ("vendor", tmp_path.name)]
    found = discover(EntryPoint(*point, "manyrail") for point in points)
    assert found.choose_platform(None).name == "cpu"
    assert reason in caplog.text
    with pytest.raises(PlatformError, match=reason):
        found.choose_platform("vendor")


def test_a_platform_that_fails_to_start_does_not_fall_back(tiny, monkeypatch):
    install(monkeypatch, plugin([entry("gpu", lambda: 1 / 0, priority=1000)]))
    with pytest.raises(PlatformError, match="gpu failed to start: ZeroDivisionError"):
        LLM(tiny)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"platform": "abacus"}, r"'abacus' is not available \(found: .*cpu"),
        ({"platform_options": {"cpu.thread": 1}}, "did you mean 'cpu.threads'"),
        ({"platform_options": {"cpu.threads": 0}}, "cpu.threads must be from 1"),
        ({"platform_options": {"cpu.isa": "z80"}}, "'z80', but this machine runs"),
        ({"platform_options": {"threads": 1}}, "unknown plugin"),
        ({"attention_backend": "abacus"}, "this platform has cpu, reference"),
        ({"scheduling_policy": "priorty"}, "did you mean 'priority'"),
    ],
)
def test_bad_choices(tiny, settings, reason):
    with pytest.raises(ManyrailError, match=reason):
        LLM(tiny, **settings)


def test_without_the_extension_the_cpu_works_and_warns_loudly(tiny, llm, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "manyrail_kernels_cpu._portable", None)
    with LLM(tiny) as slow:
        assert {name for names in slow._core.info.suppliers.values() for name in names} == {
            "reference"
        }
        assert complete(slow, "Hi").token_ids == complete(llm, "Hi").token_ids
    (warning,) = (r.message for r in caplog.records if r.levelno == logging.WARNING)
    assert "SLOW REFERENCE OPS" in warning
    assert "install a C++17 compiler" in warning
    with pytest.raises(PlatformError, match="not available"):
        LLM(tiny, platform_options={"cpu.isa": "portable"})


def test_the_log_names_the_part_that_is_not_invariant(tiny, caplog):
    with caplog.at_level(logging.INFO, "manyrail"), LLM(tiny, attention_backend="reference"):
        assert caplog.messages[-1].endswith("through: attention (reference)")


def test_a_kernel_that_declines_falls_to_the_next_with_one_warning(tiny, llm, monkeypatch, caplog):
    class Choosy(sdk.Linear):
        def __init__(self, context, weights):
            raise sdk.Unsupported("too small")

        def __call__(self, x): ...

    kernels = sdk.KernelEntry(
        name="extra",
        platform="cpu",
        probe=lambda: sdk.Probe(True, ""),
        create=lambda _: sdk.KernelSet([Choosy]),
    )
    install(monkeypatch, plugin(kernels=[kernels]))
    with LLM(tiny) as extended:
        assert complete(extended, "Hi") == complete(llm, "Hi")
    assert caplog.text.count("extra declined linear") == 1


def test_a_plugin_can_add_a_scheduling_policy(tiny, monkeypatch):
    install(monkeypatch, plugin(policies={"short": lambda request: len(request.prompt_token_ids)}))
    with LLM(tiny, scheduling_policy="short", max_num_seqs=1) as llm:
        results = run(llm, ["ccc", "a", "bb"])
    results.sort(key=lambda result: result.metrics.finished_time)
    assert [result.prompt for result in results] == ["a", "bb", "ccc"]
