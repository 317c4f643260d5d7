"""The docs' links, flags and settings match the repository and the command line."""

import dataclasses
import functools
import re
from pathlib import Path

import pytest
import typer.main

from manyrail.cli.main import app
from manyrail.cli.vllm_page import with_current_tables
from manyrail.config.engine import EngineSettings
from manyrail.config.report import as_flag
from manyrail.config.vllm.flags import FLAGS, SHORT_FORMS
from manyrail.server.settings import ServerSettings

ROOT = Path(__file__).parents[1]
MANUAL = sorted((ROOT / "docs").glob("*.md"))
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md", *MANUAL]

CODE_BLOCK = re.compile(r"^```.*?^```$", re.MULTILINE | re.DOTALL)
CODE_SPAN = re.compile(r"`([^`]+)`")
LINK = re.compile(r"\]\(([^)\s]+)\)")
HEADING = re.compile(r"^#+ (.+)$", re.MULTILINE)
FLAG = re.compile(r"(?<![\w-])--?[a-z][\w-]*")

VLLM_FLAGS = {*map(as_flag, FLAGS.rules), *SHORT_FORMS}

# Flags of other programs that a page mentions without their command.
FOREIGN_FLAGS = {
    "gpus.md": {"--part", "--reports", "--seconds", "--wheels", "--exhaustive"},  # lanes/
    "deployment.md": {"--build-arg", "--stop-timeout"},  # Docker
    "scaling.md": {"--membind", "--cap-add"},  # numactl and Docker
    "performance.md": {"--patience", "--profile", "--retune"},  # benchmarks/
    "vllm.md": {"--no-", *VLLM_FLAGS},
}

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose_of(page):
    return CODE_BLOCK.sub("", page.read_text())


@functools.cache
def anchors_of(page):
    """The anchors that GitHub gives the page's headings."""
    headings = HEADING.findall(prose_of(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def flags_by_command(command, name="manyrail"):
    """The flags of `command` and of each subcommand, by names such as "manyrail bench serve"."""
    flags = {name: {"--help"}}
    for parameter in command.params:
        flags[name].update(parameter.opts, parameter.secondary_opts)
    for subname, subcommand in getattr(command, "commands", {}).items():
        flags |= flags_by_command(subcommand, f"{name} {subname}")
    return flags


FLAGS_BY_COMMAND = flags_by_command(typer.main.get_command(app))


def command_lines_of(page):
    """The page's `manyrail ...` command lines, in code blocks and code spans, without comments."""
    lines = CODE_SPAN.findall(prose_of(page))
    for block in CODE_BLOCK.findall(page.read_text()):
        lines += block.replace("\\\n", " ").splitlines()
    return [line.partition(" #")[0] for line in lines if line.startswith("manyrail ")]


@each_page
def test_links_lead_to_existing_files_and_headings(page):
    broken = []
    for link in LINK.findall(prose_of(page)):
        if link.startswith("https://"):
            continue
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors_of(target)):
            broken.append(link)
    assert broken == []


def test_the_readme_links_to_every_page():
    links = LINK.findall(prose_of(ROOT / "README.md"))
    assert {f"docs/{page.name}" for page in MANUAL} <= set(links)


@each_page
def test_command_lines_use_flags_of_their_command(page):
    for line in command_lines_of(page):
        matches = [name for name in FLAGS_BY_COMMAND if f"{line} ".startswith(f"{name} ")]
        command = max(matches, key=len)
        assert command != "manyrail" or line.startswith("manyrail -"), line
        accepted = VLLM_FLAGS if page.name == "vllm.md" else set()
        assert set(FLAG.findall(line)) <= FLAGS_BY_COMMAND[command] | accepted, line


@each_page
def test_flags_in_the_text_exist(page):
    known = set().union(*FLAGS_BY_COMMAND.values(), FOREIGN_FLAGS.get(page.name, ()))
    spans = [span for span in CODE_SPAN.findall(prose_of(page)) if span.startswith("-")]
    assert set(FLAG.findall(" ".join(spans))) - known == set()


def test_the_tables_of_vllms_flags_are_current():
    page = (ROOT / "docs/vllm.md").read_text()
    assert page == with_current_tables(page), "run `make docs`"


@pytest.mark.parametrize("settings", [EngineSettings, ServerSettings])
def test_every_setting_is_documented(settings):
    documented = set(CODE_SPAN.findall(prose_of(ROOT / "docs/settings.md")))
    assert {field.name for field in dataclasses.fields(settings)} - documented == set()
