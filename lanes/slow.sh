#!/usr/bin/env bash
# The tests that `make test` leaves out for their time.
# shellcheck source=lanes/common.sh
source "$(dirname "$0")/common.sh"

"$python" -m pytest -m slow "$@"
