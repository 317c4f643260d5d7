#!/usr/bin/env bash
# Follows docs/plugins.md, from a generated plugin to its first native kernel.
# shellcheck source=lanes/common.sh
source "$(dirname "$0")/common.sh"

"$python" -m pytest tests/plugins/lane_guide.py
