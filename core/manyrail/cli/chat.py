"""`manyrail chat`: a terminal client for a running server."""

from __future__ import annotations

import base64
import contextlib
import mimetypes
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from manyrail.sdk.errors import ManyrailError, SettingsError
from manyrail.utils.encoding import decode_lines
from manyrail.utils.terminal import printable

if TYPE_CHECKING:
    from manyrail.bench.client import ServerAddress

_LIST_MODELS_TIMEOUT_SECONDS = 30


def chat(
    url: Annotated[str, Option(help="The server.")] = "http://127.0.0.1:8000/v1",
    model_name: Annotated[str | None, Option(help="By default the server's first.")] = None,
    api_key: Annotated[
        str | None, Option(help="Or set MANYRAIL_API_KEY or OPENAI_API_KEY.")
    ] = None,
    system_prompt: Annotated[str | None, Option(help="Opens the conversation.")] = None,
    quick: Annotated[str | None, Option("--quick", "-q", help="Ask this, and exit.")] = None,
    image: Annotated[
        list[str] | None, Option(metavar="PATH_OR_URL", help="Goes with the first message.")
    ] = None,
) -> None:
    """Chat with a running server."""
    import asyncio

    from manyrail.bench.client import ServerAddress

    address = ServerAddress.parse(url, api_key)
    model_name = model_name or asyncio.run(_first_model(address))
    conversation = _Conversation(address, model_name, system_prompt)
    for location in image or ():
        conversation.attach(location)
    if quick is not None:
        asyncio.run(conversation.ask(quick))
        return

    is_interactive = sys.stdin.isatty()
    lines = _typed_lines(model_name) if is_interactive else _piped_lines()
    for line in lines:
        try:
            _run_line(conversation, line)
        except (KeyboardInterrupt, ManyrailError) as error:
            if not is_interactive:  # a script's later lines depend on this reply
                raise
            _print_to_stderr(f"Error: {error}" if isinstance(error, ManyrailError) else "[stopped]")


def _run_line(conversation: _Conversation, line: str) -> None:
    import asyncio

    match line.strip().split(maxsplit=1):
        case []:
            pass
        case ["/clear"]:
            conversation.clear()
        case ["/image"]:
            raise SettingsError("/image needs a path or a URL")
        case ["/image", location]:
            conversation.attach(location)
        case _:
            asyncio.run(conversation.ask(line))


class _Conversation:
    """The messages so far, which every request repeats."""

    def __init__(self, address: ServerAddress, model_name: str, system_prompt: str | None) -> None:
        self._address = address
        self._model_name = model_name
        self._system_messages = (
            [{"role": "system", "content": system_prompt}] if system_prompt else []
        )
        self._history: list[dict[str, Any]] = []
        self._attached: list[dict[str, Any]] = []

    def clear(self) -> None:
        self._history.clear()
        self._attached.clear()

    def attach(self, location: str) -> None:
        """Adds an image to the next message."""
        self._attached.append({"type": "image_url", "image_url": {"url": _image_url(location)}})

    async def ask(self, text: str) -> None:
        """Sends a message, and prints the reply as it streams in.

        The history keeps as much of the reply as was shown. A message that got no reply is left
        out, so that one that the server refuses does not fail all those after it.
        """
        from manyrail.bench.client import connect

        content = [*self._attached, {"type": "text", "text": text}] if self._attached else text
        self._attached.clear()
        question = {"role": "user", "content": content}
        messages = [*self._system_messages, *self._history, question]
        body = {"model": self._model_name, "messages": messages}
        answer = ""
        finish_reason = None
        try:
            async with connect(self._address) as client:
                async for chunk in client.stream("/v1/chat/completions", body):
                    for choice in chunk.choices or ():
                        _print_to_stderr(choice.reasoning, end="")
                        print(_for_terminal(choice.content), end="", flush=True)
                        answer += choice.content
                        finish_reason = choice.finish_reason
        finally:
            if answer or finish_reason:
                print(flush=True)
                self._history += [question, {"role": "assistant", "content": answer}]
        if finish_reason == "length":
            _print_to_stderr("[cut off at the length limit]")


def _image_url(location: str) -> str:
    """A URL is for the server to fetch. A file is read here, as the server may be elsewhere."""
    if location.lower().startswith(("http://", "https://", "data:", "file://")):
        return location
    try:
        path = Path(location).expanduser()
        if not path.exists():  # a terminal quotes or escapes the path of a file dragged into it
            path = Path(" ".join(shlex.split(location))).expanduser()
        content = path.read_bytes()
    except (OSError, RuntimeError, ValueError) as error:
        raise SettingsError(f"cannot read the image {location}: {error}") from None
    media_type = mimetypes.guess_type(path)[0] or "application/octet-stream"
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


async def _first_model(address: ServerAddress) -> str:
    from manyrail.bench.client import connect

    async with connect(address, _LIST_MODELS_TIMEOUT_SECONDS) as client:
        return (await client.first_model()).id


def _typed_lines(model_name: str) -> Iterator[str]:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  (gives `input` line editing and recall)

    _print_to_stderr(
        f"Chatting with {model_name}. Ctrl-C stops a reply, /clear starts over, Ctrl-D leaves.\n"
        "/image PATH_OR_URL adds an image to the next message."
    )
    while True:
        try:
            yield input("> ")
        except KeyboardInterrupt:
            print()
        except EOFError:
            print()
            return


def _piped_lines() -> Iterator[str]:
    with open(sys.stdin.fileno(), "rb", closefd=False) as stdin:
        for line in decode_lines(stdin):
            yield line.rstrip("\r\n")


def _print_to_stderr(text: str, end: str = "\n") -> None:
    """Prints all that is not an answer, so that standard output holds the answers alone."""
    print(_for_terminal(text), end=end, file=sys.stderr, flush=True)


def _for_terminal(text: str) -> str:
    """Escapes control characters, and replaces those that the terminal cannot encode."""
    encoding = sys.stdout.encoding
    return printable(text).encode(encoding, errors="replace").decode(encoding)
