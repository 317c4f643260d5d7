import json
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
@pytest.mark.parametrize("name", ["interpreted_kernels.py", "interpreted_recurrent.py"])
def test_kernels_where_the_conformance_suite_cannot_reach(name):
    script = Path(__file__).with_name(name)
    done = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    held = json.loads(done.stdout)
    assert held
    assert [check for check, result in held.items() if not result] == []
