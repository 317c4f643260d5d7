"""The names that a request's `model` may have: the model's own, and its LoRA adapters'."""

import time
from typing import Any

from manyrail.frontend.engine_client import EngineClient
from manyrail.frontend.params import LoRARequest
from manyrail.sdk.errors import ManyrailError, SettingsError
from manyrail.server.errors import ApiError
from manyrail.server.settings import ServerSettings


class ServedModels:
    """Resolves model names, and describes the models for `/v1/models`."""

    def __init__(self, client: EngineClient, settings: ServerSettings) -> None:
        self._client = client
        self._settings = settings
        self._names = settings.model_names()
        self._lora_requests = self._validate_lora_modules()
        self._created_time = int(time.time())

    def resolve_name(self, name: str | None) -> str:
        """Returns `name`, or the default name if none is given. Raises a 404 if it is unknown."""
        if not name:
            return self._names[0]
        if name not in self._names:
            served = ", ".join(self._names)
            raise ApiError(404, f"the model {name!r:.200} does not exist; try {served}", "model")
        return name

    def lora_request(self, name: str | None) -> LoRARequest | None:
        """Returns the adapter that a model name stands for, if any."""
        return self._lora_requests.get(self.resolve_name(name))

    def cards(self) -> list[dict[str, Any]]:
        """Returns the entries of `/v1/models`: each served name, then each LoRA adapter."""
        common_fields = {
            "object": "model",
            "created": self._created_time,
            "owned_by": "manyrail",
            "max_model_len": self._client.info.max_model_len,
        }
        served_names = self._settings.served_model_name
        cards = [
            {"id": name, "root": self._client.settings.model, "parent": None, **common_fields}
            for name in served_names
        ]
        for lora in self._settings.lora_modules:
            parent = lora.base_model_name or served_names[0]
            cards.append({"id": lora.name, "root": lora.path, "parent": parent, **common_fields})
        return cards

    def _validate_lora_modules(self) -> dict[str, LoRARequest]:
        """Validates the adapters of `--lora-modules`, and returns their requests by name."""
        lora_requests = {}
        for lora_int_id, module in enumerate(self._settings.lora_modules, start=1):
            lora_request = LoRARequest(module.name, lora_int_id, module.path)
            try:
                self._client.input_processor.validate_lora_request(lora_request)
            except ManyrailError as error:
                raise SettingsError(f"lora_modules: {error}") from None
            lora_requests[module.name] = lora_request
        return lora_requests
