"""Prints how far loading a model raises this process's resident memory, in bytes."""

import re
import sys
from pathlib import Path

import manyrail_platforms.cpu.platform  # noqa: F401 - code is part of the base
from manyrail import LLM


def status(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


if __name__ == "__main__":
    base = status("VmRSS")
    with LLM(sys.argv[1], platform="cpu"):
        print(status("VmHWM") - base)
