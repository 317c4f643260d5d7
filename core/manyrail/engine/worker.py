"""The engine's own process. `EngineProcess` starts it."""

import gc
import logging
import os
import shutil
import signal
import sys
import threading
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from manyrail.checkpoints.families import describe_model
from manyrail.checkpoints.source import ModelSource
from manyrail.engine import wire
from manyrail.engine.logs import ensure_logging
from manyrail.engine.outbox import Outbox
from manyrail.sdk.errors import ManyrailError

if TYPE_CHECKING:
    from manyrail.engine.core import EngineCore

logger = logging.getLogger("manyrail.engine.worker")


def main(folder: Path) -> NoReturn:
    # Service managers signal every process at once. Stopping is for the front to do, once drained.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, args=(folder,), daemon=True).start()
    ensure_logging()
    channel = wire.Channel(folder, is_engine=True)
    try:
        _serve(_start(channel), channel)
    except Exception as error:
        if not isinstance(error, ManyrailError):
            logger.exception("The engine failed")
        channel.send(wire.Failed(type(error).__name__, str(error)))
        channel.close(flush_seconds=5)
    os._exit(1)


def _exit_with_parent(folder: Path) -> None:
    """Standard input is a pipe from the parent, which closes however the parent ends."""
    while os.read(0, 1):
        pass
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)


def _start(channel: wire.Channel) -> "EngineCore":
    from manyrail.engine.core import EngineCore  # torch loads while the front finds the model

    while (start := channel.receive(wire.HEARTBEAT_SECONDS)) is None:
        pass
    source = ModelSource(
        Path(start.folder), start.repo_id, Path(start.gguf) if start.gguf else None
    )
    core = EngineCore(start.settings, source, describe_model(source))
    gc.freeze()  # or each full collection would walk all of torch in mid-step
    channel.send(wire.Ready(core.info))
    return core


def _serve(core: "EngineCore", channel: wire.Channel) -> NoReturn:
    outbox = Outbox()
    while True:
        timeout = 0 if core.has_work() else wire.HEARTBEAT_SECONDS
        while (command := channel.receive(timeout)) is not None:
            _obey(core, outbox, command)
            timeout = 0
        if report := outbox.report(core.step(), core.stats()):
            channel.send(report)


def _obey(core: "EngineCore", outbox: Outbox, command: wire.Command) -> None:
    match command:
        case wire.Submit():
            for request in command.requests():
                core.add(request)
                if not command.followed:
                    outbox.hold([request.request_id])
        case wire.Abort(request_ids):
            outbox.forget(request_ids)
            for request_id in request_ids:
                core.abort(request_id)
        case wire.ResetPrefixCache():
            core.scheduler.reset_prefix_cache()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
