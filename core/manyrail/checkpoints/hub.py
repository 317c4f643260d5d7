"""Downloads from the Hugging Face hub, file by file: a mirror may offer no listing.

Only a 404 means that a file is absent. Any other failure is reported with its own cause.
"""

import logging
import sys
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub
from huggingface_hub import errors
from tqdm.auto import tqdm

from manyrail.sdk.errors import CheckpointError

logger = logging.getLogger(__name__)

_PARALLEL_REQUESTS = 16


class Snapshot(NamedTuple):
    """The cache's folder for one commit of a repository. It is named after that commit."""

    folder: Path
    hub_failure: str | None = None
    """Why the hub could not be asked, if the folder is only what an earlier run left."""


class _Silent(tqdm):  # type: ignore[type-arg]
    def __init__(self, *args: Any, name: str = "", **kwargs: Any) -> None:
        kwargs["disable"] = True
        super().__init__(*args, **kwargs)


def open_snapshot(
    repo_id: str, revision: str | None, names: Sequence[str], quiet: bool = True
) -> Snapshot | None:
    """Finds a revision's commit, by downloading the first of these files that it has.

    None if it has none of them. If the hub fails, the cache answers where it can.
    """
    failed: tuple[str, Exception] | None = None
    for name in names:
        try:
            # A download would fall back on the cache, and not say that the hub is down.
            url = huggingface_hub.hf_hub_url(repo_id, name, revision=revision)
            huggingface_hub.get_hf_file_metadata(url)
            return Snapshot(_folder_of(_download(repo_id, revision, name, quiet), name))
        except errors.RemoteEntryNotFoundError:
            continue
        except Exception as error:  # the hub's errors, and its HTTP client's, share no base
            if not _is_plain_404(error):
                failed = name, error
                break
            failed = failed or (name, error)
    if failed is None:
        return None
    name, failure = failed
    if (folder := _cached_folder(repo_id, revision, names)) is None:
        raise _fetch_error(f"{repo_id!r} is not a folder, and its {name}", failure) from failure
    if not isinstance(failure, errors.OfflineModeIsEnabled):
        logger.warning("Using the cached copy of %s: %s", repo_id, _reason(failure))
    return Snapshot(folder, _reason(failure))


def fetch(repo_id: str, folder: Path, name: str, quiet: bool = False) -> Path | None:
    """A file from the commit that `folder` holds; None if that commit has no such file."""
    if (folder / name).is_file():
        return folder / name
    try:
        return _fetch(repo_id, folder, name, quiet)
    except Exception as error:
        raise _fetch_error(f"{repo_id}'s {name}", error) from error


def fetch_small_files(repo_id: str, folder: Path, names: Iterable[str]) -> None:
    """Those of them that exist. Most do not, so they are asked for at once."""
    with ThreadPoolExecutor(_PARALLEL_REQUESTS) as pool:
        list(pool.map(lambda name: fetch(repo_id, folder, name, quiet=True), names))


def list_gguf_files(repo_id: str, revision: str | None) -> list[str]:
    """Those on the hub or, if it fails, those in the cache."""
    try:
        return huggingface_hub.list_repo_files(repo_id, revision=revision)
    except Exception as error:
        if cached := _cached_gguf_files(repo_id, revision):
            return cached
        raise CheckpointError(
            f"the files of {repo_id!r} could not be listed: {_reason(error)}; "
            f"the name {repo_id}/FILE.gguf needs no listing"
        ) from error


def _fetch(repo_id: str, folder: Path, name: str, quiet: bool) -> Path | None:
    commit = folder.name
    cached = huggingface_hub.try_to_load_from_cache(repo_id, name, revision=commit)
    if cached is huggingface_hub._CACHED_NO_EXIST:
        return None
    try:
        return _download(repo_id, commit, name, quiet)
    except errors.RemoteEntryNotFoundError:
        return None
    except errors.LocalEntryNotFoundError as error:
        if _is_plain_404(error.__cause__):
            return None
        raise


def _download(repo_id: str, revision: str | None, name: str, quiet: bool) -> Path:
    shows_progress = not quiet and sys.stderr.isatty()
    path = huggingface_hub.hf_hub_download(
        repo_id, name, revision=revision, tqdm_class=None if shows_progress else _Silent
    )
    return Path(path)


def _folder_of(path: Path, name: str) -> Path:
    return path.parents[len(Path(name).parts) - 1]


def _cached_folder(repo_id: str, revision: str | None, names: Sequence[str]) -> Path | None:
    for name in names:
        with suppress(ValueError, OSError):  # a name that is not valid is not cached
            path = huggingface_hub.try_to_load_from_cache(repo_id, name, revision=revision)
            if isinstance(path, str):
                return _folder_of(Path(path), name)
    return None


def _cached_gguf_files(repo_id: str, revision: str | None) -> list[str]:
    try:
        folder = huggingface_hub.snapshot_download(
            repo_id, revision=revision, allow_patterns=[], local_files_only=True
        )
    except (ValueError, OSError):
        return []
    return [str(path.relative_to(folder)) for path in Path(folder).rglob("*.gguf")]


def _is_plain_404(error: BaseException | None) -> bool:
    """A mirror's "not found". The hub's own also says whether it means a file or a repository."""
    return type(error) is errors.HfHubHTTPError and error.response.status_code == 404


def _fetch_error(what: str, error: Exception) -> CheckpointError:
    return CheckpointError(f"{what} could not be fetched from the hub: {_reason(error)}")


def _reason(error: BaseException) -> str:
    if isinstance(error, errors.LocalEntryNotFoundError):  # it always blames the connection
        error = error.__cause__ or error
    if isinstance(error, errors.OfflineModeIsEnabled):
        return "HF_HUB_OFFLINE is set"
    is_http = isinstance(error, errors.HfHubHTTPError)
    return " ".join((str(error) if is_http else f"{type(error).__name__}: {error}").split())
