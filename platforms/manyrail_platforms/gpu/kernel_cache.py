"""The folder in which Triton keeps compiled kernels between starts."""

import atexit
import contextlib
import logging
import os
import shutil
import tempfile
from pathlib import Path

logger = logging.getLogger("manyrail.platforms.gpu")


def ensure_writable_kernel_cache() -> None:
    """Gives Triton a temporary folder if it cannot write to its own, where it would fail."""
    # As Triton finds it. `Path.home` would raise for a user who has none.
    home = os.environ.get("TRITON_HOME") or os.path.expanduser("~")  # noqa: PTH111
    folder = Path(os.environ.get("TRITON_CACHE_DIR") or Path(home, ".triton", "cache")).absolute()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        logger.warning(
            "New kernels will be compiled again at every start, as %s cannot be written (%s); "
            "set TRITON_CACHE_DIR to a folder that can",
            folder,
            error.strerror,
        )
        os.environ["TRITON_CACHE_DIR"] = _temporary_overlay(folder)


def _temporary_overlay(folder: Path) -> str:
    """A writable folder that links to the kernels of a read-only one, such as an image's."""
    overlay = tempfile.mkdtemp(prefix="manyrail-kernels-")
    atexit.register(shutil.rmtree, overlay, ignore_errors=True)
    with contextlib.suppress(OSError):  # it may not even exist
        for kernel in folder.iterdir():
            Path(overlay, kernel.name).symlink_to(kernel)
    return overlay
