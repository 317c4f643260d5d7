"""Installs plugins with pip, for subprocesses alone: a device cannot be unregistered from torch."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


class Site:
    """A folder that pip installs into, and that the commands run from here can see."""

    def __init__(self, folder):
        self.folder = folder
        self.environment = os.environ | {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "PYTHONPATH": str(folder / "site"),
            "PIP_TARGET": str(folder / "site"),
            "PIP_UPGRADE": "1",
            "PIP_NO_DEPS": "1",
            "PIP_NO_INDEX": "1",
            "PIP_NO_BUILD_ISOLATION": "0",  # pip reads this one inverted: isolation is off
        }

    def install(self, source):
        copy = shutil.copytree(source, self.folder / "source" / source.name)  # pip builds in place
        self.python("-m", "pip", "install", copy)
        return self

    def run(self, *command, cwd=ROOT):
        done = subprocess.run(
            command, cwd=cwd, env=self.environment, capture_output=True, text=True, timeout=900
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done

    def python(self, *arguments):
        return self.run(sys.executable, *arguments)

    def manyrail(self, *arguments):
        return self.python("-m", "manyrail", *arguments)

    def platforms(self):
        return json.loads(self.manyrail("platforms", "--json").stdout)
