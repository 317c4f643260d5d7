#!/usr/bin/env bash
# Ranks as real processes on one machine: real weights, and every way for a rank to be lost.
# shellcheck source=lanes/common.sh
source "$(dirname "$0")/common.sh"

"$python" -m pytest tests/parallel/lane_models.py tests/parallel/lane_faults.py "$@"
