#!/usr/bin/env bash
# Shows that the suite catches each of its deliberately broken plugins.
# shellcheck source=lanes/common.sh
source "$(dirname "$0")/common.sh"

"$python" -m manyrail conformance --self-test
