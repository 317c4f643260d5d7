"""The errors that Manyrail raises on purpose. Each message names the cause."""


class ManyrailError(Exception):
    """The base class of Manyrail's errors."""


class SettingsError(ManyrailError, ValueError):
    """A setting is unknown, malformed, or cannot be honoured."""


class UnsupportedModelError(SettingsError):
    """A platform that runs models whole cannot run this one, or not with these settings."""


class CheckpointError(ManyrailError, ValueError):
    """A model's files are missing, damaged or of an unsupported kind."""


class RequestError(ManyrailError, ValueError):
    """A request was refused. `param` names the field at fault, where there is one."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class PlatformError(ManyrailError, RuntimeError):
    """A platform or plugin cannot be used."""


class EngineError(ManyrailError, RuntimeError):
    """The engine is closed, or its process has died."""
