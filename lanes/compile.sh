#!/usr/bin/env bash
# Compiles every kernel for NVIDIA's and AMD's GPUs, or for the targets given. Needs no GPU.
# shellcheck source=lanes/common.sh
source "$(dirname "$0")/common.sh"

(($#)) || set -- sm_80 sm_86 sm_89 sm_90 sm_100 sm_120 gfx90a gfx942 gfx950 gfx1100 gfx1201
"$python" -m lanes.compiling --json "$REPORTS/compile.json" "$@"
