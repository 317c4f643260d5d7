"""Validates that a request's LoRA adapter fits the model. Imports no torch."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from pathlib import Path

from manyrail.checkpoints.hub_access import HubAccess
from manyrail.checkpoints.lora.loader import (
    ADAPTER_FILES,
    download_adapter,
    local_folder,
    read_adapter,
)
from manyrail.checkpoints.model_config import ModelConfig
from manyrail.config.engine import EngineSettings
from manyrail.frontend.params import LoRARequest
from manyrail.frontend.validation.fields import check_text, raise_invalid
from manyrail.sdk.errors import CheckpointError, RequestError
from manyrail.sdk.step import Adapter

_PARAM = "lora_request"
_CACHE_SIZE = 4096


class LoRAValidator:
    """Resolves a `LoRARequest` to a local folder, and validates the adapter in it.

    An adapter's files are read once, and again only when they change.
    """

    def __init__(self, settings: EngineSettings, model_config: ModelConfig) -> None:
        def read_digest(folder: Path, _file_stats: object) -> str:
            """Validates the adapter and hashes it. `_file_stats` is only part of the cache key."""
            stored = read_adapter(folder, model_config, settings.max_lora_rank)
            if stored.changes_vision_tower:
                self._text_only_digests.add(stored.digest)
            return stored.digest

        self._is_enabled = settings.enable_lora
        self._access = HubAccess.of(settings)
        download = partial(download_adapter, self._access)
        self._download = lru_cache(_CACHE_SIZE)(download)  # or each request asks the hub
        self._read_digest = lru_cache(_CACHE_SIZE)(read_digest)
        self._known_local_paths: set[str] = set()
        self._text_only_digests: set[str] = set()

    def __call__(self, lora_request: object) -> Adapter | None:
        """Returns the engine's form of a `LoRARequest`, or None for None. Raises `RequestError`."""
        if lora_request is None:
            return None
        if not isinstance(lora_request, LoRARequest):
            raise_invalid(_PARAM, "a LoRARequest", lora_request)
        self._check_is_enabled(_PARAM)
        name = check_text(_PARAM, lora_request.lora_name)
        path = _check_path(lora_request.lora_path)
        with _refusing(name, _PARAM):
            folder = self._local_folder(path) or self._download(path)
            digest = self._read_digest(folder, _file_stats(folder))
        return Adapter(name, str(folder), digest)

    def validate_afresh(self, name: str, path: str, param: str) -> Path:
        """Validates an adapter, and returns its folder. The hub is asked for its latest files."""
        self._check_is_enabled(param)
        with _refusing(name, param):
            folder = self._local_folder(path) or download_adapter(self._access, path)
            self._read_digest(folder, _file_stats(folder))
        return folder

    def check_takes_images(self, adapter: Adapter) -> None:
        if adapter.digest in self._text_only_digests:
            raise RequestError(
                f"the adapter {adapter.name!r} takes no images, as it changes the vision tower and "
                "only the language model is adapted; merge it into the model",
                _PARAM,
            )

    def _check_is_enabled(self, param: str) -> None:
        if not self._is_enabled:
            raise RequestError(f"{param} needs enable_lora", param)

    def _local_folder(self, path: str) -> Path | None:
        """Returns None for a name on the hub."""
        folder = local_folder(path)
        if folder is not None:
            if not Path(path).is_absolute():  # only then could it be taken for a hub name
                self._known_local_paths.add(path)
            return folder
        # A deleted folder must not fall back to an unrelated hub repository of the same name.
        if path in self._known_local_paths:
            raise CheckpointError(f"the folder {path!r} is gone")
        return None


@contextmanager
def _refusing(name: str, param: str) -> Iterator[None]:
    try:
        yield
    except (CheckpointError, OSError) as error:
        raise RequestError(f"the adapter {name!r} is refused: {error}", param) from None


def _check_path(path: object) -> str:
    return check_text(_PARAM, str(path) if isinstance(path, Path) else path)


def _file_stats(folder: Path) -> tuple[object, ...]:
    """Returns a key that changes whenever an adapter file is written, replaced or removed."""
    paths = [folder / name for name in ADAPTER_FILES]
    stats = [path.stat() for path in paths if path.is_file()]
    return tuple(
        (stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
        for stat in stats
    )
