"""Fails unless a conformance report shows what its lane is there to prove."""

import argparse
import sys
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path

from manyrail_conformance.report import Report, read_report


def unmet_requirements(report: Report, args: argparse.Namespace) -> Iterator[str]:
    if args.hardware and report.emulated:
        yield f"{report.platform} was emulated"
    for result in report.cases:
        must_be_native = args.no_fallback or result.op in args.supplies
        exempt = any(fnmatchcase(result.id, pattern) for pattern in args.but)
        if must_be_native and result.outcome == "fallback" and not exempt:
            yield f"{result.id} was on the fallback: {result.detail}"
    for op in args.supplies:
        if not any(result.op == op and result.outcome == "passed" for result in report.cases):
            yield f"no case of {op} passed"
    passed = [result.id for result in report.cases if result.outcome == "passed"]
    for pattern in args.passes:
        if not any(fnmatchcase(case_id, pattern) for case_id in passed):
            yield f"no case of {pattern} passed"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report", type=Path)
    parser.add_argument("--hardware", action="store_true", help="the device was real")
    parser.add_argument("--no-fallback", action="store_true", help="no op was on the fallback")
    parser.add_argument(
        "--supplies",
        nargs="+",
        default=[],
        metavar="OP",
        help="these ops passed on the platform's own kernels",
    )
    parser.add_argument(
        "--but", nargs="+", default=[], metavar="GLOB", help="these cases may be on the fallback"
    )
    parser.add_argument(
        "--passes", nargs="+", default=[], metavar="GLOB", help="some case of each passed"
    )
    args = parser.parse_args()
    unmet = list(unmet_requirements(read_report(args.report), args))
    if unmet:
        sys.exit("\n".join(unmet))


if __name__ == "__main__":
    main()
