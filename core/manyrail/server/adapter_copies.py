"""Temporary copies of LoRA adapters.

A server holds a lock on each of its copies. One without a lock is from a server that was killed.
"""

import contextlib
import fcntl
import os
import shutil
import tempfile
from pathlib import Path

from manyrail.checkpoints.lora.loader import ADAPTER_FILES

_PREFIX = "manyrail-lora-"
_OPEN_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


class AdapterCopy:
    """An adapter's files in a new folder, until `remove`. Raises `OSError`."""

    def __init__(self, original: Path) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix=_PREFIX))
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(shutil.rmtree, self.folder, ignore_errors=True)
            descriptor = os.open(self.folder, _OPEN_FOLDER)
            cleanup.callback(os.close, descriptor)
            with contextlib.suppress(OSError):  # without locks, none is taken for abandoned either
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            for file_name in ADAPTER_FILES:
                shutil.copyfile(original / file_name, self.folder / file_name)
            self._cleanup = cleanup.pop_all()

    def remove(self) -> None:
        self._cleanup.close()


def remove_abandoned_copies() -> None:
    """Removes the copies that no running server holds."""
    for folder in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError), contextlib.ExitStack() as cleanup:
            descriptor = os.open(folder, _OPEN_FOLDER)
            cleanup.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            names = {path.name for path in folder.iterdir()}
            # An empty folder may be about to be locked, and one with other files is not a copy.
            if names and names.issubset(ADAPTER_FILES):
                shutil.rmtree(folder)
