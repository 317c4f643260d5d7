"""A custom tool's grammar holds for its decoded input, in every syntax of calls."""

import ast
import itertools
import json
import random
import re

import pytest

from manyrail import RequestError
from manyrail.sdk import ToolParser
from manyrail.text.grammar.compiler import GrammarCompiler, Vocabulary
from manyrail.text.grammar.flatten import MAX_NESTING
from manyrail.text.grammar.lark_parser import parse_lark
from manyrail.text.tools.custom import InputGrammar
from manyrail.text.tools.grammar_builder import GrammarBuilder
from manyrail.text.tools.parsers import ALL_TOOL_PARSERS, REASONING_PARSERS, TOOL_PARSERS
from manyrail.text.tools.reply_format import ReplyFormat
from manyrail.text.tools.response_grammar import build_response_grammar
from manyrail.text.tools.syntaxes.key_value_parser import KeyValueToolParser
from manyrail.text.tools.tool_choice import read_tool_choice
from tests.tools.support import EDITS, EDITS_REGEX, custom, function
from tests.tools.test_forcing import RandomModel

BYTES = GrammarCompiler(Vocabulary([*(bytes([b]) for b in range(255)), b"<eos>"], [255], [255]))
EDIT = '== Edits\n@ dir\\a "b".py\n+print("é\\n", \'🙂\')\t</\n+\n-\x1b<b>\n== Done\n'
UNCOMPILABLE = {"properties": {"a": {"type": "x"}}, "not": {"required": ["b"]}}
FUNCTIONS = [function(f"f{index}", UNCOMPILABLE) for index in range(12)]


def accepts(matcher, text):
    matcher = matcher.deep_copy()
    token_ids = list(text.encode())
    return matcher.try_consume_tokens(token_ids) == len(token_ids) and matcher.is_accepting()


def reply_format(parser, tools, choice="auto"):
    reasoning = REASONING_PARSERS.get(parser.reasoning_parser)
    return ReplyFormat(read_tool_choice(tools, choice, True), parser, reasoning)


def written_call(parser, name, text, key="input"):
    """Returns a call with one string, as the parser's example has it."""
    call = parser.example.replace("tool_name", name)
    call = re.sub(r"\bkey\b", key, call)
    before, after = re.split(r"\bvalue\b", call)
    if before.endswith('"'):
        text = json.dumps(text, ensure_ascii=False)[1:-1]
    elif before.endswith("'"):
        text = json.dumps(text, ensure_ascii=False)[1:-1].replace('\\"', '"').replace("'", "\\'")
    if parser is TOOL_PARSERS["muse_glimmer"]:
        before = f" to={name}<|message|>{before}"
    return before + text + after


@pytest.mark.parametrize("parser", ALL_TOOL_PARSERS)
def test_auto_enforces_the_grammar_and_no_other_tools_schema(parser):
    tools = [*FUNCTIONS, custom("edit", EDITS)]
    model = RandomModel(reply_format(parser, tools), "text")
    matcher = BYTES.compile(build_response_grammar(model.reply_format, None, {}).grammar)
    call = written_call(parser, "edit", EDIT)
    assert accepts(matcher, call)
    assert [call.custom.input for call in model.parse(call).tool_calls] == [EDIT]
    for wrong in ["", EDIT.replace("+p", "p"), EDIT.replace("@ ", "@"), f"{EDIT}\n"]:
        assert not accepts(matcher, written_call(parser, "edit", wrong))
    assert not accepts(matcher, written_call(parser, "edit", EDIT, key="patch"))
    assert accepts(matcher, written_call(parser, "f7", EDIT, key="-i"))


@pytest.mark.slow
@pytest.mark.parametrize("parser", ALL_TOOL_PARSERS)
def test_random_walks_decode_to_inputs_of_the_grammar(parser):
    tools = [custom("edit", EDITS)]
    inputs = []
    for marker_kind in ["special"] if parser.reasoning_parser else ["special", "added", "text"]:
        model = RandomModel(reply_format(parser, tools, "required"), marker_kind)
        for token in (b"\n", b"\\", b"n", b"="):  # so that lines and edits end
            model.weights[model.tokens.index(token)] = 150.0
        model.weights[0] = 1000.0  # and the reply
        for output, text in model.replies(4):
            assert output.tool_calls and not output.text, text
            inputs += [call.custom.input for call in output.tool_calls]
    assert len(inputs) >= 3
    assert [text for text in inputs if not re.fullmatch(EDITS_REGEX, text)] == []


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("pythonic", "a=['x', {\"k\": None}], b=True, c=-1.5e3"),
        ("gemma4", "b:[^x^,{k:null,^a b^:[]}],a:-1.5"),
        ("minimax_m3", "<b><item><b>1 < 2</b></item><item></item></b><a>x</a>"),
    ],
)
def test_a_tool_that_is_not_strict_takes_nested_values_as_its_model_writes_them(name, arguments):
    parser = TOOL_PARSERS[name]
    arguments = re.sub("<(?! )", "]<]minimax[>[<", arguments).replace("^", '<|"|>')
    member = r'key="value"|key:.*"\|>|]<]minimax\[>\[<key>.*</key>'
    call = re.sub(member, arguments, parser.example).replace("tool_name", "f0")
    model = RandomModel(reply_format(parser, [FUNCTIONS[0], custom("edit", EDITS)]), "text")
    matcher = BYTES.compile(build_response_grammar(model.reply_format, None, {}).grammar)
    assert accepts(matcher, call)
    assert json.loads(model.parse(call).tool_calls[0].function.arguments).keys() >= {"a", "b"}


@pytest.mark.parametrize("name", ["qwen3_xml", "glm47", "gemma4", "openai"])
def test_an_input_cannot_hold_what_would_end_it(name):
    parser = TOOL_PARSERS[name]
    end = {"gemma4": '<|"|>', "openai": "<|end|>"}.get(name)
    if issubclass(parser, KeyValueToolParser):
        end = parser.syntax.tags.value_end
    tools = [custom("say", "(?s).*", "regex")]
    matcher = BYTES.compile(build_response_grammar(reply_format(parser, tools), None, {}).grammar)
    assert accepts(matcher, written_call(parser, "say", f"a{end[:-1]}b"))
    assert not accepts(matcher, written_call(parser, "say", f"a{end}b"))


def test_a_plugins_layout_has_the_grammar():
    class Tags(ToolParser):
        layout = ("<function=", ">", "</function><function=", "</function>")
        markers = ("<function=",)

    tool_choice = read_tool_choice([custom("say", r"a\n+", "regex")], "auto", True)
    matcher = BYTES.compile(
        build_response_grammar(ReplyFormat(tool_choice, Tags, None), None, {}).grammar
    )
    assert accepts(matcher, 'So <function=say>{"input":"a\\n"}</function>')
    assert not accepts(matcher, 'So <function=say>{"input":"a"}</function>')


def quoted_matcher(definition, syntax="lark"):
    builder = GrammarBuilder({})
    start = builder.quoted_input("tool", InputGrammar(syntax, definition))
    matcher = BYTES.compile(builder.source(start))
    return lambda text: accepts(matcher, json.dumps(text, ensure_ascii=False))


@pytest.mark.parametrize(
    ("regex", "python_regex"),
    [
        *[
            (regex, regex)
            for regex in [
                r".+\n?",
                r"(?s).\\.",
                r"(?s:.)(.|\t)",
                r'(?i)"[^"\\]*"|\nn',
                r"[\x00-\x1b/]{1,2}\W?",
                r"^\S\s*?$",
                r"[]\\][^]a]|\/|\x22+",
                r"(?P<a>\D)\d{0,2}",
                "\n\t?|é+",
            ]
        ],
        (r"[[:cntrl:]--\n]\x{22}?", r'[\t\x1b]"?'),
        (r"\p{P}\P{L}", r'["\\/\]][^aNné]'),
        (r'[\W&&[^"]]+', r"[\\\n\t\x1b/ \]]+"),
    ],
)
def test_an_escaped_regex_agrees_with_pythons(regex, python_regex):
    matches = quoted_matcher(regex, "regex")
    rng = random.Random(0)
    results = set()
    for _ in range(1500):
        text = "".join(rng.choices('anN1"\\\n\t\x1b/ é]', k=rng.randrange(4)))
        results.add(matches(text))
        assert matches(text) == bool(re.fullmatch(python_regex, text)), text
    assert results == {True, False}


def is_arithmetic(text):
    try:
        tree = ast.parse(text.strip(), mode="eval")
    except SyntaxError:
        return False
    return not any(isinstance(node, ast.Call | ast.Tuple | ast.Starred) for node in ast.walk(tree))


@pytest.mark.filterwarnings("ignore::SyntaxWarning")
@pytest.mark.parametrize(
    "rules",
    [
        '?start: start ("-" | "/") start | "-" start | "(" start ")" | INT',
        'start: start "-" term -> sub\n  | term\nterm: atom ("/" term)?\n'
        'atom.2: "-"* (INT | "(" start ")")',
        'start: term "-" start | term\nterm: atom "/" term | atom\n'
        'atom: "-" atom | INT | "(" start ")"',
    ],
)
def test_a_recursive_grammar_agrees_with_pythons_parser(rules):
    matches = quoted_matcher(f'{rules}\n%import common (INT, WS_INLINE)\n%ignore WS_INLINE // "')
    rng = random.Random(0)
    texts = {"".join(rng.choices("111--/()\t", k=rng.randrange(9))) for _ in range(3000)}
    texts = [text for text in texts if "//" not in text]
    assert sum(map(is_arithmetic, texts)) > 100
    assert [text for text in texts if matches(text) != is_arithmetic(text)] == []
    assert matches("-" * 50 + "1" + "-1/(1)" * 100)
    assert matches("(" * MAX_NESTING + "1" + ")" * MAX_NESTING)
    assert not matches("(" * (MAX_NESTING + 1) + "1" + ")" * (MAX_NESTING + 1))


def test_nodes_of_different_types_do_not_collide():
    """Or else a rule with many such alternatives takes quadratic time to translate."""
    kinds = itertools.product(["a", '"a"', "/a/", "(a a)", "(a | a)"], repeat=3)
    alternatives = parse_lark(f"start: {' | '.join(map(' '.join, kinds))}")["start"].items
    assert len(set(map(hash, alternatives))) == 125


def test_larks_other_forms_and_names_like_ours():
    matches = quoted_matcher(
        'start: rule_1~2 ["x"i] FREE{1,} INPUT_0 ~ 0..1\nrule_1: "a".."c"\n'
        'FREE: "\\x22" | "\\\\"\n%import common.ESCAPED_STRING -> INPUT_0'
    )
    assert all(map(matches, ['ab"', 'ccX\\"', 'aa\\"q\\""']))
    assert not any(map(matches, ['a"', 'ad"', "abx", 'ab"z']))


@pytest.mark.parametrize(
    ("definition", "reason"),
    [
        ("start: <|im_end|>", "im_end.* line 1"),
        ("start: <[1]>", "not supported"),
        ('start: "a"\nb: %json {}', "%json.* line 2"),
        ('start[lazy]: "a"', "not supported"),
        ("start: @other", "not supported"),
        ("start: FREE", "uses FREE without"),
        ('start: ("a"', "ends too early"),
        ('start: "a"\nstart: "b"', "twice"),
        ('a: "a"', "no rule named start"),
        ('start: "a" start', "no text matches"),
        ("%import os.path", "'os'"),
        ("start: /(?=a)a/", "unsupported"),
        ("start: /a/x", "flags"),
        ("start: /a)(/", "never opened"),
        ("start: /[a/", "without an end"),
        ('start: "\\ud800"', "can't decode"),
        (r"start: /\x{110000}/", "not a character"),
        pytest.param(f"start: /[{'a' * 9000}]/", "classes exceed", id="wide"),
        pytest.param("start: " + "(" * 5000, "nested too deeply", id="deep"),
    ],
)
def test_a_bad_grammar_is_refused_by_its_tools_name(definition, reason):
    with pytest.raises(RequestError, match=rf"^tools\.tool has an unusable grammar: .*{reason}"):
        quoted_matcher(definition)
