#!/usr/bin/env bash
# The cpu platform, once for each instruction set that this machine runs. The AVX-512 builds share
# most of their kernels, so those after the best run only the quick cases, unless FULL is set.
# shellcheck source=lanes/common.sh
source "$(dirname "$0")/common.sh"

isas=$("$python" -c "import manyrail_kernels_cpu as kernels; print(*kernels.usable_isas())")
for isa in $isas; do
    scope=("$@")
    if [[ $isa == avx512* && $isa != "${isas%% *}" && -z ${FULL:-} ]] && (($# == 0)); then
        scope=(--quick)
    fi
    conform "cpu-$isa" --platform cpu --platform-option "cpu.isa=$isa" \
        --platform-option cpu.threads=2 "${scope[@]}"
    require "cpu-$isa" --no-fallback
done

# With arguments, the run may be partial.
(($#)) || REPORTS=$REPORTS "$python" -m pytest --noconftest tests/conformance/lane_platforms.py -k cpu
