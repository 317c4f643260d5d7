#!/usr/bin/env bash
# 200 outputs of SmolLM2-135M-Instruct under random JSON schemas, checked with jsonschema.
# shellcheck source=lanes/common.sh
source "$(dirname "$0")/common.sh"

"$python" -m pytest tests/structured/lane_smollm.py "$@"
