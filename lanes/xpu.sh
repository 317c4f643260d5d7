#!/usr/bin/env bash
# The hardware lane. Needs an Intel GPU, and fails without one.
# shellcheck source=lanes/common.sh
source "$(dirname "$0")/common.sh"

"$python" lanes/hardware.py --platform xpu --reports "$REPORTS" "$@"
