"""Codex and Claude Code, set up as docs/agents.md says, against a real model. See lanes/agents.sh."""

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
TURNS = ["What is the capital of France?", "And of Italy?", "And of Spain?", "And of Japan?"]


@pytest.fixture(scope="module")
def granite():
    links = {name for name, stats in psutil.net_if_stats().items() if stats.isup}
    assert links == {"lo"}, "there is a way out, so run lanes/agents.sh"
    flags = ["--served-model-name", "granite", "--api-key", "secret", "--log-format", "json"]
    greedy = ["--override-generation-config", '{"temperature": 0, "max_new_tokens": 200}']
    with running_server(os.environ["MODEL"], *flags, *greedy) as server:
        yield server


class Agent:
    """A program with a home and a project folder of its own."""

    def __init__(self, server, folder, settings_file, language):
        self._server = server
        self._log_start = len(server.log)
        self._home = folder / "home"
        self.project = folder / "project"
        self.project.mkdir()
        settings = re.search(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)[1]
        (self._home / settings_file).parent.mkdir(parents=True)
        (self._home / settings_file).write_text(
            settings.replace("http://127.0.0.1:8000", server.url)
        )

    def run(self, *command):
        env = {"PATH": os.environ["PATH"], "HOME": str(self._home), "MANYRAIL_API_KEY": "secret"}
        result = subprocess.run(
            command,
            input="",
            capture_output=True,
            text=True,
            cwd=self.project,
            env=env,
            timeout=900,
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def requests(self, route):
        """The server's log lines for the agent's requests."""
        lines = map(json.loads, self._server.log[self._log_start :].splitlines())
        return [line for line in lines if line.get("route") == route]


def check_session(requests):
    shares = [request["cached_tokens"] / request["prompt_tokens"] for request in requests]
    print([(request["cached_tokens"], request["prompt_tokens"]) for request in requests])
    assert len(shares) >= len(TURNS)
    assert min(shares[2:]) > 0.9
    assert {request["status"] for request in requests} == {200}


def test_codex(granite, tmp_path):
    agent = Agent(granite, tmp_path, ".codex/config.toml", "toml")
    codex = [PACKAGES / ".bin/codex", "exec", "--json", "--skip-git-repo-check"]
    for index, prompt in enumerate(TURNS):
        resume = ["resume", "--last"] if index else []
        output = agent.run(*codex, *resume, prompt)
        print(output)
        assert json.loads(output.splitlines()[-1])["type"] == "turn.completed"
    check_session(agent.requests("/v1/responses"))


def test_claude_code(granite, tmp_path):
    agent = Agent(granite, tmp_path, ".claude/settings.json", "json")
    (program,) = PACKAGES.glob("@anthropic-ai/claude-code-linux-*/claude")
    for index, prompt in enumerate(TURNS):
        resume = ["--continue"] if index else []
        result = json.loads(agent.run(program, "--output-format", "json", *resume, "-p", prompt))
        print(result)
        assert (result["subtype"], result["is_error"]) == ("success", False)
    check_session(agent.requests("/v1/messages"))
