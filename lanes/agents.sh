#!/usr/bin/env bash
# The real Codex and Claude Code programs, from npm, against a real model. They call their makers'
# hosts, so they run with the server in a network namespace that has no route out.
# shellcheck source=lanes/common.sh
source "$(dirname "$0")/common.sh"

AGENTS=${AGENTS:-.venv-agents}
npm install --prefix "$AGENTS" --no-audit --no-fund --ignore-scripts \
    @openai/codex@0.177.4 @anthropic-ai/claude-code@2.1.358
AGENTS=$(realpath "$AGENTS")
MODEL=$("$python" -c 'from huggingface_hub import snapshot_download
print(snapshot_download("ibm-granite/granite-4.0-350m", ignore_patterns="*.sig"))')
export AGENTS MODEL

without_network "$python" -m pytest tests/agents/programs.py "$@"
