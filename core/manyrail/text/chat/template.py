"""Loads and renders Jinja chat templates, for both `LLM.chat` and the server."""

import contextlib
import os
import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import jinja2
from jinja2 import nodes

from manyrail.checkpoints.source import ModelSource
from manyrail.config.engine import ContentFormat
from manyrail.sdk.errors import CheckpointError, RequestError, SettingsError
from manyrail.text.chat.history import render_with_message_fallbacks
from manyrail.text.chat.image_parts import has_images, image_markers, split_parts
from manyrail.text.chat.messages import REASONING_KEYS, ChatMessages, Message, normalize_messages
from manyrail.text.chat.sandbox import new_environment, to_plain_data
from manyrail.text.chat.system_messages import SystemMessagePlacer
from manyrail.utils.encoding import decode_text

# These tags only mark the assistant's text for training.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")
_DEVELOPER_ROLE = re.compile(r"""['"]developer['"]""")
_THINKING_PART = re.compile(r"""\[THINK\]['"] \+ \w+\[['"]thinking""")
_RESERVED_VARIABLES = {"messages", "tools", "add_generation_prompt"}

# Sample inputs, rendered to find out what a template supports.
_PROBE_QUESTION = {"role": "user", "content": "Hello"}
_PROBE_TOOL = {
    "type": "function",
    "function": {
        "name": "f",
        "description": "A tool.",
        "parameters": {"type": "object", "properties": {}, "required": []},
    },
}
_PROBE_CALL = {"id": "a" * 9, "type": "function", "function": {"name": "f", "arguments": {}}}
_PROBE_TOOL_EXCHANGE: list[Message] = [
    _PROBE_QUESTION,
    {"role": "assistant", "tool_calls": [_PROBE_CALL]},
    {"role": "tool", "name": "f", "tool_call_id": _PROBE_CALL["id"], "content": "1"},
]


class ChatTemplate:
    """A Jinja template, run in a sandbox with the helpers that models' templates rely on."""

    def __init__(
        self, source: str, variables: Mapping[str, Any], content_format: ContentFormat = "auto"
    ) -> None:
        """`variables` are the special tokens, and any defaults for `template_kwargs`."""
        self.source = source
        self._variables = variables
        self._content_format = content_format
        # Compiled on first use, so that a broken template affects only chat.
        self._template: jinja2.Template | None = None
        context = {"documents": None, **variables, "tools": None, "add_generation_prompt": True}
        self._system_message_placer = SystemMessagePlacer(partial(self._run, context=context))

    def with_content_format(self, content_format: ContentFormat) -> "ChatTemplate":
        return ChatTemplate(self.source, self._variables, content_format)

    def compile(self) -> jinja2.Template:
        """Compiles the template on first use. Raises `RequestError` if it is invalid."""
        if self._template is None:
            try:
                self._template = new_environment().from_string(self._parse())
            except jinja2.TemplateError as error:
                raise RequestError(
                    f"the chat template is not valid: {error}", "chat_template"
                ) from None
        return self._template

    def literals_and_attribute_names(self) -> set[str]:
        """Returns the strings and attribute names in its code: all it can compare input with."""
        self.compile()
        tree = self._parse()
        values = [node.value for node in tree.find_all(nodes.Const) if isinstance(node.value, str)]
        paths = [value.split(".") for value in values]  # as in map(attribute="function.name")
        attributes = {node.attr for node in tree.find_all(nodes.Getattr)}
        return attributes.union(values, *paths)

    def template_text(self) -> list[str]:
        """Returns the text that the template itself can write, as opposed to its input.

        Sample renderings are included, to show the tags that it assembles from parts.
        """
        texts = [self.source, *self.literals_and_attribute_names()]
        answer = {"role": "assistant", "content": "Hi", "reasoning": "Hm"}
        probes: list[tuple[list[Message], list[Message] | None]] = [
            ([_PROBE_QUESTION, answer, _PROBE_QUESTION], None),
            ([{"role": "system", "content": "Hi"}, _PROBE_QUESTION], None),
            ([*_PROBE_TOOL_EXCHANGE, answer], [_PROBE_TOOL]),
        ]
        for messages, tools in probes:
            with contextlib.suppress(RequestError):  # few templates take them all
                texts.append(self.render(messages, tools=tools))
        return texts

    def render(
        self,
        messages: Sequence[Message],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        template_kwargs: Mapping[str, Any] | None = None,
    ) -> str:
        """Renders a prompt, as `apply_chat_template` does.

        Raises `RequestError` if the template fails, or would drop a message, tool or tool call.
        """
        if add_generation_prompt and continue_final_message:
            raise RequestError(
                "continue_final_message needs add_generation_prompt to be false",
                "continue_final_message",
            )
        context = {
            "documents": None,
            **self._variables,
            **sanitize_template_kwargs(template_kwargs),
        }
        context["tools"] = sanitize_tools(tools) or None
        context["add_generation_prompt"] = add_generation_prompt

        conversation = self.normalize(messages)

        def render_conversation(rewritten: ChatMessages) -> str:
            # Images are matched to their placeholders by order.
            if image_markers(rewritten) != image_markers(conversation):
                raise RequestError("the chat template would reorder the images", "messages")
            self._check_nothing_is_dropped(rewritten, context)
            if continue_final_message:
                return self._run_to_final_message(rewritten, context)
            return self._run(rewritten, context)

        try:
            return render_with_message_fallbacks(conversation, render_conversation)
        except RequestError as error:
            completed_tools = [_with_optional_fields(tool) for tool in context["tools"] or ()]
            if completed_tools == (context["tools"] or []):
                raise
            context["tools"] = completed_tools
            with contextlib.suppress(RequestError):
                return render_with_message_fallbacks(conversation, render_conversation)
            raise error

    def normalize(self, messages: Sequence[Message]) -> ChatMessages:
        """Validates a client's messages, and converts them to the form this template expects."""
        keep_developer = bool(_DEVELOPER_ROLE.search(self.source))
        conversation: ChatMessages = to_plain_data(
            normalize_messages(messages, keep_developer, keep_parts=self._needs_parts), "messages"
        )
        conversation = self._system_message_placer.place(conversation)
        if _THINKING_PART.search(self.source) and "reasoning" not in self.source:
            return [_with_reasoning_in_content(message) for message in conversation]
        return conversation

    def accepts(self, template_kwargs: Mapping[str, Any]) -> bool:
        """Whether it renders a plain question with these variables."""
        try:
            self.render([_PROBE_QUESTION], template_kwargs=template_kwargs)
        except RequestError:
            return False
        return True

    def supports_tools(self, template_kwargs: Mapping[str, Any] | None) -> bool:
        """Whether it renders `tools`. Other errors are left for the real rendering to report."""
        try:
            self.render([_PROBE_QUESTION], tools=[_PROBE_TOOL], template_kwargs=template_kwargs)
        except RequestError as error:
            return error.param != "tools"
        return True

    def supports_tool_calls(
        self, with_tools: bool, template_kwargs: Mapping[str, Any] | None
    ) -> bool:
        """Whether it can render an earlier tool call and its result."""
        tools = [_PROBE_TOOL] if with_tools else []
        try:
            self.render(_PROBE_TOOL_EXCHANGE, tools=tools, template_kwargs=template_kwargs)
        except RequestError:
            return False
        return True

    @cached_property
    def _needs_parts(self) -> bool:
        """Whether it shows even plain text only if that comes as a list of parts."""
        if self._content_format != "auto":
            return self._content_format == "openai"
        text = _random_sentinel()

        def shows(content: object) -> bool:
            messages = [{"role": "user", "content": content}]
            try:
                return text in self.compile().render(**self._variables, messages=messages)
            except Exception:
                return False

        return not shows(text) and shows(split_parts(text))

    def _parse(self) -> nodes.Template:
        def replace_with_no_op(tag: re.Match[str]) -> str:
            opening, is_end, closing = tag.groups()
            keyword = "endif" if is_end else "if true"
            return f"{opening}{keyword}{closing}"

        return new_environment().parse(_GENERATION_TAG.sub(replace_with_no_op, self.source))

    def _run_to_final_message(self, conversation: ChatMessages, context: dict[str, Any]) -> str:
        """Renders for `continue_final_message`: the prompt ends with that message's content."""
        sentinel = f"m{_random_sentinel()}m"
        # The space shows whether the template trims messages.
        final = conversation[-1] | {"content": f"{conversation[-1]['content']}{sentinel} "}
        rendered = self._run([*conversation[:-1], final], context)
        prompt, found, rest = rendered.partition(sentinel)
        if not found:
            raise RequestError("the chat template leaves out the final message", "messages")
        return prompt if rest.startswith(" ") else prompt.rstrip()

    def _check_nothing_is_dropped(
        self, conversation: ChatMessages, context: dict[str, Any]
    ) -> None:
        """Renders once with a sentinel in each message, call and tool, and looks for them all."""
        sentinel = _random_sentinel()
        labels: list[str] = []

        def mark(label: str) -> str:
            labels.append(label)
            return f"m{sentinel}{len(labels) - 1}x"

        marked = [dict(message) for message in conversation]
        for index, message in enumerate(marked):
            if calls := message.get("tool_calls"):  # many templates show calls instead of content
                label = f"the tool calls of messages[{index}]"
                message["tool_calls"] = [_mark_name(call, partial(mark, label)) for call in calls]
            elif message["content"].strip():
                # Templates remove earlier reasoning, which may be all that a reply had.
                kept = "" if message["role"] == "assistant" else message["content"]
                label = f"messages[{index}] (role {message['role']!r:.40})"
                message["content"] = kept + mark(label)
        tools = [_mark_name(tool, partial(mark, "tools")) for tool in context["tools"] or ()]
        rendered = self._run(marked, context | {"tools": tools or None})
        rendered_indices = set(map(int, re.findall(rf"{sentinel}(\d+)[xX]", rendered)))
        for index, label in enumerate(labels):
            if index not in rendered_indices:
                param = "tools" if label == "tools" else "messages"
                raise RequestError(f"the chat template has no place for {label}", param)

    def _run(self, conversation: ChatMessages, context: dict[str, Any]) -> str:
        template = self.compile()
        messages = [
            message | {"content": split_parts(message["content"])}
            if self._needs_parts or has_images(message["content"])
            else message
            for message in conversation
        ]
        try:
            return template.render(context | {"messages": messages})
        except Exception as error:  # a template is a program, and can fail in any way
            raise RequestError(f"the chat template failed: {error}", "messages") from None


def _mark_name(item: Mapping[str, Any], new_mark: Callable[[], str]) -> dict[str, Any]:
    """Replaces the name of a tool or a tool call by a sentinel."""
    function = item.get("function")
    if not isinstance(function, Mapping):
        return {**item, "name": new_mark()}
    marked = {**function, "name": new_mark()}
    if isinstance(function.get("arguments"), str):  # some templates skip all but objects
        marked["arguments"] += new_mark()
    if str(item.get("id")).startswith(f"functions.{function.get('name')}:"):
        item = {**item, "id": f"functions.{marked['name']}:0"}  # Kimi's templates show only this
    return {**item, "function": marked}


def _with_reasoning_in_content(message: dict[str, Any]) -> dict[str, Any]:
    """Writes reasoning as Ministral 3's template would, which reads it only from content parts."""
    if message["role"] != "assistant" or not message.get("reasoning"):
        return message
    rest = {key: value for key, value in message.items() if key not in REASONING_KEYS}
    return rest | {"content": f"[THINK]{message['reasoning']}[/THINK]{message['content']}"}


def _with_optional_fields(tool: dict[str, Any]) -> dict[str, Any]:
    """Fills in the fields that OpenAI's API lets a tool leave out, and some templates do not."""
    function = tool.get("function")
    if not isinstance(function, dict):
        return tool
    optional_fields = {
        "description": function.get("description") or "",
        "parameters": function.get("parameters") or {"type": "object", "properties": {}},
    }
    return tool | {"function": function | optional_fields}


def sanitize_tools(tools: object) -> list[dict[str, Any]] | None:
    """Validates a request's `tools`, and copies them into built-in types."""
    if tools is None:
        return None
    if not (isinstance(tools, list | tuple) and all(isinstance(tool, Mapping) for tool in tools)):
        raise RequestError("tools must be a list of JSON objects", "tools")
    return list(to_plain_data(tools, "tools"))


def sanitize_template_kwargs(template_kwargs: object) -> dict[str, Any]:
    """Validates a request's `chat_template_kwargs`, and copies them into built-in types."""
    name = "chat_template_kwargs"
    if template_kwargs is None:
        return {}
    if not isinstance(template_kwargs, Mapping):
        raise RequestError(f"{name} must be a mapping", name)
    if reserved := sorted(_RESERVED_VARIABLES.intersection(template_kwargs)):
        raise RequestError(f"{name} cannot set {reserved[0]}", name)
    return dict(to_plain_data(template_kwargs, name))


def read_model_template(source: ModelSource) -> str | None:
    """Reads the chat template that came with a tokenizer.

    A separate `tool_use` template is merged in, as the branch for requests with tools.
    """
    templates = _read_named_templates(source)
    default = templates.get("default")
    for_tools = templates.get("tool_use")
    if default is None or for_tools is None:
        return default
    # Jinja drops a template's last newline, and the first after each of these tags.
    for_tools = for_tools.removesuffix("\n")
    default = default.removesuffix("\n")
    return f"{{% if tools %}}\n{for_tools}{{%+ else %}}\n{default}{{%+ endif %}}"


def _read_named_templates(source: ModelSource) -> dict[str, str]:
    files = {
        "default": source.folder / "chat_template.jinja",
        "tool_use": source.folder / "additional_chat_templates" / "tool_use.jinja",
    }
    if source.gguf is None and files["default"].is_file():
        return {name: _read_template_file(path) for name, path in files.items() if path.is_file()}
    for name in ("chat_template.json", "tokenizer_config.json"):
        match (source.read_json(name) or {}).get("chat_template"):
            case str(template):
                return {"default": template}
            case list(entries) if all(map(_is_named_template, entries)):
                return {entry["name"]: entry["template"] for entry in entries}
            case None:
                continue
            case _:
                raise CheckpointError(
                    f"{source.folder / name}: chat_template must be text, or named templates"
                )
    return {}


def _is_named_template(entry: object) -> bool:
    keys = ("name", "template")
    return isinstance(entry, dict) and all(isinstance(entry.get(key), str) for key in keys)


def read_user_template(text_or_path: str | os.PathLike[str]) -> str:
    """Reads the `chat_template` option, which is either Jinja text or the path of a file."""
    if not isinstance(text_or_path, str | os.PathLike):
        raise RequestError("chat_template must be a Jinja template, or its file", "chat_template")
    if isinstance(text_or_path, str) and ("{{" in text_or_path or "{%" in text_or_path):
        return text_or_path
    return _read_template_file(Path(text_or_path))


def _read_template_file(path: Path) -> str:
    try:
        content = path.expanduser().read_bytes()
        return decode_text(content).replace("\r\n", "\n")
    except (OSError, RuntimeError, ValueError) as error:
        raise SettingsError(f"cannot read the chat template {path}: {error}") from None


def _random_sentinel() -> str:
    """Returns a unique string of digits, which a template's `upper` or `lower` leaves intact."""
    return f"9{secrets.randbits(64):020}"
