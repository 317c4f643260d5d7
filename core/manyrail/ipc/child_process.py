"""Starts child processes that never outlive their parent.

The parent calls `start_child`, and the child calls `exit_with_parent`. When the parent dies:

- A socket between the two closes. A thread of the child sees that, removes the child's private
  folder and exits.
- That thread cannot run if the child is stopped, or hangs in native code with the GIL held. On
  Linux, `PR_SET_PDEATHSIG` resumes the stopped child, and kills the hung one.
"""

import ctypes
import fcntl
import os
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import NoReturn

from manyrail.sdk.errors import CheckpointError, ManyrailError, PlatformError, SettingsError

ChildProcess = subprocess.Popen[bytes]

_SOCKET_FD_VARIABLE = "_MANYRAIL_PARENT_SOCKET_FD"
_PR_SET_PDEATHSIG = 1
_MAX_TEMP_PATH_BYTES = 60  # a socket's whole path must fit in about 100 bytes


class ChildFailedError(Exception):
    """How a child ended, as `describe_exit` says it, and the last line of its standard error."""

    def __init__(self, ending: str, last_error: str) -> None:
        super().__init__(f"{ending}: {last_error}")
        self.last_error = last_error


def make_private_folder() -> Path:
    """Creates a temporary folder for sockets, which only this user can enter."""
    is_short_enough = len(os.fsencode(tempfile.gettempdir())) <= _MAX_TEMP_PATH_BYTES
    return Path(tempfile.mkdtemp(prefix="manyrail-", dir=None if is_short_enough else "/tmp"))


def start_child(
    module: str,
    *arguments: object,
    env: Mapping[str, str] | None = None,
    stdin: int = subprocess.DEVNULL,
    stdout: int | None = None,
    stderr: int | None = None,
    new_session: bool = True,
) -> ChildProcess:
    """Runs `python -m module`, which must call `exit_with_parent`. Any thread may call this.

    Unlike `multiprocessing`, it does not run the user's script again. A child in a new session
    gets no Ctrl-C from the terminal.
    """
    command = [sys.executable, "-P", "-m", module, *map(str, arguments)]
    child_env = dict(os.environ if env is None else env)
    started: Future[ChildProcess] = Future()
    parent_fd, child_fd = _open_socket_pair()
    child_env[_SOCKET_FD_VARIABLE] = str(child_fd)

    # Linux sends the parent-death signal when the spawning *thread* exits, and the caller's may
    # exit early. So each child is spawned by a thread that lives as long as it does.
    def spawn_and_wait() -> None:
        try:
            child = subprocess.Popen(
                command,
                env=child_env,
                pass_fds=[child_fd],
                stdin=stdin,
                stdout=stdout,
                stderr=stderr,
                start_new_session=new_session,
            )
            started.set_result(child)
        except Exception as error:
            started.set_exception(error)
        os.close(child_fd)
        _wait_until_closed(parent_fd)
        os.close(parent_fd)

    threading.Thread(target=spawn_and_wait, name="manyrail-child-process", daemon=True).start()
    return started.result()


def ask_child(module: str, *arguments: object, request: bytes = b"") -> bytes:
    """Runs a child to its end, and returns the last line that it printed.

    It reads `request` from stdin, which unlike its arguments no other user can see. Code that it
    imports may print other lines first. Raises `ChildFailedError`.
    """
    pipe = subprocess.PIPE
    with start_child(module, *arguments, stdin=pipe, stdout=pipe, stderr=pipe) as child:
        try:
            stdout, stderr = child.communicate(request)
        except BaseException:  # such as Ctrl-C, which the child ignores
            child.kill()
            raise
    if child.returncode:
        last_error = stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise ChildFailedError(describe_exit(child.returncode), last_error)
    return stdout.splitlines()[-1]


def exit_with_parent(folder: Path | None = None) -> None:
    """Makes this child remove `folder` and exit when its parent dies.

    Call it from the main thread.
    """
    # Service managers signal every process at once. The parent drains, and then kills this one.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    socket_fd = int(os.environ.pop(_SOCKET_FD_VARIABLE))
    os.set_inheritable(socket_fd, False)
    is_monitoring = threading.Event()

    def monitor_parent() -> None:
        _set_parent_death_signal(signal.SIGCONT)  # so that a stopped child gets to clean up
        is_monitoring.set()
        _wait_until_closed(socket_fd)
        _clean_up_and_exit(folder)

    _kill_soon_after_parent_death()
    threading.Thread(target=monitor_parent, name="manyrail-parent-monitor", daemon=True).start()
    is_monitoring.wait()
    # If the parent died before the signals were set, none will come.
    if _wait_until_closed(socket_fd, timeout_ms=0):
        _clean_up_and_exit(folder)


def describe_exit(returncode: int) -> str:
    """Says how a process ended, as the rest of a sentence that begins with its name."""
    if returncode == -signal.SIGKILL:
        return "was killed (signal 9), which often means that the machine ran out of memory"
    if returncode < 0:
        return f"was ended by signal {-returncode}"
    return f"exited with status {returncode}"


def rebuild_user_error(error_type: str, message: str) -> ManyrailError | None:
    """Rebuilds a child's error from its class name, if it is one that the user can fix."""
    for error_class in (SettingsError, CheckpointError, PlatformError):
        if error_class.__name__ == error_type:
            return error_class(message)
    return None


def _set_parent_death_signal(number: signal.Signals) -> None:
    """Has Linux signal this process when its parent dies. Each thread can ask for one signal."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(number))


def _kill_soon_after_parent_death() -> None:
    """Kills this process three seconds after its parent dies, even if no Python code can run.

    SIGKILL would leave no time to remove the folder, and a Python handler needs the GIL. So the
    handler is C's `alarm(seconds)`, whose argument is then the signal's number: SIGQUIT is 3.
    """
    if sys.platform == "linux":
        libc = ctypes.CDLL(None)
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        libc.signal(signal.SIGQUIT, libc.alarm)
        _set_parent_death_signal(signal.SIGQUIT)


def _open_socket_pair() -> tuple[int, int]:
    """Opens two connected sockets. Nothing is sent on them: each end only sees the other close."""
    first, second = socket.socketpair()
    with first, second:
        # From 3 up, so that neither takes the place of a standard stream that the user has closed.
        return (
            fcntl.fcntl(first, fcntl.F_DUPFD_CLOEXEC, 3),
            fcntl.fcntl(second, fcntl.F_DUPFD_CLOEXEC, 3),
        )


def _wait_until_closed(socket_fd: int, timeout_ms: int | None = None) -> bool:
    """Waits for the process at the other end to exit. Returns False if the timeout comes first."""
    poller = select.poll()
    poller.register(socket_fd, select.POLLIN)
    return bool(poller.poll(timeout_ms))


def _clean_up_and_exit(folder: Path | None) -> NoReturn:
    if folder is not None:
        shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)
