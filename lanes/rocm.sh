#!/usr/bin/env bash
# The hardware lane. Needs an AMD GPU, and fails without one.
# shellcheck source=lanes/common.sh
source "$(dirname "$0")/common.sh"

"$python" lanes/hardware.py --platform rocm --reports "$REPORTS" "$@"
