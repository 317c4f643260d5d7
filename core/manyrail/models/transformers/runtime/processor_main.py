"""A child process that runs a model's processor on images. See `processor_process`."""

import os
import sys
from contextlib import suppress
from typing import IO

import msgspec
from PIL import Image

from manyrail.ipc.child_process import exit_with_parent
from manyrail.models.transformers.processor_process import ProcessorSpec, RawImage, receive, send
from manyrail.sdk.errors import RequestError


def main() -> None:
    exit_with_parent()  # before the imports, which take seconds
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # for whatever the processor prints
    with suppress(EOFError, BrokenPipeError):
        _serve(sys.stdin.buffer, answers)


def _serve(requests: IO[bytes], answers: IO[bytes]) -> None:
    import torch

    from manyrail.models.transformers.runtime.processor import Processor

    torch.set_num_threads(1)  # the cores are the engine's
    processor = Processor(msgspec.msgpack.decode(receive(requests), type=ProcessorSpec))
    send(answers, None)
    while True:
        image = msgspec.msgpack.decode(receive(requests), type=RawImage)
        try:
            send(answers, processor(Image.frombytes("RGB", image.size, image.pixels)))
        except RequestError as error:
            send(answers, str(error))


if __name__ == "__main__":
    main()
