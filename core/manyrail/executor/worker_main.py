"""A worker's process: runs its executor's commands until it is killed."""

import gc
import logging
import resource
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import zmq

from manyrail import __version__
from manyrail.checkpoints.hub_access import HubAccess
from manyrail.checkpoints.source import ModelSource
from manyrail.discovery import discover
from manyrail.executor.worker_messages import (
    AllocateKVCache,
    Draft,
    Drafted,
    Forward,
    GetResult,
    Heartbeat,
    Hello,
    KVCacheAllocated,
    LoadModel,
    ModelLoaded,
    Sample,
    Sampled,
    WorkerCommand,
    WorkerFailed,
    WorkerReply,
    decode_command,
    encode,
)
from manyrail.ipc.child_process import exit_with_parent
from manyrail.ipc.sockets import make_context
from manyrail.models.registry import read_model_config
from manyrail.sdk.errors import ManyrailError
from manyrail.sdk.step import StepResult
from manyrail.utils.encoding import escape_surrogates
from manyrail.utils.logs import configure_logging

if TYPE_CHECKING:
    from manyrail.worker.worker import Worker

logger = logging.getLogger("manyrail.executor.worker_main")  # `__name__` is "__main__" here

_HEARTBEAT_SECONDS = 0.2


class WorkerProc:
    """Runs a `Worker` for an executor in another process, and sends heartbeats from a thread."""

    _worker: "Worker"

    def __init__(self, rank: int, command_endpoint: str, status_endpoint: str) -> None:
        context = make_context()
        self._command_socket = context.socket(zmq.DEALER)
        self._command_socket.connect(command_endpoint)
        self._status_socket = context.socket(zmq.PUSH)
        self._status_socket.connect(status_endpoint)
        self._rank = rank
        self._is_output_rank = False
        self._pending_results: dict[int, Callable[[], StepResult]] = {}  # by step id

        # The heartbeat thread reads these.
        self._last_command_id = 0
        self._is_busy = False
        self._is_loading = True
        self._failure: WorkerFailed | None = None

    def run(self) -> None:
        """Serves commands. After an exception, it reports that until the process is killed."""
        heartbeat_thread = threading.Thread(target=self._send_heartbeats, daemon=True)
        heartbeat_thread.start()
        try:
            self._reply(Hello(__version__))
            self._run_busy_loop()
        except (Exception, SystemExit) as error:  # some vendors' libraries call `exit`
            if not isinstance(error, ManyrailError):
                logger.exception("Rank %d failed", self._rank)
            message = escape_surrogates(str(error))  # as valid UTF-8
            self._failure = WorkerFailed(self._rank, type(error).__name__, message)
            heartbeat_thread.join()  # exiting would fail the other ranks too, and hide the cause

    def _run_busy_loop(self) -> NoReturn:
        while True:
            command_id, command = decode_command(self._command_socket.recv())
            if command_id <= self._last_command_id:
                continue  # resent by the executor's `reset`
            self._last_command_id = command_id
            self._is_busy = True
            self._handle_command(command)
            self._is_busy = False

    def _handle_command(self, command: WorkerCommand) -> None:
        match command:
            case Forward(plan):
                self._worker.forward(plan)
            case Sample():
                self._sample(command)
            case GetResult(step_id):
                self._send_pending_result(step_id)
            case Draft(step_id, draft_plan):
                token_ids = self._worker.draft(draft_plan)
                if self._is_output_rank:
                    self._reply(Drafted(step_id, token_ids))
            case LoadModel():
                self._load_model(command)
            case AllocateKVCache(info):
                self._worker.initialize_cache(info)
                gc.freeze()  # or each full collection would walk all of torch's objects in a step
                self._is_loading = False
                self._reply(KVCacheAllocated())

    def _sample(self, command: Sample) -> None:
        wait_for_result = self._worker.sample(command.unpack_masks())
        if not self._is_output_rank:
            return
        if command.reply_immediately:
            self._reply(Sampled(command.step_id, wait_for_result()))
        else:
            self._pending_results[command.step_id] = wait_for_result

    def _send_pending_result(self, step_id: int) -> None:
        wait_for_result = self._pending_results[step_id]
        self._reply(Sampled(step_id, wait_for_result()))
        # Any older step that is still here was dropped by a reset.
        for pending_step_id in list(self._pending_results):
            if pending_step_id <= step_id:
                del self._pending_results[pending_step_id]

    def _load_model(self, command: LoadModel) -> None:
        source = _find_model(command).as_model_of(command.settings)
        # Importing torch is slow, so it waits until the heartbeats have started.
        from manyrail.worker.worker import Worker

        plugins = discover()
        settings = command.settings
        model_config = read_model_config(
            source, plugins, settings.model_impl, settings.trust_remote_code, settings.runner
        )
        self._worker = Worker(settings, source, model_config, plugins, command.placement)
        self._is_output_rank = self._rank == settings.num_ranks - 1
        self._reply(ModelLoaded(self._worker.report))

    def _reply(self, reply: WorkerReply) -> None:
        self._command_socket.send(encode(reply))

    def _send_heartbeats(self) -> NoReturn:
        while True:
            progress = _loading_progress() if self._is_loading else self._last_command_id
            code_location = _main_thread_location() if self._is_busy else None
            heartbeat = Heartbeat(self._rank, progress, code_location)
            self._status_socket.send(encode(self._failure or heartbeat))
            time.sleep(_HEARTBEAT_SECONDS)


def _find_model(command: LoadModel) -> ModelSource:
    """Opens the model where the engine found it. Another machine may download the same revision."""
    folder = Path(command.model_folder)
    gguf_path = Path(command.gguf_path) if command.gguf_path else None
    model_path = gguf_path or folder
    if model_path.exists():
        return ModelSource(folder, command.repo_id, gguf_path)
    if command.repo_id is None:
        return ModelSource.open(str(model_path))  # raises an error that names the missing path
    revision = folder.name  # the hub's cache names each snapshot after its commit
    settings = command.settings
    access = HubAccess.of(settings)
    return ModelSource.open(settings.model, revision, settings.trust_remote_code, access)


def _loading_progress() -> int:
    """A number that grows while a model is downloaded or read, but not in a deadlock or a spin."""
    usage = resource.getrusage(resource.RUSAGE_SELF)
    num_page_faults = usage.ru_minflt + usage.ru_majflt
    num_disk_blocks = usage.ru_inblock + usage.ru_oublock
    return usage.ru_maxrss + num_page_faults + num_disk_blocks


def _main_thread_location() -> str:
    frame = sys._current_frames()[threading.main_thread().ident or 0]
    return f"{frame.f_code.co_name} ({Path(frame.f_code.co_filename).name}:{frame.f_lineno})"


def main(rank: str, command_endpoint: str, status_endpoint: str, folder: str) -> None:
    """Takes the command line. `folder` is empty if the ranks are on several machines."""
    exit_with_parent(Path(folder) if folder else None)
    tempfile.tempdir = folder or None  # so a killed worker's temporary files go with the folder
    configure_logging()
    WorkerProc(int(rank), command_endpoint, status_endpoint).run()


if __name__ == "__main__":
    main(*sys.argv[1:])
