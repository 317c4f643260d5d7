"""The names that a request's `model` may have: the model's own, and its LoRA adapters'."""

import itertools
import threading
import time
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from manyrail.frontend.engine_client import EngineClient
from manyrail.frontend.params import LoRARequest
from manyrail.sdk.errors import ManyrailError, RequestError, SettingsError
from manyrail.server.errors import ApiError
from manyrail.server.lora_modules import LoRAModule
from manyrail.server.settings import ServerSettings

_MAX_NAMES_SHOWN = 16


@dataclass(frozen=True)
class _ServedAdapter:
    module: LoRAModule
    lora_request: LoRARequest
    is_from_runtime: bool = False


class ServedModels:
    """Resolves model names, and describes the models for `/v1/models`. It is thread-safe."""

    def __init__(self, client: EngineClient, settings: ServerSettings) -> None:
        self._client = client
        self._settings = settings
        self._lora_int_ids = itertools.count(1)
        self._update_lock = threading.Lock()
        # An update replaces the dict, so that readers need no lock.
        self._adapters = {module.name: self._validate(module) for module in settings.lora_modules}
        self._created_time = int(time.time())

    def resolve_name(self, name: str | None) -> str:
        """Returns `name`, or the default name if none is given. Raises a 404 if it is unknown."""
        self.lora_request(name)
        return name or self._settings.served_model_name[0]

    def lora_request(self, name: str | None) -> LoRARequest | None:
        """Returns the adapter that a model name stands for, if any. Raises as `resolve_name`."""
        if not name or name in self._settings.served_model_name:
            return None
        adapters = self._adapters
        if name not in adapters:
            served = ", ".join([*self._settings.served_model_name, *adapters][:_MAX_NAMES_SHOWN])
            raise ApiError(404, f"the model {name!r:.200} does not exist; try {served}", "model")
        return adapters[name].lora_request

    def cards(self) -> list[dict[str, Any]]:
        """Returns the entries of `/v1/models`: each served name, then each LoRA adapter."""
        common_fields = {
            "object": "model",
            "created": self._created_time,
            "owned_by": "manyrail",
            "max_model_len": self._client.info.max_model_len,
            # Anthropic's client reads these instead.
            "type": "model",
            "created_at": datetime.fromtimestamp(self._created_time, UTC).isoformat(),
            "lifecycle": "active",
            "max_input_tokens": self._client.info.max_model_len,
        }
        served_names = self._settings.served_model_name
        cards = [
            {"id": name, "root": self._client.settings.model, "parent": None, **common_fields}
            for name in served_names
        ]
        for adapter in self._adapters.values():
            lora = adapter.module
            parent = lora.base_model_name or served_names[0]
            cards.append({"id": lora.name, "root": lora.path, "parent": parent, **common_fields})
        return [card | {"display_name": card["id"]} for card in cards]

    def new_lora_request(self, name: str, path: str) -> LoRARequest:
        return LoRARequest(name, next(self._lora_int_ids), path)

    def check_can_add(self, name: str, may_replace: bool) -> None:
        """Raises `RequestError` if `add_adapter` would refuse this name now."""
        adapters = self._adapters
        if name in self._settings.served_model_name:
            raise RequestError(f"{name!r} is a name of the base model", "lora_name")
        if name in adapters and not may_replace:
            raise RequestError(
                f"the adapter {name!r} has already been loaded; set load_inplace to replace it",
                "lora_name",
            )
        num_others = sum(each.is_from_runtime for key, each in adapters.items() if key != name)
        if num_others >= self._settings.max_runtime_loras:
            raise RequestError(
                f"{num_others} adapters are loaded, which is max_runtime_loras; unload one first",
                "lora_name",
            )

    def add_adapter(self, module: LoRAModule, lora_request: LoRARequest, may_replace: bool) -> None:
        """Serves an adapter that has been validated."""
        adapter = _ServedAdapter(module, lora_request, is_from_runtime=True)
        with self._update_lock:
            self.check_can_add(module.name, may_replace)
            self._adapters = self._adapters | {module.name: adapter}

    def remove_adapter(self, name: str) -> None:
        """Stops serving an adapter to new requests. Raises a 404 if it is unknown."""
        with self._update_lock:
            if name not in self._adapters:
                raise ApiError(404, f"the adapter {name!r:.200} cannot be found", "lora_name")
            self._adapters = {key: each for key, each in self._adapters.items() if key != name}

    def _validate(self, module: LoRAModule) -> _ServedAdapter:
        lora_request = self.new_lora_request(module.name, module.path)
        try:
            self._client.input_processor.validate_lora_request(lora_request)
        except ManyrailError as error:
            raise SettingsError(f"lora_modules: {error}") from None
        return _ServedAdapter(module, lora_request)
