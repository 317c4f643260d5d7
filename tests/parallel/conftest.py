import pytest

from tests.parallel.processes import Rig


@pytest.fixture
def rig(tmp_path, monkeypatch):
    rig = Rig(tmp_path)
    monkeypatch.setenv("PYTHONPATH", rig.env["PYTHONPATH"])
    return rig
