"""`python -m manyrail.cli.reference_page docs/reference.md`."""

import sys
from pathlib import Path

from manyrail.cli.reference_page.markdown import render_page
from manyrail.cli.reference_page.source import read_sdk

if __name__ == "__main__":
    Path(sys.argv[1]).write_text(render_page(read_sdk()), encoding="utf-8")
