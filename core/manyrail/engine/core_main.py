"""The engine's process: a busy loop around `EngineCore`. `EngineProcess` starts it."""

import gc
import logging
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from manyrail.checkpoints.source import ModelSource
from manyrail.discovery import discover
from manyrail.engine.core_messages import (
    HEARTBEAT_SECONDS,
    AbortRequests,
    AddRequests,
    EngineCommand,
    EngineFailed,
    EngineReady,
    EngineSockets,
    ResetPrefixCache,
    StartEngine,
)
from manyrail.engine.output_buffer import OutputBuffer
from manyrail.engine.prefilling_requests import PrefillingRequestsFile
from manyrail.ipc.child_process import exit_with_parent
from manyrail.models.registry import read_model_config
from manyrail.sdk.errors import ManyrailError
from manyrail.utils.logs import configure_logging

if TYPE_CHECKING:
    from manyrail.engine.core import EngineCore

logger = logging.getLogger("manyrail.engine.core_main")  # `__name__` is "__main__" here


class EngineCoreProc:
    """Runs an `EngineCore` for a frontend in another process."""

    def __init__(
        self,
        core: "EngineCore",
        sockets: EngineSockets,
        prefilling_requests: PrefillingRequestsFile,
    ) -> None:
        self._core = core
        self._sockets = sockets
        self._prefilling_requests = prefilling_requests
        self._output_buffer = OutputBuffer()
        core.on_plan = prefilling_requests.record_step

    def run_busy_loop(self) -> NoReturn:
        while True:
            self._process_commands()
            self._process_engine_step()

    def _process_commands(self) -> None:
        """Handles every pending command. An idle engine waits for one until a heartbeat is due."""
        timeout = 0 if self._core.has_work() else HEARTBEAT_SECONDS
        command = self._sockets.receive(timeout)
        while command is not None:
            self._handle_command(command)
            command = self._sockets.receive(timeout=0)

    def _handle_command(self, command: EngineCommand) -> None:
        match command:
            case AddRequests():
                for request in command.requests():
                    self._core.add_request(request)
                    if not command.streaming:
                        self._output_buffer.add_buffered_request(request.request_id)
            case AbortRequests(request_ids):
                self._output_buffer.remove_requests(request_ids)
                self._prefilling_requests.remove_requests(request_ids)
                for request_id in request_ids:
                    self._core.abort_request(request_id)
            case ResetPrefixCache():
                self._core.scheduler.reset_prefix_cache()

    def _process_engine_step(self) -> None:
        """Runs one step, and sends the frontend the outputs that are due."""
        updates = self._core.step()
        outputs = self._output_buffer.update(updates, self._core.stats())
        if outputs is not None:
            self._sockets.send(outputs)
            self._prefilling_requests.remove_requests(
                update.request_id for update in outputs.updates
            )


def _load_engine_core(sockets: EngineSockets, replica_index: int) -> "EngineCore":
    """Waits for the frontend to say which model to load, and loads it."""
    # Imported before the wait, so that it overlaps with the frontend's search for the model.
    from manyrail.engine.core import EngineCore

    start: StartEngine | None = None
    while start is None:
        start = sockets.receive(HEARTBEAT_SECONDS)

    has_replicas = start.settings.data_parallel_size > 1
    configure_logging(source=f"replica {replica_index}" if has_replicas else "")
    gguf_path = Path(start.gguf_path) if start.gguf_path else None
    settings = start.settings
    source = ModelSource(Path(start.model_folder), start.repo_id, gguf_path).as_model_of(settings)
    plugins = discover()
    model_config = read_model_config(
        source, plugins, settings.model_impl, settings.trust_remote_code, settings.runner
    )
    core = EngineCore(settings, source, model_config, plugins, replica_index)
    gc.freeze()  # or each full collection would walk all of torch's objects during a step
    return core


def main(replica_index: int, folder: Path) -> NoReturn:
    """Serves until this process is killed, or the engine fails. `folder` holds the sockets."""
    exit_with_parent(folder)
    configure_logging()
    sockets = EngineSockets(folder, is_engine=True)
    try:
        core = _load_engine_core(sockets, replica_index)
        sockets.send(EngineReady(core.info))
        EngineCoreProc(core, sockets, PrefillingRequestsFile(folder)).run_busy_loop()
    except Exception as error:
        if not isinstance(error, ManyrailError):
            logger.exception("The engine failed")
        sockets.send(EngineFailed(type(error).__name__, str(error)))
        sockets.close(flush_seconds=5)
    os._exit(1)


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))
