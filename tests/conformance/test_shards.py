"""A run that is cut into shards, partly repeated, and merged."""

import json
import math

import pytest

from manyrail_conformance.harness.assertions import expect
from manyrail_conformance.harness.case import Case
from manyrail_conformance.report import NO_MEMORY

IDS = [f"ops/{letter}" for letter in "abcde"]


@pytest.fixture
def broken(only_cases):
    """The ids of the cases that fail, for a test to change."""
    ids = set()
    only_cases(*(Case(id, lambda _, id=id: expect(id not in ids, "wrong")) for id in IDS))
    return ids


@pytest.fixture
def saved(conformance, broken, tmp_path):
    def save(name, *arguments):
        path = tmp_path / f"{name}.json"
        path.write_text(json.dumps(conformance("--platform", "reference", *arguments).report))
        return path

    return save


def test_shards_divide_the_cases_and_only_all_of_them_are_a_full_run(conformance, saved):
    shards = [saved(number, "--shard", f"{number}/3") for number in (1, 2, 3)]
    reports = [json.loads(path.read_text()) for path in shards]

    assert sorted(case["id"] for report in reports for case in report["cases"]) == IDS
    assert {report["scope"] for report in reports} == {"partial"}
    assert conformance("merge", *shards[:2], shards[0]).report["scope"] == "partial"
    merged = conformance("merge", *shards)
    assert (merged.code, merged.report["scope"], sorted(merged.cases)) == (0, "full", IDS)


def test_a_rerun_replaces_a_result(conformance, saved, broken):
    broken.add("ops/b")
    first = saved("first")
    broken.clear()
    rerun = saved("rerun", "--case", "ops/b")

    assert conformance("merge", rerun, first).code == 1
    merged = conformance("merge", first, rerun)
    assert (merged.code, merged.report["scope"], list(merged.cases)) == (0, "full", IDS)


def edit(path, change):
    report = json.loads(path.read_text())
    change(report)
    path.write_text(json.dumps(report))
    return path


def test_a_rerun_that_lacks_memory_hides_no_failure(conformance, saved, broken):
    broken.add("ops/b")
    skipped = {"outcome": "unsupported", "detail": f"{NO_MEMORY}: 16 GiB"}
    rerun = edit(saved("rerun", "--case", "ops/b"), lambda each: each["cases"][0].update(skipped))

    assert conformance("merge", rerun).cases["ops/b"]["outcome"] == "unsupported"
    merged = conformance("merge", saved("first"), rerun)
    assert (merged.code, merged.cases["ops/b"]["outcome"]) == (1, "failed")


def test_the_version_that_differs_is_named(conformance, saved):
    other = edit(saved("second"), lambda report: report["versions"].update(extra="2"))

    merged = conformance("merge", saved("first"), other)
    assert merged.error == "the reports differ in versions.extra: None and '2'"


def test_a_report_that_could_not_be_written_again_is_refused(conformance, saved):
    path = edit(saved("first"), lambda report: report["cases"][0].update(margin=-math.inf))

    assert "-Infinity is not a number in JSON" in conformance("merge", path).error


def test_a_speed_table_is_not_cut_into_shards(conformance, broken):
    refused = conformance("--platform", "reference", "--perf", "--shard", "1/2")

    assert "--perf cannot take --shard" in refused.error


def test_runs_of_different_things_are_not_merged(conformance, saved):
    merged = conformance("merge", saved("first"), saved("second", "--seed", 1))

    assert merged.error == "the reports differ in seed: 0 and 1"


@pytest.mark.parametrize(
    ("shard", "error"),
    [("0/2", "I from 1 to N"), ("3/2", "I from 1 to N"), ("2", "I/N"), ("6/9", "none of 5 cases")],
)
def test_a_bad_shard_is_refused(conformance, broken, shard, error):
    assert error in conformance("--platform", "reference", "--shard", shard).error
