"""Keeps a secret on this process's command line out of `ps`."""

import ctypes
import re
from pathlib import Path

_ARG_START_FIELD = 45  # of /proc/PID/stat, counted from the one after the command's name


def hide_flag_value(flag: str) -> None:
    """Overwrites the flag's value with asterisks, on Linux. `sys.argv` is a copy, and keeps it."""
    try:
        arguments = Path("/proc/self/cmdline").read_bytes()
        fields = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return
    start, end = map(int, fields[_ARG_START_FIELD : _ARG_START_FIELD + 2])
    if end - start != len(arguments):  # a sandbox may not say where they are
        return
    name = flag.removeprefix("--").replace("-", "[-_]").encode()
    for match in re.finditer(rb"\0--%b(?:=|\0(?!-))([^\0]+)" % name, arguments):
        ctypes.memset(start + match.start(1), ord("*"), len(match[1]))
