"""Lays out the sdk's definitions as one Markdown page."""

import re
import textwrap
from collections.abc import Collection, Iterator, Sequence

from manyrail import sdk
from manyrail.cli.reference_page.source import Definition, Module, Parameter

SECTIONS = {
    "op": "Kernels and conventions",
    "ops": "Dense ops",
    "quantized": "Quantized ops",
    "experts": "Mixtures of experts",
    "lora": "LoRA adapters",
    "hyper_connection": "Hyper-connections",
    "cache": "Caches and batches",
    "attention": "Paged attention",
    "latent_attention": "Latent attention",
    "indexer": "Sparse attention indexers",
    "multi_query_attention": "Multi-query attention",
    "encoder_attention": "Encoder attention",
    "recurrent": "Recurrent layers",
    "pooling": "Span pooling",
    "sampler": "Sampling ops",
    "collectives": "Communication between ranks",
    "hooks": "Hooks and entries",
    "platform": "The platform",
    "limits": "Size limits",
    "host": "The host",
    "errors": "Error types",
    "whole_model": "Whole models",
    "model": "Model families",
    "architecture": "Translated checkpoints",
    "scheduling": "Requests and policies",
    "scheduler": "Step scheduling",
    "block_pool": "Block pools",
    "processors": "Logits processors",
    "tools": "Tool parsers",
}
"""The title of each module's section, in the page's order."""

_INTRODUCTION = f"""\
# Contract reference, version {sdk.CONTRACT_VERSION}

<!-- `make docs` writes this page from the docstrings in core/manyrail/sdk. -->

Everything that a plugin may import from `manyrail.sdk`, and the hooks that it may implement.
[The contract](contract.md) says how the parts fit together, and the
[conventions](#kernels-and-conventions) hold for every op. A subclass must define the members that
are marked *abstract*."""

_MAX_LINE_LENGTH = 100


def render_page(modules: Sequence[Module]) -> str:
    by_name = {module.name: module for module in modules}
    if untitled := by_name.keys() - SECTIONS.keys():
        raise ValueError(f"{__name__}.SECTIONS has no title for {', '.join(sorted(untitled))}")
    ordered = [by_name[name] for name in SECTIONS if name in by_name]
    names = {each.name for module in modules for each in module.definitions}

    blocks = [_INTRODUCTION, _contents(ordered)]
    for module in ordered:
        blocks += [f"## {SECTIONS[module.name]}", _with_links(module.doc, names)]
        for definition in module.definitions:
            blocks.append(f"### `{definition.name}`")
            others = names - {definition.name}
            blocks += [_with_links(block, others) for block in _describe(definition, names)]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _contents(modules: Sequence[Module]) -> str:
    lines = ["| Section | Names |", "|---|---|"]
    for module in modules:
        title = SECTIONS[module.name]
        links = ", ".join(_link(definition.name) for definition in module.definitions)
        lines.append(f"| [{title}](#{title.lower().replace(' ', '-')}) | {links} |")
    return "\n".join(lines)


def _describe(definition: Definition, names: Collection[str]) -> Iterator[str]:
    if definition.kind == "function":
        yield from _describe_function(definition)
    elif definition.kind == "class":
        yield from _describe_class(definition, names)
    else:
        declaration = f"{definition.name} = {definition.value}"
        yield _code(textwrap.fill(declaration, _MAX_LINE_LENGTH, subsequent_indent="    "))
        if definition.name not in sdk.__all__:
            yield "*A name for annotations, which is not exported.*"
        yield definition.doc.text


def _describe_class(cls: Definition, names: Collection[str]) -> Iterator[str]:
    yield cls.doc.text
    yield " ".join(_class_facts(cls, names))
    attributes = [member for member in cls.members if member.kind != "function"]
    yield "\n".join(_attribute(each) for each in attributes if each.doc.text)
    for method in cls.members:
        if method.kind == "function" and method.doc.text:  # an override may add nothing to say
            yield f"#### `{cls.name}.{method.name}`"
            yield from _describe_function(method)


def _class_facts(cls: Definition, names: Collection[str]) -> Iterator[str]:
    is_dataclass = any(decorator.startswith("dataclass") for decorator in cls.decorators)
    if is_dataclass:
        is_keyword_only = any("kw_only=True" in decorator for decorator in cls.decorators)
        yield "A dataclass, built by keyword." if is_keyword_only else "A dataclass."
    for base in cls.bases:
        if base == "NamedTuple":
            yield "A named tuple."
        elif base == "Protocol":
            yield "A protocol."
        elif base in names or base.endswith(("Error", "Exception")):
            order = ", whose fields come first" if is_dataclass else ""
            yield f"It extends `{base}`{order}."
    for member in cls.members:
        if member.kind == "variable" and not member.doc.text:  # it narrows its base's
            yield f"Its `{member.name}` is `{member.value or member.annotation}`."


def _attribute(attribute: Definition) -> str:
    default = re.sub(r"field\(default_factory=(\w+)\)", r"\1()", attribute.value)
    default = re.sub(r"field\(default=(\w+), init=False\)", r"\1", default)
    declaration = _parameter(Parameter(attribute.name, attribute.annotation, default))
    notes = ["abstract"] if "abstractmethod" in attribute.decorators else []
    if attribute.kind == "property":
        notes.append("property")
    if "init=False" in attribute.value:
        notes.append("not an argument")
    suffix = f" (*{' '.join(notes)}*)" if notes else ""
    return f"- `{declaration}`{suffix}: {textwrap.indent(attribute.doc.text, '  ').lstrip()}"


def _describe_function(function: Definition) -> Iterator[str]:
    yield _code(_signature(function))
    is_abstract = "abstractmethod" in function.decorators
    yield f"*Abstract.* {function.doc.text}" if is_abstract else function.doc.text
    items = [f"- `{name}`: {text}" for name, text in function.doc.arguments.items()]
    if function.doc.returns:
        items.append(f"- Returns: {function.doc.returns}")
    yield "\n".join(items)


def _signature(function: Definition) -> str:
    parameters = [_parameter(parameter) for parameter in function.parameters]
    signature = f"def {function.name}({', '.join(parameters)}) -> {function.annotation}"
    if len(signature) > _MAX_LINE_LENGTH:
        lines = "".join(f"    {parameter},\n" for parameter in parameters)
        signature = f"def {function.name}(\n{lines}) -> {function.annotation}"
    return f"@staticmethod\n{signature}" if "staticmethod" in function.decorators else signature


def _parameter(parameter: Parameter) -> str:
    annotation = f": {parameter.annotation}" if parameter.annotation else ""
    default = f" = {parameter.default}" if parameter.default else ""
    return parameter.name + annotation + default


def _code(source: str) -> str:
    return f"```python\n{source}\n```"


def _with_links(block: str, names: Collection[str]) -> str:
    """Links each code span that is one of `names`, or a member of one."""

    def link(span: re.Match[str]) -> str:
        name = span[1].partition(".")[0]
        return _link(name, span[1]) if name in names else span[0]

    return block if block.startswith("```") else re.sub(r"`([^`]+)`", link, block)


def _link(name: str, text: str | None = None) -> str:
    return f"[`{text or name}`](#{name.lower()})"
