"""A plugin that predates a feature or an op still passes, and is told what fell back."""

import pytest

IGNORES_SINKS = """
from manyrail.reference import attention

class Released(attention.Attention):
    features = ()

    def __init__(self, context, spec):
        super().__init__(context, sdk.AttentionSpec(**vars(spec) | {"has_sinks": False}))

class Declares(Released):
    features = ("sinks",)

class Implements(attention.Attention):
    features = ("sinks",)
"""
SINKS = "attention/sinks/mixed/tiny"
SPANS = "attention/bidirectional/mixed/tiny"


@pytest.mark.parametrize(("platform", "plugin"), [("acme", "acme"), ("cpu", "extra")])
def test_a_kernel_is_not_given_a_feature_that_it_does_not_declare(
    conformance, install, platform, plugin
):
    install(IGNORES_SINKS + "KERNELS = [Released]")

    run = conformance("--platform", platform, "--case", SINKS)

    (case,) = run.cases.values()
    assert (run.code, case["outcome"]) == (0, "fallback")
    assert case["supplier"] != plugin
    assert case["detail"] == f"{plugin} declined attention: it does not declare sinks"


@pytest.mark.parametrize(("kernel", "outcome"), [("Declares", "failed"), ("Implements", "passed")])
def test_a_second_kernel_that_declares_the_feature_is_tested(conformance, install, kernel, outcome):
    install(IGNORES_SINKS + f"KERNELS = [Released, {kernel}]")

    (case,) = conformance("--platform", "acme", "--case", SINKS).cases.values()

    assert (case["outcome"], case["supplier"]) == (outcome, "acme")


def test_the_reference_supplies_what_a_platform_lacks(conformance, install):
    install(IGNORES_SINKS + "KERNELS = [Released]")

    run = conformance("--platform", "acme", "--case", "attention/*/mixed/tiny")

    assert run.code == 0
    details = {case_id.split("/")[1]: case["detail"] for case_id, case in run.cases.items()}
    assert details == {
        "bidirectional": "the kernel does not declare bidirectional",
        "encoder": "the reference supplied encoder_attention",
        "sinks": "acme declined attention: it does not declare sinks",
        "sparse": "acme declined attention: it does not declare sparse",
        "shared_kv": "acme declined attention: it does not declare shared_kv",
        "latent": "the reference supplied latent_attention",
        "sparse_latent": "the reference supplied latent_attention",
        "token_indexer": "the reference supplied token_indexer",
        "pooled_indexer": "the reference supplied token_indexer",
        "multi_query": "the reference supplied multi_query_attention",
        "block_indexer": "the reference supplied block_indexer",
    }


@pytest.mark.parametrize(("case_id", "outcome"), [(SINKS, "fallback"), (SPANS, "unsupported")])
def test_a_waiver_is_not_made_stale_by_a_case_of_a_new_feature(
    conformance, install, tmp_path, case_id, outcome
):
    install(IGNORES_SINKS + "KERNELS = [Released]")
    waivers = tmp_path / "waivers.yaml"
    waivers.write_text("format: 1\nwaivers:\n  - case: attention/*/mixed\n    reason: known\n")

    run = conformance("--platform", "acme", "--case", case_id, "--waivers", waivers)

    (case,) = run.cases.values()
    assert (run.code, case["outcome"]) == (0, outcome)
