#!/usr/bin/env bash
# Data parallelism in real processes: replicas that stall, crash, lose a rank or fail to load.
# shellcheck source=lanes/common.sh
source "$(dirname "$0")/common.sh"

"$python" -m pytest tests/replicas/lane_faults.py "$@"
