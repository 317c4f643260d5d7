"""Whatever a grammar lets a model write in a syntax parses to calls that fit their schemas."""

import functools
import json
import random
import re

import jsonschema
import numpy as np
import pytest

from manyrail import CompletionOutput, RequestError, StructuredOutputsParams
from manyrail.text.grammar.compiler import GrammarCompiler, Vocabulary
from manyrail.text.tools.grammar_builder import UnsupportedSyntaxError
from manyrail.text.tools.parsers import ALL_TOOL_PARSERS, REASONING_PARSERS, TOOL_PARSERS
from manyrail.text.tools.reply_format import ReplyFormat
from manyrail.text.tools.response_grammar import build_response_grammar
from manyrail.text.tools.tool_choice import ToolChoice


def closed(required=None, **properties):
    schema = {"type": "object", "properties": properties, "additionalProperties": False}
    return schema | {"required": list(properties) if required is None else required}


NODE = closed(["id"], id={"type": "integer", "minimum": 0}, next={"$ref": "#/$defs/node"})
SCHEMAS = {
    "set": closed(
        ["où"],
        text={"type": "string"},
        où={"enum": ["hall", "1", 2, None]},
        on={"type": "boolean"},
        note={"anyOf": [{"type": "string", "pattern": "^a"}, {"type": "null"}]},
    ),
    "set_level": closed(
        code={"type": "string", "pattern": "^[0-9]{2}$|^x$"},
        short={"type": "string", "minLength": 1, "maxLength": 3},
        day={"type": "string", "format": "date"},
        ratio={"type": "number", "minimum": 0, "maximum": 1},
    ),
    "tree.add": {"$ref": "#/$defs/node", "$defs": {"node": NODE}},
    "tag": closed(
        words={"type": "array", "items": {"type": "string"}, "minItems": 1, "maxItems": 3},
        flags={"type": "array", "items": {"enum": [1, 2]}, "uniqueItems": True},
        pairs={"type": "array", "items": closed([], k={"type": ["string", "null"]}), "maxItems": 2},
    ),
    "any": {"type": "object", "additionalProperties": {"type": "boolean"}},
    "reset": closed(),
}
KEYS = ["text", "note", "short", "item", "k"]


class RandomModel:
    """Samples any token that the grammar allows, and favours whole tags so that strings end."""

    def __init__(self, reply_format, marker_kind):
        markers = list(dict.fromkeys(reply_format.markers))
        tags = re.findall(r"</?[^<>]+>", reply_format.tool_parser.example)
        tags += [f"]<]minimax[>[</{key}>" for key in KEYS]
        words = [word for word in dict.fromkeys(tags) if word not in markers]
        words += ["\n</parameter>", "</", "parameter>", '"}', '",', '")', '"]']
        texts = ["<eos>", *markers, *words, "ù", "no", *map(chr, range(32, 127)), "\n"]
        self.tokens = [text.encode() for text in texts]
        self.tokens += [bytes([byte]) for byte in range(128, 256)]  # allowed only when forced
        self.weights = np.array([30.0 if len(text) > 1 else 1.0 for text in texts] + [1e-9] * 128)
        marker_ids = {marker: texts.index(marker) for marker in markers}
        self.marker_ids = {} if marker_kind == "text" else marker_ids
        special_ids = [0, *marker_ids.values()] if marker_kind == "special" else [0]
        self.weights[special_ids[1:]] = 150.0
        self.compiler = GrammarCompiler(Vocabulary(self.tokens, special_ids, [0]))
        self.reply_format = reply_format

    def replies(self, count, structure=None):
        grammar = build_response_grammar(self.reply_format, structure, self.marker_ids).grammar
        initial = self.compiler.compile(grammar)
        rng = random.Random(0)
        for _ in range(count):
            matcher, text = initial.deep_copy(), b""
            for _ in range(400):
                mask = np.frombuffer(matcher.compute_bitmask(), np.uint8)
                weights = np.unpackbits(mask, bitorder="little")[: len(self.tokens)] * self.weights
                assert not matcher.is_error(), (matcher.get_error(), text)
                token_id = int(np.searchsorted(weights.cumsum(), rng.random() * weights.sum()))
                if token_id == 0:
                    yield self.parse(text.decode()), text.decode()
                    break
                assert matcher.consume_token(token_id), text
                text += self.tokens[token_id]

    def parse(self, text):
        output = CompletionOutput(0, finish_reason="stop")
        parser = self.reply_format.create_parser(output, has_grammar=True)
        parser.feed(text)
        parser.finish()
        return output


@functools.cache
def validator(name):
    checker = jsonschema.FormatChecker(formats=[])
    return jsonschema.Draft202012Validator(SCHEMAS[name], format_checker=checker)


def check_calls(output, text):
    for call in output.tool_calls:
        try:
            validator(call.function.name).validate(json.loads(call.function.arguments))
        except (ValueError, KeyError, jsonschema.ValidationError) as error:
            pytest.fail(f"{text!r} gave {call.function}: {error}")


def reply_format(parser, mode, schemas=SCHEMAS, reasoning=None, **options):
    reasoning = REASONING_PARSERS.get(parser.reasoning_parser or reasoning)
    return ReplyFormat(ToolChoice(mode, schemas, **options), parser, reasoning)


@pytest.mark.parametrize(
    ("parser", "marker_kind"),
    [
        (parser, marker_kind)
        for parser in ALL_TOOL_PARSERS
        for marker_kind in ("special", "added", "text")
        if marker_kind == "special" or not parser.reasoning_parser  # a header's tokens are special
    ],
)
def test_required(parser, marker_kind):
    names = set()
    for output, text in RandomModel(reply_format(parser, "required"), marker_kind).replies(12):
        check_calls(output, text)
        assert output.tool_calls and not output.text, text
        names.update(call.function.name for call in output.tool_calls)
    assert len(names) >= 3


@pytest.mark.parametrize(
    ("name", "reasoning"),
    [
        ("qwen3_xml", "qwen3"),
        ("gemma4", "gemma4"),
        ("minimax_m3", "minimax_m3"),
        ("mistral", "mistral"),
        ("pythonic", "qwen3"),
        ("openai", None),
        ("muse_glimmer", None),
    ],
)
@pytest.mark.parametrize("choices", [None, ["\nyes", "no"]])
def test_auto_gives_valid_calls_or_an_answer_after_any_reasoning(name, reasoning, choices):
    schemas = {"set": SCHEMAS["set"]}
    options = {"strict_names": frozenset(schemas), "is_parallel": False}
    model = RandomModel(
        reply_format(TOOL_PARSERS[name], "auto", schemas, reasoning, **options), "special"
    )
    structure = choices and StructuredOutputsParams(choice=choices)
    replies = list(model.replies(40, structure))
    for output, text in replies:
        check_calls(output, text)
        assert choices is None or output.text in (choices if not output.tool_calls else [""]), text
    assert {bool(output.tool_calls) for output, _ in replies} == {True, False}
    assert {bool(output.reasoning) for output, _ in replies} == {True, False}


STRING = {"type": "string"}


@pytest.mark.parametrize("name", ["qwen3_xml", "deepseek_v32", "minimax_m3"])
@pytest.mark.parametrize(
    ("schema", "written"),
    [
        ({"type": ["string", "array"], "items": STRING}, "a"),
        ({"type": ["string", "integer"], "minimum": 3}, "a"),
        ({"type": "string", "enum": ["a"], "maxLength": 3}, '"a"'),
        ({"type": "string", "oneOf": [{"const": "a"}, {"const": "b"}]}, '"a"'),
        ({"oneOf": [{"const": "a"}, {"const": "b"}]}, '"a"'),
        ({"$ref": "#/$defs/s", "maxLength": 3}, '"a"'),
        ({"anyOf": [STRING, {"type": "null"}], "maxLength": 3}, '"a"'),
        ({"allOf": [STRING, {"maxLength": 3}]}, '"a"'),
        ({"maxLength": 3}, '"a"'),
    ],
)
def test_a_forced_string_gains_no_quotes(name, schema, written):
    parser = TOOL_PARSERS[name]
    schemas = {"tool_name": closed(key=schema) | {"$defs": {"s": STRING}}}
    model = RandomModel(reply_format(parser, "named", schemas), "text")
    matcher = model.compiler.compile(build_response_grammar(model.reply_format, None, {}).grammar)
    text = parser.example.replace("value", written)
    if "type" not in schema:  # DSML's flag says that the value is JSON
        text = text.replace('"true"', '"false"')
    token_ids = [model.tokens.index(bytes([byte])) for byte in text.encode()]
    assert matcher.try_consume_tokens(token_ids) == len(token_ids)
    (call,) = model.parse(text).tool_calls
    assert json.loads(call.function.arguments) == {"key": "a"}


@pytest.mark.parametrize(
    ("schemas", "error"),
    [
        ({"a b": closed()}, UnsupportedSyntaxError),
        ({"f": closed(**{"a>b": {}})}, UnsupportedSyntaxError),
        ({"f": closed(a={}) | {"minProperties": 1}}, UnsupportedSyntaxError),
        ({"f": closed(a=False)}, RequestError),
        ({"f": closed(a=5)}, RequestError),
        ({"f": closed(a={"type": "string", "maxLength": "x"})}, RequestError),
    ],
)
def test_what_a_syntax_cannot_enforce_is_not_passed_over(schemas, error):
    with pytest.raises(error):
        build_response_grammar(reply_format(TOOL_PARSERS["qwen3_xml"], "named", schemas), None, {})
