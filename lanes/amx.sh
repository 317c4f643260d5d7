#!/usr/bin/env bash
# The AMX kernels as they ship, on a software model of the tile instructions: the model's own tests,
# the self-check, and the conformance cases that reach tiles. Arguments replace those cases.
# shellcheck source=lanes/common.sh
source "$(dirname "$0")/common.sh"

if grep -qw amx_tile /proc/cpuinfo; then
    echo "Skipped: this processor has AMX, so lanes/cpu.sh runs these kernels on hardware."
    exit 0
fi
if ! grep -qw avx512_bf16 /proc/cpuinfo; then
    echo "Skipped: only the tiles are modelled, and the rest of the kernels needs AVX-512 BF16."
    exit 0
fi

export AMX_MODEL=$scratch/amx_model.so
"${CXX:-g++}" -std=c++17 -O2 -mavx512bw -ffp-contract=off -Wall -Wextra -Werror -fPIC -shared \
    lanes/kernels/amx_model.cpp -o "$AMX_MODEL"
ulimit -c 0 # some tests abort on purpose
(($#)) || LD_PRELOAD=$AMX_MODEL "$python" -m pytest --noconftest tests/amx/lane_*.py

on_model=(env LD_PRELOAD="$AMX_MODEL" "$python" -m lanes.kernels.emulated conformance --no-large
    --platform cpu --platform-option cpu.isa=amx --platform-option "cpu.threads=${THREADS:-2}")
if (($# == 0)); then
    # Tiles take rounded inputs only, and not those of these caches, checks and formats.
    no_tiles='indexer|latent|multi_query|/(copy|export|writes|embedding)/|/(fp8|nvfp4|int.-group16)-'
    cases=$("${on_model[@]}" --list | grep -oE '^(\S+-rounded\S*|engine/\S+/bfloat16)' |
        grep -vE "$no_tiles")
    for id in $cases; do set -- "$@" --case "$id"; done
fi
mkdir -p "$REPORTS"
rm -f "$REPORTS/cpu-amx-emulated.json"
"${on_model[@]}" --json "$REPORTS/cpu-amx-emulated.json" "$@"
require cpu-amx-emulated --no-fallback
