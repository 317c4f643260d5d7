import pytest

from tests.responses.support import Dictation


@pytest.fixture(scope="package")
def model(tiny):
    return Dictation(tiny, reasoning_parser="deepseek_r1")
