"""The syntaxes that write each argument between tags."""

from dataclasses import replace

from manyrail.text.tools.channels import BODY_START, NEXT_MESSAGE
from manyrail.text.tools.grammar_builder import CallRules, GrammarBuilder
from manyrail.text.tools.syntaxes.key_value_parser import KeyValueToolParser
from manyrail.text.tools.syntaxes.key_value_syntax import KeyValueSyntax
from manyrail.text.tools.tool_choice import ToolChoice

_DSML = "｜DSML｜"  # noqa: RUF001 - a token of its own, with fullwidth bars
_MINIMAX = "]<]minimax[>["


def _invoke_xml(block: str, prefix: str = "", attributes: str = "") -> KeyValueSyntax:
    """Returns the syntax of `<invoke>` and `<parameter>`, with `prefix` before both names."""
    return KeyValueSyntax(
        block=f"<{block}>\n{{calls}}</{block}>",
        call=f'<{prefix}invoke name="{{name}}">\n{{parameters}}</{prefix}invoke>\n',
        parameter=f'<{prefix}parameter name="{{key}}"{attributes}>{{value}}</{prefix}parameter>\n',
    )


def _dsml(block: str, prefix: str = _DSML) -> KeyValueSyntax:
    return _invoke_xml(prefix + block, prefix, attributes=' string="{is_string}"')


class QwenXmlToolParser(KeyValueToolParser):
    """Qwen3-Coder's, which Qwen3.5 and Nemotron 3 use too."""

    markers = ("<tool_call>", "</tool_call>")
    syntax = KeyValueSyntax(
        block="<tool_call>\n{calls}</tool_call>",
        call="<function={name}>\n{parameters}</function>\n",
        parameter="<parameter={key}>\n{value}\n</parameter>\n",
        between_blocks="\n",
        is_block_optional=True,
    )


class MimoToolParser(QwenXmlToolParser):
    """MiMo V2's: the same, except that a newline at either end of a value belongs to it."""

    syntax = replace(
        QwenXmlToolParser.syntax,
        parameter="<parameter={key}>{value}</parameter>\n",
        between_blocks="",
    )


class Glm45ToolParser(KeyValueToolParser):
    """GLM-4.5's and 4.6's."""

    markers = tuple(
        f"<{slash}{tag}>" for tag in ("tool_call", "arg_key", "arg_value") for slash in ("", "/")
    )
    syntax = KeyValueSyntax(
        block="<tool_call>{calls}</tool_call>",
        call="{name}\n{parameters}",
        parameter="<arg_key>{key}</arg_key>\n<arg_value>{value}</arg_value>\n",
        between_blocks="\n",
    )


class Glm47ToolParser(Glm45ToolParser):
    """GLM-4.7's and GLM-5's: the same, without the newlines."""

    syntax = KeyValueSyntax(
        block="<tool_call>{calls}</tool_call>",
        call="{name}{parameters}",
        parameter="<arg_key>{key}</arg_key><arg_value>{value}</arg_value>",
        between_blocks="",
    )


class MinimaxM2ToolParser(KeyValueToolParser):
    """MiniMax M2's."""

    markers = ("<minimax:tool_call>", "</minimax:tool_call>")
    syntax = _invoke_xml("minimax:tool_call")


class MinimaxM3ToolParser(KeyValueToolParser):
    """MiniMax M3's. One token comes before every tag, and a key is the name of its tag."""

    markers = (_MINIMAX, "<tool_call>", "</tool_call>")
    syntax = KeyValueSyntax(
        block=f"{_MINIMAX}<tool_call>\n{{calls}}{_MINIMAX}</tool_call>",
        call=f'{_MINIMAX}<invoke name="{{name}}">{{parameters}}{_MINIMAX}</invoke>\n',
        parameter=f"{_MINIMAX}<{{key}}>{{value}}{_MINIMAX}</{{key}}>",
        is_nested=True,
    )


class DeepSeekV32ToolParser(KeyValueToolParser):
    """DeepSeek V3.2's DSML, in which the model says whether a value is a string."""

    markers = (_DSML,)
    syntax = _dsml("function_calls")


class DeepSeekV4ToolParser(KeyValueToolParser):
    """DeepSeek V4's DSML, whose block has another name."""

    markers = (_DSML,)
    syntax = _dsml("tool_calls")


class DeepSeekV41ToolParser(DeepSeekV4ToolParser):
    """DeepSeek V4.1's DSML, with a space after the token."""

    syntax = _dsml("calls", prefix=f"{_DSML} ")


class MuseGlimmerToolParser(KeyValueToolParser):
    """Muse Glimmer's. Each call is a message to its tool, whose header `MuseFormat` removes."""

    reasoning_parser = "muse_glimmer"
    markers = ("<atem:function_calls>", "</atem:function_calls>")
    syntax = _invoke_xml("atem:function_calls", prefix="atem:")

    @classmethod
    def call_rules(cls, grammar: GrammarBuilder, tool_choice: ToolChoice) -> CallRules:
        tags = cls.syntax.tags
        before_name = grammar.literal(BODY_START + tags.block_start + tags.call_start)
        message = grammar.any_of(
            f"{grammar.literal(f' to={name}')} {before_name} "
            f"{cls.syntax.call_rule(grammar, name, constraint)} {grammar.literal(tags.block_end)}"
            for name, constraint in tool_choice.constraints.items()
        )
        separator = f"<|eom|>{NEXT_MESSAGE}"
        return CallRules({"": grammar.repeated(message, separator, tool_choice.is_parallel)})
