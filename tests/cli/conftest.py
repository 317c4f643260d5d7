import contextlib
import resource
import sys

import pytest

from manyrail.cli.main import main


@pytest.fixture
def cli(monkeypatch, capsys):
    """Returns the exit status or error message, and what was printed."""

    def call(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["manyrail", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code, capsys.readouterr().out

    return call


@pytest.fixture
def small_disk():
    """Within it, a write that would take any file past this size fails part of the way."""

    @contextlib.contextmanager
    def limit(size):
        before = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)

    return limit
