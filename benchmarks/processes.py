"""Runs servers on loopback for the duration of a measurement."""

import contextlib
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

_START_TIMEOUT_SECONDS = 300


@dataclass(frozen=True)
class Server:
    """A running server. Its CPU time and memory include those of its child processes."""

    url: str
    pid: int
    log: Path

    def cpu_seconds(self) -> float:
        return sum(cpu_seconds_of(process) for process in self._processes())

    def resident_bytes(self) -> int:
        return sum(process.memory_info().rss for process in self._processes())

    def pids(self) -> list[int]:
        return [process.pid for process in self._processes()]

    def _processes(self) -> list[psutil.Process]:
        parent = psutil.Process(self.pid)
        return [parent, *parent.children(recursive=True)]


def cpu_seconds_of(process: psutil.Process) -> float:
    times = process.cpu_times()
    return times.user + times.system


def manyrail_command(model: str, *flags: str) -> list[str]:
    return [sys.executable, "-m", "manyrail", "serve", model, *flags]


@contextlib.contextmanager
def serving(command: list[str]) -> Iterator[Server]:
    """Starts a command that takes `--port`, and waits until it is healthy."""
    with socket.create_server(("127.0.0.1", 0)) as probe_socket:
        port = probe_socket.getsockname()[1]
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen([*command, "--port", str(port)], stdout=log, stderr=log) as process,
    ):
        server = Server(f"http://127.0.0.1:{port}", process.pid, Path(log.name))
        try:
            deadline = time.monotonic() + _START_TIMEOUT_SECONDS
            while not _is_healthy(server.url):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"{command[0]} did not start:\n{server.log.read_text()}")
                time.sleep(0.02)
            yield server
        finally:
            process.terminate()


def _is_healthy(url: str) -> bool:
    try:
        with urllib.request.urlopen(f"{url}/health", timeout=10):
            return True
    except OSError:
        return False
