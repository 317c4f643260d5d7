import pytest

from tests.anthropic_api.support import TEMPLATE, DictatedApi


@pytest.fixture(scope="package")
def api(tiny):
    return DictatedApi(tiny, chat_template=TEMPLATE)
