import pytest

from tests.support.server import running_server


@pytest.fixture(scope="package")
def server(tiny):
    """Shared by the tests that leave it as they found it."""
    flags = ["--served-model-name", "tiny", "alias", "--enable-reset-prefix-cache"]
    with running_server(tiny, *flags, "--scheduling_policy=priority") as running:
        yield running


@pytest.fixture(scope="package")
def client(server):
    with server.client() as opened:
        yield opened
