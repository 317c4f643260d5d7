"""A plugin that release 0.1.0 generated passes today's suite, unchanged."""

import subprocess

import pytest

from manyrail.cli import plugin
from tests.plugins.support import ROOT, Site

RELEASE = "c4f0f57"
FILES = {
    "pyproject.toml": "pyproject.toml",
    "src/manyrail_acme/__init__.py": "entry.py",
    "src/manyrail_acme/platform.py": "platform.py",
    "tests/test_conformance.py": "test_conformance.py",
}
VALUES = {
    "name": "acme",
    "package": "manyrail_acme",
    "title": "Acme",
    "contract": 1,
    "version": "0.1.0",
}


def git(*arguments):
    return subprocess.run(["git", *arguments], cwd=ROOT, capture_output=True, text=True)


def test_the_released_template_passes_its_own_test(tmp_path):
    if git("cat-file", "-e", f"{RELEASE}^{{commit}}").returncode:
        pytest.skip(f"this checkout's history lacks {RELEASE}")
    project = tmp_path / "manyrail-acme"
    for path, name in FILES.items():
        template = git("show", f"{RELEASE}:core/manyrail/cli/plugin_template/{name}.tmpl")
        template.check_returncode()
        (project / path).parent.mkdir(parents=True, exist_ok=True)
        (project / path).write_text(plugin._Template(template.stdout).substitute(VALUES))

    Site(tmp_path).install(project).run("pytest", cwd=project)
