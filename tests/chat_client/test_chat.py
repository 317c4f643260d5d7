import contextlib
import os
import pty
import select
import signal
import subprocess
import threading
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from manyrail.utils.terminal import printable
from tests.bench.support import DONE, MANYRAIL, delta, manyrail, refusal, scripted_server
from tests.support.server import running_server


def shout(body):
    content = body["messages"][-1]["content"].upper()
    return 200, [b": keep-alive\n\n", delta(content=content), delta("stop"), DONE]


def said(request):
    return [message["content"] for message in request["messages"]]


class Terminal:
    def __init__(self, process, screen):
        self.process, self._screen, self._unread = process, screen, b""

    def type(self, keys):
        os.write(self._screen, keys.encode())

    def expect(self, text):
        while text.encode() not in self._unread:
            assert select.select([self._screen], [], [], 60)[0], self._unread
            self._unread += os.read(self._screen, 4096)
        self._unread = self._unread.partition(text.encode())[2]

    def say(self, line, reply):
        self.expect("> ")
        self.type(line + "\n")
        self.expect(reply)


@contextlib.contextmanager
def chatting(url):
    screen, device = pty.openpty()
    command = [*MANYRAIL, "chat", "--url", url]
    with subprocess.Popen(command, stdin=device, stdout=device, stderr=device) as process:
        os.close(device)
        try:
            yield Terminal(process, screen)
        finally:
            process.kill()
            os.close(screen)


def test_a_conversation_outlives_an_interrupt_a_refusal_and_a_broken_stream():
    released = threading.Event()

    def endless():
        yield delta(content="Once upon")
        released.wait()

    odd = {
        "story": (200, endless()),
        "long": refusal(400, "too many tokens"),
        "crash": (200, [delta(content="Half")]),
    }
    answer = lambda body: odd.get(said(body)[-1]) or shout(body)  # noqa: E731
    with scripted_server(answer) as server, chatting(server.url) as terminal:
        terminal.say("story", "Once upon")  # shown while the reply is still open
        terminal.process.send_signal(signal.SIGINT)
        terminal.expect("[stopped]")
        released.set()
        terminal.say("long", "Error: HTTP 400: too many tokens")
        terminal.say("crash", "Error: the stream ended")
        terminal.say("hello", "HELLO")
        terminal.expect("> ")
        terminal.type("\x04")
        assert terminal.process.wait(60) == 0
    assert said(server.requests[-1]) == ["story", "Once upon", "crash", "Half", "hello"]


def test_piped_lines_are_turns_of_one_conversation():
    with scripted_server(shout) as server:
        flags = ["--url", f"{server.url}/v1", "--system-prompt", "S", "--model-name", "m"]
        result = manyrail("chat", *flags, input="\ufeffa 안녕\r\n\nb\n/clear\nc")
    assert (result.returncode, result.stdout) == (0, "A 안녕\nB\nC\n")
    assert list(map(said, server.requests[1:])) == [["S", "a 안녕", "A 안녕", "b"], ["S", "c"]]
    assert [m["role"] for m in server.requests[1]["messages"][:3]] == [
        "system",
        "user",
        "assistant",
    ]
    assert server.requests[0]["model"] == "m"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_short_piped_line_is_answered_while_the_pipe_is_open(encoding):
    with scripted_server(shout) as server:
        command = [*MANYRAIL, "chat", "--url", server.url]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
            process.stdin.write("a\n".encode(encoding))
            process.stdin.flush()
            assert select.select([process.stdout], [], [], 60)[0]
            assert process.stdout.readline() == b"A\n"
            process.stdin.close()
            assert process.wait(60) == 0


def test_a_reply_cannot_control_the_terminal():
    pieces = ["\x1b", "[2J\x1b]0;title\x07", "\x9b1A\r\b\u202e", "\t👩‍🚀 [bold]\n"]
    chunks = [delta(reasoning="\x1b[H"), *(delta(content=p) for p in pieces), delta("length")]
    with scripted_server(lambda _: (200, chunks)) as server:
        result = manyrail("chat", "--url", server.url, "-q", "hi")
    assert result.stdout == r"\x1b[2J\x1b]0;title\x07\x9b1A\x08\u202e" + "\t👩‍🚀 [bold]\n\n"
    assert result.stderr == "\\x1b[H[cut off at the length limit]\n"


@given(st.text(st.characters(max_codepoint=0x100)))
def test_no_control_character_is_left_but_newline_and_tab(text):
    assert {c for c in printable(text) if unicodedata.category(c) == "Cc"} <= {"\n", "\t"}


@pytest.mark.parametrize("how", [["-q", "hi"], []], ids=["quick", "piped"])
def test_an_error_ends_a_script(how):
    with scripted_server(lambda _: refusal(500, "\x1b[2Jbroken")) as server:
        result = manyrail("chat", "--url", server.url, *how, input="one\ntwo\n")
    assert (result.returncode, result.stderr) == (1, "Error: HTTP 500: \\x1b[2Jbroken\n")
    assert len(server.requests) == 1


def test_against_a_real_server(tiny_copy):
    (tiny_copy / "generation_config.json").write_text('{"temperature": 0.0}')
    with running_server(tiny_copy, "--api-key", "key", "--max-model-len", 64) as server:
        reply = server.client("key").chat.completions.create(
            model=str(tiny_copy), messages=[{"role": "user", "content": "hi"}]
        )
        result = manyrail("chat", "--url", server.url, "--api-key", "key", "-q", "hi")
        refused = manyrail("chat", "--url", server.url, "--api-key", "wrong", "-q", "hi")
    assert result.stdout == printable(reply.choices[0].message.content) + "\n"
    assert "HTTP 401" in refused.stderr
