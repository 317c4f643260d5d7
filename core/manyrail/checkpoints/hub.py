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

from manyrail.checkpoints.hub_access import HubAccess
from manyrail.sdk.errors import CheckpointError

logger = logging.getLogger(__name__)

_PARALLEL_REQUESTS = 16


class Snapshot(NamedTuple):
    """The hub cache's folder for one commit of a repository, named after that commit."""

    folder: Path
    hub_failure: str | None = None
    """Why the hub was unreachable, if the folder holds only what an earlier run downloaded."""


class _SilentProgressBar(tqdm):  # type: ignore[type-arg]
    def __init__(self, *args: Any, name: str = "", **kwargs: Any) -> None:
        kwargs["disable"] = True
        super().__init__(*args, **kwargs)


def open_snapshot(
    access: HubAccess, repo_id: str, revision: str | None, names: Sequence[str], quiet: bool = True
) -> Snapshot | None:
    """Finds a revision's commit, by downloading the first of these files that it has.

    Returns None if it has none of them. If the hub fails, it falls back on the local cache.
    """
    failed: tuple[str, Exception] | None = None
    for name in names:
        try:
            # A download would fall back on the cache, and not say that the hub is down.
            url = huggingface_hub.hf_hub_url(repo_id, name, revision=revision)
            huggingface_hub.get_hf_file_metadata(url, token=access.token)
            path = _download(access, repo_id, revision, name, quiet)
            return Snapshot(_snapshot_folder(path, name))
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
    folder = _cached_folder(access, repo_id, revision, names)
    if folder is None:
        raise _fetch_error(f"{repo_id!r} is not a folder, and its {name}", failure) from failure
    if not isinstance(failure, errors.OfflineModeIsEnabled):
        logger.warning("Using the cached copy of %s: %s", repo_id, _describe_error(failure))
    return Snapshot(folder, _describe_error(failure))


def fetch(
    access: HubAccess, repo_id: str, folder: Path, name: str, quiet: bool = False
) -> Path | None:
    """Returns a file of the commit in `folder`, downloading it if needed; None if it is absent."""
    if (folder / name).is_file():
        return folder / name
    try:
        return _fetch(access, repo_id, folder, name, quiet)
    except Exception as error:
        raise _fetch_error(f"{repo_id}'s {name}", error) from error


def fetch_small_files(access: HubAccess, repo_id: str, folder: Path, names: Iterable[str]) -> None:
    """Downloads those of the files that exist. Most do not, so the requests run in parallel."""
    with ThreadPoolExecutor(_PARALLEL_REQUESTS) as pool:
        list(pool.map(lambda name: fetch(access, repo_id, folder, name, quiet=True), names))


def list_gguf_files(access: HubAccess, repo_id: str, revision: str | None) -> list[str]:
    """Lists the repository's files or, if the hub fails, its GGUF files in the local cache."""
    try:
        return huggingface_hub.list_repo_files(repo_id, revision=revision, token=access.token)
    except Exception as error:
        if cached := _cached_gguf_files(access, repo_id, revision):
            return cached
        raise CheckpointError(
            f"the files of {repo_id!r} could not be listed: {_describe_error(error)}; "
            f"the name {repo_id}/FILE.gguf needs no listing"
        ) from error


def _fetch(access: HubAccess, repo_id: str, folder: Path, name: str, quiet: bool) -> Path | None:
    commit = folder.name
    cached = huggingface_hub.try_to_load_from_cache(repo_id, name, access.cache_dir, commit)
    if cached is huggingface_hub._CACHED_NO_EXIST:
        return None
    try:
        return _download(access, repo_id, commit, name, quiet)
    except errors.RemoteEntryNotFoundError:
        return None
    except errors.LocalEntryNotFoundError as error:
        if _is_plain_404(error.__cause__):
            return None
        raise


def _download(
    access: HubAccess, repo_id: str, revision: str | None, name: str, quiet: bool
) -> Path:
    shows_progress = not quiet and sys.stderr.isatty()
    path = huggingface_hub.hf_hub_download(
        repo_id,
        name,
        revision=revision,
        tqdm_class=None if shows_progress else _SilentProgressBar,
        **access.keywords,
    )
    return Path(path)


def _snapshot_folder(path: Path, name: str) -> Path:
    return path.parents[len(Path(name).parts) - 1]


def _cached_folder(
    access: HubAccess, repo_id: str, revision: str | None, names: Sequence[str]
) -> Path | None:
    for name in names:
        with suppress(ValueError, OSError):  # a name that is not valid is not cached
            path = huggingface_hub.try_to_load_from_cache(repo_id, name, access.cache_dir, revision)
            if isinstance(path, str):
                return _snapshot_folder(Path(path), name)
    return None


def _cached_gguf_files(access: HubAccess, repo_id: str, revision: str | None) -> list[str]:
    try:
        folder = huggingface_hub.snapshot_download(
            repo_id, revision=revision, allow_patterns=[], local_files_only=True, **access.keywords
        )
    except (ValueError, OSError):
        return []
    return [str(path.relative_to(folder)) for path in Path(folder).rglob("*.gguf")]


def _is_plain_404(error: BaseException | None) -> bool:
    """Whether it is a mirror's bare 404. The hub's own says if a file or a repository is absent."""
    return type(error) is errors.HfHubHTTPError and error.response.status_code == 404


def _fetch_error(what: str, error: Exception) -> CheckpointError:
    return CheckpointError(f"{what} could not be fetched from the hub: {_describe_error(error)}")


def _describe_error(error: BaseException) -> str:
    if isinstance(error, errors.LocalEntryNotFoundError):  # it always blames the connection
        error = error.__cause__ or error
    if isinstance(error, errors.OfflineModeIsEnabled):
        return "HF_HUB_OFFLINE is set"
    is_http = isinstance(error, errors.HfHubHTTPError)
    text = str(error) if is_http else f"{type(error).__name__}: {error}"
    return " ".join(text.split())
