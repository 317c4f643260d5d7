"""Tries grammars in child processes, since nothing else can stop a compilation that has begun.

A grammar that overflows the stack or the memory then takes only a child down. Each message is a
line of JSON: the vocabulary first, and then grammars, each answered with its fault or null.
"""

import json
import resource
import signal
import subprocess
import sys
import threading
import weakref
from contextlib import suppress

from manyrail.text.grammar.matching import Compiler, GrammarError, Vocabulary

_MAX_CHILDREN = 4
_STACK_BYTES = 1 << 20  # well under the engine's, so that what passes here fits there
_MEMORY_BYTES = 2 << 30


class Trials:
    """Several threads may call it at once. A child starts when every other one is busy."""

    def __init__(self, vocabulary: Vocabulary, timeout: float) -> None:
        self._vocabulary, self._timeout = vocabulary, timeout
        self._idle: list[_Child] = []
        self._seats = threading.Semaphore(_MAX_CHILDREN)

    def __call__(self, grammar: str) -> str | None:
        """What is wrong with a Lark grammar, if anything. Raises if the grammar cost a child."""
        with self._seats:
            child = self._take_child()
            try:
                fault = child.ask(grammar)
            except TimeoutError:
                raise GrammarError(
                    f"it takes more than grammar_timeout, {self._timeout:g} seconds"
                ) from None
            except ChildProcessError:
                raise GrammarError("it is too large, or nested too deeply") from None
            self._idle.append(child)
            return fault

    def _take_child(self) -> "_Child":
        with suppress(IndexError):
            while True:
                if (child := self._idle.pop()).is_alive():
                    return child
        tokens, *ids = self._vocabulary
        child = _Child()
        child.ask([self._timeout, [token.decode("latin-1") for token in tokens], *ids])
        return child


class _Child:
    """It ends when it is dropped, when it fails to answer, and when its parent ends."""

    def __init__(self) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
        self._end = weakref.finalize(self, _end, self._process)

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def ask(self, message: object) -> str | None:
        try:
            return self._exchange(json.dumps(message).encode() + b"\n")
        except BaseException:
            self._end()
            raise

    def _exchange(self, line: bytes) -> str | None:
        requests, answers = self._process.stdin, self._process.stdout
        assert requests and answers
        with suppress(BrokenPipeError):
            requests.write(line)
            requests.flush()
        if answer := answers.readline():
            fault: str | None = json.loads(answer)
            return fault
        if (status := self._process.wait()) == -signal.SIGALRM:
            raise TimeoutError
        raise ChildProcessError(f"the process that checks grammars ended with status {status}")


def _end(process: "subprocess.Popen[bytes]") -> None:
    with suppress(BrokenPipeError), process:
        process.kill()


def _serve() -> None:
    timeout, tokens, *ids = json.loads(input())
    compiler = Compiler(Vocabulary([token.encode("latin-1") for token in tokens], *ids))
    print("null", flush=True)
    for line in sys.stdin:
        fault = None
        # The alarm ends the process, so a runaway cannot outlive a parent that is killed either.
        signal.setitimer(signal.ITIMER_REAL, min(timeout, 1e6))
        try:
            compiler(json.loads(line))
        except GrammarError as error:
            fault = str(error)
        signal.setitimer(signal.ITIMER_REAL, 0)
        print(json.dumps(fault), flush=True)


if __name__ == "__main__":
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    for stop in (signal.SIGINT, signal.SIGTERM):  # these are for the parent to act on
        signal.signal(stop, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ValueError):  # the limit is lower already
        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_serve).start()
