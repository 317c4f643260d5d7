import json
from xml.etree import ElementTree

import pytest

ACTIVATIONS = ("--platform", "acme", "--quick", "--no-large", "--case", "ops/activation")
FORMAT_1 = {
    "format": 1,
    "platform": "old",
    "device": "a | b",
    "emulated": True,
    "scope": "full",
    "added_later": 1,
    "cases": [
        {"id": "ops/linear/values/a", "op": "linear", "outcome": "passed"},
        {"id": "ops/linear/capture/a", "op": "linear", "outcome": "unsupported"},
        {"id": "engine/cached/a", "outcome": "waived"},
    ],
}


def test_json_junit_and_html_agree(conformance, faulty, tmp_path):
    waivers = tmp_path / "w.yaml"
    junit = tmp_path / "new/junit.xml"
    html_file = tmp_path / "page.html"
    waivers.write_text("{format: 1, waivers: [{case: ops/*/relu, reason: <script>x</script>}]}")

    run = conformance(*ACTIVATIONS, "--waivers", waivers, "--junit", junit, "--html", html_file)

    summary = {"passed": 1, "failed": 0, "fallback": 9, "unsupported": 2, "waived": 1}
    assert run.report["summary"] == summary
    assert (run.report["emulated"], run.report["scope"]) == (False, "partial")
    suite = ElementTree.parse(junit).find("testsuite")
    assert [suite.get(key) for key in ("tests", "failures", "skipped")] == ["13", "0", "3"]
    outcomes = [found.get("value") for found in suite.iterfind(".//property[@name='outcome']")]
    assert outcomes == [case["outcome"] for case in run.cases.values()]
    html = html_file.read_text(encoding="utf-8")
    assert all(case_id in html for case_id in run.cases)
    assert "Acme &lt;b&gt;" in html
    assert not any(markup in html for markup in ("<script", "<i>", "src=", "href="))


def test_junit_holds_a_failure_and_its_command(conformance, faulty, tmp_path):
    conformance(*ACTIVATIONS, "--junit", tmp_path / "junit.xml")

    (failure,) = ElementTree.parse(tmp_path / "junit.xml").iterfind(".//failure")
    assert "--case ops/activation/values/relu/float32" in failure.text


def test_junit_names_cases_by_level_and_holds_any_message(conformance, install, tmp_path):
    install(
        r"""
        class Raises(sdk.Logprobs):
            def __call__(self, logits, token_ids, num_top):
                raise RuntimeError("\x1b[1m\x00 <größe>")

        KERNELS = [Raises]
        """
    )
    cases = ("--case=contract/capture", "--case=sampler/logprobs/ties/vocab301")

    conformance("--platform", "acme", *cases, "--junit", tmp_path / "junit.xml")

    suite = ElementTree.parse(tmp_path / "junit.xml").find("testsuite")
    counts = [suite.get(key) for key in ("tests", "failures", "errors", "skipped")]
    assert counts == ["2", "1", "0", "1"]
    skipped, failed = suite.iterfind("testcase")
    assert (skipped.get("classname"), skipped.get("name")) == ("contract", "capture")
    assert skipped.find("skipped").get("message") == "the platform does not capture steps"
    assert "RuntimeError: #x1B[1m#x00 <größe>" in failed.find("failure").text
    assert failed.find("properties/property[@name='platform']").get("value") == "acme"


def test_perf_times_each_level_of_kernel_beside_the_reference(conformance):
    ids = [
        "ops/norm/values/rms-577/float32",
        "attention/mixed/few/float32",
        "sampler/greedy/vocab301",
    ]

    run = conformance("--platform", "cpu", "--perf", *(f"--case={case_id}" for case_id in ids))

    assert len(run.cases) == 3
    assert all(c["kernel_seconds"] and c["reference_seconds"] for c in run.cases.values())
    assert "vs reference" in run.output


def test_a_report_never_overwrites_the_waivers(conformance, tmp_path):
    path = tmp_path / "waivers.yaml"
    path.write_text("format: 1\n")

    run = conformance("--platform", "cpu", "--waivers", path, "--html", path)

    assert "is given twice" in run.error
    assert path.read_text() == "format: 1\n"


def test_matrix_sets_a_fresh_report_beside_one_of_format_1(conformance, faulty, tmp_path):
    fresh = tmp_path / "fresh.json"
    old = tmp_path / "old.json"
    fresh.write_text(json.dumps(conformance(*ACTIVATIONS).report))
    old.write_text(json.dumps(FORMAT_1), encoding="utf-16")

    lines = conformance("matrix", fresh, old).output.splitlines()

    assert lines[:2] == ["|  | acme | old |", "|---|---|---|"]
    assert r"| Device | Acme \<b\>\[/bold\]\|One | a \| b |" in lines
    assert "| Ran on | real hardware | emulated |" in lines
    assert "| activation | 1 passed, 1 failed, 9 fallback | not run |" in lines
    assert "| linear | not run | passed |" in lines
    assert "| engine | not run | waived |" in lines


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ([], "was not written by"),
        (FORMAT_1 | {"format": 2}, "its format is 2"),
        (FORMAT_1 | {"cases": []}, "lists no cases"),
        (FORMAT_1 | {"cases": [{"id": "a", "outcome": "fine"}]}, "'fine' is not an outcome"),
        (FORMAT_1 | {"emulated": "no"}, "emulated is 'no'"),
        (FORMAT_1 | {"versions": ["1"]}, "versions is ['1']"),
    ],
)
def test_matrix_refuses_what_is_not_a_report(conformance, tmp_path, content, message):
    (tmp_path / "bad.json").write_text(json.dumps(content))

    error = conformance("matrix", tmp_path / "bad.json").error

    assert message in error
    assert "bad.json" in error
