"""Maps `response_format`, `structured_outputs` and `guided_*` to `StructuredOutputsParams`."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from manyrail.frontend.params import StructuredOutputsParams
from manyrail.frontend.validation.fields import raise_invalid
from manyrail.frontend.validation.structured_output import error_under_field
from manyrail.sdk.errors import RequestError
from manyrail.server.protocol import GenerationRequest

_STRUCTURED_OUTPUTS = "structured_outputs"
_KINDS = ("json", "regex", "choice", "grammar", "json_object")
_KIND_BY_GUIDED_FIELD = {f"guided_{kind}": kind for kind in _KINDS if kind != "json_object"}


@dataclass(frozen=True)
class StructuredOutputField:
    """A request's structured output parameters, and the name of the field that they came in."""

    name: str
    params: StructuredOutputsParams | None

    @contextmanager
    def report_errors_under_request_field(self) -> Iterator[None]:
        """Makes errors about `structured_outputs` name this field instead."""
        try:
            yield
        except RequestError as error:
            if self.name == _STRUCTURED_OUTPUTS:
                raise
            raise error_under_field(error, self.name) from None


def may_need_grammar(body: GenerationRequest) -> bool:
    """Whether a request, not yet validated, may need a grammar to be compiled."""
    if body.response_format not in (None, {"type": "text"}):
        return True
    names = (_STRUCTURED_OUTPUTS, "tools", *_KIND_BY_GUIDED_FIELD)
    return any(getattr(body, name, None) for name in names)


def parse_structured_output(body: GenerationRequest) -> StructuredOutputField:
    """Finds the one field, if any, that asks for structured output."""
    kwargs_by_field = {
        "response_format": _from_response_format(body.response_format),
        _STRUCTURED_OUTPUTS: _from_structured_outputs(body.structured_outputs),
    }
    for name, kind in _KIND_BY_GUIDED_FIELD.items():
        kwargs_by_field[name] = {kind: getattr(body, name)}

    requested = []
    for name, kwargs in kwargs_by_field.items():
        if any(value is not None for value in kwargs.values()):
            requested.append(StructuredOutputField(name, StructuredOutputsParams(**kwargs)))
    if not requested:
        return StructuredOutputField(_STRUCTURED_OUTPUTS, params=None)
    if len(requested) > 1:
        first, second = requested[:2]
        raise RequestError(f"give {first.name} or {second.name}, not both", second.name)
    return requested[0]


def _from_response_format(response_format: dict[str, Any] | None) -> dict[str, Any]:
    match response_format:
        case None | {"type": "text"}:
            return {}
        case {"type": "json_object"}:
            return {"json_object": True}
        case {"type": "json_schema", "json_schema": {"schema": schema}} if schema is not None:
            return {"json": schema}
        case {"type": "json_schema"}:
            raise RequestError("response_format needs json_schema.schema", "response_format")
    raise RequestError(
        "response_format must be of type text, json_object or json_schema", "response_format"
    )


def _from_structured_outputs(structured_outputs: dict[str, Any] | None) -> dict[str, Any]:
    kwargs = {}
    for key, value in (structured_outputs or {}).items():
        # Clients that serialize vLLM's class also send its unset fields, as null or false.
        is_unset_flag = value is False and key not in _KIND_BY_GUIDED_FIELD.values()
        if value is None or is_unset_flag:
            continue
        if key not in _KINDS:
            raise_invalid(_STRUCTURED_OUTPUTS, f"one of {', '.join(_KINDS)}", key)
        kwargs[key] = value
    return kwargs
