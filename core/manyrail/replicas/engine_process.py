"""Starts, talks to and stops one engine's process."""

import shutil
import threading
from functools import cached_property

import psutil

from manyrail.checkpoints.source import ModelSource
from manyrail.config.engine import EngineSettings
from manyrail.engine.core_messages import (
    EngineCommand,
    EngineCoreOutputs,
    EngineEvent,
    EngineFailed,
    EngineReady,
    EngineSockets,
    StartEngine,
)
from manyrail.ipc.child_process import (
    describe_exit,
    make_private_folder,
    rebuild_user_error,
    start_child,
)
from manyrail.sdk.errors import EngineError, ManyrailError


class EngineProcess:
    """The frontend's handle on one engine's process, and on the sockets to it.

    The constructor returns at once, so that the child's imports overlap with the parent's.
    """

    def __init__(self, replica_index: int) -> None:
        self.folder = make_private_folder()
        self._child = start_child("manyrail.engine.core_main", replica_index, self.folder)
        self._sockets = EngineSockets(self.folder, is_engine=False)
        self._send_lock = threading.Lock()
        self._is_closed = False

    @property
    def pid(self) -> int:
        return self._child.pid

    def load(self, settings: EngineSettings, source: ModelSource) -> None:
        """Tells the engine to load a model. It replies with `EngineReady`."""
        gguf_path = str(source.gguf) if source.gguf else None
        self.send(StartEngine(settings, str(source.folder), source.repo_id, gguf_path))

    def send(self, command: EngineCommand) -> None:
        """Sends a command, from any thread. It is dropped if the engine has ended."""
        with self._send_lock:
            if not self._is_closed:
                self._sockets.send(command)

    def receive(self, timeout: float) -> EngineReady | EngineCoreOutputs | None:
        """Returns the next event, or None after `timeout`. Raises if the engine failed or died."""
        # Polled first, so that an error sent just before the exit is still read.
        returncode = self._child.poll()
        event: EngineEvent | None = self._sockets.receive(timeout)
        if isinstance(event, EngineFailed):
            raise _to_error(event)
        if event is None and returncode is not None:
            raise EngineError(f"the engine's process {describe_exit(returncode)}")
        return event

    def is_suspended(self) -> bool:
        """Whether a signal or a debugger has stopped the process."""
        try:
            status = self._process.status()
        except psutil.Error:
            return False
        return status in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)

    def kill(self) -> None:
        """Kills the process, which holds nothing worth saving. `receive` then raises."""
        self._child.kill()

    def close(self) -> None:
        """Kills the process and frees the sockets. No other thread may be receiving."""
        self.kill()
        self._child.wait()
        with self._send_lock:
            self._is_closed = True
            self._sockets.close()
        shutil.rmtree(self.folder, ignore_errors=True)

    @cached_property
    def _process(self) -> psutil.Process:
        """Kept, since making one costs as much as asking it, and takes a core from the step."""
        return psutil.Process(self.pid)


def _to_error(failure: EngineFailed) -> ManyrailError:
    user_error = rebuild_user_error(failure.error_type, failure.message)
    if user_error is not None:
        return user_error
    if failure.error_type == EngineError.__name__:
        return EngineError(f"the engine failed: {failure.message}")
    return EngineError(f"the engine failed: {failure.error_type}: {failure.message}")
