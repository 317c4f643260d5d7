#!/usr/bin/env bash
# The hardware lane. Needs an NVIDIA GPU, and fails without one.
# shellcheck source=lanes/common.sh
source "$(dirname "$0")/common.sh"

"$python" lanes/hardware.py --platform cuda --reports "$REPORTS" "$@"
