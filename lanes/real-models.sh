#!/usr/bin/env bash
# The tests that download a small real model, or real chat templates.
# shellcheck source=lanes/common.sh
source "$(dirname "$0")/common.sh"

"$python" -m pytest -m real_model "$@"
