"""OpenAI's batch files: JSON Lines in, JSON Lines out."""

import fcntl
import io
import json
import os
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from manyrail.sdk.errors import RequestError, SettingsError
from manyrail.server.errors import ApiError
from manyrail.server.schemas import parse_json

CustomId = str | int

_ROW_START = b'{"id": "batch_req_'


@dataclass(frozen=True)
class BatchLine:
    """A request; or, with a `problem`, a line that is not one."""

    number: int
    custom_id: CustomId | None
    url: str = ""
    body: object = None
    problem: str | None = None


def read_lines(path: Path, max_depth: int) -> Iterator[BatchLine]:
    seen: dict[CustomId, int] = {}
    try:
        with path.open("rb") as file:
            encoding = json.detect_encoding(file.peek(4)[:4])
            # Undecodable bytes become surrogates, so that they spoil only their own line.
            errors = "surrogateescape" if encoding.startswith("utf-8") else "replace"
            for number, text in enumerate(io.TextIOWrapper(file, encoding, errors), 1):
                if text := text.strip().removeprefix("\ufeff"):  # joined files have several
                    yield _read_line(number, text, seen, max_depth)
    except OSError as error:
        raise SettingsError(f"cannot read {path}: {error.strerror}") from None


def _read_line(number: int, text: str, seen: dict[CustomId, int], max_depth: int) -> BatchLine:
    try:
        fields = parse_json(text.encode(), max_depth)
    except UnicodeError:
        return BatchLine(number, None, problem="not valid UTF-8")
    except RequestError as error:
        return BatchLine(number, None, problem=str(error))
    if not isinstance(fields, dict) or type(fields.get("custom_id")) not in (str, int):
        return BatchLine(number, None, problem="expected an object with a custom_id")
    custom_id = fields["custom_id"]
    if seen.setdefault(custom_id, number) != number:
        problem = f"custom_id {custom_id!r} was already used on line {seen[custom_id]}"
        return BatchLine(number, None, problem=problem)
    if str(fields.get("method", "POST")).upper() != "POST":
        return BatchLine(number, custom_id, problem="method must be POST")
    return BatchLine(number, custom_id, str(fields.get("url")), fields.get("body"))


class Results:
    """The output file. Rows are only ever added, each as soon as it is known."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._finished: set[tuple[CustomId | None, str | None]] = set()
        try:
            self._file = path.open("a+b")
        except OSError as error:
            raise SettingsError(f"cannot write {path}: {error.strerror}") from None
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self._resume()
        except BlockingIOError:
            self._file.close()
            raise SettingsError(f"another run is writing to {path}") from None
        except BaseException:
            self._file.close()
            raise

    def has(self, line: BatchLine) -> bool:
        message = _message(line, line.problem or "") if line.custom_id is None else None
        return (line.custom_id, message) in self._finished

    def add(self, line: BatchLine, outcome: dict[str, Any] | ApiError) -> None:
        request_id, error = uuid.uuid4().hex, None
        response = {"status_code": 200, "request_id": request_id, "body": outcome}
        if isinstance(outcome, ApiError):
            response |= {"status_code": outcome.status, "body": outcome.body()}
            error = {
                "code": outcome.body()["error"]["type"],
                "message": _message(line, str(outcome)),
            }
        row = {
            "id": f"batch_req_{request_id}",
            "custom_id": line.custom_id,
            "response": response,
            "error": error,
        }
        self._file.write(json.dumps(row).encode() + b"\n")
        self._file.flush()

    def close(self) -> None:
        os.fsync(self._file.fileno())
        self._file.close()

    def _resume(self) -> None:
        self._file.seek(0)
        size, text = 0, b"\n"
        for number, text in enumerate(self._file, 1):
            if text.strip() and not self._note_row(text):
                is_torn = not text.endswith(b"\n") and _ROW_START.startswith(
                    text[: len(_ROW_START)]
                )
                if not is_torn:
                    raise SettingsError(
                        f"{self._path} exists, and its line {number} is not a batch result in "
                        "UTF-8; it was left as it is, so choose another output file"
                    )
                self._file.truncate(size)  # a run died in mid-row
                return
            size += len(text)
        if not text.endswith(b"\n"):
            self._file.write(b"\n")

    def _note_row(self, text: bytes) -> bool:
        try:
            row = json.loads(text.decode("utf-8-sig"))
            custom_id, _, error = row["custom_id"], row["response"], row.get("error")
            self._finished.add((custom_id, error["message"] if custom_id is None else None))
        except (ValueError, LookupError, TypeError, RecursionError):
            return False
        return True


def _message(line: BatchLine, text: str) -> str:
    return f"line {line.number}: {text}"
