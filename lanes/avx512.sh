#!/usr/bin/env bash
# Compiles the AVX-512 kernels. Then runs their source, 16 lanes wide, on AVX2 through SIMDe: that
# checks the source, not the instructions. A processor with AVX-512 runs those in lanes/cpu.sh.
# shellcheck source=lanes/kernels/common.sh
source "$(dirname "$0")/kernels/common.sh"

need libsimde-dev
build avx512
build avx512_bf16
build amx
# Vectors wider than the registers take minutes to optimize fully.
build avx512_bf16 -mno-avx512f -include lanes/kernels/avx512_on_avx2.h -O1 -Wno-psabi

launcher=(env TRANSLATED_ISA=avx512_bf16 "$python" -m lanes.kernels.emulated)
check cpu-avx512-emulated avx512_bf16 "$@"
