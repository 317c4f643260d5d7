"""docs/reference.md is current, and tells a vendor all that a kernel's signature leaves open."""

import dataclasses
import inspect
import re
import textwrap

import numpy as np
import pytest
import torch

from manyrail import sdk
from manyrail.cli.reference_page.docstring import one_line
from manyrail.cli.reference_page.markdown import render_page
from manyrail.cli.reference_page.source import Module, read_sdk
from manyrail.reference.philox import gumbel_noise
from manyrail.sdk import hooks
from manyrail_conformance.oracle import sampling
from tests.plugins.support import ROOT

PAGE = (ROOT / "docs/reference.md").read_text(encoding="utf-8")
MODULES = read_sdk()
DEFINITIONS = {each.name: each for module in MODULES for each in module.definitions}

# A record of tensors, such as `AttentionBatch[Tensor]`, describes them in its own fields.
TENSOR = re.compile(r"(?<!Batch\[)\b(Tensor|np\.ndarray|Array)\b")
SHAPE = re.compile(r"`\[.+\]`|(any|same) shape|shape of", re.IGNORECASE)
DTYPE = re.compile(
    r"(activation|index|cache|weight|any|same) dtype|dtype of|float(8|16|32)|int(8|32)"
)


def undocumented(definitions):
    """What has no docstring, unless it overrides a member that has one."""

    def inherits_doc(cls, name):
        bases = [definitions[base] for base in cls.bases if base in definitions]
        documented = {member.name for base in bases for member in base.members if member.doc.text}
        return name in documented or any(inherits_doc(base, name) for base in bases)

    missing = [name for name, each in definitions.items() if not each.doc.text]
    for cls in definitions.values():
        bare = [member.name for member in cls.members if not member.doc.text]
        missing += [f"{cls.name}.{name}" for name in bare if not inherits_doc(cls, name)]
    return missing


def descriptions(definitions):
    """The name, annotation and description of each field, alias, argument and result."""
    for definition in definitions.values():
        named = {f"{definition.name}.{member.name}": member for member in definition.members}
        for name, each in {definition.name: definition, **named}.items():
            if each.name == "required_features":  # its arguments are the constructor's
                continue
            if each.kind != "function":
                yield name, each.annotation or each.value, each.doc.text
                continue
            yield f"{name} result", each.annotation, each.doc.returns
            for parameter in each.parameters:
                text = each.doc.arguments.get(parameter.name, "")
                yield f"{name}({parameter.name})", parameter.annotation, text


def vague_tensors(definitions):
    return [
        name
        for name, annotation, text in descriptions(definitions)
        if TENSOR.search(annotation)
        and not all(fact.search(one_line(text)) for fact in (SHAPE, DTYPE))
    ]


def test_the_page_is_current():
    assert render_page(MODULES) == PAGE, "run `make docs`"


def test_every_export_and_hook_has_a_section():
    wanted = {*sdk.__all__, *(name for name in vars(hooks) if name.startswith("manyrail_"))}
    assert wanted - set(re.findall(r"^### `(\w+)`$", PAGE, re.MULTILINE)) == set()


def test_headings_have_distinct_anchors():
    headings = re.findall(r"^#+ (.+)$", PAGE, re.MULTILINE)
    anchors = [re.sub(r"[^\w -]", "", heading.lower()) for heading in headings]
    assert len(set(anchors)) == len(anchors)


def test_the_source_is_read_as_python_reads_it():
    for name in sdk.__all__:
        cls = getattr(sdk, name)
        if not inspect.isclass(cls):
            continue
        members = {member.name: member for member in DEFINITIONS[name].members}
        own = {*vars(cls), *inspect.get_annotations(cls)}
        assert {each for each in own if not each.startswith("_")} <= members.keys(), name
        for member in members.values():
            if member.kind == "function":
                listed = [parameter.name.strip("*/") for parameter in member.parameters]
                actual = inspect.signature(getattr(cls, member.name)).parameters
                assert list(filter(None, listed)) == list(actual)
        if dataclasses.is_dataclass(cls):  # a constructor takes them in the page's order
            fields = [field.name for field in dataclasses.fields(cls) if field.name in members]
            assert fields == [each for each in members if each in fields]


def test_every_export_method_and_field_has_a_docstring():
    assert undocumented(DEFINITIONS) == []


def test_every_tensor_states_its_shape_and_dtype():
    assert vague_tensors(DEFINITIONS) == []


def test_every_described_argument_exists():
    for cls in DEFINITIONS.values():
        for each in (cls, *cls.members):
            assert each.doc.arguments.keys() <= {parameter.name for parameter in each.parameters}


def test_gaps_in_docstrings_are_found(tmp_path):
    (tmp_path / "__init__.py").write_text("from manyrail.sdk.ops import Scale")
    source = '''
        class Base:
            factor: float

        class Scale(Base):
            """Scales."""

            def __call__(self, x: Tensor, y: Tensor, z: Tensor, w: Tensor) -> Tensor:
                """Multiplies.

                Args:
                    x: `[tokens]`,
                        in float32.
                    y: `[tokens]`.
                    z: In float32.
                """
    '''
    (tmp_path / "ops.py").write_text(textwrap.dedent(source))
    [module] = read_sdk(tmp_path)
    definitions = {each.name: each for each in module.definitions}
    assert undocumented(definitions) == ["Scale.factor"]
    gaps = [name.removeprefix("Scale.__call__") for name in vague_tensors(definitions)]
    assert gaps == [" result", "(y)", "(z)", "(w)"]


def test_a_module_without_a_title_is_refused():
    with pytest.raises(ValueError, match="no title for novel"):
        render_page([Module("novel", "", [])])


def test_the_samplers_example_follows_from_its_formulas_and_matches_the_kernels():
    text = DEFINITIONS["DrawTokens"].doc.text
    seed, position, sample_index = re.search(
        r"seed `(\w+)` at position (\d+) of sample (\d+)", text
    ).groups()
    stream = [int(word) for word in re.search(r"`\[([-\d, ]+)\]`", text)[1].split(",")]
    rows = re.findall(r"^\| (\d+) \| (\w+) \| ([-\d.]+) \|$", text, re.MULTILINE)
    noise = [float(value) for _, _, value in rows]
    assert len(rows) > 4  # so that it takes a second counter

    # Run the page's own lines.
    noise_lines, round_lines = map(textwrap.dedent, re.findall(r"(?:^ {4}.+\n)+", text, re.M))

    def philox(counter, key):
        state = dict(zip(("c0", "c1", "c2", "c3", "k0", "k1"), (*counter, *key), strict=True))
        exec(round_lines * 10, state)
        return [state[f"c{index}"] for index in range(4)]

    names = ("seed_low", "seed_high", "position", "sample_index")
    inputs = {name: word % 2**32 for name, word in zip(names, stream, strict=True)}
    for token, word, value in rows:
        scope = {"t": int(token), "philox": philox, "log": np.log, "log1p": np.log1p, **inputs}
        exec(noise_lines, scope)
        assert scope["word"] == int(word, 16)
        assert scope["noise"] == pytest.approx(float(value), abs=1e-6)

    tokens = np.arange(len(rows))
    exact = sampling.gumbel_noise(tokens, int(seed, 16), int(position), int(sample_index))
    assert exact == pytest.approx(noise, abs=1e-6)
    computed = gumbel_noise(torch.tensor([stream], dtype=torch.int32), len(rows))
    assert computed[0].tolist() == pytest.approx(noise, abs=1e-6)
