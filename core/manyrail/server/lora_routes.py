"""`/v1/load_lora_adapter` and `/v1/unload_lora_adapter`.

They change only what a name stands for. Each request tells its replica which files to load, and
slots and cached blocks go by the digest of those.
"""

import logging
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import ClassVar

from manyrail.frontend.engine_client import EngineClient
from manyrail.frontend.params import LoRARequest
from manyrail.frontend.validation.fields import raise_invalid
from manyrail.server.adapter_copies import AdapterCopy, remove_abandoned_copies
from manyrail.server.api import ParsedRequest, RequestParser
from manyrail.server.context import RequestContext
from manyrail.server.errors import ApiError
from manyrail.server.lora_modules import LoRAModule
from manyrail.server.protocol import OpenAIRequest
from manyrail.server.served_models import ServedModels
from manyrail.server.settings import ServerSettings

logger = logging.getLogger(__name__)

_MAX_NAME_LENGTH = 256
_MAX_PATH_LENGTH = 4096


class LoadAdapterRequest(OpenAIRequest):
    """The body of `/v1/load_lora_adapter`."""

    unsupported_fields: ClassVar[dict[str, tuple[object, ...]]] = {"is_3d_lora_weight": (False,)}

    lora_name: str
    lora_path: str
    load_inplace: bool = False


class UnloadAdapterRequest(OpenAIRequest):
    """The body of `/v1/unload_lora_adapter`."""

    unsupported_fields: ClassVar[dict[str, tuple[object, ...]]] = {}

    lora_name: str


class RuntimeLoRAUpdater:
    """Adds, replaces and removes served adapters. Its replies are vLLM's, in plain text."""

    def __init__(
        self, client: EngineClient, settings: ServerSettings, models: ServedModels
    ) -> None:
        self._validate = client.input_processor.validate_lora_request
        self._models = models
        self._workers_are_local = client.settings.distributed_executor_backend != "ray"
        remove_abandoned_copies()
        if not settings.api_key:
            logger.warning("There is no API key, so any client can load and replace adapters")

    @property
    def routes(self) -> Mapping[str, RequestParser[str]]:
        return {
            "/v1/load_lora_adapter": self._parse_load,
            "/v1/unload_lora_adapter": self._parse_unload,
        }

    def _parse_load(self, request_json: object, _context: RequestContext) -> ParsedRequest[str]:
        body = LoadAdapterRequest.from_json(request_json)
        _check_printable("lora_name", body.lora_name, _MAX_NAME_LENGTH)
        _check_printable("lora_path", body.lora_path, _MAX_PATH_LENGTH)
        return ParsedRequest(lambda _images: self._load(body))

    def _parse_unload(self, request_json: object, _context: RequestContext) -> ParsedRequest[str]:
        body = UnloadAdapterRequest.from_json(request_json)
        _check_printable("lora_name", body.lora_name, _MAX_NAME_LENGTH)
        return ParsedRequest(lambda _images: self._unload(body.lora_name))

    def _load(self, body: LoadAdapterRequest) -> str:
        name = body.lora_name
        self._models.check_can_add(name, body.load_inplace)  # before anything is downloaded
        folder = self._validate.validate_afresh(name, body.lora_path, "lora_path")
        if self._workers_are_local:
            lora_request = self._copy_adapter(name, folder)
        else:
            lora_request = self._models.new_lora_request(name, str(folder))
        self._validate(lora_request)  # its files may have changed meanwhile
        module = LoRAModule(name=name, path=body.lora_path)
        self._models.add_adapter(module, lora_request, body.load_inplace)
        logger.info("Loaded the adapter %r from %r", name, body.lora_path)
        return f"Success: LoRA adapter '{name}' added successfully."

    def _unload(self, name: str) -> str:
        self._models.remove_adapter(name)
        logger.info("Unloaded the adapter %r", name)
        return f"Success: LoRA adapter '{name}' removed successfully."

    def _copy_adapter(self, name: str, folder: Path) -> LoRARequest:
        """Copies an adapter to a folder that lasts for as long as the result is referred to.

        A trainer overwrites or deletes its folder, while requests that wait still need the files.
        """
        try:
            copy = AdapterCopy(folder)
        except OSError as error:
            raise ApiError(500, f"the adapter {name!r} could not be copied: {error}") from None
        lora_request = self._models.new_lora_request(name, str(copy.folder))
        weakref.finalize(lora_request, copy.remove)
        return lora_request


def _check_printable(param: str, text: str, max_length: int) -> None:
    """Names and paths go into logs and metrics, where a control character could forge a line."""
    if not (text.strip() and text.isprintable() and len(text) <= max_length):
        raise_invalid(param, f"1 to {max_length} printable characters", text)
