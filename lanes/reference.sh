#!/usr/bin/env bash
# The plain torch ops that every platform falls back on.
# shellcheck source=lanes/common.sh
source "$(dirname "$0")/common.sh"

conform reference --platform reference "$@"
