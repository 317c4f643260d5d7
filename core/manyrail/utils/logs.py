"""Sets logging up: a default for a library's caller, and all of it for our own processes."""

import json
import logging
import os
import sys
import threading
from contextvars import ContextVar
from datetime import UTC, datetime
from types import TracebackType
from typing import Literal, Protocol, get_args

from manyrail.sdk.errors import SettingsError

LogLevel = Literal["debug", "info", "warning", "error", "critical"]
LogFormat = Literal["text", "json"]

# Child processes inherit the set-up through these.
_LEVEL_VARIABLE = "MANYRAIL_LOG_LEVEL"
_FORMAT_VARIABLE = "MANYRAIL_LOG_FORMAT"
# Without these, Ray would put its own words around a worker's JSON lines, and the hub draw bars.
_JSON_ENVIRONMENT = {
    "RAY_DISABLE_WORKER_LOG_PREFIX": "1",
    "RAY_DEDUP_LOGS": "0",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
}

logger = logging.getLogger("manyrail")


class _Request(Protocol):
    request_id: str


current_request: ContextVar[_Request | None] = ContextVar("current_request", default=None)
"""Its id goes on every line. It is not the id itself, which the request's body may change."""


class _Handler(logging.StreamHandler):  # type: ignore[type-arg]
    """Writes text or JSON to stderr. A record's `fields`, if any, become keys of the JSON."""

    def __init__(self, source: str = "") -> None:
        super().__init__()
        self.log_format = current_log_format()
        self._source = source
        self._text_formatter = logging.Formatter(datefmt="%H:%M:%S")

    def format(self, record: logging.LogRecord) -> str:
        request = current_request.get()
        request_id = request.request_id if request else ""
        if self.log_format == "json":
            return self._format_json(record, request_id)
        time = self._text_formatter.formatTime(record, self._text_formatter.datefmt)
        tags = "".join(f"[{tag}] " for tag in (self._source, request_id) if tag)
        return f"{time} {record.levelname} {tags}{self._text_formatter.format(record)}"

    def _format_json(self, record: logging.LogRecord, request_id: str) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname,
            "logger": record.name,
            "pid": record.process,
            "message": record.getMessage(),
        }
        if self._source:
            entry["source"] = self._source
        if request_id:
            entry["request_id"] = request_id
        if record.exc_info:
            entry["exception"] = self._text_formatter.formatException(record.exc_info)
        return json.dumps(entry | getattr(record, "fields", {}), default=str)


def ensure_logging() -> None:
    """Logs to stderr, unless the application has set logging up itself."""
    if logger.hasHandlers():
        return
    handler = _Handler()
    # If the application sets logging up later, its handlers take over.
    handler.addFilter(lambda _: not logging.getLogger().handlers)
    logger.addHandler(handler)
    if logger.level == logging.NOTSET:
        logger.setLevel(_log_level())


def configure_logging(
    level: LogLevel | None = None, log_format: LogFormat | None = None, source: str = ""
) -> None:
    """Gives one level and format to all that this process and its children log.

    That includes libraries, warnings and uncaught exceptions, so it is only for a process of our
    own. None leaves a choice to the environment. `source` names the process, as in "replica 1".
    """
    if level:
        os.environ[_LEVEL_VARIABLE] = level
    if log_format:
        os.environ[_FORMAT_VARIABLE] = log_format
    if current_log_format() == "json":
        for name, value in _JSON_ENVIRONMENT.items():
            os.environ.setdefault(name, value)
    lowest_level = _log_level()
    handler = _Handler(source)
    handler.addFilter(lambda record: record.levelno >= lowest_level)
    _replace_console_handlers(handler)
    logging.lastResort = handler  # for the libraries that have none
    for name in ("manyrail", "py.warnings"):
        logging.getLogger(name).addHandler(handler)
        logging.getLogger(name).propagate = False
    logger.setLevel(lowest_level)

    logging.captureWarnings(True)
    sys.excepthook = _log_uncaught
    threading.excepthook = lambda info: _log_uncaught(
        info.exc_type, info.exc_value, info.exc_traceback
    )


def current_log_format() -> str:
    """Returns "text" or "json"."""
    return _read_choice(_FORMAT_VARIABLE, get_args(LogFormat), default="text")


def logging_environment() -> dict[str, str]:
    """Returns the variables that give a process on another machine this one's set-up."""
    names = (_LEVEL_VARIABLE, _FORMAT_VARIABLE)
    return {name: os.environ[name] for name in names if name in os.environ}


def _log_level() -> int:
    name = _read_choice(_LEVEL_VARIABLE, get_args(LogLevel), default="info")
    return logging.getLevelNamesMapping()[name.upper()]


def _read_choice(variable: str, choices: tuple[str, ...], default: str) -> str:
    value = os.environ.get(variable) or default
    if value.lower() not in choices:
        raise SettingsError(f"{variable} is {value!r}; the choices are: {', '.join(choices)}")
    return value.lower()


def _replace_console_handlers(replacement: logging.Handler) -> None:
    """Takes the place of the handlers that torch, transformers and others add when imported."""

    def replace(handler: logging.Handler) -> logging.Handler:
        return replacement if getattr(handler, "stream", None) is sys.stderr else handler

    class Logger(logging.Logger):
        def addHandler(self, hdlr: logging.Handler) -> None:  # noqa: N802
            super().addHandler(replace(hdlr))

    logging.setLoggerClass(Logger)
    for existing in list(logging.root.manager.loggerDict.values()):
        if isinstance(existing, logging.Logger):
            existing.handlers = list(dict.fromkeys(map(replace, existing.handlers)))


def _log_uncaught(
    kind: type[BaseException], error: BaseException | None, _traceback: TracebackType | None
) -> None:
    if kind is not SystemExit:  # which ends a thread silently
        logger.critical("Uncaught %s", kind.__name__, exc_info=error)
