"""docs/contract.md names every hook, op and layer, and nothing that the sdk lacks."""

import inspect
import re

from manyrail import sdk
from manyrail.sdk import hooks, layers
from tests.plugins.support import ROOT

PAGE = (ROOT / "docs/contract.md").read_text()
CODE = set(re.findall(r"`([^`]+)`", PAGE))


def has_member(cls, name):
    return hasattr(cls, name) or any(name in inspect.get_annotations(base) for base in cls.__mro__)


def test_the_title_has_the_version():
    assert PAGE.splitlines()[0].endswith(f"version {sdk.CONTRACT_VERSION}")


def test_every_hook_and_op_is_named():
    classes = {name: cls for name, cls in vars(sdk).items() if inspect.isclass(cls)}
    ops = {name for name, cls in classes.items() if issubclass(cls, sdk.Op)}
    wanted = {*ops - {"Op"}, *(name for name in vars(hooks) if name.startswith("manyrail_"))}
    assert wanted - CODE == set()


def test_no_class_or_member_is_named_that_the_sdk_lacks():
    for span in CODE:
        if re.match(r"[A-Z][a-z]", span):
            name, _, member = span.partition(".")
            assert name in sdk.__all__
            assert not member or has_member(getattr(sdk, name), member), span


def test_every_exported_layer_is_named_and_has_a_docstring():
    assert set(re.findall(r"`layers\.(\w+)`", PAGE)) == set(layers.__all__)
    assert [name for name in layers.__all__ if not getattr(layers, name).__doc__] == []
