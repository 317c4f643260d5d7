"""Reads and applies waivers: a vendor's list of known failures, each with its reason."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from manyrail.config.parsing import unknown_name_error
from manyrail.config.yaml_file import read_config_file
from manyrail.sdk.errors import SettingsError
from manyrail_conformance.harness.case import Case, match_cases
from manyrail_conformance.report import Result

FORMAT = "1"


def read_waivers(path: Path, cases: Sequence[Case]) -> dict[str, str]:
    """The reason for each waived case, by its id."""
    content = read_config_file(path)
    try:
        _refuse_unknown_keys(content, ("format", "waivers"))
        if content.get("format") is None:
            raise SettingsError(f"it must begin with the line `format: {FORMAT}`")
        if content["format"] != FORMAT:
            raise SettingsError(f"its format is {content['format']}; this Manyrail reads {FORMAT}")
        entries = content.get("waivers") or []
        if not isinstance(entries, list):
            raise SettingsError("waivers must be a list, each entry with a case and a reason")
        reasons: dict[str, str] = {}
        for entry in entries:
            reasons |= _read_entry(entry, cases)
        return reasons
    except SettingsError as error:
        raise SettingsError(f"cannot use the waivers in {path}: {error}") from None


def apply_waiver(result: Result, reason: str) -> Result:
    """Waives a failure. Like a strict xfail, it fails a case that would not have failed.

    A fallback or an unsupported case stands: an old pattern may cover new cases, of features that
    the plugin lacks.
    """
    if result.outcome in ("fallback", "unsupported"):
        return result
    if result.outcome == "failed":
        return replace(result, outcome="waived", detail=f"{reason} ({result.detail})")
    detail = f"its waiver is stale, since the case passes without it: {reason}"
    return replace(result, outcome="failed", detail=detail)


def _read_entry(entry: object, cases: Sequence[Case]) -> dict[str, str]:
    if not isinstance(entry, dict) or not isinstance(entry.get("case"), str):
        raise SettingsError(f"each waiver needs a case and a reason, unlike {entry!r}")
    _refuse_unknown_keys(entry, ("case", "reason"))
    pattern = entry["case"]
    reason = entry.get("reason")
    if not isinstance(reason, str) or not reason.strip():
        raise SettingsError(f"the waiver for {pattern} gives no reason")
    covered = match_cases(cases, pattern.strip())
    if not covered:
        raise SettingsError(f"the waiver for {pattern} is stale: there is no such case")
    mandatory = [case.id for case in covered if case.mandatory]
    if mandatory:
        raise SettingsError(f"the waiver for {pattern} covers {mandatory[0]}, which is mandatory")
    return {case.id: " ".join(reason.split()) for case in covered}


def _refuse_unknown_keys(values: dict[str, object], known: Sequence[str]) -> None:
    for key in values:
        if key not in known:
            raise unknown_name_error("key", str(key), known)
