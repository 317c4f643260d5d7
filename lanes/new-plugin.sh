#!/usr/bin/env bash
# Follows docs/plugins.md, from a generated plugin to its first native kernel, and checks that
# a plugin which the first release generated still passes.
# shellcheck source=lanes/common.sh
source "$(dirname "$0")/common.sh"

"$python" -m pytest tests/plugins/lane_guide.py tests/plugins/lane_released.py
