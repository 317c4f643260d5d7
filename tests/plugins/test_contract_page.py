"""docs/contract.md is the whole contract, and nothing else."""

import dataclasses
import inspect
import re

import pytest

from manyrail import sdk
from manyrail.sdk import hooks, layers
from tests.plugins.support import ROOT

PAGE = (ROOT / "docs/contract.md").read_text()
CODE = re.findall(r"`([^`]+)`", PAGE)
NAMED = {re.match(r"\w*", span)[0] for span in CODE}
CALLS = re.findall(r"`(\w+)\(([\w, ]+)\)`", PAGE)
CLASSES = {name: getattr(sdk, name) for name in sdk.__all__ if inspect.isclass(getattr(sdk, name))}


def fields_of(cls):
    if dataclasses.is_dataclass(cls):
        return [field.name for field in dataclasses.fields(cls)]
    return list(getattr(cls, "_fields", ()))


def test_every_export_and_hook_is_named():
    wanted = {*sdk.__all__, *(name for name in vars(hooks) if name.startswith("manyrail_"))}
    assert wanted - NAMED == set()
    assert PAGE.splitlines()[0].endswith(f"version {sdk.CONTRACT_VERSION}")


def test_no_class_is_named_that_the_sdk_lacks():
    assert {name for name in NAMED if re.match(r"[A-Z][a-z]", name)} - {*sdk.__all__} == set()


@pytest.mark.parametrize("name", CLASSES)
def test_every_field_and_method_is_given(name):
    cls = CLASSES[name]
    if fields_of(cls) and cls is not sdk.Capabilities:  # that one has a table instead
        assert (name, ", ".join(fields_of(cls))) in CALLS
        return
    bases = [base for base in cls.__mro__ if base.__module__.startswith("manyrail.")]
    members = {member for base in bases for member in (*vars(base), *inspect.get_annotations(base))}
    assert {member for member in members if not member.startswith("_")} - NAMED == set()


def test_each_method_is_given_with_its_parameters():
    signatures = {
        (method, ", ".join(list(inspect.signature(function).parameters)[1:]))
        for cls in CLASSES.values()
        for method, function in inspect.getmembers(cls, inspect.isfunction)
    }
    methods = {method for method, _ in signatures}
    assert {call for call in CALLS if call[0] in methods} - signatures == set()


def test_every_exported_layer_is_named():
    assert set(re.findall(r"`layers\.(\w+)`", PAGE)) == set(layers.__all__)
