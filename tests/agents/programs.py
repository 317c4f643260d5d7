"""Codex and Claude Code, set up as docs/agents.md says, with a real model. See lanes/agents.sh."""

import json
import os
import re
import subprocess
from pathlib import Path

import psutil
import pytest

from tests.support.server import running_server

PAGE = (Path(__file__).parents[2] / "docs/agents.md").read_text()
PACKAGES = Path(os.environ["AGENTS"]) / "node_modules"
MAX_MODEL_LEN = 14336  # less than the page tells the agents, so that they run into it


@pytest.fixture(scope="module")
def granite():
    links = {name for name, stats in psutil.net_if_stats().items() if stats.isup}
    assert links == {"lo"}, "there is a way out, so run lanes/agents.sh"
    flags = [
        *("--served-model-name", "granite", "--api-key", "secret", "--log-format", "json"),
        *("--max-model-len", MAX_MODEL_LEN, "--kv-cache-memory-bytes", "3G"),
        *("--override-generation-config", '{"temperature": 0, "max_new_tokens": 1000}'),
    ]
    with running_server(os.environ["MODEL"], *flags) as server:
        yield server


class Agent:
    """A session of a program, in a home and a project folder of its own."""

    def __init__(self, server, folder):
        self._server = server
        self._home = folder / "home"
        self._project = folder / "project"
        self._project.mkdir()
        self.num_turns = 0

        path = self._home / self.settings_file
        settings = re.search(rf"```{path.suffix[1:]}\n(.*?)```", PAGE, re.DOTALL)[1]
        path.parent.mkdir(parents=True)
        path.write_text(settings.replace("http://127.0.0.1:8000", server.url))

    def transcript(self):
        """The program's own record of the session."""
        return "".join(path.read_text() for path in self._home.rglob("*.jsonl"))

    def ask(self, prompt, *flags):
        """Runs a turn. Returns whether it completed, and the log lines of its requests."""
        log_start = len(self._server.log)
        env = {"PATH": os.environ["PATH"], "HOME": str(self._home), "MANYRAIL_API_KEY": "secret"}
        result = subprocess.run(
            [*self.command(), *flags, prompt],
            input="",
            capture_output=True,
            text=True,
            cwd=self._project,
            env=env,
            timeout=900,
        )
        self.num_turns += 1
        lines = map(json.loads, self._server.log[log_start:].splitlines())
        requests = [line for line in lines if line.get("route") == self.route]
        counts = [(each.get("cached_tokens"), each.get("prompt_tokens")) for each in requests]
        print(f"turn {self.num_turns}: exit {result.returncode}, cached of prompt tokens {counts}")
        print(result.stdout[-2000:] if result.returncode else "", end="")
        last_event = json.loads(result.stdout.splitlines()[-1])
        return result.returncode == 0 and self.is_success(last_event), requests


class Codex(Agent):
    settings_file = ".codex/config.toml"
    route = "/v1/responses"

    def command(self):
        resume = ["resume", "--last"] if self.num_turns else []
        return [PACKAGES / ".bin/codex", "exec", "--json", "--skip-git-repo-check", *resume]

    def is_success(self, event):
        return event["type"] == "turn.completed"


class ClaudeCode(Agent):
    settings_file = ".claude/settings.json"
    route = "/v1/messages"

    def command(self):
        (program,) = PACKAGES.glob("@anthropic-ai/claude-code-linux-*/claude")
        resume = ["--continue"] if self.num_turns else []
        return [program, "--output-format", "json", *resume, "--print"]

    def is_success(self, event):
        return event["subtype"] == "success" and not event["is_error"]


def check_session(agent):
    """Each turn completes, and from the third on over 90% of its prompt tokens are cached."""
    for country in ["France", "Italy", "Spain", "Japan"]:
        has_completed, requests = agent.ask(f"What is the capital of {country}? Use no tool.")
        assert has_completed
        assert {request["status"] for request in requests} == {200}
        num_cached = sum(request["cached_tokens"] for request in requests)
        num_prompt = sum(request["prompt_tokens"] for request in requests)
        assert agent.num_turns < 3 or num_cached > 0.9 * num_prompt


def ask_until_overflow(agent):
    """Returns whether the turn completed in which the server refused a prompt."""
    for _ in range(10):
        has_completed, requests = agent.ask("The cat sat on the mat. " * 150 + "Say OK.")
        if any(not request.get("prompt_tokens") for request in requests):
            return has_completed
    pytest.fail("no prompt was refused")


def test_codex(granite, tmp_path):
    codex = Codex(granite, tmp_path)
    check_session(codex)

    has_completed, _ = codex.ask("Say OK.", "--config", "model_auto_compact_token_limit=8000")
    assert has_completed
    assert '"type":"compacted"' in codex.transcript()

    ask_until_overflow(codex)
    assert '"codex_error_info":"context_window_exceeded"' in codex.transcript()


def test_claude_code(granite, tmp_path):
    claude = ClaudeCode(granite, tmp_path)
    check_session(claude)

    assert ask_until_overflow(claude)
    assert '"subtype":"compact_boundary"' in claude.transcript()
