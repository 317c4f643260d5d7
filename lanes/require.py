"""Fails unless a conformance report shows what its lane is there to prove."""

import argparse
import sys
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path

from manyrail_conformance.report import Report, read_report


def shortfalls(report: Report, asked: argparse.Namespace) -> Iterator[str]:
    if asked.hardware and report.emulated:
        yield f"{report.platform} was emulated"
    for result in report.cases:
        wanted = asked.no_fallback or result.op in asked.supplies
        excused = any(fnmatchcase(result.id, pattern) for pattern in asked.but)
        if wanted and result.outcome == "fallback" and not excused:
            yield f"{result.id} was on the fallback: {result.detail}"
    for op in asked.supplies:
        if not any(r.op == op and r.outcome == "passed" for r in report.cases):
            yield f"no case of {op} passed"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report", type=Path)
    parser.add_argument("--hardware", action="store_true", help="the device was real")
    parser.add_argument("--no-fallback", action="store_true", help="no op was on the fallback")
    parser.add_argument("--supplies", nargs="+", default=[], metavar="OP", help="these were not")
    parser.add_argument("--but", nargs="+", default=[], metavar="GLOB", help="these may have been")
    asked = parser.parse_args()
    if found := list(shortfalls(read_report(asked.report), asked)):
        sys.exit("\n".join(found))


if __name__ == "__main__":
    main()
