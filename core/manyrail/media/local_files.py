"""Reads images from the one folder that the operator has opened to requests."""

import os
import stat
from pathlib import Path
from urllib.parse import unquote

from manyrail.media.errors import check_num_bytes
from manyrail.sdk.errors import RequestError, SettingsError


class LocalFiles:
    """The files under `allowed_local_media_path`. Without that setting, there are none."""

    def __init__(self, folder: str | None, max_bytes: int) -> None:
        self._root = Path(os.path.realpath(Path(folder).expanduser())) if folder else None
        self._max_bytes = max_bytes
        if self._root is not None and not self._root.is_dir():
            raise SettingsError(f"allowed_local_media_path must be a folder, not {folder!r}")

    def read(self, path: Path) -> bytes:
        if self._root is None:
            raise RequestError(
                "local files are read only under allowed_local_media_path, which is not set"
            )
        try:
            relative = Path(os.path.realpath(path)).relative_to(self._root)
            data = _read_regular_file(self._root, relative, self._max_bytes + 1)
        except (OSError, ValueError, RecursionError):
            # One error for every cause, so that nobody learns which files exist elsewhere.
            raise RequestError("there is no such file under allowed_local_media_path") from None
        check_num_bytes(len(data), self._max_bytes)
        return data


def file_url_to_path(url: str) -> Path:
    location = url.partition(":")[2]
    if location.startswith("//localhost/"):
        location = location.removeprefix("//localhost")
    location = location.removeprefix("//")
    if not location.startswith("/"):
        raise RequestError("a file URL must have the form file:///absolute/path")
    return Path(unquote(location))


def _read_regular_file(root: Path, relative: Path, max_bytes: int) -> bytes:
    """Follows no symbolic link, so one that was made since the path was resolved leads nowhere."""
    descriptor = os.open(root, os.O_RDONLY)
    try:
        for name in relative.parts:
            parent = descriptor
            # Without O_NONBLOCK, opening a named pipe would wait for a writer.
            descriptor = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=parent)
            os.close(parent)
        if not stat.S_ISREG(os.fstat(descriptor).st_mode):
            raise OSError("not a regular file")
        with open(descriptor, "rb", closefd=False) as file:
            return file.read(max_bytes)
    finally:
        os.close(descriptor)
