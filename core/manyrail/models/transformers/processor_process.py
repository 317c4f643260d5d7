"""Runs a model's processor in a child process, as it imports torch and the API server must not.

Each message is msgpack after its length, on the child's stdin or stdout. The first is the
`ProcessorSpec`. After it, each `RawImage` is answered with a `ProcessedImage`, or with why not.
"""

import subprocess
import threading
import weakref
from contextlib import suppress
from dataclasses import dataclass, field
from typing import IO, Any

import msgspec
from PIL.Image import Image

from manyrail.checkpoints.hub_access import HubAccess
from manyrail.ipc.child_process import ChildProcess, describe_exit, start_child
from manyrail.models.transformers.description import ImageInputs
from manyrail.sdk.errors import RequestError
from manyrail.sdk.vision import ProcessedImage

_MODULE = "manyrail.models.transformers.runtime.processor_main"
_START_SECONDS = 180.0  # which import torch and transformers
_IMAGE_SECONDS = 60.0
_LENGTH_BYTES = 8


@dataclass(frozen=True, kw_only=True)
class ProcessorSpec:
    """All that it takes to load a model's processor."""

    folder: str
    repo_id: str | None
    access: HubAccess
    trust_remote_code: bool
    inputs: ImageInputs
    options: dict[str, Any]
    """The user's `mm_processor_kwargs`."""


@dataclass(frozen=True)
class RawImage:
    """An RGB image."""

    size: tuple[int, int]
    pixels: bytes = field(repr=False)


class ProcessorProcess:
    """Starts a child when an image finds none alive. It takes one thread's call at a time.

    The child ends when this is dropped, when it overruns its time, and when the parent dies.
    """

    def __init__(self, spec: ProcessorSpec) -> None:
        self._spec = spec
        self._child: _Child | None = None

    def __call__(self, image: Image) -> ProcessedImage:
        if self._child is None or self._child.process.poll() is not None:
            self._child = _Child()
            self._child.ask(self._spec, _START_SECONDS)
        answer = self._child.ask(RawImage(image.size, image.tobytes()), _IMAGE_SECONDS)
        result: ProcessedImage | str = msgspec.msgpack.decode(answer, type=ProcessedImage | str)
        if isinstance(result, str):
            raise RequestError(result)
        return result


class _Child:
    def __init__(self) -> None:
        self.process = start_child(_MODULE, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._stop = weakref.finalize(self, _kill_and_wait, self.process)

    def ask(self, message: object, seconds: float) -> bytes:
        process = self.process
        assert process.stdin is not None and process.stdout is not None
        is_late = threading.Event()

        def give_up() -> None:
            is_late.set()
            process.kill()

        timer = threading.Timer(seconds, give_up)
        timer.daemon = True
        timer.start()
        try:
            send(process.stdin, message)
            return receive(process.stdout)
        except (BrokenPipeError, EOFError):
            ending = describe_exit(process.wait())
            if is_late.is_set():
                ending = f"took more than {seconds:g} seconds"
            raise RequestError(f"the model's image processor {ending}") from None
        except BaseException:  # the next image must not get this one's answer
            self._stop()
            raise
        finally:
            timer.cancel()


def send(pipe: IO[bytes], message: object) -> None:
    encoded = msgspec.msgpack.encode(message)
    pipe.write(len(encoded).to_bytes(_LENGTH_BYTES))
    pipe.write(encoded)
    pipe.flush()


def receive(pipe: IO[bytes]) -> bytes:
    """Raises `EOFError` if the other process has closed the pipe."""
    return _read(pipe, int.from_bytes(_read(pipe, _LENGTH_BYTES)))


def _read(pipe: IO[bytes], num_bytes: int) -> bytes:
    data = pipe.read(num_bytes)
    if len(data) < num_bytes:
        raise EOFError
    return data


def _kill_and_wait(process: ChildProcess) -> None:
    with suppress(BrokenPipeError), process:  # leaving closes its pipes, and waits for it
        process.kill()
