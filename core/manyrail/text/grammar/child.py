"""Child processes for grammars, since nothing else can stop llguidance once it has begun.

A grammar that overflows the stack or the memory then takes only a child down. Each message is a
line of JSON, and so is its answer.
"""

import json
import resource
import signal
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

MAX_CHILDREN = 4
"""Of each kind."""

_STACK_BYTES = 1 << 20  # well under the engine's, so that what passes here fits there
_MEMORY_BYTES = 2 << 30


class Child:
    """A process that runs `module`, and answers messages.

    It ends when it is dropped, when it fails to answer, and when its parent ends.
    """

    def __init__(self, module: str) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", module],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
        self._end = weakref.finalize(self, _end, self._process)
        self._is_killed = False

    def is_alive(self) -> bool:
        return not self._is_killed and self._process.poll() is None

    def kill(self) -> None:
        """Another thread may call it during `ask`."""
        self._is_killed = True
        self._process.kill()

    def ask(self, message: object) -> Any:
        """Raises `TimeoutError` if a `time_limit` ends the child, or else `ChildProcessError`."""
        try:
            return self._exchange(json.dumps(message).encode() + b"\n")
        except BaseException:
            self._end()
            raise

    def _exchange(self, line: bytes) -> Any:
        requests = self._process.stdin
        answers = self._process.stdout
        assert requests and answers
        with suppress(BrokenPipeError):
            requests.write(line)
            requests.flush()
        if (answer := answers.readline()).endswith(b"\n"):
            return json.loads(answer)
        if (status := self._process.wait()) == -signal.SIGPROF:
            raise TimeoutError
        raise ChildProcessError(f"the process for grammars ended with status {status}")


def take_alive(idle: list[Child]) -> Child | None:
    """Several threads may take from one list."""
    with suppress(IndexError):
        while True:
            if (child := idle.pop()).is_alive():
                return child
    return None


def _end(process: "subprocess.Popen[bytes]") -> None:
    with suppress(BrokenPipeError), process:
        process.kill()


@dataclass
class Usage:
    seconds: float = 0.0


@contextmanager
def time_limit(seconds: float) -> Iterator[Usage]:
    """Ends this process after so much processor time, which a busy machine does not stretch.

    So a runaway cannot outlive a parent that is killed, either.
    """
    usage = Usage()
    start = time.thread_time()
    signal.setitimer(signal.ITIMER_PROF, min(seconds, 1e6))
    yield usage
    signal.setitimer(signal.ITIMER_PROF, 0)
    usage.seconds = time.thread_time() - start
    if usage.seconds > seconds:  # the timer is only as fine as the kernel's tick
        signal.raise_signal(signal.SIGPROF)


def serve(start: Callable[[Any], Callable[[Any], object]]) -> None:
    """A child's whole life. `start` takes the first message, and returns what answers the rest."""
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    for stop in (signal.SIGINT, signal.SIGTERM):  # these are for the parent to act on
        signal.signal(stop, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ValueError):  # the limit is lower already
        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_answer_all, args=[start]).start()


def _answer_all(start: Callable[[Any], Callable[[Any], object]]) -> None:
    answer = start(json.loads(input()))
    print("null", flush=True)
    for line in sys.stdin:
        print(json.dumps(answer(json.loads(line))), flush=True)
