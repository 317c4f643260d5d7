#!/usr/bin/env bash
# Adapters on SmolLM2-135M-Instruct, and on ranks in processes, against peft.
# shellcheck source=lanes/common.sh
source "$(dirname "$0")/common.sh"

"$python" -m pytest tests/lora/lane_smollm.py "$@"
