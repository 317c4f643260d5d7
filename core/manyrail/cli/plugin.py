"""`manyrail plugin new`: writes the skeleton of a platform plugin."""

import re
import shlex
import shutil
from importlib import resources, util
from pathlib import Path
from string import Template
from typing import Annotated

import typer
from typer import Argument, Option

import manyrail
from manyrail.discovery import discover
from manyrail.sdk import CONTRACT_VERSION
from manyrail.sdk.errors import SettingsError

app = typer.Typer(no_args_is_help=True, help="Tools for those who write plugins.")

_NAME = re.compile(r"[a-z][a-z0-9]*([_-][a-z0-9]+)*")
_MAX_NAME_LENGTH = 32
_TEMPLATES = {
    "pyproject.toml": "pyproject.toml",
    "README.md": "README.md",
    ".gitignore": "gitignore",
    "src/%{package}/__init__.py": "entry.py",
    "src/%{package}/platform.py": "platform.py",
    "tests/test_conformance.py": "test_conformance.py",
    ".github/workflows/conformance.yml": "workflow.yml",
    ".github/workflows/manyrail-conformance.yml": "reusable_workflow.yml",
}
"""Each file of a new plugin, and its template."""


class _Template(Template):
    delimiter = "%"  # GitHub workflows have their own use for `$`


@app.command()
def new(
    name: Annotated[str, Argument(help="What users will give to --platform.")],
    folder: Annotated[
        Path | None, Option(help="A folder to create for it. Default: manyrail-NAME.")
    ] = None,
) -> None:
    """Write a working platform, with its conformance test and CI files."""
    package = f"manyrail_{name.replace('-', '_')}"
    _check_name(name, package)
    folder = folder or Path(f"manyrail-{name}")
    _write(folder, _render(name, package))
    print(f"Wrote {folder}. Next:\n")
    print(f"    pip install {shlex.quote(str(folder.resolve()))}")
    print(f"    manyrail conformance --platform {name} --quick")


def _check_name(name: str, package: str) -> None:
    if not _NAME.fullmatch(name) or len(name) > _MAX_NAME_LENGTH:
        raise SettingsError(
            f"{name!r} cannot name a platform: start with a letter, and use up to "
            f"{_MAX_NAME_LENGTH} lower-case letters and digits, with single - or _ between them"
        )
    plugins = discover()
    if name in plugins.platforms or name in plugins.kernels:
        raise SettingsError(f"an installed plugin already provides {name}; choose another name")
    if util.find_spec(package):
        raise SettingsError(f"a package {package} is already installed; choose another name")


def _render(name: str, package: str) -> dict[str, str]:
    """The text of each file of the new plugin, by its path."""
    values = {
        "name": name,
        "package": package,
        "title": name.title().replace("-", "").replace("_", ""),
        "contract": CONTRACT_VERSION,
        "version": manyrail.__version__,
    }
    templates = resources.files("manyrail.cli") / "plugin_template"
    files = {}
    for path_template, template_name in _TEMPLATES.items():
        path = _Template(path_template).substitute(values)
        template = (templates / f"{template_name}.tmpl").read_text("utf-8")
        files[path] = _Template(template).substitute(values)
    return files


def _write(folder: Path, files: dict[str, str]) -> None:
    try:
        folder.mkdir(parents=True)
    except OSError as error:
        raise SettingsError(
            f"cannot create {folder} ({error.strerror}); give another with --folder"
        ) from error
    try:
        for path, text in files.items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_text(text, "utf-8")
    except OSError as error:
        shutil.rmtree(folder, ignore_errors=True)  # half a plugin would block the next attempt
        raise SettingsError(f"cannot write to {folder} ({error.strerror})") from error
