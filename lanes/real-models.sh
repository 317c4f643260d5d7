#!/usr/bin/env bash
# The tests that download SmolLM2-135M-Instruct, GPT-2, Pythia-70M, small embedders or real chat templates.
# shellcheck source=lanes/common.sh
source "$(dirname "$0")/common.sh"

"$python" -m pytest -m real_model "$@"
