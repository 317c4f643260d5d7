"""Starts, watches and stops the engine's process."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from manyrail.checkpoints.source import ModelSource
from manyrail.engine import wire
from manyrail.engine.settings import EngineSettings
from manyrail.sdk import errors

_POLL_SECONDS = 0.1
_MAX_TEMP_PATH = 60  # a socket's whole path must fit in about 100 bytes


class EngineProcess:
    """Returns at once, so that the child loads torch while the parent does its own imports."""

    def __init__(self) -> None:
        short_enough = len(os.fsencode(tempfile.gettempdir())) <= _MAX_TEMP_PATH
        self._folder = Path(
            tempfile.mkdtemp(prefix="manyrail-", dir=None if short_enough else "/tmp")
        )
        self._child = subprocess.Popen(
            [sys.executable, "-P", "-m", "manyrail.engine.worker", str(self._folder)],
            stdin=subprocess.PIPE,  # never written: see `worker._exit_with_parent`
            start_new_session=True,  # Ctrl-C is for the parent
        )
        self._channel = wire.Channel(self._folder, is_engine=False)

    def load(self, settings: EngineSettings, source: ModelSource) -> None:
        where = str(source.folder), source.repo_id, str(source.gguf) if source.gguf else None
        self.send(wire.Start(settings, *where))

    def send(self, command: wire.Command) -> None:
        self._channel.send(command)

    def receive(self) -> wire.Ready | wire.Report:
        """Waits for the next event. Raises if the engine has failed or is gone."""
        while True:
            code = self._child.poll()  # first, so that a dying engine's last words are still read
            event: wire.Event | None = self._channel.receive(_POLL_SECONDS)
            if isinstance(event, wire.Failed):
                raise _as_error(event)
            if event is not None:
                return event
            if code is not None:
                raise errors.EngineError(f"the engine's process {_describe_exit(code)}")

    def stop(self) -> None:
        """Ends the child, which holds nothing worth saving. `receive` then raises."""
        self._child.kill()
        self._child.wait()

    def close(self) -> None:
        """Stops the child and frees the sockets, which no other thread may be using."""
        self.stop()
        if self._child.stdin is not None:
            self._child.stdin.close()
        self._channel.close()
        shutil.rmtree(self._folder, ignore_errors=True)


def _as_error(failure: wire.Failed) -> errors.ManyrailError:
    for kind in (errors.SettingsError, errors.CheckpointError, errors.PlatformError):
        if failure.kind == kind.__name__:
            return kind(failure.text)
    return errors.EngineError(f"the engine failed: {failure.kind}: {failure.text}")


def _describe_exit(code: int) -> str:
    if code == -9:
        return "was killed (signal 9), which often means that the machine ran out of memory"
    return f"was ended by signal {-code}" if code < 0 else f"exited with status {code}"
